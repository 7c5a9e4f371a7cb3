"""The C and C++ toolchain: gcc, clang, or whatever takes their flags."""

import hashlib
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any

from kernel_cache.errors import CompileError, explain_os_error, printable
from kernel_cache.source.kernel import Kernel, split_command

_DEFAULTS = {"c": ("CC", "cc"), "c++": ("CXX", "c++")}
# -Bsymbolic: a kernel's own `step` or `error` must not lose to the C library's.
_LIBRARY_FLAGS = ("-shared", "-Wl,-Bsymbolic")
# They change the output without a trace in the preprocessed text.
_KEYED_VARIABLES = ("CCC_OVERRIDE_OPTIONS", "LD_RUN_PATH", "LIBRARY_PATH")
_UNKEYABLE_FLAG = re.compile(r"(?:-W[alp],(?:.*,)?)?@|-f(?:profile-(?:\w+-)?use|auto-profile|branch-prob|modules)")
_UNKEYABLE_TEXT = {
    rb"\.incbin\b": "it reads a file with .incbin",
    rb'\.include(?:\s|\\t)+\\?"': "its assembly reads a file with .include",
    rb"#pragma GCC pch_preprocess": "it uses a precompiled header",
}
_LINKER_INPUT_FLAG = re.compile(r"-(?:l|L|B|T|Wl,|Xlinker|static|-sysroot)|[^-]")


class UnkeyableError(Exception):
    """The build reads something that its key cannot hold. The message says what."""


class Compiler:
    def __init__(self, language: str, command: Sequence[str] | None = None) -> None:
        variable, default = _DEFAULTS[language]
        words = command or split_command(os.environ.get(variable, "").strip() or default, os.getcwd())
        program = shutil.which(words[0])
        if program is None:
            raise CompileError(
                f"there is no compiler {printable(words[0])!r}; install a {language.upper()} compiler, "
                f"or name one with {variable} or 'compiler'"
            )
        self._language = language
        self._command = (os.path.abspath(program), *words[1:])

    def describe(self, kernel: Kernel) -> dict[str, Any]:
        """Everything that shapes the library, as the fields of a key. It runs the preprocessor."""
        flags = (*self._command[1:], *kernel.flags)
        for flag in flags:
            if _UNKEYABLE_FLAG.match(flag):
                raise UnkeyableError(f"the flag {flag} reads files that kcache does not track")
        # -dD keeps the predefined macros, which spell out the target and what -march=native means here.
        quiet = ["-Qunused-arguments"] if self._is_clang else ["-fpch-preprocess", "-fno-working-directory"]
        text = self._run([*self._arguments(kernel), "-E", "-dD", *quiet], kernel.root, kernel.name).stdout
        for pattern, reason in _UNKEYABLE_TEXT.items():
            if re.search(pattern, text):
                raise UnkeyableError(reason)
        if not text:
            raise UnkeyableError("its flags send the preprocessor's output elsewhere")
        return {
            "language": self._language,
            "preprocessed": hashlib.sha256(text).hexdigest(),
            "flags": [*self._own_flags, *flags],
            "inputs": self._other_inputs(kernel, flags),
            "environment": {name: os.environ[name] for name in _KEYED_VARIABLES if name in os.environ},
            "compiler": self._version.partition("\n")[0].partition(" ")[2],
            "programs": self._programs(kernel),
            "target": host_target(),
        }

    def compile(self, kernel: Kernel) -> tuple[bytes, str]:
        """The shared library, and the compiler's warnings."""
        # -z defs: a misspelt function fails the build, not the load on some other machine.
        arguments = [*_LIBRARY_FLAGS, "-Wl,-z,defs", *self._arguments(kernel), "-lm"]
        with tempfile.TemporaryDirectory(prefix="kcache-") as scratch:
            return self._produce(arguments, scratch, kernel.root, kernel.name)

    def link(self, name: str, object_file: bytes) -> bytes:
        with tempfile.TemporaryDirectory(prefix="kcache-") as scratch:
            with open(os.path.join(scratch, "kernel.o"), "wb") as file:
                file.write(object_file)
            # An object with no note about its stack would make it executable, which newer loaders refuse.
            arguments = [*_LIBRARY_FLAGS, "-Wl,-z,noexecstack", "kernel.o", "-lm"]
            return self._produce(arguments, scratch, scratch, name)[0]

    @cached_property
    def _version(self) -> str:
        return self._run(["--version"], "/", self._command[0]).stdout.decode(errors="replace")

    @property
    def _is_clang(self) -> bool:
        return "clang" in self._version

    @property
    def _own_flags(self) -> list[str]:
        # gcc otherwise shares the statics of inline functions and templates between all loaded libraries.
        no_sharing = ["-fno-gnu-unique"] if self._language == "c++" and not self._is_clang else []
        return ["-O2", "-fPIC", *no_sharing]

    def _arguments(self, kernel: Kernel) -> list[str]:
        return [
            *self._own_flags,
            f"-fdebug-prefix-map={kernel.root}=.",
            *(f"-D{name}={value}" for name, value in kernel.defines),
            *(f"-I{_as_operand(folder)}" for folder in kernel.include_dirs),
            _as_operand(kernel.source),
            *kernel.flags,
        ]

    def _programs(self, kernel: Kernel) -> list[str]:
        """The hashes of the driver and of what it runs, so that two builds of one version differ."""
        helpers = ["ld"] if self._is_clang else ["cc1" if self._language == "c" else "cc1plus", "as", "ld"]
        choosing = [flag for flag in kernel.flags if flag.startswith(("-B", "-fuse-ld", "--ld-path"))]
        paths = [self._command[0]]
        for helper in helpers:
            answer = self._run([*choosing, f"-print-prog-name={helper}"], kernel.root, kernel.name).stdout
            name = os.fsdecode(answer).strip()
            paths.append(os.path.join(kernel.root, name) if "/" in name else shutil.which(name) or "")
        return [_file_sha256(path) for path in paths if os.path.isfile(path)]

    def _other_inputs(self, kernel: Kernel, flags: Sequence[str]) -> list[str]:
        """The hashes of the files that flags name, and of the libraries that the linker finds for them."""
        names = [word for flag in flags for word in (flag, *re.split("[,=]", flag))]
        if any(_LINKER_INPUT_FLAG.match(flag) for flag in flags):
            with tempfile.TemporaryDirectory(prefix="kcache-") as scratch:
                empty = os.path.join(scratch, "empty.c")
                open(empty, "w").close()
                # Other linkers list an archive only if they take something from it.
                plain = [flag for flag in kernel.flags if not flag.startswith(("-fuse-ld", "--ld-path"))]
                arguments = ["-shared", "-fPIC", empty, *plain, "-w", "-Wl,-t", "-o", f"{scratch}/out"]
                try:
                    trace = self._run(arguments, kernel.root, kernel.name).stdout
                except CompileError:
                    raise UnkeyableError("the linker could not list the files that its flags bring in") from None
            names += os.fsdecode(trace).splitlines()
        paths = (os.path.join(kernel.root, name) for name in dict.fromkeys(names))
        files = [path for path in paths if os.path.isfile(path)]
        for path in files:
            with open(path, "rb") as file:
                if file.read(7) == b"!<thin>" or path.endswith((".s", ".S", ".sx")):
                    raise UnkeyableError(f"{os.path.basename(path)} may read other files")
        return [_file_sha256(path) for path in files]

    def _produce(self, arguments: list[str], scratch: str, folder: str, subject: str) -> tuple[bytes, str]:
        output = os.path.join(scratch, "kernel.so")
        result = self._run([*arguments, "-o", output], folder, subject)
        try:
            with open(output, "rb") as file:
                return file.read(), result.stderr.decode(errors="replace").strip()
        except FileNotFoundError:
            raise CompileError(f"{printable(subject)}: the compiler succeeded but wrote no library") from None

    def _run(self, arguments: Sequence[str], folder: str, subject: str) -> subprocess.CompletedProcess[bytes]:
        command = [*self._command, *arguments]
        try:
            result = subprocess.run(
                command,
                cwd=folder,
                env={**os.environ, "PWD": folder},
                stdin=subprocess.DEVNULL,
                capture_output=True,
            )
        except OSError as error:
            raise CompileError(printable(f"{subject}: {explain_os_error(error, command[0])}")) from error
        if code := result.returncode:
            ending = f"was killed by signal {-code}" if code < 0 else f"failed with status {code}"
            summary = printable(f"{subject}: {os.path.basename(command[0])} {ending}")
            raise CompileError(f"{summary}\n{result.stderr.decode(errors='replace')}".strip())
        return result


def host_target() -> str:
    """The machine and C library that a library built here needs."""
    try:
        library = os.confstr("CS_GNU_LIBC_VERSION")
    except (ValueError, OSError):
        library = None
    return f"{os.uname().machine} {library or 'unknown libc'}"


def _as_operand(path: str) -> str:
    """A path that no compiler takes for an option, a response file or a sysroot prefix."""
    return f"./{path}" if path.startswith(("-", "@", "=", "$")) else path


def _file_sha256(path: str) -> str:
    status = os.stat(path)
    # A small file is hashed each time, since a script can be rewritten within one tick of the clock.
    if status.st_size < 1 << 20:
        return _remembered_sha256.__wrapped__(path, ())
    return _remembered_sha256(path, (status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns))


@lru_cache(maxsize=64)
def _remembered_sha256(path: str, _stamp: tuple[int, ...]) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
