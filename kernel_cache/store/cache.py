"""KernelCache: the cache as a program sees it. It checks arguments, and leaves the work to `tiers.py`.

A plain name such as `add` may be the name of the user's files too. If `add.o` is there and kcache did not write it, it
stays: `get_or_build` and `reserve` return the build uncached, with a warning, and `insert` raises an error unless it is
given `replace`. A test can pass a `clock`: any object with the `time`, `monotonic` and `sleep` of the `time` module.
"""

# Upkeep, transfers and enums are imported by the methods that need them, so that a process that only hits loads none.
# ruff: noqa: PLC0415

from __future__ import annotations

import json
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from typing import TYPE_CHECKING, Any, Unpack

from kernel_cache.closing import Closing
from kernel_cache.errors import ArgumentError, KernelCacheError, explain_os_error
from kernel_cache.log import LOG_VARIABLE, logger
from kernel_cache.pack.names import check_new_name
from kernel_cache.pack.pack import KernelPack
from kernel_cache.store.clock import Clock
from kernel_cache.store.key import KernelKey
from kernel_cache.store.put import NameTakenError
from kernel_cache.store.query import Query
from kernel_cache.store.reservation import Reservation, checked_pack
from kernel_cache.store.settings import NO_HOME, PARSERS, Settings
from kernel_cache.store.tiers import Tiers
from kernel_cache.store.trees.open import is_image, open_tree
from kernel_cache.units import parse_bound, parse_size

if TYPE_CHECKING:
    from datetime import datetime

    from kernel_cache.pack.enums import Processor
    from kernel_cache.store.catalog.choice import Choice, Filters
    from kernel_cache.store.explain import Explanation
    from kernel_cache.store.local.prune import Pruned
    from kernel_cache.store.transfer.result import Progress, Transfer


class KernelCache(Closing):
    """A `kernel_meta` directory used as a cache by any number of threads, processes and machines.

    A key is a KernelKey or a plain entry name. An argument left as None comes from the environment
    (`KCACHE_MAX_SIZE` and so on), else from the directory's `kcache.toml`. Trouble in the cache is a miss
    and one warning, unless `strict` is set.
    """

    _is_for_one_command = False  # see `command_cache.py`

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        max_size: int | str | None = None,
        max_entries: int | None = None,
        layers: Iterable[str | os.PathLike[str]] | None = None,
        remote: str | Sequence[str] | None = None,
        remote_readonly: bool | None = None,
        remote_timeout: float | str | None = None,
        job: str | None = None,
        signing_key: str | os.PathLike[str] | None = None,
        trusted_keys: Iterable[str | os.PathLike[str]] | str | None = None,
        lock_timeout: float | str | None = None,
        readonly: bool | None = None,
        no_compile: bool | None = None,
        recache: bool | None = None,
        disable: bool | None = None,
        strict: bool | None = None,
        clock: Clock = time,
    ) -> None:
        arguments = locals()  # each setting has an argument of its name
        settings = Settings(path, {name: arguments[name] for name in PARSERS})
        settings.is_for_one_command = self._is_for_one_command
        if LOG_VARIABLE in os.environ:
            logger()  # so that its level holds from the first lookup
        self.tiers = Tiers(settings, clock)
        if settings.disable:
            return
        if settings.directory is None:
            self.tiers.trouble.report(KernelCacheError(NO_HOME), "nothing is cached")
        elif settings.file_error is not None:
            self.tiers.trouble.report(settings.file_error, "going on without that, and without the default limit")
        if settings.recache and settings.readonly:
            self.tiers.trouble.warn_once("recache", "recache builds everything, but replaces nothing under readonly")

    @property
    def path(self) -> str | None:
        """The directory; None if none was given and the user has no home."""
        return self.tiers.settings.directory

    def search(self, key: KernelKey | str, processor: Processor | str | None = None) -> KernelPack | None:
        """Return the verified pack, or None. With `processor`, a kernel for another one is a miss."""
        if processor is None:
            return self.tiers.search(Query(key))
        from kernel_cache.pack.enums import Processor

        return self.tiers.search(Query(key), Processor.parse(processor))

    def get_or_build(self, key: KernelKey | str, build: Callable[[], KernelPack]) -> KernelPack:
        """Return the cached pack, else the one that `build` returns. Of all who ask at once, one builds."""
        if (pack := self.tiers.find(query := Query(key))) is not None:
            return pack
        with self.tiers.reserve_missing(query) as reservation:
            return reservation.pack or reservation.store(build())

    def reserve(self, key: KernelKey | str, *, replace: bool = False) -> Reservation:
        """Wait for whoever is building this key. Return their pack, or else the right to build it.

        With `replace`, nothing that is cached will do, and the new build takes its place.
        """
        return self.tiers.reserve(Query(key), replace=replace)

    def insert(self, key: KernelKey | str, pack: KernelPack | None = None, *, replace: bool = False) -> KernelPack:
        """Store `pack` and return the pack that won, which is the one already there unless `replace` is set.

        A different kernel under a plain name is an error without `replace`. With no `pack`, take in the
        pair that a compiler wrote into the directory under the key's name.
        """
        query = Query(key)
        name = check_new_name(query.name)
        if pack is None:
            self.tiers.lookup.refresh(name)
            pack = KernelPack.load(self.tiers.local.directory.base(name) + ".json")
            if query.key is not None and pack.key_digest not in (None, query.key.digest):
                raise KernelCacheError(f"{pack.path}: was built for another key")
        try:
            stored = self.tiers.store(query, pack, replace=replace)
        except NameTakenError as error:
            hint = "; pass replace=True to replace it" if error.replaceable else ""
            raise ArgumentError(f"{error}{hint}") from None
        self.tiers.evict(name, may_wait=True)
        return stored

    def invalidate(self, key: KernelKey | str, pack: KernelPack) -> bool:
        """Drop an entry that a loader rejected, unless it has been replaced. Returns whether it was deleted."""
        tiers, name = self.tiers, Query(key).name
        tiers.lookup.forget(name)
        is_deleted = tiers.is_writable and tiers.local.invalidate(name, checked_pack(pack, name))
        tiers.lookup.reject(pack, may_come_back=tiers.has_remote or not is_deleted)
        return is_deleted

    def remove(self, key: KernelKey | str) -> bool:
        """Delete an entry from the directory, whoever wrote it. Returns whether there was one."""
        tiers, name = self.tiers, Query(key).name
        tiers.settings.require_intended_directory()
        tiers.require_writable()
        tiers.lookup.forget(name)
        with self._as_error():
            return tiers.local.remove(name)

    def save_info(self, key: KernelKey | str, info: Mapping[str, Any] | str | bytes | None = None) -> None:
        """Write the compile request as `NAME.info`, before or after the build; by default the key's fields."""
        name = check_new_name(Query(key).name)
        if info is None:
            if not isinstance(key, KernelKey):
                raise ArgumentError(f"{name}: a plain name has no fields, so pass the info to save")
            info = key.info_bytes()
        elif not isinstance(info, (str, bytes)):
            try:
                info = json.dumps(dict(info), indent=2) + "\n"
            except (TypeError, ValueError) as error:
                raise ArgumentError(f"{name}: the info must be JSON: {error}") from None
        if self.tiers.is_writable:
            text = info.encode() if isinstance(info, str) else info
            self.tiers.local.save_info(name, text, is_keyed=isinstance(key, KernelKey))

    def preload(self, keys: Iterable[KernelKey | str] | None = None, *, max_size: int | str = "256M") -> int:
        """Verify these entries, or all, and keep up to `max_size` of them in memory. Returns how many."""
        if isinstance(keys, (str, KernelKey)):
            keys = [keys]
        names = None if keys is None else [Query(key).name for key in keys]
        return self.tiers.lookup.preload(names, parse_bound(max_size, parse_size))

    def explain(self, key: KernelKey) -> Explanation:
        """Whether `key` would hit, and if not, how its fields differ from the nearest entry's."""
        if not isinstance(key, KernelKey):
            raise ArgumentError(f"only a KernelKey has fields to compare, not {type(key).__name__}")
        return self.tiers.explainer.explain(key.label, key.digest, key.recorded_fields())

    def stats(self, *, zero: bool = False) -> dict[str, Any]:
        """The directory's contents, and the counts of all processes. `zero` then resets the counts."""
        from kernel_cache.store.stats import COUNTERS, gather_stats

        self.flush()
        counters, settings = self.tiers.counters, self.tiers.settings.refreshed()
        report = gather_stats(self.tiers.local.directory, settings, counters.totals(), counters.totals_of_runtimes())
        if zero:
            self.tiers.require_writable()
            with self._as_error(), suppress(FileNotFoundError):
                counters.flush(dict.fromkeys(COUNTERS, 0))
                counters.zero_runtimes()
        return report

    def prune(
        self,
        *,
        max_size: int | str | None = None,
        max_entries: int | str | None = None,
        max_age: float | str | None = None,
        damaged: bool = False,
        force: bool = False,
        dry_run: bool = False,
        among: Iterable[str] | None = None,
    ) -> Pruned:
        """Delete what is damaged or unused for `max_age` seconds, then the least recently used until the rest fit.

        With no rule, the cache's own limits apply. Foreign kernels go only with `force`. With `among`, only the
        entries of those names count and go.
        """
        from kernel_cache.store.local.eviction import limits_of
        from kernel_cache.store.local.prune import PruneRules, prune

        self.tiers.settings.require_intended_directory()
        rules = PruneRules.parse(max_size, max_entries, max_age, damaged, force, dry_run, among)
        if max_size is None and max_entries is None and max_age is None and not damaged:
            rules.max_size, rules.max_entries = limits_of(self.tiers.settings.refreshed(), self.tiers.local.directory)
        if not dry_run:
            self.tiers.require_writable()
            self.tiers.lookup.forget()
        return prune(self.tiers.local.directory, self.tiers.counters, rules)

    def clear(self, *, force: bool = False, dry_run: bool = False) -> Pruned:
        """Delete every entry that kcache wrote, and with `force` foreign kernels too."""
        return self.prune(max_entries=0, force=force, dry_run=dry_run)

    def export(
        self,
        path: str | os.PathLike[str],
        names: Iterable[str] | None = None,
        *,
        device: str | None = None,
        used_since: float | str | datetime | None = None,
        compress: bool = False,
        progress: Progress | None = None,
        **filters: Unpack[Filters],
    ) -> Transfer:
        """Write entries of the directory as a bundle, or as an image at `oci://…`. A name may be a label or a glob."""
        from kernel_cache.store.transfer.exporter import Exporter

        choice = self._choice(names, device=device, used_since=used_since, **filters)
        path = os.fsdecode(path)
        with self._as_error():
            exporter = Exporter(self.tiers, choice)
            if not is_image(path):
                return exporter.write_bundle(path, compress, progress)
            from kernel_cache.store.transfer.images import export_image

            return export_image(exporter, path, self.tiers.settings.remote_timeout, progress)

    def import_bundle(
        self,
        path: str | os.PathLike[str],
        names: Iterable[str] | None = None,
        *,
        replace: bool = False,
        progress: Progress | None = None,
    ) -> Transfer:
        """Verify and copy the entries of a bundle, of any other ZIP file, of a directory, or of an image."""
        from kernel_cache.store.transfer.importer import Importer

        path = os.fsdecode(path)
        with Importer(self.tiers, replace) as importer:
            if is_image(path):
                from kernel_cache.store.transfer.images import import_image

                with self._as_error():
                    import_image(importer, path, self.tiers.settings.remote_timeout, names, progress)
            else:
                with closing(open_tree(path, is_from_elsewhere=True)) as tree:
                    importer.add_tree(tree, names, progress)
        return importer.result

    def push(
        self,
        names: Iterable[str] | None = None,
        *,
        device: str | None = None,
        used_since: float | str | datetime | None = None,
        replace: bool = False,
        dry_run: bool = False,
        progress: Progress | None = None,
        **filters: Unpack[Filters],
    ) -> Transfer:
        """Copy entries of the directory to each remote that takes uploads. They are chosen as for `export`."""
        from kernel_cache.store.remotes.remote import WritableRemote
        from kernel_cache.store.transfer.connections import connect
        from kernel_cache.store.transfer.exporter import Exporter
        from kernel_cache.store.transfer.push import push

        connections = connect(self.tiers, WritableRemote, "written to")
        exporter = Exporter(self.tiers, self._choice(names, device=device, used_since=used_since, **filters))
        return push(connections, exporter, replace, dry_run, progress)

    def pull(
        self,
        names: Iterable[str] | None = None,
        *,
        device: str | None = None,
        used_since: float | str | datetime | None = None,
        replace: bool = False,
        dry_run: bool = False,
        progress: Progress | None = None,
        **filters: Unpack[Filters],
    ) -> Transfer:
        """Verify and copy entries of the remotes to the directory. They are chosen as for `export`."""
        from kernel_cache.store.transfer.connections import connect
        from kernel_cache.store.transfer.importer import Importer
        from kernel_cache.store.transfer.pull import pull

        connections, choice = connect(self.tiers), self._choice(names, device=device, used_since=used_since, **filters)
        with Importer(self.tiers, replace, dry_run=dry_run) as importer:
            pull(connections, importer, choice, progress)
        return importer.result

    def flush(self) -> None:
        """Write the counters and the times of last use now. It happens within seconds in any case."""
        self.tiers.flush()

    def close(self) -> None:
        self.tiers.close()

    def __repr__(self) -> str:
        return f"KernelCache({self.path!r})"

    def _choice(self, names: Iterable[str] | None, **filters: Any) -> Choice:
        from kernel_cache.store.catalog.choice import Choice

        return Choice(names, self.tiers.clock.time(), **filters)

    @contextmanager
    def _as_error(self) -> Iterator[None]:
        """For a change that the caller asked for by name, whose failure is no mere miss."""
        try:
            yield
        except OSError as error:
            raise KernelCacheError(explain_os_error(error, str(self.path))) from error
