"""RemoteChain: all of a cache's remotes, as one."""

from collections.abc import Iterable, Iterator

from kernel_cache.pack.pack import KernelPack
from kernel_cache.store.formats.deps import Record, Result
from kernel_cache.store.key import KernelKey
from kernel_cache.store.outcomes import ABSENT, Hit, Miss
from kernel_cache.store.remote_store import RemoteStore
from kernel_cache.store.remotes.lease import Lease


class RemoteChain:
    """Asks the remotes in order, and uploads to each that takes uploads. One that fails holds up no other."""

    def __init__(self, stores: Iterable[RemoteStore]) -> None:
        self.stores = list(stores)

    def fetch(self, name: str, digest: str) -> Hit | Miss:
        miss = ABSENT
        for store in self.stores:
            if isinstance(found := store.fetch(name, digest), Hit):
                return found
            miss = miss.then(found)
        return miss

    def fetch_results(self, base: KernelKey) -> Iterator[Result]:
        """A later remote is asked only if no result of an earlier one will do."""
        for store in self.stores:
            yield from store.fetch_results(base)

    def upload(self, key: KernelKey, pack: KernelPack, *, replace: bool) -> None:
        for store in self.stores:
            store.upload(key, pack, replace=replace)

    def upload_results(self, record: Record, *, replace: bool) -> None:
        for store in self.stores:
            store.upload_results(record, replace=replace)

    def lease(self, name: str) -> Lease | None:
        """Only the first remote that lends leases is asked for one, since hosts that took two could deadlock."""
        return next(filter(None, (store.lease(name) for store in self.stores)), None)

    def close(self) -> None:
        for store in self.stores:
            store.connection.close()
            store.connection_for_commands.close()
