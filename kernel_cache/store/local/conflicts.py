"""Putting a pack under a name: looking again at what is there, and deciding who wins."""

import errno
import os
from contextlib import suppress
from enum import Enum, auto
from typing import TYPE_CHECKING

from kernel_cache.errors import DamagedError, KernelCacheError, NotAKernelError, UntrustedError
from kernel_cache.pack.files import MAX_BINARY_BYTES, read_file
from kernel_cache.pack.fresh import is_surely_there, is_there, refresh_folder_of
from kernel_cache.pack.info import info_path, read_info_bytes
from kernel_cache.pack.pack import KernelPack, read_pack
from kernel_cache.store.clock import attempts
from kernel_cache.store.formats.signatures import adds_signature
from kernel_cache.store.local.directory import Directory, delete_files, stored_size
from kernel_cache.store.local.entry_files import entry_files, size_on_disk
from kernel_cache.store.local.leftovers import discard_drafts, drafts, is_draft_of_orphan
from kernel_cache.store.put import NameTakenError, Placed, Put, TooLargeError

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


def place_new(directory: Directory, put: Put, max_size: float) -> Placed | None:
    """Store a keyed pack whose name is free, which needs no lock. Return None if anything is in the way.

    Writers of a plain name may have different suffixes, and then the first link would decide nothing.
    """
    if put.digest is None or os.access(directory.base(put.name) + ".json", os.F_OK, follow_symlinks=False):
        return None
    try:
        return _publish(directory, put, _Occupant.NOTHING, max_size)
    except (FileNotFoundError, TooLargeError):  # the first, if a sweep or a writer with the lock took us for dead
        return None


def place(directory: Directory, put: Put, max_size: float, trust: "Trust | None") -> Placed:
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
                return Placed(occupant)
        elif occupant is _Occupant.ORPHAN:
            if _await_publisher(directory, base, put.pack.suffix):
                continue
            _check_orphan_may_go(directory, put, base + put.pack.suffix)
            discard_drafts(directory, put.name)  # if its writer is only stopped, it must not finish
        if placed := _publish(directory, put, occupant, max_size):
            return placed
    raise KernelCacheError(f"{base}.json: other writers got in the way of storing it, {_ATTEMPTS} times")


def _publish(directory: Directory, put: Put, occupant: KernelPack | _Occupant, max_size: float) -> Placed | None:
    """Write the pack in place of the occupant. Return None if another writer was quicker."""
    base = directory.base(put.name)
    pack, info = put.sealed(base + ".json"), _info_for(put, base)
    if info is not None and occupant is _Occupant.NOTHING:
        _check_info_may_go(directory, put, base + ".json", info)
    # What `save_info` wrote becomes part of the entry now.
    saved_info = size_on_disk([base + ".info"]) if info is None and isinstance(occupant, _Occupant) else 0
    _check_size(put, stored_size(pack, info) + saved_info, max_size)
    change = directory.publish(put.name, pack, info, replace=occupant is not _Occupant.NOTHING)
    if change is None:
        return None
    if isinstance(occupant, KernelPack) and info is None and put.key is None and (put.pack.path or not occupant.member):
        delete_files(base, [base + ".info"])  # it describes the kernel that was replaced
    is_repair = occupant is _Occupant.BROKEN or occupant is _Occupant.ORPHAN
    return Placed(pack, True, is_repair, change[0] + saved_info, change[1])


def _look(directory: Directory, put: Put) -> KernelPack | _Occupant:
    refresh_folder_of(base := directory.base(put.name))
    try:
        return read_pack(base + ".json")
    except FileNotFoundError:
        return _Occupant.ORPHAN if os.path.lexists(base + put.pack.suffix) else _Occupant.NOTHING
    except DamagedError:
        return _Occupant.BROKEN
    except NotAKernelError:
        if put.digest is not None or (directory.is_ours() and os.path.lexists(base + put.pack.suffix)):
            return _Occupant.BROKEN
        raise NameTakenError(f"{base}.json: is not a kernel's JSON, so it is not overwritten", False) from None
    except OSError as error:
        if error.errno == errno.EIO and put.owns_name:  # a bad sector stays bad
            return _Occupant.BROKEN
        raise


def _stands(present: KernelPack, put: Put, trust: "Trust | None") -> bool:
    """Whether a good entry stays and is the answer."""
    if put.replace:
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


def _adopt(directory: Directory, put: Put, base: str, max_size: float) -> Placed:
    pack = put.sealed(base + ".json", in_place=True)
    _check_size(put, stored_size(pack, None), max_size)
    if put.key is not None and not os.path.lexists(base + ".info"):
        directory.write_file(put.name + ".info", put.key.info_bytes())
    directory.write_file(put.name + ".json", pack.raw)
    return Placed(pack, True, False, len(pack.raw) + size_on_disk(entry_files(base).paths), 1)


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


def _check_orphan_may_go(directory: Directory, put: Put, path: str) -> None:
    if put.owns_name or put.replace or directory.is_ours():
        return
    if any(name == put.name and is_draft_of_orphan(directory, name, draft) for name, draft in drafts(directory)):
        return
    with suppress(DamagedError):
        if read_file(path, MAX_BINARY_BYTES) == put.pack.binary:
            return
    raise NameTakenError(f"{path}: is there already, with other bytes and no JSON")


def _check_info_may_go(directory: Directory, put: Put, json_path: str, info: bytes) -> None:
    is_free = put.owns_name or put.replace or read_info_bytes(json_path) in (None, info)
    if not is_free and not directory.is_ours():
        raise NameTakenError(f"{info_path(json_path)}: is there already, with other bytes and no JSON")


def _info_for(put: Put, base: str) -> bytes | None:
    """The pack's own compile request, else the key's fields, unless `save_info` has written one."""
    info = put.pack.read_info()
    if put.key is None or (info is not None and put.pack.key_digest in (None, put.key.digest)):
        return info
    return None if os.access(base + ".info", os.F_OK, follow_symlinks=False) else put.key.info_bytes()
