"""The host CPU as a device: a binary is a shared library, and a launch is a call.

Loading never changes the floating-point modes, so `-Ofast` does not turn on flush-to-zero. Libraries that a kernel
needs stay loaded after it goes, because unloading OpenMP under its idle threads crashes.
"""

import ctypes
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

from kernel_cache.errors import DeviceError, LoadError, WrongDeviceError
from kernel_cache.hardware.cpu import ALIGNMENT, cpu_name, missing_features
from kernel_cache.loader.context import DeviceContext, Launcher
from kernel_cache.loader.devices.cpu_akg import akg_launcher
from kernel_cache.loader.devices.cpu_arguments import function_at
from kernel_cache.loader.devices.cpu_dlopen import close_library, find_start, find_symbol, libc, open_library
from kernel_cache.loader.devices.cpu_statics import check_statics, remember_statics
from kernel_cache.loader.launch_options import LaunchOptions
from kernel_cache.loader.stub import Stub
from kernel_cache.pack.binary import elf
from kernel_cache.pack.binary.symbols import describe_missing_function, whole_elf
from kernel_cache.pack.enums import Dialect, Processor
from kernel_cache.pack.pack import KernelPack
from kernel_cache.pack.signature import Signature

_aligned_alloc = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)(("aligned_alloc", libc))
_free = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(("free", libc))


class _Library(NamedTuple):
    """A shared library that is loaded."""

    handle: int
    functions: frozenset[str] | None
    places: Mapping[str, int]
    start: int


class CpuContext(DeviceContext):
    """The host's processor, whose kernels are functions of shared libraries."""

    processor = Processor.CPU
    shares_host_memory = True
    alignment = ALIGNMENT

    @classmethod
    def list_devices(cls) -> list[str]:
        return [f"{cpu_name()}, {len(os.sched_getaffinity(0))} cores"]

    def open_device(self) -> None:
        self._pick(1)

    def close_device(self) -> None:
        """There is nothing to close."""

    def convert_stream(self, stream: Any) -> None:
        """All streams are one: a launch returns when the kernel has."""

    def open_stream(self) -> object:
        return object()

    def close_stream(self, stream: Any) -> None:
        """It holds nothing."""

    def wait_for_stream(self, stream: Any) -> None:
        """Nothing is ever queued."""

    def allocate_memory(self, size: int) -> int:
        if pointer := _aligned_alloc(ALIGNMENT, size):
            return int(pointer)
        raise DeviceError(f"{self.key}: out of memory allocating {size:,} bytes")

    def free_memory(self, addr: int) -> None:
        _free(addr)

    def write_memory(self, addr: int, source: memoryview, stream: Any) -> None:
        _memory_at(addr, source.nbytes)[:] = source

    def read_memory(self, target: memoryview, addr: int, stream: Any) -> None:
        target[:] = _memory_at(addr, target.nbytes)

    def copy_memory(self, target: int, source: int, size: int, stream: Any) -> None:
        ctypes.memmove(target, source, size)

    def fill_memory(self, addr: int, size: int, pattern: bytes, stream: Any) -> None:
        if len(pattern) == 1:
            ctypes.memset(addr, pattern[0], size)
        else:
            super().fill_memory(addr, size, pattern, stream)

    def empty(self, shape: Sequence[int], dtype: Any, stream: Any = None) -> Any:
        from kernel_cache.loader.host_arrays import aligned_empty, checked_layout  # noqa: PLC0415 (it loads NumPy)

        return aligned_empty(*checked_layout(shape, dtype))[0]

    def check(self, pack: KernelPack) -> None:
        header, host = elf.read_header(pack.binary), _host_header()
        if header is not None and header.machine != host.machine:
            raise WrongDeviceError(f"the binary is for {header.machine_name}, and this host is {host.machine_name}")
        super().check(pack)
        if header is None:
            raise LoadError("the binary is not an ELF library or object file")
        if (header.is_64_bit, header.byte_order) != (host.is_64_bit, host.byte_order):
            raise LoadError("the binary's word size or byte order is not this host's")
        if missing := missing_features(pack.json_info.needs.cpu_features):
            raise WrongDeviceError(f"the binary needs {', '.join(missing)}, which this processor lacks")

    def needs_linking(self, pack: KernelPack) -> bool:
        header = elf.read_header(pack.binary)
        return header is not None and header.file_type == elf.TYPE_OBJECT

    def load_binary(self, pack: KernelPack) -> _Library:
        contents = whole_elf(pack.binary)
        # No signature covers the files around a pack, so they are not searched where somebody else may write them.
        folder = None if pack.path is None or pack.source.is_from_elsewhere else os.path.dirname(pack.path)
        statics = check_statics(pack.binary, pack.sha256)
        handle = open_library(pack.binary, contents, folder)
        remember_statics(statics)
        # The library's own table gives a thousand addresses far sooner than `dlsym` does.
        start = find_start(handle)
        return _Library(handle, contents.functions, {} if start is None else contents.places, start or 0)

    def unload_binary(self, handle: _Library) -> None:
        close_library(handle.handle)

    def find_function(self, handle: _Library, name: str) -> int:
        if (place := handle.places.get(name)) is not None:
            return handle.start + place
        # `dlsym` alone would also find data, and functions of the libraries that this one needs.
        is_own = handle.functions is None or name in handle.functions
        if address := is_own and find_symbol(handle.handle, name):
            return address
        raise LoadError(describe_missing_function(name, handle.functions or frozenset()))

    def make_launcher(self, stub: Stub, signature: Signature | None) -> Launcher:
        if stub.json_info.dialect is Dialect.AKG_CPU:
            return akg_launcher(stub.handle)
        if signature is None:
            address = stub.handle
            return lambda values, _options: ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(values))(address)(*values)
        function = function_at(stub.handle, signature)
        return lambda values, _options: function(*values)

    def bind_launch(
        self, stub: Stub, signature: Signature | None, values: Sequence[Any], options: LaunchOptions
    ) -> Callable[[], object]:
        if signature is None or stub.json_info.dialect is Dialect.AKG_CPU:
            return super().bind_launch(stub, signature, values, options)
        return partial(function_at(stub.handle, signature), *values)


def _memory_at(addr: int, size: int) -> memoryview:
    return memoryview((ctypes.c_char * size).from_address(addr)).cast("B")


@cache
def _host_header() -> elf.ElfHeader:
    """The interpreter's own header says what this process can load, even under an emulator."""

    for path in ("/proc/self/exe", sys.executable):
        try:
            with open(path, "rb") as file:
                if header := elf.read_header(file.read(20)):
                    return header
        except OSError:
            continue
    raise LoadError("this host's machine type is unknown, as the Python executable cannot be read")
