"""Finding an entry: in memory if it was preloaded, then in the directory, then in each layer."""

from contextlib import suppress
from errno import ENAMETOOLONG, ENOENT, ENOTDIR

from kernel_cache.errors import DamagedError, KernelCacheError, NewerFormatError, NotAKernelError
from kernel_cache.pack.files import read_start
from kernel_cache.pack.pack import KernelPack
from kernel_cache.pack.reader import read_pack
from kernel_cache.store.counters import TIER_DIRECTORY, TIER_LAYER, TIER_MEMORY
from kernel_cache.store.settings import Settings

ABSENT = "absent"
_NO_SUCH_FILE = (ENOENT, ENOTDIR, ENAMETOOLONG)


class Miss:
    """Why no tier had the entry: the first reason other than absence, and each fault that was met."""

    __slots__ = ("faults", "reason")

    def __init__(self) -> None:
        self.reason = ABSENT
        self.faults: list[Exception] = []

    def note(self, reason: str, fault: Exception | None = None) -> None:
        if self.reason == ABSENT:
            self.reason = reason
        if fault is not None:
            self.faults.append(fault)


class Lookup:
    def __init__(self, settings: Settings) -> None:
        own = [] if settings.directory is None else [(TIER_DIRECTORY, settings.directory + "/")]
        layers = [(TIER_LAYER, layer + "/") for layer in settings.layers]
        self._tiers = [] if settings.disable else own + layers
        self.roots = [root for _, root in self._tiers]
        self._preloaded: dict[str, KernelPack] = {}
        # What a loader rejected and we could not delete, as it is in a layer or a read-only directory.
        self._rejected: set[tuple[str | None, str]] = set()

    def find(self, name: str, digest: str | None) -> tuple[str, KernelPack | None, Miss | None]:
        """The tier and the pack, if there is one, and what went wrong on the way, if anything did."""
        if self._preloaded and (pack := self._recall(name, digest)):
            return TIER_MEMORY, pack, None
        miss = None
        for tier, root in self._tiers:
            try:
                pack = read_pack(f"{root}{name}.json")
            except (OSError, KernelCacheError) as error:
                if not isinstance(error, OSError) or error.errno not in _NO_SUCH_FILE:
                    miss = miss or Miss()
                    miss.note(*_classify(error, digest))
                continue
            if digest is not None and (found := pack._member().get("key")) != digest:
                miss = miss or Miss()
                # With no key at all, it is a pair that a compiler wrote in place and has yet to insert.
                miss.note("other_key", found and DamagedError(f"{pack.path}: was built for another key"))
            elif self._rejected and self.is_rejected(pack):
                miss = miss or Miss()
                miss.note("rejected")
            else:
                return tier, pack, miss
        return "", None, miss

    def preload(self, names: list[str] | None, max_bytes: int) -> int:
        from kernel_cache.store.scan import list_tree

        if names is None:
            names = [name for root in self.roots for name in list_tree(root).names]
        self._preloaded = {}
        loaded = {}
        for name in dict.fromkeys(names):
            _, pack, _ = self.find(name, None)
            if pack is not None:
                size = pack._size()
                if size <= max_bytes:
                    max_bytes -= size
                    loaded[name] = pack
        self._preloaded = loaded
        return len(loaded)

    def forget(self, name: str | None = None) -> None:
        """Drop one preloaded entry, or all."""
        if name is None:
            self._preloaded = {}
        else:
            self._preloaded.pop(name, None)

    def reject(self, pack: KernelPack) -> None:
        self._rejected.add((pack.path, pack.sha256))

    def is_rejected(self, pack: KernelPack) -> bool:
        return (pack.path, pack.sha256) in self._rejected

    def accept(self, pack: KernelPack) -> None:
        self._rejected.discard((pack.path, pack.sha256))

    def _recall(self, name: str, digest: str | None) -> KernelPack | None:
        pack = self._preloaded.get(name)
        if pack is None or digest is not None:
            return pack if pack is not None and pack._member().get("key") == digest else None
        # A plain name says nothing of content, so see whether somebody has replaced the entry.
        with suppress(OSError):
            if read_start(str(pack.path), len(pack._raw) + 1) == pack._raw:
                return pack
        return None


def _classify(error: Exception, digest: str | None) -> tuple[str, Exception | None]:
    if isinstance(error, OSError):
        return "unreadable", error
    if isinstance(error, NewerFormatError):
        return "newer_format", error
    if isinstance(error, NotAKernelError) and digest is None:
        return ABSENT, None
    return "damaged", error
