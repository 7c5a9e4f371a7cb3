"""Telling which compiler a command runs, without running it."""

import mmap
import os
import re
from collections.abc import Sequence
from hashlib import sha256
from typing import Any, NamedTuple

from kernel_cache.compiler.host import LAUNCHER, Host
from kernel_cache.errors import CompileError, printable
from kernel_cache.pack.files import read_start

_DRIVER_NAME = r"(?:.+-)?(gcc|g\+\+|cc|c\+\+|clang|clang\+\+|nvcc)(?:-[\d.]+)?"
# A wrapper can have a driver's name, but it has no use for the names that the driver works with.
_DRIVER_MARKS = {"gcc": b"COLLECT_GCC_OPTIONS", "clang": b"CCC_OVERRIDE_OPTIONS", "nvcc": b"nvcc.profile"}
# Some installers write this script where a link would not do. It means no more than a link.
_FORWARDER = rb'#! ?/(?:usr/)?bin/(?:ba)?sh\n+exec (/[\w./+-]+) "\$@"\n*'
_INSTALLED = r"^/(usr/)?(include|lib\w*)/|/targets/[\w-]+-linux/|-packages/|/lib/(gcc|clang|python3)"
_LARGEST_SCRIPT = 1 << 20


class Program(NamedTuple):
    """A program with its first arguments. `prefix` is where it is installed, and `identity` stands for it in a key.

    `family` is gcc, clang or nvcc if it has such a name. `script` is its text after the first line, if it is one.
    """

    command: tuple[str, ...]
    prefix: str
    identity: dict[str, Any]
    family: str | None = None
    script: bytes | None = None
    forwarder: str | None = None
    digest: str | None = None  # of its file, when it was identified


def identify(host: Host, words: Sequence[str], advice: str) -> Program:
    return host.once(("program", *words), lambda: _identify(host, words, advice))


def home_of(path: str) -> str:
    """Return where a program or library is installed: its virtual environment, or the folder above its `bin`."""
    above = os.path.dirname(os.path.dirname(path))
    if family_of(path) is None and os.path.exists(f"{above}/pyvenv.cfg"):
        return os.path.realpath(above)
    folder = os.path.dirname(os.path.realpath(path))
    return os.path.dirname(folder) if os.path.basename(folder) in ("bin", "lib", "lib64") else folder


def family_of(path: str) -> str | None:
    found = re.fullmatch(_DRIVER_NAME, os.path.basename(os.path.realpath(path)))
    return found and next((family for family in ("clang", "nvcc") if family in found[1]), "gcc")


def is_driver(host: Host, program: Program) -> bool:
    """Whether it is gcc, clang or nvcc itself. Searching so large a file is slow, so a host remembers the answer."""
    if program.family is None or program.script is not None:
        return False
    token = f"driver {program.family} {host.hashes.digest(program.command[0], remember=True)}"
    if (answer := host.hashes.noted(token)) is None:
        try:
            with open(program.command[0], "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
                host.hashes.note(token, answer := str(data.find(_DRIVER_MARKS[program.family]) >= 0))
        except (OSError, ValueError):
            return False
    return answer == "True"


def is_installed(path: str, program: Program) -> bool:
    """Whether a file came with the system, the program or a package, and is not a project's own."""
    own_folders = (f"{program.prefix}/include/", f"{program.prefix}/lib")
    return re.search(_INSTALLED, path) is not None or (program.script is None and path.startswith(own_folders))


def fingerprint(value: str) -> str:
    """Return a text's hash, for a key. Its fields are stored, and a variable may well hold a secret."""
    return sha256(os.fsencode(value)).hexdigest()


def _identify(host: Host, words: Sequence[str], advice: str) -> Program:
    if os.path.basename(words[0]) == LAUNCHER and len(words) > 1:
        return _identify(host, words[1:], advice)  # this build is cached already
    found = host.which(words[0])
    if found is None:
        raise CompileError(f"there is no compiler {printable(words[0])!r}; {advice}")
    folder, name = os.path.split(found)
    path, family = os.path.join(os.path.realpath(folder), name), family_of(found)
    text = read_start(path, _LARGEST_SCRIPT) if os.access(path, os.R_OK) and read_start(path, 2) == b"#!" else b""
    if (target := re.fullmatch(_FORWARDER, text)) and _is_compiler_binary(real := os.fsdecode(target[1])):
        return _identify(host, [real, *words[1:]], advice)._replace(forwarder=path)
    if family == "nvcc" and not text:
        path = os.path.realpath(path)  # it looks for its toolkit beside the path that it was started by
    digest = host.hashes.digest(path, remember=True)
    identity: dict[str, Any] = {"sha256": digest}
    home = home_of(path)
    if 0 < len(text) < _LARGEST_SCRIPT:  # pip writes the path of the virtual environment in the first line
        first_line, _, script = text.partition(b"\n")
        identity["sha256"] = sha256(first_line.replace(os.fsencode(home + "/bin/"), b"") + b"\n" + script).hexdigest()
    if text or family is None:
        identity["name"] = name  # one file may act as several programs
    elif family == "clang":  # it takes its language and target from its name
        triple = re.match(r"\w+-\w+(-\w+){0,2}(?=-(clang|cc|c\+\+))", name)
        identity["mode"] = ["++" in name, triple and triple[0]]
    return Program(
        (path, *words[1:]), home, identity, family, text.partition(b"\n")[2] if text else None, digest=digest
    )


def _is_compiler_binary(path: str) -> bool:
    return family_of(path) is not None and os.access(path, os.R_OK | os.X_OK) and read_start(path, 4) == b"\x7fELF"
