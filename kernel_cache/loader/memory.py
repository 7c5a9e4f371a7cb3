"""A device's memory: the checks and bookkeeping that all devices share, over a few calls of their own."""

import operator
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

from kernel_cache.errors import ArgumentError, brief


@dataclass(frozen=True, slots=True)
class Address:
    """A buffer in a device's memory. On OpenCL, `addr` is a `cl_mem` handle."""

    addr: int
    size: int
    _block: "_Block | None" = field(default=None, repr=False, compare=False)

    @property
    def is_freed(self) -> bool:
        """Known only of one that kcache allocated."""
        return self._block is not None and self.addr not in self._block.parts


class TensorList(NamedTuple):
    """Several tensors that a kernel takes as one argument."""

    addrs: list[int]
    shapes: list[tuple[int, ...]]


@dataclass(slots=True)
class _Block:
    """One allocation of the driver's, and the buffers in it that are not freed yet."""

    addr: int
    size: int
    parts: list[int]


class DeviceMemory(ABC):
    """A stream of None is the context's default one."""

    alignment = 16

    def __init__(self) -> None:
        self._blocks: dict[int, _Block] = {}
        # Reentrant, since the garbage collector may free an array at any point.
        self._memory_lock = threading.RLock()

    @abstractmethod
    def initialize(self) -> None: ...

    @abstractmethod
    def native_stream(self, stream: Any) -> Any: ...

    @abstractmethod
    def allocate_memory(self, size: int) -> int:
        """The address of `size` new bytes. The size is an aligned one, and never 0."""

    @abstractmethod
    def free_memory(self, addr: int) -> None:
        """Free it, without harm to work that is still queued."""

    @abstractmethod
    def write_memory(self, addr: int, source: memoryview, stream: Any) -> None:
        """Copy bytes from the host, after the stream's earlier work, and wait for that."""

    @abstractmethod
    def read_memory(self, target: memoryview, addr: int, stream: Any) -> None:
        """Copy bytes to the host, after the stream's earlier work, and wait for that."""

    def copy_memory(self, target: int, source: int, size: int, stream: Any) -> None:
        through_host = memoryview(bytearray(size))
        self.read_memory(through_host, source, stream)
        self.write_memory(target, through_host, stream)

    def fill_memory(self, addr: int, size: int, pattern: bytes, stream: Any) -> None:
        """`size` is a multiple of the pattern's length."""
        self.write_memory(addr, memoryview(pattern * (size // len(pattern))), stream)

    def part_of_memory(self, addr: int, offset: int, size: int) -> int:
        """The address of a part of an allocation. It stays valid until `free_memory(addr)`."""
        return addr + offset

    def offset_address(self, addr: int, offset: int, size: int) -> tuple[int, object]:
        """The address of a part of anyone's buffer, and an object that keeps it valid."""
        return addr + offset, None

    def aligned_size(self, size: int) -> int:
        """The bytes that a buffer of `size` takes up on this device."""
        return -(-max(size, 1) // self.alignment) * self.alignment

    @property
    def allocated_bytes(self) -> int:
        """What `allocate` and `allocate_continuous` hold now, with their padding."""
        with self._memory_lock:
            return sum({block.addr: block.size for block in list(self._blocks.values())}.values())

    def allocate(self, size: int) -> Address:
        """A buffer of `size` bytes, aligned as the device needs."""
        size = _checked_size(size)
        self.initialize()
        addr = self.allocate_memory(aligned := self.aligned_size(size))
        with self._memory_lock:
            self._blocks[addr] = block = _Block(addr, aligned, [addr])
        return Address(addr, size, block)

    def allocate_continuous(self, sizes: Iterable[int], offsets: Sequence[int] | None = None) -> list[Address]:
        """Buffers in one allocation, which goes when each has been freed.

        They lie one after another, or at `offsets`, which are multiples of `alignment` and may overlap.
        """
        sizes = list(map(_checked_size, sizes))
        self.initialize()
        aligned = list(map(self.aligned_size, sizes))
        starts = list(accumulate(aligned, initial=0))[:-1] if offsets is None else list(map(_checked_size, offsets))
        if len(starts) != len(sizes) or any(start % self.alignment for start in starts):
            raise ArgumentError(f"offsets must be one multiple of {self.alignment} per size, not {brief(offsets)}")
        if not sizes:
            return []
        total = _checked_size(max(map(operator.add, starts, aligned)))
        block = _Block(self.allocate_memory(total), total, [])
        try:
            block.parts = [self.part_of_memory(block.addr, *part) for part in zip(starts, aligned, strict=True)]
        except BaseException:
            self.free_memory(block.addr)
            raise
        with self._memory_lock:
            self._blocks.update(dict.fromkeys(block.parts, block))
        return [Address(addr, size, block) for addr, size in zip(block.parts, sizes, strict=True)]

    def free(self, address: Address) -> None:
        addr = _checked_address(address).addr
        with self._memory_lock:
            block = self._blocks.get(addr)
            if block is None:
                raise ArgumentError(f"{address} was not allocated by {self}, or is freed already")
            block.parts.remove(addr)
            if addr not in block.parts:
                del self._blocks[addr]
            is_last = not block.parts
        if is_last:
            self.free_memory(block.addr)

    def copy_to_device(self, address: Address, data: Any, stream: Any = None) -> None:
        """Copy a host buffer or array to the start of `address`, and wait."""
        source = _bytes_of(data)
        if source.nbytes > _checked_address(address).size:
            raise ArgumentError(f"{source.nbytes:,} bytes do not fit a buffer of {address.size:,}")
        if source.nbytes:
            self.write_memory(address.addr, source, self.native_stream(stream))

    def copy_to_host(self, address: Address, stream: Any = None) -> bytes:
        """The buffer's bytes, once the stream's work is done."""
        target = bytearray(_checked_address(address).size)
        self.copy_into(target, address, stream)
        return bytes(target)

    def copy_into(self, target: Any, address: Address, stream: Any = None) -> None:
        """Fill a contiguous host buffer or array from the start of `address`, once the stream's work is done."""
        view = _bytes_of(target, is_written=True)
        if view.nbytes > _checked_address(address).size:
            raise ArgumentError(f"a buffer of {address.size:,} bytes cannot fill {view.nbytes:,}")
        if view.nbytes:
            self.read_memory(view, address.addr, self.native_stream(stream))

    def copy_on_device(self, target: Address, source: Address, stream: Any = None) -> None:
        """Queue a copy of `source` to the start of `target`."""
        if _checked_address(source).size > _checked_address(target).size:
            raise ArgumentError(f"{source.size:,} bytes do not fit a buffer of {target.size:,}")
        if source.size:
            self.copy_memory(target.addr, source.addr, source.size, self.native_stream(stream))

    def fill(self, address: Address, pattern: bytes, stream: Any = None) -> None:
        """Queue a fill with as many whole copies of `pattern` as fit."""
        if not isinstance(pattern, bytes) or not pattern:
            raise ArgumentError(f"a pattern is one or more bytes, not {brief(pattern)}")
        if size := _checked_address(address).size // len(pattern) * len(pattern):
            self.fill_memory(address.addr, size, pattern if any(pattern) else b"\0", self.native_stream(stream))

    def _free_all(self) -> None:
        with self._memory_lock:
            blocks, self._blocks = {block.addr: block for block in list(self._blocks.values())}, {}
            for block in blocks.values():
                block.parts = []
        for addr in blocks:
            self.free_memory(addr)


def _checked_size(size: Any) -> int:
    if not hasattr(size, "__index__") or not 0 <= size < 1 << 62:
        raise ArgumentError(f"cannot allocate {brief(size)} bytes")
    return operator.index(size)


def _checked_address(address: object) -> Address:
    if not isinstance(address, Address):
        raise ArgumentError(f"expected an Address, not {type(address).__name__}")
    if address.is_freed:
        raise ArgumentError(f"{address} is freed already")
    return address


def _bytes_of(data: Any, *, is_written: bool = False) -> memoryview:
    if hasattr(data, "__array_interface__") and data.flags.c_contiguous and not data.dtype.hasobject:
        data = data.reshape(-1).view("u1")  # the buffer protocol has no word for bfloat16
    try:
        view = memoryview(data)
    except (TypeError, ValueError):
        raise ArgumentError(f"expected a host buffer or array, not {type(data).__name__}") from None
    if is_written and (view.readonly or not view.c_contiguous):
        raise ArgumentError("the host buffer must be contiguous and writable")
    return view.cast("B") if view.c_contiguous and view.nbytes else memoryview(view.tobytes())
