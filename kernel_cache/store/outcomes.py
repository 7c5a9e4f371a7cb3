"""What a look in a tier comes to: a Hit or a Miss."""

from typing import NamedTuple

from kernel_cache.errors import NewerFormatError, UntrustedError
from kernel_cache.pack.pack import KernelPack

MEMORY, DIRECTORY, LAYER, REMOTE = TIERS = ("memory", "directory", "layer", "remote")
_REASONS = {OSError: "unreadable", NewerFormatError: "newer_format", UntrustedError: "untrusted"}


class Hit:
    """A verified entry, with the tier that had it and the faults that were met on the way there."""

    __slots__ = ("faults", "name", "pack", "tier")

    def __init__(self, tier: str, name: str, pack: KernelPack, faults: tuple[Exception, ...] = ()) -> None:
        self.tier, self.name, self.pack, self.faults = tier, name, pack, faults


class Miss(NamedTuple):
    """Why there is no entry: the first reason other than absence, and the faults that are still to be reported."""

    reason: str
    faults: tuple[Exception, ...] = ()

    def then(self, later: "Miss") -> "Miss":
        """Combine this miss with one in a later tier."""
        return Miss(later.reason if self.reason == ABSENT.reason else self.reason, self.faults + later.faults)


ABSENT = Miss("absent")


def reason_of(error: Exception) -> str:
    return next((reason for kind, reason in _REASONS.items() if isinstance(error, kind)), "damaged")
