"""Getting the tensors of one call to where the device can use them."""

from contextlib import ExitStack
from dataclasses import dataclass
from math import prod
from typing import Any

from kernel_cache.errors import ArgumentError
from kernel_cache.pack.signature import ITEM_SIZES, Argument
from kernel_cache.runtime.context import DeviceContext
from kernel_cache.runtime.device_array import start_of
from kernel_cache.runtime.host_arrays import Array, HostArrays, check_memory
from kernel_cache.runtime.memory import Address

_HOST = HostArrays()


@dataclass(frozen=True, slots=True)
class Staged:
    """A tensor as its caller knows it, and what must stay alive while the kernel uses it."""

    array: Any
    shape: tuple[int, ...]
    held: object = None


class Staging:
    """Host arrays are copied in and out, and device arrays are used in place.

    New outputs are on the device if any tensor of the call is. With `copies` off, all of them must be.
    """

    def __init__(self, context: DeviceContext, stream: Any, *, copies: bool = True) -> None:
        self._context = context
        self._stream = stream
        self._copies = copies
        self._is_on_device = not copies
        self._buffers = ExitStack()
        self._to_fetch: list[tuple[Array, Address]] = []
        self._copied: dict[tuple[int, int], Address] = {}

    def __enter__(self) -> "Staging":
        return self

    def __exit__(self, *_exception: object) -> None:
        self._buffers.close()

    def take(self, argument: Argument, value: Any) -> tuple[Staged, int]:
        if self._context.shares_host_memory:
            return _in_place(*_HOST.take(argument, value))
        try:
            view = self._context.view_of(value, self._stream)
            if view is None and not self._copies:
                raise ArgumentError(f"must be on {self._context.key} to be bound; copy it there with to_device()")
            if view is not None and view.dtype != argument.dtype:
                raise ArgumentError(f"has dtype {view.dtype}, expected {argument.dtype}")
            addr, alive = (0, None) if view is None else start_of(self._context, view)
        except ArgumentError as error:
            raise ArgumentError(f"argument {argument.name!r} {error}") from None
        if view is None:
            return self._copy_in(argument, *_HOST.take(argument, value))
        is_aligned = addr % min(ITEM_SIZES[view.dtype], 8) == 0
        check_memory(argument, view.is_contiguous, is_aligned, view.is_writable)
        self._is_on_device = True
        return Staged(value, view.shape, (view, alive)), addr

    def make(self, argument: Argument, shape: tuple[int, ...]) -> tuple[Staged, int]:
        if self._context.shares_host_memory:
            return _in_place(*_HOST.make(argument, shape))
        if argument.direction == "work" and self._copies:
            return Staged(None, shape), self._allocate(prod(shape) * ITEM_SIZES[argument.dtype]).addr
        if self._is_on_device:
            return self.take(argument, self._context.empty(shape, argument.dtype, self._stream))
        array, _ = _HOST.make(argument, shape)
        self._to_fetch.append((array, buffer := self._allocate(array.nbytes)))
        return Staged(array, shape), buffer.addr

    def finish(self) -> None:
        """Wait for the kernel, and copy what it wrote to the host's arrays."""
        self._context.sync_stream(self._stream)
        for array, buffer in self._to_fetch:
            self._context.copy_into(array, buffer, self._stream)

    def _copy_in(self, argument: Argument, array: Array, host_addr: int) -> tuple[Staged, int]:
        # An array that is passed twice is one buffer, as on the CPU. An output that the caller supplies is
        # copied in too, so that what the kernel does not write stays as it was.
        buffer = self._copied.get((host_addr, array.nbytes))
        if buffer is None:
            buffer = self._copied[host_addr, array.nbytes] = self._allocate(array.nbytes)
            self._context.copy_to_device(buffer, array, self._stream)
        if argument.direction != "in":
            self._to_fetch.append((array, buffer))
        return Staged(array, array.shape), buffer.addr

    def _allocate(self, size: int) -> Address:
        """Off the context's books, so that another thread's `close` does not take it from a running kernel."""
        if size >= 1 << 62:
            raise ArgumentError(f"cannot allocate {size:,} bytes")
        addr = self._context.allocate_memory(self._context.aligned_size(size))
        self._buffers.callback(self._context.free_memory, addr)
        return Address(addr, size)


def _in_place(array: Array, addr: int) -> tuple[Staged, int]:
    return Staged(array, array.shape), addr
