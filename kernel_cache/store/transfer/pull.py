"""`pull`: many entries at once, with several calls to a remote in flight."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial

from kernel_cache.errors import KernelCacheError, RemoteError
from kernel_cache.pack.names import check_name
from kernel_cache.pack.pack import KernelPack
from kernel_cache.store.catalog.choice import Choice
from kernel_cache.store.catalog.remote_catalog import RemoteCatalog
from kernel_cache.store.remotes.connection import Connection
from kernel_cache.store.remotes.entries import fetch_entries
from kernel_cache.store.remotes.remote import ListableRemote
from kernel_cache.store.transfer.importer import Importer
from kernel_cache.store.transfer.result import Progress, shown


def pull(connections: Sequence[Connection], importer: Importer, choice: Choice, progress: Progress | None) -> None:
    """Of several remotes that have a name, the first counts. One that cannot be listed is asked for whole names."""
    places = [RemoteCatalog(each) for each in connections if issubclass(each.kind, ListableRemote)]
    if not places and (choice.patterns is None or choice.is_filtered):
        url = connections[0].url
        raise RemoteError(f"{url}: this remote, like a static host, cannot be listed, so name each entry in full")
    unmatched: dict[str, str] | None = None if len(places) == len(connections) else {}
    chosen = dict(zip(places, choice.among(places, unmatched), strict=True))
    importer.result.unknown_operator = choice.unknown_operator()
    done: set[str] = set()
    for connection in connections:
        if place := next((place for place in places if place.connection is connection), None):
            names, problems = chosen[place]
            importer.result.problems |= problems
            wanted = [name for name in names if name not in done]
            # A dry run reports the sizes. A real one learns of the pieces as it goes, so it reads no outlines first.
            sizes = place.sizes(wanted) if importer.dry_run else {name: place.object_size(name) for name in wanted}
            done |= _pull_from(connection, importer, sizes, progress)
            _pull_records(place, importer, names)
        elif not choice.is_filtered:
            sizes = {check_name(name): 0 for name in choice.patterns or () if name not in done}
            done |= _pull_from(connection, importer, sizes, progress)
    for name in (unmatched or {}).keys() - done:
        importer.result.problems[name] = f"{connections[-1].url}/{name}: there is no such entry"


def _pull_from(
    connection: Connection, importer: Importer, sizes: Mapping[str, int], progress: Progress | None
) -> set[str]:
    """Return the names that were here already, or that the remote had."""
    done = set(filter(importer.has_keyed, sizes))
    importer.result.present += len(done)
    wanted = [(name, size) for name, size in sizes.items() if name not in done]
    if importer.dry_run:
        for name, size in wanted:
            importer.pretend_to_add(name, size)
        return set(sizes)
    for name, found in shown(fetch_entries(connection, wanted, importer.find_binary), len(wanted), progress):
        if found is not None:
            importer.add(name, partial(_unless_error, found))
            done.add(name)
    return done


def _pull_records(place: RemoteCatalog, importer: Importer, names: Collection[str]) -> None:
    for record in () if importer.dry_run else place.records(names):
        with suppress(KernelCacheError):
            importer.add_record(record)


def _unless_error(found: KernelPack | KernelCacheError) -> KernelPack:
    if isinstance(found, KernelCacheError):
        raise found
    return found
