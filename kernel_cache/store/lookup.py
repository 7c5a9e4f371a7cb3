"""Finding an entry: in memory if it was preloaded, then in the directory, then in each layer."""

from contextlib import suppress
from errno import ENAMETOOLONG, ENOENT, ENOTDIR

from kernel_cache.errors import DamagedError, KernelCacheError, NewerFormatError, NotAKernelError, UntrustedError
from kernel_cache.pack.pack import KernelPack
from kernel_cache.pack.seal import MEMBER
from kernel_cache.store.counters import TIER_DIRECTORY, TIER_LAYER, TIER_MEMORY
from kernel_cache.store.settings import Settings
from kernel_cache.store.tree import Tree, open_tree

ABSENT = "absent"
_NO_MEMBER: dict[str, str] = {}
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
        own = [] if settings.directory is None else [(TIER_DIRECTORY, Tree(settings.directory))]
        self._tiers = (
            []
            if settings.disable
            else own + [(TIER_LAYER, open_tree(layer, is_brought_in=True)) for layer in settings.layers]
        )
        self.trees = [tree for _, tree in self._tiers]
        self._trust = settings.trusted_keys
        self._preloaded: dict[str, KernelPack] = {}
        # What a loader rejected and we could not delete, as it is in a layer, a remote or a read-only directory.
        self._rejected: set[tuple[str, str]] = set()

    def find(self, name: str, digest: str | None) -> tuple[str, KernelPack | None, Miss | None]:
        """The tier and the pack, if there is one, and what went wrong on the way, if anything did."""
        if self._preloaded and (pack := self._recall(name, digest)):
            return TIER_MEMORY, pack, None
        miss = None
        for tier, tree in self._tiers:
            try:
                pack = tree.pack(name)
                if digest is not None and (found := pack._document.get(MEMBER, _NO_MEMBER).get("key")) != digest:
                    miss = miss or Miss()
                    # With no key at all, it is a pair that a compiler wrote in place and has yet to insert.
                    miss.note("other_key", found and DamagedError(f"{pack.path}: was built for another key"))
                elif (self._rejected or self._trust) and not self.is_usable(name, pack):
                    miss = miss or Miss()
                    miss.note("rejected")
                else:
                    return tier, pack, miss
            except (OSError, KernelCacheError) as error:
                is_absent = error.errno in _NO_SUCH_FILE if isinstance(error, OSError) else False
                if not is_absent and (digest is not None or not isinstance(error, NotAKernelError)):
                    miss = miss or Miss()
                    miss.note(reason_of(error), error)
        return "", None, miss

    def is_usable(self, name: str, pack: KernelPack) -> bool:
        """False if a loader has rejected it. An UntrustedError if it needs a signature that it lacks."""
        if self._trust is not None:
            self._trust.check(name, pack)
        return not self.is_rejected(pack)

    def close(self) -> None:
        self.forget()
        for tree in self.trees:
            tree.close()

    def preload(self, names: list[str] | None, max_bytes: int) -> int:
        if names is None:
            names = [name for tree in self.trees for name in tree.listing().names]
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
        self._rejected.add((pack.name, pack.sha256))

    def is_rejected(self, pack: KernelPack) -> bool:
        return (pack.name, pack.sha256) in self._rejected

    def accept(self, pack: KernelPack) -> None:
        self._rejected.discard((pack.name, pack.sha256))

    def _recall(self, name: str, digest: str | None) -> KernelPack | None:
        pack = self._preloaded.get(name)
        if pack is None or digest is not None:
            return pack if pack is not None and pack._member().get("key") == digest else None
        # A plain name says nothing of content, so see whether somebody has replaced the entry.
        with suppress(OSError, DamagedError):
            if pack._beside.start(str(pack.path), len(pack._raw) + 1) == pack._raw:
                return pack
        return None


def reason_of(error: Exception) -> str:
    reasons = {OSError: "unreadable", NewerFormatError: "newer_format", UntrustedError: "untrusted"}
    return next((reason for kind, reason in reasons.items() if isinstance(error, kind)), "damaged")
