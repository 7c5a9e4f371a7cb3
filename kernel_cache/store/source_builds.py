"""Asking for a build whose key is known only once the compiler has said what it read.

A base key names a dependency record. Each result in the record lists the files that one build read, and the key of
its entry. The first result whose files are unchanged, and whose entry is good, is the hit.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

from kernel_cache.pack.names import RECORD_SUFFIX
from kernel_cache.pack.pack import KernelPack
from kernel_cache.store.formats.deps import Groups, Record, Result, entry_name
from kernel_cache.store.key import KernelKey
from kernel_cache.store.lookup import Lookup
from kernel_cache.store.outcomes import ABSENT, Hit, Miss
from kernel_cache.store.query import Query

if TYPE_CHECKING:
    from kernel_cache.store.explain import Explainer, Explanation
    from kernel_cache.store.remote_chain import RemoteChain


class SourceQuery(Query):
    """Asks for a build under `base` whose dependencies still hold.

    `holds` checks a result's files. `key_of` works out the key of a pack that was built from those files.
    `explain` says why none holds.
    """

    first_suffix = RECORD_SUFFIX

    def __init__(
        self,
        base: KernelKey,
        holds: Callable[[Groups], bool],
        key_of: Callable[[KernelPack, Groups], KernelKey],
        explain: "Callable[[Explainer], Explanation]",
    ) -> None:
        super().__init__(base)
        self.groups: Groups = {}  # the dependencies of the entry that was found or built
        self._base = base
        self._holds = holds
        self._key_of = key_of
        self._explain = explain

    @property
    def subject(self) -> str:
        return self._base.label

    def find_local(self, lookup: Lookup) -> Hit | Miss:
        return self._first_hit(lookup, local_results(lookup, self._base), lookup.find)

    def find_remote(self, lookup: Lookup, remote: "RemoteChain") -> Hit | Miss:
        def find(name: str, digest: str) -> Hit | Miss:
            found = lookup.find(name, digest)  # only the record may be missing here
            return found if isinstance(found, Hit) else remote.fetch(name, digest)

        return self._first_hit(lookup, remote.fetch_results(self._base), find)

    def explain(self, explainer: "Explainer") -> "Explanation":
        return self._explain(explainer)

    def set_built(self, base: KernelKey, key: KernelKey, groups: Groups) -> None:
        """Say what a new build read, before it is stored. Its `base` is a new one if its source changed meanwhile."""
        self._base, self.key = base, key
        self._choose(Result(key.digest, groups))

    def _first_hit(
        self, lookup: Lookup, results: Iterable[Result], find: Callable[[str, str], Hit | Miss]
    ) -> Hit | Miss:
        miss = ABSENT
        for result in results:
            if not self._holds(result.groups):
                continue
            found = find(entry_name(self._base.name, result.digest), result.digest)
            if isinstance(found, Miss):
                miss = miss.then(found)
            # No signature covers a record, so with trusted keys each result is checked against its signed entry.
            elif lookup.trust is None or self._key_of(found.pack, result.groups).digest == result.digest:
                self._choose(result)
                return Hit(found.tier, found.name, found.pack, miss.faults + found.faults)
        return miss

    def _choose(self, result: Result) -> None:
        self.groups = result.groups
        self.record = Record(self._base.name + RECORD_SUFFIX, self._base.digest, [result])


def local_results(lookup: Lookup, base: KernelKey) -> Iterator[Result]:
    """Yield the results that this host has recorded under a base key: tier by tier, and in each the newest first."""
    for tree in lookup.trees:
        record = tree.read_record(base.name + RECORD_SUFFIX)
        if record.base == base.digest:
            yield from (record if lookup.trust is None else record.well_formed()).results
