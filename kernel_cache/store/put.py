"""A request to store a pack, and what can come of it."""

import os
import sys
from typing import NamedTuple

from kernel_cache.errors import KernelCacheError, printable
from kernel_cache.pack.member import Member
from kernel_cache.pack.pack import KernelPack
from kernel_cache.store.key import KernelKey, is_digest
from kernel_cache.units import format_moment


class NameTakenError(KernelCacheError):
    """Something else is stored under a plain name. If that is a good kernel, it is the `occupant`."""

    def __init__(self, message: str, replaceable: bool = True, occupant: KernelPack | None = None) -> None:
        super().__init__(message)
        self.occupant = occupant
        self.replaceable = replaceable


class TooLargeError(KernelCacheError):
    """An entry is larger than the whole cache may be, or than any entry may be."""


class Put(NamedTuple):
    """A pack to store under a name."""

    name: str
    key: KernelKey | None
    pack: KernelPack
    replace: bool = False
    build_ms: int | None = None  # set when the cache itself asked for the build
    is_reserved: bool = False  # the caller has waited for the entry's lock already
    built_at: float | None = None  # recorded with this host's name and the key's runtime, if it is built here
    is_recached: bool = False  # it takes the place of an entry that kcache wrote, though not of a foreign one

    @property
    def digest(self) -> str | None:
        """The digest of the key that the entry will have, if any."""
        return key_of(self.name, self.pack) if self.key is None else self.key.digest

    @property
    def owns_name(self) -> bool:
        """Whether any good entry of this name will do."""
        return self.digest is not None or self.build_ms is not None

    def sealed(self, path: str | None, *, in_place: bool = False) -> KernelPack:
        """Return the pack as it is stored. `in_place` says that a compiler wrote it at that path."""
        fields = Member() if self.build_ms is None else Member(build_ms=self.build_ms)
        if self.pack.is_imported:
            fields["origin"] = "imported"
        else:
            fields["origin"] = "built" if in_place or self.build_ms is not None or self.pack.path is None else "added"
        if fields["origin"] == "built" and self.built_at is not None:
            fields |= self._history(self.built_at)
        if self.key is not None and self.key.digest != self.pack.key_digest:
            fields |= Member(key=self.key.digest, signed_by=None, info_sha256=None)
        return self.pack.sealed(self.name.rpartition("/")[2], path, rename=not in_place, **fields)

    def _history(self, built_at: float) -> Member:
        history = Member(built={"at": format_moment(built_at), "host": printable(os.uname().nodename)})
        if self.key is not None and (name := self.key.runtime):
            version = getattr(sys.modules.get(name) or sys.modules.get(name.replace("_", ".")), "__version__", None)
            history["runtime"] = {"name": name} | ({"version": str(version)} if version else {})
        return history


class Stored(NamedTuple):
    """The pack that is now under the name, and how the directory changed."""

    pack: KernelPack
    written: bool = False
    repaired: bool = False
    added_bytes: int = 0
    added_entries: int = 0


def key_of(name: str, pack: KernelPack) -> str | None:
    """Return the digest of the key that the pack was built for, if `name` is that key's."""
    digest = pack.key_digest
    return digest if is_digest(digest) and name.endswith(f"_{digest:.32}") else None
