"""Finding an entry on this host: in memory if it was preloaded, then in the directory, then in each layer."""

from contextlib import suppress
from typing import TYPE_CHECKING

from kernel_cache.errors import DamagedError, KernelCacheError, NotAKernelError
from kernel_cache.pack.pack import KernelPack
from kernel_cache.store.outcomes import ABSENT, DIRECTORY, LAYER, MEMORY, Hit, Miss, reason_of
from kernel_cache.store.settings import Settings
from kernel_cache.store.trees.open import open_tree
from kernel_cache.store.trees.tree import NO_SUCH_FILE, Tree

if TYPE_CHECKING:
    from kernel_cache.store.rebuilt import Rebuilt


class Lookup:
    """Reads the tiers on this host. It takes no lock, counts nothing and writes nothing.

    With `rebuilt`, it passes over each entry that kcache stored and that this job has not built again.
    """

    def __init__(self, settings: Settings, rebuilt: "Rebuilt | None" = None) -> None:
        self._rebuilt = rebuilt
        self._tiers: list[tuple[str, Tree]] = []
        if not settings.disable:
            if settings.directory is not None:
                self._tiers.append((DIRECTORY, Tree(settings.directory)))
            self._tiers += [(LAYER, open_tree(layer, is_from_elsewhere=True)) for layer in settings.layers]
        self.trees = [tree for _, tree in self._tiers]
        self.trust = settings.trusted_keys
        self._preloaded: dict[str, KernelPack] = {}
        # What a loader rejected and we could not delete, as it is in a layer, a remote or a read-only directory.
        self._rejected: set[tuple[str, str]] = set()
        self._refused_binaries: set[str] = set()

    def find(self, name: str, digest: str | None) -> Hit | Miss:
        """Find the entry of this name. With a `digest`, it must have been built for that key."""
        if self._preloaded and (pack := self._recall(name, digest)):
            return Hit(MEMORY, name, pack)
        miss = ABSENT
        for tier, tree in self._tiers:
            try:
                if (pack := tree.find(name)) is None:
                    continue
                if digest is not None and pack.key_digest != digest:
                    # With no key at all, it is a pair that a compiler wrote in place and has yet to insert.
                    faults = (DamagedError(f"{pack.path}: was built for another key"),) if pack.key_digest else ()
                    miss = miss.then(Miss("other_key", faults))
                elif self._rebuilt is not None and pack.is_sealed and not self._rebuilt.has(name, pack):
                    miss = miss.then(Miss("recache"))
                elif (self._rejected or self.trust) and not self.is_usable(name, pack):
                    miss = miss.then(Miss("rejected"))
                else:
                    return Hit(tier, name, pack, miss.faults)
            except (OSError, KernelCacheError) as error:
                is_absent = isinstance(error, OSError) and error.errno in NO_SUCH_FILE
                if not is_absent and (digest is not None or not isinstance(error, NotAKernelError)):
                    miss = miss.then(Miss(reason_of(error), (error,)))
        return miss

    def refresh(self, name: str) -> None:
        """Make the next `find` see what other hosts have written. Only a miss pays for this."""
        for tree in self.trees:
            tree.refresh(name)

    def is_usable(self, name: str, pack: KernelPack) -> bool:
        """Return False if a loader has rejected the pack. Raise UntrustedError if it lacks a signature."""
        if self.trust is not None:
            self.trust.check(name, pack)
        return not self.is_rejected(pack)

    def close(self) -> None:
        self.forget()
        for tree in self.trees:
            tree.close()

    def preload(self, names: list[str] | None, max_bytes: float) -> int:
        if names is None:
            names = [name for tree in self.trees for name in tree.listing().names]
        self._preloaded = {}
        loaded = {}
        for name in dict.fromkeys(names):
            found = self.find(name, None)
            if isinstance(found, Hit) and found.pack.total_size <= max_bytes:
                max_bytes -= found.pack.total_size
                loaded[name] = found.pack
        self._preloaded = loaded
        return len(loaded)

    def forget(self, name: str | None = None) -> None:
        """Drop one preloaded entry, or all."""
        if name is None:
            self._preloaded = {}
        else:
            self._preloaded.pop(name, None)

    def reject(self, pack: KernelPack, *, may_come_back: bool) -> None:
        """Note that a loader refused the pack. If a copy of it `may_come_back`, that is no hit."""
        self._refused_binaries.add(pack.sha256)
        if may_come_back:
            self._rejected.add((pack.name, pack.sha256))

    def is_rejected(self, pack: KernelPack) -> bool:
        return (pack.name, pack.sha256) in self._rejected

    def is_binary_refused(self, sha256: str) -> bool:
        """Whether a loader has rejected this binary, under any name."""
        return sha256 in self._refused_binaries

    def accept(self, pack: KernelPack) -> None:
        self._rejected.discard((pack.name, pack.sha256))

    def _recall(self, name: str, digest: str | None) -> KernelPack | None:
        pack = self._preloaded.get(name)
        if pack is None or digest is not None:
            return pack if pack is not None and pack.key_digest == digest else None
        # A plain name says nothing of content, so see whether somebody has replaced the entry.
        with suppress(OSError, DamagedError):
            if pack.source.start(str(pack.path), len(pack.raw) + 1) == pack.raw:
                return pack
        return None
