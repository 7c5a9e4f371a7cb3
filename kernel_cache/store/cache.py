"""KernelCache: look a kernel up, or build it once and store it."""

from __future__ import annotations

import json
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from functools import cached_property

from kernel_cache.errors import ArgumentError, KernelCacheError, UntrustedError, explain_os_error, printable
from kernel_cache.pack.names import check_name, check_new_name
from kernel_cache.pack.pack import KernelPack
from kernel_cache.store.counters import TIER_LAYER, TIER_REMOTE, Counters
from kernel_cache.store.key import KernelKey, recorded
from kernel_cache.store.lookup import ABSENT, Lookup, Miss
from kernel_cache.store.report import Reporter, logger, wants_debug
from kernel_cache.store.settings import NO_HOME, Settings
from kernel_cache.store.units import parse_bound, parse_count, parse_duration, parse_size

TYPE_CHECKING = False
if TYPE_CHECKING:
    from datetime import datetime
    from typing import Any

    from kernel_cache.pack.enums import Processor
    from kernel_cache.store.arrivals import Arrivals
    from kernel_cache.store.directory import Directory
    from kernel_cache.store.explain import Explanation
    from kernel_cache.store.fleet import Fleet
    from kernel_cache.store.prune import Pruned
    from kernel_cache.store.remotes.connection import Connection
    from kernel_cache.store.transfer import Progress, Transfer
    from kernel_cache.store.writer import Writer


class KernelCache:
    """A `kernel_meta` directory used as a cache by any number of threads, processes and machines.

    A key is a KernelKey or a plain entry name. An argument left as None comes from the environment
    (`KCACHE_MAX_SIZE` and so on), else from the directory's `kcache.toml`. Trouble in the cache is a miss
    and one warning, unless `strict` is set.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        max_size: int | str | None = None,
        max_entries: int | None = None,
        layers: Iterable[str | os.PathLike[str]] | None = None,
        remote: str | None = None,
        remote_readonly: bool | None = None,
        remote_timeout: float | str | None = None,
        signing_key: str | os.PathLike[str] | None = None,
        trusted_keys: Iterable[str | os.PathLike[str]] | str | None = None,
        lock_timeout: float | str | None = None,
        readonly: bool | None = None,
        no_compile: bool | None = None,
        disable: bool | None = None,
        strict: bool | None = None,
    ) -> None:
        self._settings = settings = Settings(
            path,
            {
                "max_size": max_size,
                "max_entries": max_entries,
                "layers": layers,
                "remote": remote,
                "remote_readonly": remote_readonly,
                "remote_timeout": remote_timeout,
                "signing_key": signing_key,
                "trusted_keys": trusted_keys,
                "lock_timeout": lock_timeout,
                "readonly": readonly,
                "no_compile": no_compile,
                "disable": disable,
                "strict": strict,
            },
        )
        self._writable = settings.directory is not None and not (settings.readonly or settings.disable)
        self._no_compile = settings.no_compile
        self._has_remote = settings.remote is not None and not settings.disable
        self._counters = Counters(settings.directory, self._writable)
        self._reporter = Reporter(settings.directory or "the cache", settings.strict, self._counters)
        self._lookup = Lookup(settings)
        self._debug = wants_debug()
        weakref.finalize(self, self._counters.flush_quietly)
        if settings.disable:
            return
        if settings.directory is None:
            self._reporter.trouble(KernelCacheError(NO_HOME), "nothing is cached")
        elif settings.file_error is not None:
            self._reporter.trouble(settings.file_error, "going on without that, and without the default limit")

    @property
    def path(self) -> str | None:
        """The directory; None if none was given and the user has no home."""
        return self._settings.directory

    def search(self, key: KernelKey | str, processor: Processor | str | None = None) -> KernelPack | None:
        """The verified pack, or None. With `processor`, a kernel for another one is a miss."""
        if isinstance(key, KernelKey):
            name = key._name
            tier, pack, miss = self._lookup.find(name, key._digest)
            if pack is None and self._has_remote:
                tier, miss = TIER_REMOTE, miss or Miss()
                if (pack := self._fleet.fetch(name, key._digest, miss)) is not None:
                    pack = self._arrivals.keep(name, pack)
                    self._arrivals.settle(name)
        else:
            name = check_name(key)
            tier, pack, miss = self._lookup.find(name, None)
        if processor is not None:
            from kernel_cache.pack.enums import Processor

            wanted = Processor.parse(processor)
            if pack is not None and not wanted.admits(pack.json_info.processor):
                pack, miss = None, miss or Miss()
                miss.note("other_processor")
        if pack is not None and miss is None and not self._debug:
            self._counters.hit(tier, pack)
        else:
            self._record(name, tier, pack, miss)
        return pack

    def get_or_build(self, key: KernelKey | str, build: Callable[[], KernelPack]) -> KernelPack:
        """The cached pack, else the one that `build` returns. Of all who ask at once, one builds."""
        name, digest = identify(key)
        tier, pack, miss = self._lookup.find(name, digest)
        if pack is not None:
            self._record(name, tier, pack, miss)
            return pack
        check_new_name(name)
        self._report_faults(miss)
        with self._arrivals.turn(key) as pack:
            return self._arrivals.build(key, build) if pack is None else pack

    def insert(self, key: KernelKey | str, pack: KernelPack | None = None, *, replace: bool = False) -> KernelPack:
        """Store `pack` and return the pack that won, which is the one already there unless `replace` is set.

        A different kernel under a plain name is an error without `replace`. With no `pack`, take in the
        pair that a compiler wrote into the directory under the key's name.
        """
        from kernel_cache.store.placement import NameTakenError

        name = check_new_name(identify(key)[0])
        if pack is None:
            pack = KernelPack.load(self._directory.base(name) + ".json")
            if isinstance(key, KernelKey) and pack._member().get("key", key.digest) != key.digest:
                raise KernelCacheError(f"{pack.path}: was built for another key")
        request = self._arrivals.request(name, key, checked_pack(pack, name), replace)
        self._lookup.forget(name)
        try:
            stored = self._writer.insert(request).pack if self._writable else request.sealed(None)
        except NameTakenError as error:
            raise ArgumentError(f"{error}{'; pass replace=True to replace it' * error.replaceable}") from None
        self._lookup.accept(stored)
        self._arrivals.share(key, stored, replace)
        return stored

    def invalidate(self, key: KernelKey | str, pack: KernelPack) -> bool:
        """Drop an entry that a loader rejected, unless it has been replaced. Returns whether it was deleted."""
        name, _ = identify(key)
        self._lookup.forget(name)
        is_deleted = self._writable and self._writer.invalidate(name, checked_pack(pack, name))
        if self._has_remote or not is_deleted:
            self._lookup.reject(pack)
        return is_deleted

    def remove(self, key: KernelKey | str) -> bool:
        """Delete an entry from the directory, whoever wrote it. Returns whether there was one."""
        name, _ = identify(key)
        self._require_writable()
        self._lookup.forget(name)
        with self._as_error():
            return os.path.lexists(self._directory.base(name) + ".json") and self._writer.remove(name)

    def save_info(self, key: KernelKey | str, info: Mapping[str, Any] | str | bytes | None = None) -> None:
        """Write the compile request as `NAME.info`, before or after the build; by default the key's fields."""
        name = check_new_name(identify(key)[0])
        if info is None:
            if not isinstance(key, KernelKey):
                raise ArgumentError(f"{name}: a plain name has no fields, so pass the info to save")
            info = key._request()
        elif not isinstance(info, (str, bytes)):
            try:
                info = json.dumps(dict(info), indent=2) + "\n"
            except (TypeError, ValueError) as error:
                raise ArgumentError(f"{name}: the info must be JSON: {error}") from None
        if self._writable:
            self._writer.save_info(name, info.encode() if isinstance(info, str) else info)

    def preload(self, keys: Iterable[KernelKey | str] | None = None, *, max_size: int | str = "256M") -> int:
        """Verify these entries, or all, and keep up to `max_size` of them in memory. Returns how many."""
        if isinstance(keys, (str, KernelKey)):
            keys = [keys]
        names = None if keys is None else [identify(key)[0] for key in keys]
        return self._lookup.preload(names, parse_size(max_size))

    def explain(self, key: KernelKey) -> Explanation:
        """Whether `key` would hit, and if not, how its fields differ from the nearest entry's."""
        from kernel_cache.store.explain import explain_fields

        if not isinstance(key, KernelKey):
            raise ArgumentError(f"only a KernelKey has fields to compare, not {type(key).__name__}")
        return explain_fields(self._lookup, key.label, key.digest, recorded(key._fields))

    def stats(self, *, zero: bool = False) -> dict[str, Any]:
        """The directory's contents, and the counts of all processes. `zero` then resets the counts."""
        from kernel_cache.store.stats import COUNTERS, gather_stats

        self.flush()
        report = gather_stats(self._directory, self._settings.refreshed(), self._counters.totals())
        if zero:
            self._require_writable()
            with self._as_error(), suppress(FileNotFoundError):
                self._counters.flush(dict.fromkeys(COUNTERS, 0))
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
    ) -> Pruned:
        """Delete what is damaged or unused for `max_age` seconds, then the least recently used until the
        rest fit. With no rule, the cache's own limits apply. Foreign kernels go only with `force`."""
        from kernel_cache.store.limits import limits_of
        from kernel_cache.store.prune import PruneRules, prune

        size, entries = parse_bound(max_size, parse_size), parse_bound(max_entries, parse_count)
        if max_size is None and max_entries is None and max_age is None and not damaged:
            size, entries = limits_of(self._settings.refreshed(), self._directory)
        rules = PruneRules(size, entries, parse_bound(max_age, parse_duration), damaged, force, dry_run)
        if not dry_run:
            self._require_writable()
            self._lookup.forget()
        return prune(self._directory, self._counters, rules)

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
    ) -> Transfer:
        """Write entries of the directory as a bundle. A name may be a label, a folder or a glob."""
        from kernel_cache.store.transfer import Outflow, export_bundle

        with self._as_error():
            return export_bundle(Outflow(self, names, device, used_since), os.fsdecode(path), compress, progress)

    def import_bundle(
        self,
        path: str | os.PathLike[str],
        names: Iterable[str] | None = None,
        *,
        replace: bool = False,
        progress: Progress | None = None,
    ) -> Transfer:
        """Verify and copy the entries of a bundle, of any other ZIP file, or of a directory."""
        from kernel_cache.store.transfer import intake, take_tree
        from kernel_cache.store.tree import open_tree

        with intake(self, replace) as taker, closing(open_tree(os.fsdecode(path), is_brought_in=True)) as tree:
            take_tree(taker, tree, names, progress)
        return taker.result

    def push(
        self,
        names: Iterable[str] | None = None,
        *,
        device: str | None = None,
        used_since: float | str | datetime | None = None,
        replace: bool = False,
        progress: Progress | None = None,
    ) -> Transfer:
        """Copy entries of the directory to the remote. They are chosen as for `export`."""
        from kernel_cache.store.sync import push
        from kernel_cache.store.transfer import Outflow

        return push(self._connection(writes=True), Outflow(self, names, device, used_since), replace, progress)

    def pull(
        self, names: Iterable[str] | None = None, *, replace: bool = False, progress: Progress | None = None
    ) -> Transfer:
        """Verify and copy entries of the remote to the directory."""
        from kernel_cache.store.sync import pull
        from kernel_cache.store.transfer import intake

        connection = self._connection(writes=False)
        with intake(self, replace) as taker:
            pull(connection, taker, names, progress)
        return taker.result

    def flush(self) -> None:
        """Write the counters and the marks of use now. Building, closing and exiting do it too."""
        if self._writable and TIER_LAYER in self._counters.pending():
            with suppress(OSError):
                self._directory.create()
        self._counters.flush_quietly()

    def close(self) -> None:
        self.flush()
        self._lookup.close()
        if "_fleet" in vars(self):
            self._fleet.connection.close()

    def __enter__(self) -> KernelCache:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"KernelCache({self.path!r})"

    @cached_property
    def _directory(self) -> Directory:
        from kernel_cache.store.directory import Directory

        return Directory(
            self._settings.require_directory(), private=self._settings.is_per_user, layers=self._settings.layers
        )

    @cached_property
    def _writer(self) -> Writer:
        from kernel_cache.store.writer import Writer

        return Writer(self._directory, self._settings, self._counters, self._reporter)

    @cached_property
    def _arrivals(self) -> Arrivals:
        from kernel_cache.store.arrivals import Arrivals

        return Arrivals(self)

    @cached_property
    def _fleet(self) -> Fleet:
        from kernel_cache.store.fleet import Fleet

        return Fleet(self._settings, self._lookup, self._counters, self._reporter)

    def _connection(self, *, writes: bool) -> Connection:
        url = self._settings.remote
        if url is None:
            raise ArgumentError("there is no remote; set KCACHE_REMOTE to a URL such as redis://host or s3://bucket")
        if writes and (self._settings.remote_readonly or not url.is_writable):
            cause = "remote_readonly is set" if url.is_writable else "it is a static host"
            raise ArgumentError(f"{url}: is not written to, as {cause}")
        return self._fleet.connection

    @contextmanager
    def _as_error(self) -> Iterator[None]:
        """For a change that the caller asked for by name, whose failure is no mere miss."""
        try:
            yield
        except OSError as error:
            raise KernelCacheError(explain_os_error(error, self._directory.root)) from error

    def _require_writable(self) -> None:
        if not self._writable:
            setting = "readonly" if self._settings.readonly else "disable"
            raise KernelCacheError(f"{self._directory.root}: is not changed while {setting} is set")

    def _record(self, name: str, tier: str, pack: KernelPack | None, miss: Miss | None, report: bool = True) -> None:
        outcome = tier if pack is not None else f"misses.{miss.reason if miss else ABSENT}"
        if pack is not None:
            self._counters.hit(tier, pack)
        else:
            self._counters.add(outcome)
        if self._debug:
            logger().debug(
                "kcache: %s: %s",
                printable(name),
                outcome.replace("hits.", "hit, ").replace("misses.", "miss, "),
            )
        if report:
            self._report_faults(miss)

    def _report_faults(self, miss: Miss | None) -> None:
        for fault in miss.faults if miss else ():
            # Without one signature, a bundle usually lacks them all.
            self._reporter.trouble(
                fault, "treating it as a miss", isinstance(fault, UntrustedError) and "UntrustedError"
            )


def identify(key: KernelKey | str) -> tuple[str, str | None]:
    return (key._name, key._digest) if isinstance(key, KernelKey) else (check_name(key), None)


def checked_pack(pack: object, name: str) -> KernelPack:
    if not isinstance(pack, KernelPack):
        raise ArgumentError(f"{name}: expected a KernelPack, not {type(pack).__name__}; see KernelPack.create")
    return pack
