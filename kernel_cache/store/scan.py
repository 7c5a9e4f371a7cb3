"""Walking a directory tree, and giving each file in it a verdict."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import TYPE_CHECKING

from kernel_cache.errors import (
    DamagedError,
    KernelCacheError,
    NewerFormatError,
    NotAKernelError,
    UntrustedError,
    describe,
    printable,
)
from kernel_cache.pack.files import OtherFiles
from kernel_cache.pack.names import FILES_SUFFIX, is_skipped_folder
from kernel_cache.pack.reader import verify_untouched
from kernel_cache.store.records import is_record
from kernel_cache.store.tree import Tree

if TYPE_CHECKING:
    from kernel_cache.store.signing import Trust


class Status(StrEnum):
    OK = "ok"
    DAMAGED = "damaged"
    NEWER = "newer"  # needs a later kcache, so it could not be checked
    UNTRUSTED = "untrusted"  # whole, but from elsewhere and signed by no trusted key
    SKIPPED = "skipped"  # JSON that is no kernel
    LITTER = "litter"  # any other file that belongs to no entry


@dataclass(frozen=True, slots=True)
class Verdict:
    """What a scan found. `name` is an entry's name, or for litter the file's relative path."""

    name: str
    status: Status
    reason: str | None = None
    size: int = 0
    # The binary of a pair whose JSON alone was renamed is not litter.
    borrowed_files: tuple[str, ...] = field(default=(), repr=False)

    @property
    def ok(self) -> bool:
        return self.status is Status.OK


@dataclass(slots=True)
class Listing:
    """The relative paths in a tree: JSON files without `.json`, dependency records, the other files that
    share no JSON's stem, and the folders that could not be listed."""

    names: list[str] = field(default_factory=list)
    records: list[str] = field(default_factory=list)
    strays: list[str] = field(default_factory=list)
    unlisted: list[Verdict] = field(default_factory=list)

    def whole(self) -> "Listing":
        """Itself, unless the top of the tree could not be listed."""
        if self.unlisted and self.unlisted[0].name == ".":
            raise KernelCacheError(str(self.unlisted[0].reason))
        return self

    def leftovers(self, verdicts: Iterable[Verdict]) -> list[Verdict]:
        """The verdicts on everything but the JSON files, given those on the JSON files."""
        borrowed = {path for verdict in verdicts for path in verdict.borrowed_files}
        litter = [Verdict(path, Status.LITTER) for path in self.strays if path not in borrowed]
        return self.unlisted + litter


def list_tree(
    root: str,
    is_left_out: Callable[[str], bool] | None = None,
    list_one: Callable[[str], tuple[list[str], list[str]]] | None = None,
) -> Listing:
    """List a tree without reading any file. Links to folders are not followed."""
    listing = Listing()
    pending = [""]
    while pending:
        prefix = pending.pop()
        try:
            files, folders = (list_one or list_folder)(os.path.join(root, prefix))
        except OSError as error:
            reason = describe(error, root)
            listing.unlisted.append(Verdict(prefix or ".", Status.DAMAGED, reason))
            continue
        stems = {name[:-5] for name in files if name.endswith(".json")}
        listing.names += (prefix + stem for stem in stems)
        for name in files:
            if name.rpartition(".")[0] not in stems and name not in ("CACHEDIR.TAG", "kcache.toml"):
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


def judge(tree: Tree, name: str, trust: "Trust | None" = None) -> Verdict | None:
    """Verify one JSON file and whatever it describes. None if it has gone since it was listed."""
    path = f"{tree.prefix}{name}.json"
    if trust is None and not isinstance(tree, OtherFiles) and (size := verify_untouched(path)) is not None:
        return Verdict(name, Status.OK, None, size)
    from kernel_cache.pack.careful import binary_names
    from kernel_cache.store.portable import check_info

    try:
        pack = tree.pack(name)
        if isinstance(tree, OtherFiles):
            check_info(pack)
        names = binary_names(pack.name, pack.json_info)
        if trust is not None:
            trust.check(name, pack)
    except UntrustedError as error:
        return Verdict(name, Status.UNTRUSTED, str(error))
    except NotAKernelError as error:
        return Verdict(name, Status.SKIPPED, str(error))
    except NewerFormatError as error:
        return Verdict(name, Status.NEWER, str(error))
    except DamagedError as error:
        return Verdict(name, Status.DAMAGED, str(error))
    except FileNotFoundError:
        if tree.is_link(path):
            return Verdict(name, Status.DAMAGED, printable(f"{path}: is a broken symbolic link"))
        return None
    except OSError as error:
        return Verdict(name, Status.DAMAGED, describe(error, path))
    folder = os.path.dirname(name)
    borrowed = tuple(os.path.join(folder, file) for file in names[1:])
    return Verdict(name, Status.OK, None, len(pack.binary) + sum(map(len, pack.files.values())), borrowed)


def scan(tree: Tree, trust: "Trust | None" = None) -> list[Verdict]:
    listing = tree.listing()
    verdicts = [verdict for name in listing.names if (verdict := judge(tree, name, trust))]
    return verdicts + listing.leftovers(verdicts)
