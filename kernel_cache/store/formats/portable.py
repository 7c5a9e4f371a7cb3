"""An entry's files as they travel: in a bundle, in an image or to a remote."""

from collections.abc import Callable
from hashlib import sha256
from typing import TYPE_CHECKING

from kernel_cache.errors import DamagedError, KernelCacheError
from kernel_cache.pack.files import MAX_JSON_BYTES, OffDiskSource, absent, too_large
from kernel_cache.pack.member import Member
from kernel_cache.pack.names import FILES_SUFFIX
from kernel_cache.pack.pack import KernelPack, why_past_limit
from kernel_cache.store.formats.signatures import without_history

if TYPE_CHECKING:
    from kernel_cache.store.formats.signing import Signer

NamedFiles = list[tuple[str, bytes]]  # each file's relative path and bytes


def can_travel(name: str) -> bool:
    """Whether every ZIP tool and object store gives this path back unchanged."""
    return name.isprintable() and "\\" not in name


def portable_files(
    name: str, pack: KernelPack, signer: "Signer | None", *, is_timed: bool = True, fallback_info: bytes | None = None
) -> NamedFiles:
    """The JSON, the binary, then the rest. The JSON says that the entry is imported, wherever it lands."""
    info, stem = pack.read_info() or fallback_info, name.rpartition("/")[2]
    if info is not None and len(info) > MAX_JSON_BYTES:
        info = None  # a reader would refuse the entry for it, and nothing needs it in order to load
    fields = Member(origin="imported", info_sha256=None if info is None else sha256(info).hexdigest())
    if pack.member.get("info_sha256") != fields["info_sha256"]:
        fields["signed_by"] = None
    if not is_timed:
        fields["build_ms"] = None
    sealed = pack.sealed(stem, **fields)
    if not is_timed:
        sealed = without_history(sealed)
    if signer is not None:
        sealed = signer.signed(name, sealed)
    if reason := why_past_limit(sealed):
        raise KernelCacheError(reason)
    files = [(name + ".json", sealed.raw), (name + pack.suffix, pack.binary)]
    files += [(f"{name}{FILES_SUFFIX}/{label}", data) for label, data in sorted(pack.files.items())]
    if info is not None:
        files.append((name + ".info", info))
    if not all(can_travel(path) for path, _ in files):
        raise KernelCacheError(f"{name}: a name with a backslash or a character that cannot be printed cannot travel")
    return files


def check_info(pack: KernelPack) -> None:
    if pack.read_info() is None and pack.member.get("info_sha256") is not None:
        raise DamagedError(f"{pack.path}: its .info is missing, or does not match its sha256")


class FetchedFiles(OffDiskSource):
    """The files of one entry of a remote. `fetch` is asked once for each, and may refuse past `limit` bytes."""

    def __init__(self, fetch: Callable[[str, int], bytes | None]) -> None:
        super().__init__()
        self._fetch = fetch
        self._files: dict[str, bytes | None] = {}

    def read(self, path: str, limit: int) -> bytes:
        if path not in self._files:
            self._files[path] = self._fetch(path, limit)
        if (data := self._files[path]) is None:
            raise absent(path)
        if len(data) > limit:
            raise too_large(path, len(data), limit)
        return data
