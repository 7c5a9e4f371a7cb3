"""The remotes as a command uses them. Here a remote that fails is an error, and not a miss."""

from kernel_cache.errors import ArgumentError
from kernel_cache.store.remotes.connection import Connection
from kernel_cache.store.remotes.remote import Remote, WritableRemote
from kernel_cache.store.tiers import Tiers


def connect(tiers: Tiers, ability: type = Remote, doing: str = "read") -> list[Connection]:
    """Return the remotes that have this ability and may use it. If there is none, say why the first does not."""
    if not tiers.settings.remote:
        raise ArgumentError("there is no remote; set KCACHE_REMOTE to a URL such as redis://host or s3://bucket")
    connections = [store.connection_for_commands for store in tiers.remote.stores]
    refusals = {each: each.why_not(ability) for each in connections}
    if tiers.settings.remote_readonly and issubclass(ability, WritableRemote):
        refusals = {each: reason or "remote_readonly is set" for each, reason in refusals.items()}
    if all(refusals.values()):
        raise ArgumentError(f"{connections[0].url}: is not {doing}, as {refusals[connections[0]]}")
    return [each for each in connections if not refusals[each]]
