"""RuntimeCache: the helper on which an adapter for a runtime is written."""

import os
import re
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache
from types import FrameType
from typing import Any

from kernel_cache.errors import ArgumentError, LoadError, brief
from kernel_cache.integrations.kit.installed_code import hash_of_installed
from kernel_cache.integrations.kit.pinned_files import Subfolder, paths_in_place, pinned_files
from kernel_cache.integrations.kit.remembered import remembered, stamps_of_code
from kernel_cache.integrations.kit.scope import Scope
from kernel_cache.integrations.kit.shared_answers import shared_answer
from kernel_cache.integrations.kit.watched_reservation import reserve_while
from kernel_cache.pack.binary.cuda import identify_binary
from kernel_cache.pack.binary.symbols import functions_of
from kernel_cache.pack.names import is_file_name, is_suffix
from kernel_cache.pack.pack import KernelPack
from kernel_cache.store.cache import KernelCache
from kernel_cache.store.key import Details, KernelKey
from kernel_cache.store.query import Query
from kernel_cache.store.reservation import Reservation
from kernel_cache.store.settings import PARSERS
from kernel_cache.store.unkept import UnkeptBuild

_VARIABLES = ("KCACHE_DIR", "XDG_CACHE_HOME", *(f"KCACHE_{name.upper()}" for name in PARSERS))
_BINARY_SUFFIXES = (".cubin", ".hsaco", ".zebin", ".spv", ".so")

Compiled = bytes | Mapping[str, bytes]

_answers: dict[tuple[str, str], str] = {}


class RuntimeCache:
    """Keeps what a runtime compiles, as bytes or as named files, through hooks that ask first and store later.

    Without a `cache`, it uses the one that the environment sets up, which all adapters of a process share.
    """

    def __init__(self, runtime: str, cache: KernelCache | None = None) -> None:
        self.runtime = runtime
        self._given = cache
        self._subfolder: Subfolder | None = None  # held, so that the latest files that were handed out stay
        self._started: dict[tuple[int, KernelKey], float] = {}  # the builds that nobody waits for
        self._building: dict[tuple[int, KernelKey], Reservation] = {}  # by thread and key

    @property
    def cache(self) -> KernelCache:
        return self._given or default_cache()

    def key(self, name: str, fields: Mapping[str, Any], details: Details | None = None) -> KernelKey:
        """Return a key whose label is as much of the runtime's name for a kernel as a file's name can hold."""
        return KernelKey(_label_for(name), fields, runtime=self.runtime, details=details)

    def get(
        self,
        key: KernelKey,
        *,
        building_in: FrameType | Scope[Any] | None = None,
        may_wait: bool = True,
        is_one_call: bool = False,
        replace: bool = False,
    ) -> KernelPack | None:
        """Return the entry, or None.

        With `building_in`, None also reserves the key, until `put`, `skip` or the end of that scope or frame; with
        `is_one_call`, until the end of the call that the frame is making. If it may not wait for another's build, it
        builds alone. `replace` is as for `KernelCache.reserve`.
        """
        if not isinstance(building_in, (FrameType, Scope, type(None))):
            raise ArgumentError(f"building_in is a Scope, or a frame as from sys._getframe(), not {brief(building_in)}")
        cache = self.cache
        if building_in is None or not may_wait:
            pack = None if replace else cache.search(key)
            if pack is None and building_in is not None:
                self.build_alone(key)
        else:
            reservation = reserve_while(cache, key, building_in, is_one_call, replace)
            pack = reservation.pack
            if pack is None:
                for slot, earlier in list(self._building.items()):
                    if not earlier.is_held:
                        self._building.pop(slot, None)
                self._building[threading.get_ident(), key] = reservation
        return pack

    def is_reserving(self) -> bool:
        """Whether this thread holds a reservation from `get`."""
        return any(slot[0] == threading.get_ident() and held.is_held for slot, held in list(self._building.items()))

    def may_compile(self) -> bool:
        """Whether this runtime may compile, which `no_compile` forbids. Asking counts nothing."""
        return not self.cache.tiers.settings.no_compile

    def is_recaching(self) -> bool:
        """Whether `recache` is on, so that the runtime must not reuse what it has kept by itself either."""
        return self.cache.tiers.settings.recache

    def build_alone(self, key: KernelKey) -> None:
        """Say that the key is about to be built, after a `get` that waited for nobody. This may raise MissError."""
        tiers = self.cache.tiers
        tiers.require_compiling_key(key)
        self._started[threading.get_ident(), key] = tiers.clock.monotonic()

    def put(
        self, key: KernelKey, built: Compiled | KernelPack, *, seconds: float | None = None, target: str | None = None
    ) -> KernelPack:
        """Store a build, and end its reservation. With none, it replaces the entry, and `seconds` counts a build.

        `target` names the chip for `kcache ls` and `--soc`, where the pack's `needs` do not.
        """
        tiers = self.cache.tiers
        pack = built if isinstance(built, KernelPack) else self.pack(key.label, built)
        if target:
            pack = pack.sealed(target=target)
        if (reservation := self._building.pop((threading.get_ident(), key), None)) and reservation.is_held:
            return reservation.store(pack)
        build_ms = self._count_build(key, seconds)
        pack = tiers.store(Query(key), pack, replace=True, build_ms=build_ms)
        tiers.evict(key.name)
        return pack

    def skip(self, key: KernelKey) -> None:
        """End the key's reservation, if it has one, after a build that must not be cached."""
        if reservation := self._building.pop((threading.get_ident(), key), None):
            reservation.skip()
        self._count_build(key, None)

    def uncacheable(self, name: str, reason: str) -> UnkeptBuild:
        """Count and warn of a build that can have no key, before it starts. Under `no_compile`, raise MissError."""
        tiers = self.cache.tiers
        tiers.count_miss(name, "uncacheable", self.runtime)
        tiers.require_compiling(name, self.runtime)
        tiers.trouble.warn_once((name, reason), f"{name}: is not cached, because {reason}")
        return tiers.counters.count_uncacheable(self.runtime, name, reason, is_a_miss=True)

    def never_kept(self, name: str, reason: str) -> UnkeptBuild:
        """Count a build that the manual leaves to each node, before it starts. It is no miss, so nothing fails."""
        return self.cache.tiers.counters.count_uncacheable(self.runtime, name, reason, is_a_miss=False)

    def report(self, error: Exception, outcome: str) -> None:
        """Count trouble, and warn of it once, with what happens instead. In strict mode, raise it."""
        self.cache.tiers.trouble.report(error, outcome)

    def pack(
        self, name: str, built: Compiled, *, processor: str | None = None, needs: Mapping[str, Any] | None = None
    ) -> KernelPack:
        """Make a pack. Of named files, the binary is the one with a binary's suffix, or else the largest.

        A pack may have any size. One that is too large to cache is handed back when it is stored, with a warning.
        """
        metadata, suffix, files = {"kernelName": name}, ".bin", {}
        if isinstance(built, Mapping):
            files = dict(built)
            binary_name = max(files, key=lambda each: (each.endswith(_BINARY_SUFFIXES), len(files[each])), default="")
            if not is_file_name(binary_name):
                raise ArgumentError(f"{name}: expected files with plain names, not {brief(list(files))}")
            metadata[f"{self.runtime}_binary"], built = binary_name, files.pop(binary_name)
            if is_suffix(own_suffix := os.path.splitext(binary_name)[1]):
                suffix = own_suffix
        elif processor == "cuda":
            with suppress(LoadError):  # such as LTO-IR, which says nothing of itself
                suffix, archs = identify_binary(built)
                needs = needs or {"gpu_archs": archs}
                metadata["kernelName"] = min(functions_of(built, suffix) or [name])
        return KernelPack.create(_label_for(name), built, suffix, metadata, files, processor=processor, needs=needs)

    def files(self, pack: KernelPack) -> dict[str, bytes]:
        """Return the named files that the pack was made of. Plain bytes have the name `binary`, with their suffix."""
        return {pack.metadata.get(f"{self.runtime}_binary", "binary" + pack.suffix): pack.binary, **pack.files}

    def paths(self, pack: KernelPack, folder: str | None = None) -> dict[str, str]:
        """Return a path for each of those files. They outlast the entry. Files with one `folder` lie side by side."""
        try:
            return self._open(folder or f"{pack.name} {pack.sha256}").pin(pack, self.files(pack))
        except OSError as error:
            if not pack.source.is_on_disk or pack.path is None:
                raise
            self.report(error, "handing out the cache's own files")
            return paths_in_place(pack, self.files(pack))

    def write(self, files: Mapping[str, bytes], folder: str | None = None) -> dict[str, str]:
        """Return such paths for files that are not stored yet."""
        return self._open(folder or os.urandom(8).hex()).write(files)

    def path_of(self, folder: str) -> str:
        """Return where the files of that folder lie."""
        return self._open(folder).path

    def remembered(self, name: str, folder: str, work_out: Callable[[], str], *, once: bool = False) -> str:
        """Return what `work_out` last gave on this host, unless a file in the folder has changed since.

        With `once`, a process looks at the files only the first time.
        """
        if not once or (name, folder) not in _answers:
            _answers[name, folder] = remembered(self.cache.tiers, name, lambda: stamps_of_code(folder), work_out)
        return _answers[name, folder]

    def shared(self, name: str, folder: str, work_out: Callable[[], str], *, left_out: tuple[str, ...] = ()) -> str:
        """Return what `work_out` gave on any host whose folder had the same bytes, but for the subfolders `left_out`.

        The text must follow from those bytes alone. It is kept as an entry, which counts as no hit and no build.
        """

        def key_for(contents: str) -> KernelKey:
            return self.key(name, {"contents": contents})

        return shared_answer(self.cache.tiers, key_for, folder, lambda: stamps_of_code(folder, left_out), work_out)

    def hash_of(self, path: str | os.PathLike[str], *, left_out: tuple[str, ...] = ()) -> str:
        """Return a hash that tells one build of a compiler from another: of its library, or of its package's folder.

        `left_out` names folders within it. A process looks at the files only the first time, and a host reads them
        only if they have changed.
        """
        return hash_of_installed(self.cache.tiers, os.path.realpath(path), left_out)

    def _open(self, folder: str) -> Subfolder:
        self._subfolder = pinned_files(self.cache.path).subfolder(folder)
        return self._subfolder

    def _count_build(self, key: KernelKey, seconds: float | None) -> int | None:
        tiers = self.cache.tiers
        if (started := self._started.pop((threading.get_ident(), key), None)) is not None:
            seconds = tiers.clock.monotonic() - started
        return None if seconds is None else tiers.counters.count_build(key.name, seconds, self.runtime)


def default_cache() -> KernelCache:
    """Return one cache for as long as the settings stay the same, so that a remote that is down is waited for once."""
    return _cache_for(tuple(map(os.environ.get, _VARIABLES)))


@lru_cache(maxsize=1)
def _cache_for(_settings: tuple[str | None, ...]) -> KernelCache:
    return KernelCache()


def _label_for(name: str) -> str:
    return re.sub(r"[^\w.+-]", "_", name).lstrip(".").encode()[:150].decode(errors="ignore") or "kernel"
