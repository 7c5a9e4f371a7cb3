"""The host CPU as a device: a binary is a shared library, and a launch is a call."""

import ctypes
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

from kernel_cache.errors import ArgumentError, KernelCacheError, LoadError
from kernel_cache.pack import elf
from kernel_cache.pack.enums import Dialect, Processor
from kernel_cache.pack.pack import KernelPack
from kernel_cache.pack.signature import Signature
from kernel_cache.pack.symbols import describe_missing_function
from kernel_cache.runtime.context import Address, DeviceContext, DeviceContextKey, Launcher, Stub
from kernel_cache.runtime.dlopen import close_library, find_symbol, libc, open_library
from kernel_cache.runtime.host_cpu import missing_features

ALIGNMENT = 64  # a cache line, and the widest vector load

_aligned_alloc = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)(("aligned_alloc", libc))
_free = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(("free", libc))
_C_NAMES = {"float32": "float", "float64": "double"}


@dataclass(frozen=True, slots=True)
class _Library:
    handle: int
    functions: frozenset[str] | None


class CpuContext(DeviceContext):
    processor = Processor.CPU
    shares_host_memory = True

    def __init__(self, key: DeviceContextKey) -> None:
        super().__init__(key)
        self._allocated: dict[int, int] = {}

    @property
    def allocated_bytes(self) -> int:
        return sum(self._allocated.copy().values())

    def allocate(self, size: int) -> Address:
        if not 0 <= size < 1 << 62:
            raise ArgumentError(f"cannot allocate {size:,} bytes")
        pointer = _aligned_alloc(ALIGNMENT, -(-max(size, 1) // ALIGNMENT) * ALIGNMENT)
        if not pointer:
            raise KernelCacheError(f"{self.key}: out of memory allocating {size:,} bytes")
        self._allocated[pointer] = size
        return Address(pointer, size)

    def free(self, address: Address) -> None:
        if self._allocated.pop(address.addr, None) is None:
            raise ArgumentError(f"{address} was not allocated by {self.key}, or is freed already")
        _free(address.addr)

    def close(self) -> None:
        for pointer, size in self._allocated.copy().items():
            self.free(Address(pointer, size))

    def copy_to_device(self, address: Address, data: Any) -> None:
        source = memoryview(data)
        if source.nbytes > address.size:
            raise ArgumentError(f"{source.nbytes:,} bytes do not fit a buffer of {address.size:,}")
        ctypes.memmove(address.addr, source.tobytes(), source.nbytes)

    def copy_to_host(self, address: Address) -> bytes:
        return bytes((ctypes.c_char * address.size).from_address(address.addr))

    def fill(self, address: Address, pattern: bytes, stream: Any = None) -> None:
        if any(pattern):
            self.copy_to_device(address, pattern * (address.size // len(pattern)))
        else:
            ctypes.memset(address.addr, 0, address.size)

    def sync_stream(self, stream: Any = None) -> None:
        """Nothing to wait for: a launch returns when the kernel has."""

    def check(self, pack: KernelPack) -> None:
        header, host = elf.read_header(pack.binary), _host_header()
        if header is not None and header.machine != host.machine:
            raise LoadError(f"the binary is for {header.machine_name}, and this host is {host.machine_name}")
        super().check(pack)
        if header is None:
            raise LoadError("the binary is not an ELF library or object file")
        if (header.is_64_bit, header.byte_order) != (host.is_64_bit, host.byte_order):
            raise LoadError("the binary's word size or byte order is not this host's")
        if missing := missing_features(pack.json_info.needs.cpu_features):
            raise LoadError(f"the binary needs {', '.join(missing)}, which this processor lacks")

    def needs_linking(self, pack: KernelPack) -> bool:
        header = elf.read_header(pack.binary)
        return header is not None and header.file_type == elf.TYPE_OBJECT

    def load_binary(self, pack: KernelPack) -> _Library:
        try:
            contents = elf.read_contents(pack.binary)
        except ValueError as error:
            raise LoadError(f"the binary matches its sha256, but {error}") from None
        return _Library(open_library(pack.binary, contents.needed), contents.functions)

    def unload_binary(self, handle: _Library) -> None:
        close_library(handle.handle)

    def find_function(self, handle: _Library, name: str) -> int:
        # `dlsym` alone would also find data, and functions of the libraries that this one needs.
        is_own = handle.functions is None or name in handle.functions
        if address := is_own and find_symbol(handle.handle, name):
            return address
        raise LoadError(describe_missing_function(name, handle.functions or frozenset()))

    def make_launcher(self, stub: Stub, signature: Signature | None) -> Launcher:
        if stub.json_info.dialect is Dialect.AKG_CPU:
            from kernel_cache.runtime.akg_cpu import akg_launcher

            return akg_launcher(stub.handle)
        if signature is None:

            def launch_addresses(addresses: Sequence[int | float], _stream: Any) -> None:
                ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(addresses))(stub.handle)(*addresses)

            return launch_addresses
        function = _prototype(signature)(stub.handle)
        return lambda values, _stream: function(*values)


@lru_cache(maxsize=1024)
def _prototype(signature: Signature) -> Any:
    types = [
        ctypes.c_void_p if each.direction else getattr(ctypes, f"c_{_C_NAMES.get(each.dtype, each.dtype)}")
        for each in signature.arguments
    ]
    return ctypes.CFUNCTYPE(None, *types)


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
