"""Finding the paths in a compiler's flags."""

import os
import re
from collections.abc import Iterator, Sequence

from kernel_cache.compiler.scratch import in_project, search_paths

SOURCE_SUFFIXES = (".c", ".C", ".cc", ".cpp", ".cxx", ".c++", ".cu", ".hip", ".s", ".S", ".sx", ".i", ".ii", ".ptx")
_FOLDER_OPTIONS = ("-I", "-L", "-B", "-isystem", "-iquote", "-idirafter", "-isysroot", "--sysroot", "--include-path")
FORCED_HEADER_OPTIONS = ("-include", "-imacros", "--pre-include")
TRACE_LINK = "-Wl,-t"  # with this flag the linker prints its inputs
_TEXT_OPTIONS = ("-D", "-U", "-x", "-l", "-z")


def with_previous(flags: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each flag with the one before it, whose value it may be."""
    return zip(flags, ["", *flags], strict=False)


def anchor(flags: Sequence[str], root: str) -> tuple[list[str], list[str]]:
    """`flags` with their relative paths leading to the project, and the files that they name or would."""
    anchored: list[str] = []
    files: list[str] = []

    def anchor_word(word: str, previous: str) -> str:
        if previous in _FOLDER_OPTIONS:
            return in_project(word)
        for option in _FOLDER_OPTIONS[:-2]:
            if word.startswith(option) and word[len(option) :] not in ("", "-") and not word.startswith("-Bs"):
                return word if word == "-Bdynamic" else option + in_project(word[len(option) :])
        start = 1 if word.startswith("@") else 2 if word.startswith("-T") else 0
        if not word[start:].startswith("-") and os.path.isfile(os.path.join(root, word[start:])):
            files.append(in_project(word[start:]))
            return word[:start] + files[-1]
        if previous in FORCED_HEADER_OPTIONS:
            files.append(in_project(word))  # found on the include path, until one appears here
        return word

    for flag, previous in with_previous(flags):
        is_path_expected = previous in _FOLDER_OPTIONS + FORCED_HEADER_OPTIONS
        if previous in _TEXT_OPTIONS or flag.startswith(_TEXT_OPTIONS[:2]):
            anchored.append(flag)
        elif not flag.startswith("-") and (is_path_expected or os.path.isfile(os.path.join(root, flag))):
            anchored.append(anchor_word(flag, previous))
        elif flag.startswith(_FOLDER_OPTIONS[:3]):
            anchored.append(anchor_word(flag, ""))
        else:  # such as -Wl,--version-script=exports.map
            parts = re.split("([,=])", flag)
            parts[::2] = map(anchor_word, parts[::2], ["", *parts[:-1:2]])
            anchored.append("".join(parts))
    return anchored, files


def include_folders(flags: Sequence[str]) -> list[str]:
    """The folders that flags put on the include path."""
    options = ("-isystem", "-iquote", "-idirafter", "--include-path=", "--include-path", "-I")
    folders = []
    for flag, previous in with_previous(flags):
        joined = next((flag[len(option) :] for option in options if flag.startswith(option)), "")
        # NVRTC and nvcc take -I=FOLDER too, and NVRTC ignores the spaces around a folder.
        folder = flag if previous in options else joined.removeprefix("=")
        folders.append(folder.strip(" "))
    return [folder for folder in folders if folder]


def is_link_input(word: str) -> bool:
    return not word.startswith("-") and re.search(r"\.(o|obj|lo|a|so(\.\d+)*|cubin|fatbin)$", word) is not None


def without_depfile_flags(flags: Sequence[str]) -> list[str]:
    """Return the flags less those that ask for a depfile, in the spellings of gcc, clang and nvcc."""
    switches = r"-MM?D|-MP|--generate-(nonsystem-)?dependencies-with-compile|--generate-dependency-targets"
    options = r"-M[FTQ]|--dependency-(output|target-name)"
    return [
        flag
        for flag, previous in with_previous(flags)
        if not (re.fullmatch(switches, flag) or re.match(options, flag) or re.fullmatch(options, previous))
    ]


def library_places(flags: Sequence[str]) -> dict[str, list[str]]:
    """For each `-l`, the files that the linker tries before the system's folders, in order."""
    joined = "\0".join(word for flag in flags for word in flag.split(","))
    folders = re.findall(r"(?:^|\0)-L\0?([^\0]+)", joined) + search_paths().get("LIBRARY_PATH", "").split(os.pathsep)
    movable = {}
    for library in re.findall(r"(?:^|\0)-l\0?([^\0]+)", joined):
        names = [library[1:]] if library.startswith(":") else [f"lib{library}.so", f"lib{library}.a"]
        movable[library] = [os.path.join(folder, name) for folder in folders if folder for name in names]
    return movable
