"""torch.compile's C++: its libraries, its probes of the instruction set, and its precompiled header.

torch's own keys for these hold absolute paths, and leave out the compiler and the headers, so they are made here.

The precompiled header is made only when something must be compiled.
"""

import os
import shlex
import shutil
import sys
import sysconfig
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kernel_cache import RuntimeCache, RuntimeHook, Scope, describe_cpu, host_target
from kernel_cache.compiler.flags import with_previous
from kernel_cache.forks import ProcessLock

from .state import inductor

if TYPE_CHECKING:
    from kernel_cache.compiler.preprocess import HeaderHashes

_CODECACHE = "torch._inductor.codecache"
_LOAD, _PROBE = f"{_CODECACHE}:CppCodeCache.load_async", "torch._inductor.cpu_vec_isa:VecISA.check_build"
HOOK = RuntimeHook("torch", feature="cpp", builds_in=[_LOAD, _PROBE])
_VARIABLES = ("CPATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH", "COMPILER_PATH", "GCC_EXEC_PREFIX", "CCC_OVERRIDE_OPTIONS")

_STARTED = time.time()

_cache = RuntimeCache("torch")
# By the path of each plain header that torch was given for a precompiled one: how to make the real one.
_precompilers: dict[str, Callable[[], str]] = {}
_checked_files: set[str] = set()
_loading_library: Scope[bool] = Scope()
_probing: Scope[bool] = Scope()
_one_at_a_time = ProcessLock()


@HOOK.around(_LOAD)
def _load_library(original: Any) -> Any:
    with _loading_library.enter(True):
        return original()


@HOOK.around(f"{_CODECACHE}:_precompile_header")
def _put_off_precompiling(original: Any, header: str, hashable_cmd_line: str) -> str:
    """torch precompiles before it looks for the library. A plain header serves until something must be compiled."""
    # AOTInductor asks for the header too, and compiles by itself, so nothing would make it later.
    if _are_caches_off() or _loading_library.get() is None:
        return str(original())
    path: str = inductor("codecache").write(f"#include <{header}>\n", "h", extra=hashable_cmd_line)[1]
    _precompilers[path] = original
    return path


@HOOK.around(f"{_CODECACHE}:_worker_compile_cpp", knows="lock_path")
def _build(original: Any, cpp_builders: Sequence[Any]) -> None:
    for builder in cpp_builders:
        target = builder.get_target_file_path()
        # A precompiled header has 150 MB, and is of use only to a compile.
        if target.endswith((".gch", ".pch")) or _are_caches_off():
            original(cpp_builders=[builder])
        elif target not in _checked_files or not os.path.exists(target):
            _get_or_build(builder, Path(target), partial(original, cpp_builders=[builder]))
            _checked_files.add(target)


def _get_or_build(builder: Any, target: Path, build: Callable[[], None]) -> None:
    words = shlex.split(builder.get_command_line())
    fields = _toolchain(words[0]) | {"command": [_portable(word, str(target)) for word in words[1:]]}
    fields["headers"] = _headers_of(words, str(target), is_built=False)
    if any("=native" in word for word in words):
        fields["cpu"] = describe_cpu()
    key = _cache.key("torch_cpp", fields, partial(_details, words, str(target), fields))
    with _cache.cache.reserve(key) as reservation:
        if reservation.pack is None:
            for header in _precompilers.keys() & words:
                _precompile(header)
            # torch would take an old file of this name, though another compiler or a killed one may have made it.
            if target.exists() and target.stat().st_mtime < _STARTED:
                target.unlink(missing_ok=True)
            build()
            if _headers_of(words, str(target), is_built=True) == fields["headers"]:
                reservation.store(_cache.pack("torch_cpp", {f"kernel{target.suffix}": target.read_bytes()}))
            else:
                reservation.skip()
        else:
            inductor("codecache").write_atomic(str(target), reservation.pack.binary, make_dirs=True)


def _details(words: list[str], target: str, fields: dict[str, Any]) -> dict[str, Any]:
    """Say what the fields stand for. Of bytes, an entry records only a hash."""
    pairs = list(zip(words[1:], fields["command"], strict=True))
    sources = [portable for word, portable in pairs if word.endswith(".cpp")]
    flags = [portable for word, portable in pairs if word != target and not os.path.isfile(word)]
    return {
        "source": " ".join(sources).encode(),
        "version of torch": fields["torch"][0],
        "compiler": fields["compiler"][1].partition("Copyright")[0].strip("_ \n"),
        "flags": flags,
        "a header that it includes": " ".join(fields["headers"]).encode(),
        **{name: fields[name] for name in ("cpu", "environment", "host", "python") if name in fields},
    }


def _headers_of(command: list[str], target: str, *, is_built: bool) -> list[str]:
    """Return a hash of what each of the command's sources includes."""
    sources = [word for word in command if word.endswith(".cpp")]
    flags: list[str] = []
    forced_headers = []
    for word, before in with_previous(command[1:]):
        # A precompiled header has a name in this node's folder, so its text is put before the source instead.
        if before in ("-include", "-include-pch") and word in _precompilers:
            flags.pop()
            forced_headers.append(Path(word).read_bytes())
        elif word not in (*sources, "-o", target, "-c"):
            flags.append(word)
    hashes = []
    for source in sources:
        text = b"\n".join([*forced_headers, Path(source).read_bytes()])
        # torch itself reads the headers of Inductor's kernels once in a process, when it precompiles them.
        look_again = is_built or b"#include <torch/csrc/inductor/" not in text
        hashes.append(_header_hashes().of(command[0], flags, text, _cache.cache, look_again=look_again))
    return hashes


@cache
def _header_hashes() -> "HeaderHashes":
    from kernel_cache.compiler.preprocess import HeaderHashes  # noqa: PLC0415 (a job on a GPU may need no C++)

    return HeaderHashes("torch_headers", "torch")


def _portable(word: str, target: str) -> str:
    """Return a word of the command with a file by its contents, and with an installation's folder by its role."""
    if word == target:
        return "output" + Path(word).suffix
    if word.startswith(os.path.dirname(os.path.dirname(target))) and os.path.isfile(word):
        return sha256(Path(word).read_bytes()).hexdigest()
    for role, folder in _folders():
        word = word.replace(folder, role)
    return word


def _precompile(header: str) -> None:
    """Make the precompiled header, and link it to where the compiler looks for one: beside the plain header."""
    real = _precompilers[header]()
    for suffix in (".gch", ".pch"):
        if os.path.exists(real + suffix):
            os.symlink(real + suffix, aside := f"{header}.{os.urandom(8).hex()}")
            os.replace(aside, header + suffix)


@HOOK.around("torch._inductor.cpu_vec_isa:valid_vec_isa_list")
def _probe_in_one_thread(original: Any) -> Any:
    """A probe adds its flag to torch's for a while. Threads that overlap would leave it there, in every later key."""
    with _one_at_a_time:
        return original()


@HOOK.around(_PROBE, knows="")
def _probe(original: Any, self: Any, code: str) -> bool:
    """Only a success is kept: a failure may be this host's alone, and would make the whole fleet's code scalar."""
    if _are_caches_off():
        return bool(original())
    fields = {"code": code, "flags": self.build_arch_flags(), "cpu": describe_cpu()}
    key = _cache.key("torch_probe", _toolchain(inductor("cpp_builder").get_cpp_compiler()) | fields)
    # A probe that fails has no entry, so `no_compile` must not refuse one.
    with _probing.enter(True):
        if _cache.get(key, building_in=_probing if _cache.may_compile() else None) is not None:
            return True
        started = time.monotonic()
        works = bool(original())
        if works:
            _cache.put(key, b"works", seconds=time.monotonic() - started)
        else:
            _cache.never_kept(key.label, "the compiler fails this probe of the instruction set").end(started)
        return works


def _toolchain(compiler: str) -> dict[str, Any]:
    torch = sys.modules["torch"]
    return {
        "torch": [str(torch.__version__), torch.version.git_version, inductor("codecache").torch_key()],
        "compiler": _identity(shutil.which(compiler) or compiler),
        "python": sysconfig.get_config_var("SOABI"),
        "host": host_target(),
        "environment": {name: os.environ[name] for name in _VARIABLES if name in os.environ},
    }


@cache
def _identity(compiler: str) -> list[str]:
    version = inductor("cpp_builder").get_compiler_version_info(compiler)
    return [sha256(Path(compiler).read_bytes()).hexdigest(), version]


@cache
def _folders() -> list[tuple[str, str]]:
    torch = os.path.dirname(str(sys.modules["torch"].__file__))
    folders = [("$TORCH", torch), ("$PYTHON_INCLUDE", sysconfig.get_path("include"))]
    return [*folders, ("$ENVIRONMENT/", f"{sys.prefix}/"), ("$PYTHON/", f"{sys.base_prefix}/")]


def _are_caches_off() -> bool:
    return bool(inductor("config").force_disable_caches)
