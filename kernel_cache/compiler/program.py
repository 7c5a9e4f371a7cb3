"""Telling which compiler a command runs, without running it."""

import os
import re
from collections.abc import Sequence
from hashlib import sha256
from typing import Any, NamedTuple

from kernel_cache.compiler.host import Host, find_programs
from kernel_cache.errors import CompileError, printable
from kernel_cache.pack.files import read_start
from kernel_cache.runtime.host_cpu import describe_cpu

# Installed under a compiler's name, these run the next program of that name on PATH.
_MASQUERADERS = ("ccache", "sccache", "distcc", "icecc", "buildcache")
_UNKEYED_VARIABLES = ("HOME", "PATH", "PWD", "TMPDIR", "USER")
_DEEPEST_WRAPPER = 3


class Program(NamedTuple):
    """`prefix` is where it is installed: its own headers and helpers are recorded relative to that."""

    command: tuple[str, ...]
    prefix: str
    identity: dict[str, Any]


def identify(host: Host, words: Sequence[str], advice: str) -> Program:
    return host.once(("program", *words), lambda: _identify(host, words, advice))


def prefix_of(path: str) -> str:
    folder = os.path.dirname(os.path.realpath(path))
    return os.path.dirname(folder) if os.path.basename(folder) in ("bin", "lib", "lib64") else folder


def _identify(host: Host, words: Sequence[str], advice: str) -> Program:
    found = host.which(words[0])
    if found is None:
        raise CompileError(f"there is no compiler {printable(words[0])!r}; {advice}")
    folder, name = os.path.split(found)
    path = os.path.join(os.path.realpath(folder), name)
    real_name = os.path.basename(os.path.realpath(path))
    if real_name == "nvcc":
        path = os.path.realpath(path)  # it looks for its toolkit beside the path that it was started by
    identity: dict[str, Any] = {"sha256": host.hashes.digest(path, remember=True)}
    if "clang" in real_name:  # one file, which takes its language and target from its name
        target = re.match(r"\w+-\w+(-\w+){0,2}(?=-(clang|cc|c\+\+))", name)
        identity["mode"] = ["++" in name, target and target[0]]
    runs: dict[str, str | None] = {}
    variables: dict[str, str] = {}
    _follow(host, path, runs, variables, _DEEPEST_WRAPPER)
    for word in words[1:2]:  # `ccache gcc`, `env gcc`
        if not word.startswith("-") and "/" not in word and (launched := host.which(word)):
            _add(host, launched, runs, variables, _DEEPEST_WRAPPER)
    if runs or variables:
        identity |= {"runs": runs, "variables": variables}
    return Program((path, *words[1:]), prefix_of(path), identity)


def _follow(host: Host, path: str, runs: dict[str, str | None], variables: dict[str, str], depth: int) -> None:
    """Add what a wrapper may run, and the variables that it reads. Too many cost only a rebuild."""
    names: list[str] = []
    if os.path.basename(os.path.realpath(path)) in _MASQUERADERS:
        others = find_programs(os.path.basename(path))
        names = [other for other in others if not os.path.samefile(other, path)][:1]
    elif (text := os.fsdecode(read_start(path, 1 << 16))).startswith("#!"):
        first_line, _, body = text.partition("\n")
        names = first_line[2:].split()
        if any(name.endswith("sh") for name in names):
            body = re.sub(r"(?m)^\s*#.*", "", body)
            names = re.findall(r"(?<![\w$./+-])[\w/][\w./+-]*", body)
            for sourced in re.findall(r"(?m)(?:^|[;&|])\s*(?:\.|source)\s+(.*?)[\"']?\s*(?:[;&|]|$)", body):
                # Such as "$(dirname "$0")/flags.sh": whatever follows the last expansion is beside the script.
                tail = re.split(r"\$\w+|[)}]", sourced)[-1].strip("\"'")
                file = tail if tail == sourced.strip("\"'") else tail.lstrip("/")
                folder = os.path.dirname(os.path.realpath(path))
                variables[f". {file}"] = host.hashes.digest(os.path.join(folder, file)) or "absent"
            if "=native" in body:
                variables["cpu"] = describe_cpu()
            for variable in re.findall(r"\$\{?([A-Za-z_]\w*)", body):
                if variable in os.environ and variable not in _UNKEYED_VARIABLES:
                    variables[variable] = fingerprint(os.environ[variable])
                    names += os.environ[variable].split()[:1]
    for name in dict.fromkeys(names):
        if depth and ("/" not in name or name.startswith("/")) and (found := host.which(name)):
            _add(host, found, runs, variables, depth - 1)


def _add(host: Host, path: str, runs: dict[str, str | None], variables: dict[str, str], depth: int) -> None:
    # By its real path: nothing else tells two installations behind one wrapper apart.
    if (real := os.path.realpath(path)) not in runs:
        runs[real] = host.hashes.digest(real, remember=True)
        _follow(host, path, runs, variables, depth)


def fingerprint(value: str) -> str:
    """A key's fields are stored, and a wrapper may well read a licence key or a token."""
    return sha256(os.fsencode(value)).hexdigest()
