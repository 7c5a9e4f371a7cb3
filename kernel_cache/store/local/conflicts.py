"""Putting a pack under a name: looking again at what is there, and deciding who wins."""

import errno
import os
import re
from contextlib import suppress
from enum import Enum, auto
from typing import TYPE_CHECKING

from kernel_cache.errors import DamagedError, KernelCacheError, NotAKernelError, UntrustedError
from kernel_cache.pack.files import MAX_JSON_BYTES, read_start
from kernel_cache.pack.fresh import is_surely_there, is_there, refresh_folder_of
from kernel_cache.pack.names import FILES_SUFFIX
from kernel_cache.pack.pack import KernelPack, read_pack
from kernel_cache.store.clock import attempts
from kernel_cache.store.formats.signatures import adds_signature
from kernel_cache.store.local.directory import Directory, delete_files, stored_size
from kernel_cache.store.local.entry_files import entry_files, guess_entry_files, size_on_disk
from kernel_cache.store.local.leftovers import discard_drafts, drafts, is_draft_of_orphan
from kernel_cache.store.local.ownership import first_in_the_way, is_stamped
from kernel_cache.store.put import NameTakenError, Put, Stored, TooLargeError

if TYPE_CHECKING:
    from kernel_cache.store.formats.signing import Trust

_ATTEMPTS = 3
# How long a binary with no JSON is taken for the first half of somebody's publishing.
_PUBLISHER_GRACE_SECONDS = 0.25


class _Occupant(Enum):
    """What has the name, if that is no good entry."""

    NOTHING = auto()
    BROKEN = auto()  # a damaged entry, or another key's
    ORPHAN = auto()  # a binary with no JSON


def place_new(directory: Directory, put: Put, max_size: float) -> Stored | None:
    """Store a keyed pack whose name is free, which needs no lock. Return None if anything is in the way.

    Writers of a plain name may have different suffixes, and then the first link would decide nothing.
    """
    if put.digest is None or os.access(directory.base(put.name) + ".json", os.F_OK, follow_symlinks=False):
        return None
    try:
        return _publish(directory, put, _Occupant.NOTHING, max_size)
    except (FileNotFoundError, TooLargeError):  # the first, if a sweep or a writer with the lock took us for dead
        return None


def place(directory: Directory, put: Put, max_size: float, trust: "Trust | None") -> Stored:
    """Store a pack unless a good entry has the name. The caller holds the entry's lock, if it can."""
    base = directory.base(put.name)
    for _ in range(_ATTEMPTS):
        occupant = _look(directory, put)
        if isinstance(occupant, KernelPack):
            if _was_written_in_place(occupant, put):
                return _adopt(directory, put, base, max_size)
            if put.digest not in (None, occupant.key_digest):
                occupant = _Occupant.BROKEN
            elif _stands(occupant, put, trust):
                return Stored(occupant)
        elif occupant is _Occupant.ORPHAN and _await_publisher(directory, base, put.pack.suffix):
            continue
        if put.digest is None and not put.replace:  # or the name holds a key's hash, or the caller asked for this
            is_damaged = occupant is _Occupant.BROKEN
            check_nothing_is_lost(directory, put.name, put.pack, _info_for(put, base), is_damaged=is_damaged)
        if occupant is _Occupant.ORPHAN:
            discard_drafts(directory, put.name)  # if its writer is only stopped, it must not finish
        if stored := _publish(directory, put, occupant, max_size):
            return stored
    raise KernelCacheError(f"{base}.json: other writers got in the way of storing it, {_ATTEMPTS} times")


def _publish(directory: Directory, put: Put, occupant: KernelPack | _Occupant, max_size: float) -> Stored | None:
    """Write the pack in place of the occupant. Return None if another writer was quicker."""
    base = directory.base(put.name)
    pack, info = put.sealed(base + ".json"), _info_for(put, base)
    # What `save_info` wrote becomes part of the entry now.
    saved_info = size_on_disk([base + ".info"]) if info is None and isinstance(occupant, _Occupant) else 0
    _check_size(put, stored_size(pack, info) + saved_info, max_size)
    change = directory.publish(put.name, pack, info, replace=occupant is not _Occupant.NOTHING)
    if change is None:
        return None
    if isinstance(occupant, KernelPack) and info is None and put.key is None and (put.pack.path or not occupant.member):
        delete_files(base, [base + ".info"])  # it describes the kernel that was replaced
    is_repair = occupant is _Occupant.BROKEN or occupant is _Occupant.ORPHAN
    return Stored(pack, True, is_repair, change[0] + saved_info, change[1])


def _look(directory: Directory, put: Put) -> KernelPack | _Occupant:
    refresh_folder_of(base := directory.base(put.name))
    try:
        return read_pack(base + ".json")
    except FileNotFoundError:
        return _Occupant.ORPHAN if os.path.lexists(base + put.pack.suffix) else _Occupant.NOTHING
    except DamagedError:
        return _Occupant.BROKEN
    except NotAKernelError:
        if put.digest is not None or (directory.is_ours() and is_stamped(base + put.pack.suffix)):
            return _Occupant.BROKEN
        raise NameTakenError(f"{base}.json: is not a kernel's JSON, so it is not overwritten", False) from None
    except OSError as error:
        if error.errno == errno.EIO and put.owns_name:  # a bad sector stays bad
            return _Occupant.BROKEN
        raise


def _stands(present: KernelPack, put: Put, trust: "Trust | None") -> bool:
    """Whether a good entry stays and is the answer."""
    if put.replace or (put.is_recached and present.is_sealed):
        return False
    try:
        if trust is not None:
            trust.check(put.name, present)
    except UntrustedError:
        return False
    if put.owns_name or present == put.pack:
        return not (present.is_imported and present == put.pack and adds_signature(put.pack, present))
    differing = "bytes" if present.sha256 != put.pack.sha256 else "metadata or files"
    raise NameTakenError(f"{present.path}: already holds a kernel with other {differing}", occupant=present)


def _was_written_in_place(present: KernelPack, put: Put) -> bool:
    """Whether the pack is the very pair that a compiler wrote under this name."""
    if present.member or put.pack.path is None or present != put.pack:
        return False
    with suppress(OSError):
        return os.path.samefile(str(present.path), put.pack.path)
    return False


def _adopt(directory: Directory, put: Put, base: str, max_size: float) -> Stored:
    pack = put.sealed(base + ".json", in_place=True)
    _check_size(put, stored_size(pack, None), max_size)
    if put.key is not None and not os.path.lexists(base + ".info"):
        directory.write_file(put.name + ".info", put.key.info_bytes())
    directory.write_file(put.name + ".json", pack.raw)
    return Stored(pack, True, False, len(pack.raw) + size_on_disk(entry_files(base).paths), 1)


def _check_size(put: Put, size: int, max_size: float) -> None:
    if size > max_size:
        raise TooLargeError(f"{put.name}: is {size:,} bytes, more than the cache's limit of {max_size:,.0f} (max_size)")


def _await_publisher(directory: Directory, base: str, suffix: str) -> bool:
    """Whether a lone binary was another writer's, whom our lock did not keep out."""
    for _ in attempts(directory.clock, _PUBLISHER_GRACE_SECONDS, longest_pause=0.002):
        try:
            if is_there(base + ".json"):
                return True
            if directory.now() - os.lstat(base + suffix).st_ctime > _PUBLISHER_GRACE_SECONDS:
                break
        except FileNotFoundError:
            return True
    return is_surely_there(base + ".json")


def check_nothing_is_lost(
    directory: Directory, name: str, pack: KernelPack, info: bytes | None, *, is_damaged: bool
) -> None:
    """Raise NameTakenError if storing the pack would overwrite a file that is no part of a kernel of this name.

    `is_damaged` says that a JSON of the name is there, and that a reader took it for a damaged kernel's.
    """
    base = directory.base(name)
    if is_damaged and not _is_known_to_be_a_kernel(directory, base):
        raise NameTakenError(f"{base}.json: is not known to be a kernel's JSON, so it is not overwritten")
    files = {f"{base}{FILES_SUFFIX}/{label}": data for label, data in pack.files.items()}
    files[base + pack.suffix] = pack.binary
    if info is not None:
        files[base + ".info"] = info
    # Listing the drafts takes time, so that is left until some file is in the way.
    if first_in_the_way(files, ()) and (path := first_in_the_way(files, _files_of_old_kernel(directory, name))):
        raise NameTakenError(f"{path}: is there already, with other bytes and no JSON that lists it")


def _is_known_to_be_a_kernel(directory: Directory, base: str) -> bool:
    """A reader takes almost any broken JSON beside a binary for damage. Overwriting both needs more evidence."""
    with suppress(OSError):  # which a bad sector gives
        start = read_start(base + ".json", MAX_JSON_BYTES).replace(b"\0", b"")
        if re.search(rb'"(kernelName|kernelList|binFileName|binFileSuffix|blockIdx\.x)"\s*:', start):
            return True
        if start.strip():
            return any(map(is_stamped, guess_entry_files(base, base + ".json").paths))
    # A power cut leaves a JSON empty, or full of zeros.
    return directory.is_ours() or any(map(is_stamped, guess_entry_files(base, base + ".json").paths))


def _files_of_old_kernel(directory: Directory, name: str) -> list[str]:
    """Return the files that the name's JSON lists, or else the JSON that a dead writer has left as a draft."""
    base = directory.base(name)
    left = [draft for other, draft in drafts(directory) if other == name and is_draft_of_orphan(directory, name, draft)]
    paths: list[str] = []
    for json_path in (*left, base + ".json"):  # in this order, since a live writer renames the one to the other
        with suppress(OSError, NotAKernelError):
            paths += entry_files(base, json_path).paths
    return paths


def _info_for(put: Put, base: str) -> bytes | None:
    """The pack's own compile request, else the key's fields, unless `save_info` has written one."""
    info = put.pack.read_info()
    if put.key is None or (info is not None and put.pack.key_digest in (None, put.key.digest)):
        return info
    return None if os.access(base + ".info", os.F_OK, follow_symlinks=False) else put.key.info_bytes()
