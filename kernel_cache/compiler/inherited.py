"""What a manifest's kernels take from the CMake project that builds them.

The CMake module writes a file for each language. A line of it is a kind, a space and a value:

    language       c, c++ or cuda; or `other`, for OpenCL, NVRTC and commands
    flag           one word; `flags` is several, as a shell would split them
    project_flag   the same, and `project_flags`, but only what chooses the machine is taken
    define         NAME or NAME=VALUE
    include        a folder
    tree           the project's source folder, or its build folder
    arch           a CUDA architecture
    system         what the project is built for, if that is another machine

The manifest's flags come last, and its own defines, include folders and `arch` win. Only the definitions and the
folders go to OpenCL, NVRTC and `command` kernels, and to those of a language that the project has not enabled. NVRTC
builds for one architecture, so of several it gets the PTX of the lowest.

Kernels are optimised unless the build type is `Debug`. Flags for a program's position independence or for hiding
symbols are left out, since a kernel is found in its library by name.
"""

import os
import re
import shlex
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from kernel_cache.compiler.flags import with_previous
from kernel_cache.compiler.toolchains.cc import CHOOSES_TARGET
from kernel_cache.errors import ArgumentError, brief
from kernel_cache.pack.files import MAX_JSON_BYTES, read_file
from kernel_cache.source.languages import choose_language

# These suit a program, and would break a library whose functions are looked up by name.
_NOT_FOR_KERNELS = r"-f(no-)?(pie|PIE)|-fno-(pic|PIC)|-(no-)?pie|-fvisibility=.*"
_TAKES_A_VALUE = ("-target", "--target", "--sysroot", "-B")


@dataclass(slots=True)
class _Settings:
    """What the project gives the kernels of one language."""

    flags: list[str] = field(default_factory=list)
    project_flags: list[str] = field(default_factory=list)
    defines: dict[str, str] = field(default_factory=dict)
    include_dirs: list[str] = field(default_factory=list)
    trees: list[str] = field(default_factory=list)
    arch: list[str] = field(default_factory=list)
    is_cross: bool = False

    def add(self, kind: str, value: str) -> None:
        if kind == "define" and (found := re.fullmatch(r"(?:-D)?([A-Za-z_]\w*)(?:=(.*))?", value)):
            self.defines[found[1]] = "1" if found[2] is None else found[2]
        elif kind == "define":  # a macro with parameters
            self.flags.append("-D" + value.removeprefix("-D"))
        elif kind in ("flag", "flags", "project_flag", "project_flags"):
            is_one_word = kind.endswith("flag") and not value.startswith("SHELL:")
            words = [value] if is_one_word else shlex.split(value.removeprefix("SHELL:"))
            flags = self.project_flags if kind.startswith("project") else self.flags
            flags += [word for word in words if not re.fullmatch(_NOT_FOR_KERNELS, word)]
        elif kind == "system":
            self.is_cross = True
        elif (listed := {"include": self.include_dirs, "tree": self.trees, "arch": self.arch}.get(kind)) is not None:
            listed.append(value)
        else:
            raise ValueError("it is of no known kind")

    def target_flags(self) -> list[str]:
        choosing, pairs = f"{CHOOSES_TARGET}|-fuse-ld=", with_previous(self.project_flags)
        return [word for word, before in pairs if re.match(choosing, word) or before in _TAKES_A_VALUE]

    def names_a_target(self) -> bool:
        return self.is_cross or any(re.match("--?target", flag) for flag in (*self.flags, *self.project_flags))

    def prefix_maps(self, language: str) -> Iterator[str]:
        """A header's path may get into a binary, which another checkout could then not use. So it is made relative."""
        start = "-Xcompiler=" if language == "cuda" else ""
        for folder in dict.fromkeys(self.include_dirs):
            holding = [tree for tree in self.trees if f"{folder}/".startswith(f"{tree}/")]
            if holding and not re.search(r"[=,\s]" if start else "=", folder):  # these would split the flag
                yield f"{start}-ffile-prefix-map={folder}={os.path.relpath(folder, max(holding, key=len))}"


class Inherited:
    """Amends each kernel of a manifest. Its own flags come last, and its own defines, folders and `arch` win."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._by_language: dict[str, _Settings] = {}
        for path in paths:
            settings = _Settings()
            for line in os.fsdecode(read_file(path, MAX_JSON_BYTES)).split("\n"):
                kind, _, value = line.partition(" ")
                try:
                    if kind == "language":
                        self._by_language[value] = settings
                    elif value:
                        settings.add(kind, value)
                except ValueError as error:
                    raise ArgumentError(f"{path}: cannot use {brief(line)}: {error}") from None

    def __call__(self, table: dict[str, Any]) -> dict[str, Any]:
        language = _language_of(table)
        general = self._by_language.get("other", _Settings())
        is_other = table.get("compiler") == "nvrtc" or "command" in table
        settings = general if is_other else self._by_language.get(language, general)
        flags, defines, folders = table.get("flags", []), table.get("defines", {}), table.get("include_dirs", [])
        if not (isinstance(flags, list) and isinstance(defines, dict) and isinstance(folders, list)):
            return table  # the kernel will say what is wrong
        target = [] if "compiler" in table else settings.target_flags()  # another compiler may not know these
        if language in ("c", "c++") and language not in self._by_language and "compiler" not in table:
            self._refuse_if_cross(language)
        if language == "c++" and isinstance(table.get("source"), list) and len(table["source"]) > 1:  # some may be C
            target += [flag for flag in self._by_language.get("c", general).flags if flag.startswith("-std=")]
        return table | {
            "flags": [*target, *settings.prefix_maps(language), *settings.flags, *flags],
            "defines": settings.defines | defines,
            "include_dirs": [*folders, *settings.include_dirs],
            "arch": table.get("arch", _architectures(general.arch, is_other) if language == "cuda" else []),
        }

    def _refuse_if_cross(self, language: str) -> None:
        """This machine's own compiler would be used."""
        if any(settings.names_a_target() for settings in self._by_language.values()):
            name = "C" if language == "c" else "CXX"
            raise ArgumentError(f"the project is built for another machine, so add {name} to its languages")


def _architectures(listed: list[str], is_nvrtc: bool) -> list[str]:
    """NVRTC builds for one architecture, and the PTX of the lowest runs on them all."""
    numbers = [int(number) for each in listed for number in re.findall(r"^[0-9]+", each)]
    return [f"compute_{min(numbers)}"] if is_nvrtc and len(numbers) > 1 else listed


def _language_of(table: dict[str, Any]) -> str:
    if "command" in table:
        return "other"
    if "body" in table:
        return str(table.get("language", "c"))
    sources = table["source"] if isinstance(table["source"], list) else [table["source"]]
    return choose_language(list(map(str, sources)), table.get("language")) if sources else "other"
