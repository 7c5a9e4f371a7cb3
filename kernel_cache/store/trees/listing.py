"""Listing the files of a tree by what they are named like. None of them is read."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from kernel_cache.errors import KernelCacheError, describe
from kernel_cache.pack.names import FILES_SUFFIX, is_record, is_skipped_folder


class Listing(NamedTuple):
    """The relative paths in a tree."""

    names: list[str]  # JSON files, without `.json`
    records: list[str]  # dependency records
    strays: list[str]  # other files that share no JSON's stem
    unlisted: dict[str, str]  # what could not be listed, with the reason; "." is the top
    namesakes: Sequence[str] = ()  # the files that do share a JSON's stem

    def whole(self) -> "Listing":
        """Return the listing, unless the top of the tree could not be listed."""
        if "." in self.unlisted:
            raise KernelCacheError(self.unlisted["."])
        return self

    def litter(self, files_of: Mapping[str, Collection[str]]) -> list[str]:
        """Return the files, apart from JSON, that belong to no kernel.

        `files_of` has the files of each JSON that could be read. Any other JSON keeps all that share its stem.
        """
        claimed = {path for files in files_of.values() for path in files}
        namesakes = (path for path in self.namesakes if path.rpartition(".")[0] in files_of)
        return sorted(path for path in (*self.strays, *namesakes) if path not in claimed)


def list_tree(
    root: str,
    is_left_out: Callable[[str], bool] | None = None,
    list_one: Callable[[str], tuple[list[str], list[str]]] | None = None,
) -> Listing:
    """List a tree without reading any file. Links to folders are not followed."""
    namesakes: list[str] = []
    listing = Listing([], [], [], {}, namesakes)
    pending = [""]
    while pending:
        prefix = pending.pop()
        try:
            files, folders = (list_one or list_folder)(os.path.join(root, prefix))
        except OSError as error:
            listing.unlisted[prefix or "."] = describe(error, root)
            continue
        stems = {name[:-5] for name in files if name.endswith(".json")}
        listing.names.extend(prefix + stem for stem in stems)
        for name in files:
            if name.endswith(".json") or name in ("CACHEDIR.TAG", "kcache.toml"):
                continue
            if name.rpartition(".")[0] in stems:
                namesakes.append(prefix + name)
            else:
                (listing.records if is_record(name) else listing.strays).append(prefix + name)
        pending += (f"{prefix}{name}/" for name in folders if not (is_left_out and is_left_out(prefix + name)))
    listing.names.sort()
    listing.strays.sort()
    return listing


def list_folder(path: str) -> tuple[list[str], list[str]]:
    """The visible files of one folder, and those of its folders that may hold entries."""
    files, folders = [], []
    with os.scandir(path) as children:
        for child in children:
            name = child.name
            if child.is_dir(follow_symlinks=False):
                if not is_skipped_folder(name):
                    folders.append(name)
            elif not name.startswith(".") and not name.endswith(FILES_SUFFIX):
                files.append(name)
    return files, folders
