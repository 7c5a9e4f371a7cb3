"""Which files on disk make up an entry, and who wrote it. Nothing else is ever deleted."""

# What reads foreign and damaged JSON is imported where it is needed, since storing a new entry needs none of it.
# ruff: noqa: PLC0415

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from enum import Enum
from typing import Any, NamedTuple

from kernel_cache.errors import DamagedError, NewerFormatError
from kernel_cache.pack.files import read_start
from kernel_cache.pack.info import has_our_info
from kernel_cache.pack.member import MEMBER, check_seal, listed_files, parse_untouched
from kernel_cache.pack.names import BINARY_SUFFIXES, FILES_SUFFIX, is_suffix

_SMALL_JSON_BYTES = 8192


class Author(Enum):
    """Who wrote an entry, which decides whether kcache may delete it."""

    KCACHE = "kcache"
    FOREIGN = "foreign"
    NEWER = "newer"  # a later kcache; the entry may have files that this one cannot know
    UNKNOWN = "unknown"  # the JSON is too damaged to tell


class EntryFiles(NamedTuple):
    """The paths that may belong to an entry besides its JSON, with its binary last."""

    author: Author
    paths: tuple[str, ...]


class Sizes(NamedTuple):
    """The bytes of an entry's own files, and of a binary that has other names too, which is known by its inode."""

    own: int
    shared: int = 0
    shared_inode: int = 0


def entry_files(base: str, json_path: str | None = None) -> EntryFiles:
    """The files of the entry at `base`, a path without `.json`, going by its JSON or the one at `json_path`.

    An absent JSON is a FileNotFoundError, and one that is no kernel's a NotAKernelError.
    """
    json_path = json_path or base + ".json"
    if (files := _files_of_untouched(base, json_path)) is not None:
        return files
    from kernel_cache.pack.read import read_document

    try:
        raw, document = read_document(json_path)
        check_seal(raw, document, json_path)
        extra = _extra_files(base, listed_files(document, json_path))
        binaries = _binaries(base, document)
    except NewerFormatError:
        return EntryFiles(Author.NEWER, ())
    except DamagedError:
        return guess_entry_files(base, json_path)
    author = Author.KCACHE if MEMBER in document else Author.FOREIGN
    return EntryFiles(author, (base + ".info", *extra, *binaries))


def guess_entry_files(base: str, json_path: str) -> EntryFiles:
    """The files of an entry whose JSON cannot be trusted. Of several possible binaries, none is taken."""
    from glob import escape, glob

    text = b""
    with suppress(OSError):
        text = read_start(json_path, 1 << 16)
    named = [suffix.decode() for suffix in re.findall(rb'"(?:binFileSuffix|suffix)"\s*:\s*"(\.\w+)"', text)]
    binaries = _existing(base, filter(is_suffix, named)) or _existing(base, BINARY_SUFFIXES)
    is_keyed = has_our_info(base)
    if is_keyed and not binaries:  # nobody else has a file of such a name, whatever its suffix
        binaries = [path for path in glob(escape(base) + ".*") if is_suffix(path[len(base) :])]
    labels: list[str] = []
    with suppress(OSError):
        labels = os.listdir(base + FILES_SUFFIX)
    author = Author.KCACHE if is_keyed or re.search(rb'"kcache"\s*:\s*\{', text) else Author.UNKNOWN
    binary = binaries if len(binaries) == 1 else []
    return EntryFiles(author, (base + ".info", *_extra_files(base, labels), *binary))


def size_on_disk(paths: Iterable[str]) -> int:
    total = 0
    for path in paths:
        try:  # noqa: SIM105 (`suppress` costs as much as the call)
            total += os.lstat(path).st_size
        except (FileNotFoundError, NotADirectoryError):
            pass
    return total


def measure(paths: Sequence[str]) -> Sizes:
    """Measure an entry's files, of which the binary is the last."""
    try:
        binary = os.lstat(paths[-1])
    except (IndexError, FileNotFoundError, NotADirectoryError):
        return Sizes(size_on_disk(paths))
    others = size_on_disk(paths[:-1])
    if binary.st_nlink > 1:
        return Sizes(others, binary.st_size, binary.st_ino)
    return Sizes(others + binary.st_size)


def _files_of_untouched(base: str, json_path: str) -> EntryFiles | None:
    """Take the quick way, which serves a scan for nearly every entry."""
    document = parse_untouched(read_start(json_path, _SMALL_JSON_BYTES))
    if document is None or "objSha256" in document:
        return None
    stem, suffix = base.rpartition("/")[2], document[MEMBER].get("suffix")
    if document.get("binFileName", stem) != stem or not is_suffix(suffix):
        return None
    try:
        extra = _extra_files(base, listed_files(document, json_path)) if "files" in document[MEMBER] else ()
    except DamagedError:
        return None
    return EntryFiles(Author.KCACHE, (base + ".info", *extra, base + suffix))


def _binaries(base: str, document: Mapping[str, Any]) -> list[str]:
    from kernel_cache.pack.json_info import KernelJsonInfo
    from kernel_cache.pack.read import binary_names

    folder, stem = os.path.split(base)
    # A binary that is found through `binFileName` may serve other JSON files too, so it is never deleted.
    names = binary_names(stem, KernelJsonInfo.parse(document))
    own = [name for name in names if os.path.splitext(name)[0] == stem and os.path.lexists(os.path.join(folder, name))]
    if not own and f"lib{stem}.so" in names and not os.path.lexists(os.path.join(folder, f"lib{stem}.json")):
        own = [f"lib{stem}.so"]
    return [os.path.join(folder, name) for name in own]


def _extra_files(base: str, labels: Iterable[str]) -> list[str]:
    folder = base + FILES_SUFFIX
    paths = [os.path.join(folder, label) for label in labels]
    return [] if paths and os.path.islink(folder) else paths


def _existing(base: str, suffixes: Iterable[str]) -> list[str]:
    return [base + suffix for suffix in dict.fromkeys(suffixes) if os.path.lexists(base + suffix)]
