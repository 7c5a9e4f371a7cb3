"""Putting a pack under a name: looking again at what is there, and deciding who wins."""

import errno
import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from kernel_cache.errors import DamagedError, KernelCacheError, NotAKernelError
from kernel_cache.pack.files import MAX_BINARY_BYTES, read_file
from kernel_cache.pack.pack import KernelPack
from kernel_cache.pack.reader import read_pack
from kernel_cache.pack.request import info_of, info_path, read_info_bytes
from kernel_cache.pack.seal import is_untouched
from kernel_cache.store.directory import Directory, delete_files, stored_size
from kernel_cache.store.entry_files import entry_files, size_on_disk
from kernel_cache.store.key import KernelKey
from kernel_cache.store.portable import adds_signature
from kernel_cache.store.sweep import discard_drafts, drafts, is_record_of_orphan

_ATTEMPTS = 3
_DIGEST = re.compile("[0-9a-f]{64}")
# How long a binary with no JSON is taken for the first half of somebody's publishing.
_PUBLISHER_GRACE_SECONDS = 0.25


class NameTakenError(KernelCacheError):
    """Something else is stored under a plain name."""

    def __init__(self, message: str, replaceable: bool = True) -> None:
        super().__init__(message)
        self.replaceable = replaceable


class TooLargeError(KernelCacheError):
    """An entry is larger than the whole cache may be."""


@dataclass(frozen=True, slots=True)
class Request:
    """A pack to store. `build_ms` is set when the cache itself asked for the build."""

    name: str
    key: KernelKey | None
    pack: KernelPack
    replace: bool = False
    build_ms: int | None = None
    # Whether an entry that has the name may be the answer.
    is_trusted: Callable[[KernelPack], bool] = bool

    @property
    def is_keyed(self) -> bool:
        return self.key is not None or key_of(self.name, self.pack) is not None

    @property
    def owns_name(self) -> bool:
        """Whether any good entry of this name will do, and any broken one may go."""
        return self.is_keyed or self.build_ms is not None

    def sealed(self, path: str | None, *, in_place: bool = False) -> KernelPack:
        pack, member, stem = self.pack, self.pack._member(), self.name.rpartition("/")[2]
        fields: dict[str, object] = {} if self.build_ms is None else {"build_ms": self.build_ms}
        if pack._is_imported():
            fields["origin"] = "imported"
        else:
            fields["origin"] = "built" if in_place or self.build_ms is not None or pack.path is None else "added"
        if self.key is not None and self.key.digest != member.get("key"):
            fields |= {"key": self.key.digest, "signed_by": None, "info_sha256": None}
        is_unchanged = pack._document.get("binFileName", stem) == stem and fields.items() <= member.items()
        if is_unchanged and is_untouched(pack._raw):
            return KernelPack(stem, path, pack._raw, pack._document, pack.binary, pack.sha256, pack.suffix, pack.files)
        return pack._sealed(stem, path, rename=not in_place, **fields)


@dataclass(frozen=True, slots=True)
class Placed:
    """The pack now under the name, and how the directory changed."""

    pack: KernelPack
    written: bool = False
    repaired: bool = False
    added_bytes: int = 0
    added_entries: int = 0


def key_of(name: str, pack: KernelPack) -> str | None:
    """The digest of the key that the pack was built for, if `name` is that key's."""
    digest = pack._member().get("key")
    return (
        digest if isinstance(digest, str) and _DIGEST.fullmatch(digest) and name.endswith("_" + digest[:32]) else None
    )


def place_new(directory: Directory, request: Request, max_size: float) -> Placed | None:
    """Store a keyed pack whose name is free, which needs no lock. None if anything is in the way.

    Writers of a plain name may have different suffixes, and then the first link would decide nothing.
    """
    base = directory.base(request.name)
    if not request.is_keyed or os.access(base + ".json", os.F_OK, follow_symlinks=False):
        return None
    pack, info = request.sealed(base + ".json"), _info_for(request, base)
    saved_info = size_on_disk([base + ".info"]) if info is None else 0
    if stored_size(pack, info) + saved_info > max_size:
        return None
    try:
        change = directory.publish(request.name, pack, info, replace=False)
    except FileNotFoundError:  # a sweep, or a writer with the lock, took us for dead
        return None
    return change and Placed(pack, True, False, change[0] + saved_info, change[1])


def place(directory: Directory, request: Request, max_size: float = float("inf")) -> Placed:
    """Store a pack unless a good entry has the name. The caller holds the entry's lock, if it can."""
    base = directory.base(request.name)
    for _ in range(_ATTEMPTS):
        present, broken = _look(directory, request)
        if present is not None:
            if _was_written_in_place(present, request):
                return _adopt(directory, request, base, max_size)
            digest = key_of(request.name, request.pack) if request.key is None else request.key.digest
            if digest is not None and present._member().get("key") != digest:
                broken = True
            elif _stands(present, request):
                return Placed(present)
        orphan = present is None and not broken and os.path.lexists(base + request.pack.suffix)
        if orphan:
            if _await_publisher(base, request.pack.suffix):
                continue
            _check_orphan_may_go(directory, request, base + request.pack.suffix)
            discard_drafts(directory, request.name)  # if its writer is only stopped, it must not finish
        pack = request.sealed(base + ".json")
        info = _info_for(request, base)
        if info is not None and not (present or broken or orphan):
            _check_info_may_go(directory, request, base + ".json", info)
        # What `save_info` wrote becomes part of the entry now.
        saved_info = size_on_disk([base + ".info"]) if info is None and present is None else 0
        _check_size(request, stored_size(pack, info) + saved_info, max_size)
        change = directory.publish(request.name, pack, info, replace=bool(present or broken or orphan))
        if change is not None:
            if present and info is None and request.key is None and (request.pack.path or not present._member()):
                delete_files(base, [base + ".info"])  # it describes the kernel that was replaced
            return Placed(pack, True, broken or orphan, change[0] + saved_info, change[1])
    return Placed(request.sealed(None))


def _look(directory: Directory, request: Request) -> tuple[KernelPack | None, bool]:
    """The good entry of the name, if any, and whether a broken one is there."""
    base = directory.base(request.name)
    try:
        return read_pack(base + ".json"), False
    except FileNotFoundError:
        return None, False
    except DamagedError:
        return None, True
    except NotAKernelError:
        if request.is_keyed or (directory.is_ours() and os.path.lexists(base + request.pack.suffix)):
            return None, True
        raise NameTakenError(f"{base}.json: is not a kernel's JSON, so it is not overwritten", False) from None
    except OSError as error:
        if error.errno == errno.EIO and request.owns_name:  # a bad sector stays bad
            return None, True
        raise


def _stands(present: KernelPack, request: Request) -> bool:
    """Whether a good entry stays and is the answer."""
    if request.replace or not request.is_trusted(present):
        return False
    if request.owns_name or present == request.pack:
        return not (present._is_imported() and present == request.pack and adds_signature(request.pack, present))
    differing = "bytes" if present.sha256 != request.pack.sha256 else "metadata or files"
    raise NameTakenError(f"{present.path}: already holds a kernel with other {differing}")


def _was_written_in_place(present: KernelPack, request: Request) -> bool:
    """Whether the pack is the very pair that a compiler wrote under this name."""
    if present._member() or request.pack.path is None or present != request.pack:
        return False
    with suppress(OSError):
        return os.path.samefile(str(present.path), request.pack.path)
    return False


def _adopt(directory: Directory, request: Request, base: str, max_size: float) -> Placed:
    pack = request.sealed(base + ".json", in_place=True)
    _check_size(request, stored_size(pack, None), max_size)
    if request.key is not None and not os.path.lexists(base + ".info"):
        directory.write_file(request.name + ".info", request.key._request())
    directory.write_file(request.name + ".json", pack._raw)
    return Placed(pack, True, False, len(pack._raw) + size_on_disk(entry_files(base).paths), 1)


def _check_size(request: Request, size: int, max_size: float) -> None:
    if size > max_size:
        raise TooLargeError(
            f"{request.name}: is {size:,} bytes, more than the cache's limit of {max_size:,.0f} (max_size)"
        )


def _await_publisher(base: str, suffix: str) -> bool:
    """Whether a lone binary was another writer's, whom our lock did not keep out."""
    deadline = time.monotonic() + _PUBLISHER_GRACE_SECONDS
    while not os.path.lexists(base + ".json"):
        try:
            age = time.time() - os.lstat(base + suffix).st_ctime
        except FileNotFoundError:
            break
        if age > _PUBLISHER_GRACE_SECONDS or time.monotonic() > deadline:
            return False
        time.sleep(0.002)
    return True


def _check_orphan_may_go(directory: Directory, request: Request, path: str) -> None:
    if request.owns_name or request.replace or directory.is_ours():
        return
    if any(name == request.name and is_record_of_orphan(directory, name, draft) for name, draft in drafts(directory)):
        return
    with suppress(DamagedError):
        if read_file(path, MAX_BINARY_BYTES) == request.pack.binary:
            return
    raise NameTakenError(f"{path}: is there already, with other bytes and no JSON")


def _check_info_may_go(directory: Directory, request: Request, json_path: str, info: bytes) -> None:
    is_free = request.owns_name or request.replace or read_info_bytes(json_path) in (None, info)
    if not is_free and not directory.is_ours():
        raise NameTakenError(f"{info_path(json_path)}: is there already, with other bytes and no JSON")


def _info_for(request: Request, base: str) -> bytes | None:
    """The pack's own compile request, else the key's fields, unless `save_info` has written one."""
    info = info_of(request.pack)
    if request.key is None or (info is not None and request.pack._member().get("key") in (None, request.key.digest)):
        return info
    return None if os.access(base + ".info", os.F_OK, follow_symlinks=False) else request.key._request()
