"""KernelManager: from a kernel or a pack, through the cache and the stub table, to something callable."""

import itertools
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from kernel_cache.closing import Closing
from kernel_cache.errors import ArgumentError, DeviceError, LoadError, WrongDeviceError, blaming, printable
from kernel_cache.forks import ProcessLock, cached_property
from kernel_cache.loader.context import DeviceContext, DeviceContextKey
from kernel_cache.loader.devices.registry import get_device
from kernel_cache.loader.launch.kernel_mod import KernelMod
from kernel_cache.loader.stub import Module, Stub
from kernel_cache.log import logger
from kernel_cache.pack.json_info import EntryPoint
from kernel_cache.pack.pack import KernelPack
from kernel_cache.source.kernel import Kernel
from kernel_cache.store.cache import KernelCache

if TYPE_CHECKING:
    from kernel_cache.compiler.build import Build

# The binary's sha256, the function's name and args, and the launch metadata. Never a name alone: in real
# directories most names that repeat have different bytes.
_StubKey = tuple[str, str, Hashable, Hashable, str]


class KernelManager(Closing):
    """The stub table of one device. Any number of threads may share it."""

    def __init__(
        self, device: str | DeviceContextKey | DeviceContext = "cpu", cache: KernelCache | None = None
    ) -> None:
        self.context = device if isinstance(device, DeviceContext) else get_device(device)
        if cache is not None:
            if not isinstance(cache, KernelCache):
                raise ArgumentError(f"cache must be a KernelCache, not {type(cache).__name__}")
            self.cache = cache
        self._stubs: dict[_StubKey, Stub] = {}
        self._ids = itertools.count(1)
        self._lock = ProcessLock()
        self._rebuilt: set[str] = set()

    @cached_property
    def cache(self) -> KernelCache:
        """Where compiled kernels are kept; the default cache unless one was given."""
        return KernelCache()

    @property
    def stubs(self) -> list[Stub]:
        with self._lock:
            return list(self._stubs.values())

    def register(
        self, pack: KernelPack | Kernel, entry: str | int | None = None, *, force_reload: bool = False
    ) -> Stub:
        """The stub of a function, loading its binary if that is new. `entry` is a name or a tiling key.

        `force_reload` loads a fresh copy; the old one is unloaded when nothing uses it any more.
        """
        if isinstance(pack, KernelPack) and not force_reload:
            point = _pick_entry(pack, entry)
            stub = self._stubs.get((pack.sha256, point.name, point.args, point.parameters, _launch_metadata(pack)))
            if stub is not None:
                return stub
        pack, module = self._prepare(pack, force_reload)
        return self._register(pack, module, [_pick_entry(pack, entry)])[0]

    def load(self, kernel: KernelPack | Kernel, entry: str | int | None = None) -> KernelMod:
        """A callable kernel. A Kernel is compiled if it is not in the cache."""
        return self._mod(self.register(kernel, entry), kernel)

    def load_all(self, pack: KernelPack | Kernel) -> dict[str, KernelMod]:
        """Every function that the pack lists, by name."""
        built, module = self._prepare(pack, False)
        stubs = self._register(built, module, built.json_info.entries)
        if self.context.shares_host_memory:  # `_mod` would add nothing, and a library may have thousands
            return {stub.name: KernelMod(self.context, stub) for stub in stubs}
        return {stub.name: self._mod(stub, pack) for stub in stubs}

    def unload(self, target: KernelPack | KernelMod | Stub) -> int:
        """Drop a stub, or all of a pack's, and return how many. A KernelMod or Stub that is still held
        keeps working; the binary is unloaded when the last one goes."""
        if isinstance(target, KernelPack):
            return self._drop(lambda key, _: key[0] == target.sha256)
        unwanted = target.stub if isinstance(target, KernelMod) else target
        if not isinstance(unwanted, Stub):
            raise ArgumentError(f"expected a KernelPack, a KernelMod or a Stub, not {type(target).__name__}")
        return self._drop(lambda _, stub: stub is unwanted)

    def unload_unused(self) -> int:
        """Drop each stub that nobody else holds, directly or through a KernelMod. Returns how many."""
        with self._lock:
            count = len(self._stubs)
            survivors = weakref.WeakValueDictionary(self._stubs)
            self._stubs.clear()
            self._stubs.update(survivors)
            return count - len(self._stubs)

    def close(self) -> None:
        self._drop(lambda _key, _stub: True)

    def _mod(self, stub: Stub, source: KernelPack | Kernel) -> KernelMod:
        mod, context = KernelMod(self.context, stub), self.context
        if not context.shares_host_memory and context.given_context is None:
            mod.load_elsewhere = partial(_load_on, context.key.device_name, vars(self).get("cache"), source, stub.name)
        return mod

    def _prepare(self, source: KernelPack | Kernel, reload: bool) -> tuple[KernelPack, Module]:
        if isinstance(source, Kernel):
            from kernel_cache.compiler.build import build_kernel  # noqa: PLC0415 (a loader of packs needs no compiler)

            kernel = source.for_device(self.context.processor)
            if not self.context.processor.admits(kernel.processor):
                raise LoadError(f"{kernel.name}: is a kernel for {kernel.processor}, and this device is {self.context}")
            pack, module = self._load_built(lambda: build_kernel(kernel, self.cache, self.context), reload)
        elif not isinstance(source, KernelPack):
            raise ArgumentError(f"expected a KernelPack or a Kernel, not {type(source).__name__}")
        elif self.context.needs_linking(source):
            pack, module = source, self._link(source, reload)
        else:
            pack, module = source, self._load(source, reload)
        if reload:
            self.unload(pack)
        return pack, module

    def _load(self, pack: KernelPack, reload: bool) -> Module:
        with _naming(pack):
            self.context.check(pack)
            return self.context.module(pack, reload=reload)

    def _link(self, pack: KernelPack, reload: bool) -> Module:
        from kernel_cache.compiler.build import link_object  # noqa: PLC0415 (a loader of packs needs no compiler)

        with _naming(pack):
            self.context.check(pack)
        return self._load_built(lambda: link_object(pack, self.cache), reload)[1]

    def _load_built(self, obtain: Callable[[], "Build"], reload: bool) -> tuple[KernelPack, Module]:
        """Load what the cache gives. If the loader rejects an older build, build again, but only once."""
        build = obtain()
        if build.warnings:
            logger().warning("%s", printable(build.warnings, keep="\n\t"))
        if build.uncached:
            logger().warning("kcache: %s", printable(f"{build.pack.name}: is not cached, because {build.uncached}"))
        try:
            return build.pack, self._load(build.pack, reload)
        except WrongDeviceError:
            raise
        except LoadError as error:
            with self._lock:
                is_stale = not build.compiled and build.pack.name not in self._rebuilt
                self._rebuilt.add(build.pack.name)
            if not is_stale:
                raise
            logger().warning("kcache: %s; building it again", error)
            self.cache.invalidate(build.pack.name, build.pack)
        pack = obtain().pack
        return pack, self._load(pack, reload)

    def _register(self, pack: KernelPack, module: Module, points: Iterable[EntryPoint]) -> list[Stub]:
        info, digest, launch = pack.json_info, pack.sha256, _launch_metadata(pack)
        stubs, table, find = [], self._stubs, self.context.find_function
        with self._lock, _naming(pack):
            for name, _, args, parameters in points:
                stub = table.get(key := (digest, name, args, parameters, launch))
                if stub is None:
                    handle = find(module.handle, name)
                    own = replace(info, parameters=parameters) if parameters else info
                    args = info.args if args is None else args
                    stub = table[key] = Stub(next(self._ids), name, handle, args, own, module)
                stubs.append(stub)
        return stubs

    def _drop(self, is_dropped: Callable[[_StubKey, Stub], bool]) -> int:
        with self._lock:
            dropped = [self._stubs.pop(key) for key, stub in list(self._stubs.items()) if is_dropped(key, stub)]
        return len(dropped)


def _load_on(kind: str, cache: KernelCache | None, source: KernelPack | Kernel, entry: str, number: int) -> KernelMod:
    return KernelManager(DeviceContextKey(kind, number), cache).load(source, entry)


def _pick_entry(pack: KernelPack, entry: str | int | None) -> EntryPoint:
    with blaming(pack.name):
        return pack.json_info.entry(entry)


def _launch_metadata(pack: KernelPack) -> str:
    """Return all that shapes a launch as one text, which Python hashes once for all the entries of a pack."""
    info = pack.json_info
    sizes = (info.block_dim, info.grid, info.block, info.global_size, info.local_size, info.shared_memory)
    buffers = (info.args, info.parameters, info.workspaces, info.op_para_size, info.overflow_size, info.intercore_sync)
    return repr((info.dialect, info.magic, sizes, buffers, info.ascend))


@contextmanager
def _naming(pack: KernelPack) -> Iterator[None]:
    """A device gives the cause of a refusal; this adds which file it was."""
    try:
        yield
    except (LoadError, DeviceError) as error:
        kind = WrongDeviceError if isinstance(error, WrongDeviceError) else LoadError
        raise kind(f"{pack.path or pack.name}: {error}") from error.__cause__
