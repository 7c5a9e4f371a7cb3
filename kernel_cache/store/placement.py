"""Putting a pack under a name: looking again at what is there, and deciding who wins."""

import errno
import os
import time
from contextlib import suppress
from dataclasses import dataclass

from kernel_cache.errors import DamagedError, KernelCacheError, NotAKernelError
from kernel_cache.pack.files import MAX_BINARY_BYTES, read_file
from kernel_cache.pack.pack import KernelPack
from kernel_cache.pack.reader import read_pack
from kernel_cache.pack.request import read_info_bytes
from kernel_cache.store.directory import Directory, delete_files, stored_size
from kernel_cache.store.entry_files import entry_files, size_on_disk
from kernel_cache.store.key import KernelKey
from kernel_cache.store.sweep import drafts, is_record_of_orphan

_ATTEMPTS = 3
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

    @property
    def owns_name(self) -> bool:
        """Whether any good entry of this name will do, and any broken one may go."""
        return self.key is not None or self.build_ms is not None

    def sealed(self, path: str | None, *, in_place: bool = False) -> KernelPack:
        member = self.pack._member()
        if in_place or (self.build_ms is not None and not member):
            origin = "built"
        else:
            origin = member.get("origin", "imported") if self.pack.path is None else "imported"
        return self.pack._sealed(
            self.name.rpartition("/")[2],
            path,
            rename=not in_place,
            origin=origin,
            key=member.get("key") if self.key is None else self.key.digest,
            build_ms=member.get("build_ms") if self.build_ms is None else self.build_ms,
        )


@dataclass(frozen=True, slots=True)
class Placed:
    """The pack now under the name, and how the directory changed."""

    pack: KernelPack
    written: bool = False
    repaired: bool = False
    added_bytes: int = 0
    added_entries: int = 0


def place(directory: Directory, request: Request, max_size: float = float("inf")) -> Placed:
    """Store a pack unless a good entry has the name. The caller holds the entry's lock, if it can."""
    base = directory.base(request.name)
    for _ in range(_ATTEMPTS):
        present, broken = _look(directory, request)
        if present is not None:
            if _was_written_in_place(present, request):
                return _adopt(directory, request, base, max_size)
            if request.key is not None and present._member().get("key") != request.key.digest:
                broken = True
            elif _stands(present, request):
                return Placed(present)
        orphan = present is None and not broken and os.path.lexists(base + request.pack.suffix)
        if orphan:
            if _await_publisher(base, request.pack.suffix):
                continue
            _check_orphan_may_go(directory, request, base + request.pack.suffix)
        pack = request.sealed(base + ".json")
        info = _info_for(request, base)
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
        if request.key is not None or (directory.is_ours() and os.path.lexists(base + request.pack.suffix)):
            return None, True
        raise NameTakenError(f"{base}.json: is not a kernel's JSON, so it is not overwritten", False) from None
    except OSError as error:
        if error.errno == errno.EIO and request.owns_name:  # a bad sector stays bad
            return None, True
        raise


def _stands(present: KernelPack, request: Request) -> bool:
    """Whether a good entry stays and is the answer."""
    if request.replace:
        return False
    digest = present._member().get("key")
    is_same_key = digest and digest == request.pack._member().get("key") and present.name.endswith(digest[:32])
    if request.owns_name or is_same_key or present == request.pack:
        return True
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


def _info_for(request: Request, base: str) -> bytes | None:
    """The pack's own compile request, else the key's fields, unless `save_info` has written one."""
    info = read_info_bytes(request.pack.path)
    if request.key is None or (info is not None and not request.pack._member().get("key")):
        return info
    return None if os.path.lexists(base + ".info") else request.key._request()
