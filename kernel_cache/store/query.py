"""What the tiers are asked for."""

from typing import TYPE_CHECKING

from kernel_cache.pack.names import check_name
from kernel_cache.store.key import KernelKey
from kernel_cache.store.lookup import Lookup
from kernel_cache.store.outcomes import ABSENT, Hit, Miss

if TYPE_CHECKING:
    from kernel_cache.store.explain import Explainer, Explanation
    from kernel_cache.store.formats.deps import Record
    from kernel_cache.store.remote_chain import RemoteChain


class Query:
    """Asks for the entry of a key or of a plain name. `source_builds.py` has the other kind of query.

    `name` is what is locked and leased.
    """

    key: KernelKey | None
    first_suffix = ".json"  # of the file that a look starts with
    # A dependency record that leads to the entry, and is saved wherever the entry is.
    record: "Record | None" = None
    # What a hit saves, where that is known to be less than the whole build with its watching and recording.
    compile_seconds: float | None = None

    def __init__(self, key: KernelKey | str) -> None:
        self.key, self.name = (key, key.name) if isinstance(key, KernelKey) else (None, check_name(key))

    @property
    def entry_name(self) -> str:
        """The name that a new build is stored under. For a source build, it is known only after the compile."""
        return self.name if self.key is None else self.key.name

    @property
    def runtime(self) -> str | None:
        return self.key.runtime if self.key else None

    @property
    def subject(self) -> str:
        """What a message calls the kernel."""
        return self.name

    def find_local(self, lookup: Lookup) -> Hit | Miss:
        return lookup.find(self.name, None if self.key is None else self.key.digest)

    def find_remote(self, lookup: Lookup, remote: "RemoteChain") -> Hit | Miss:
        return ABSENT if self.key is None else remote.fetch(self.name, self.key.digest)

    def explain(self, explainer: "Explainer") -> "Explanation | None":
        """Say how it differs from the nearest entry. A plain name has nothing to compare."""
        return None if self.key is None else explainer.compare(self.name, self.key.label, self.key.recorded_fields())
