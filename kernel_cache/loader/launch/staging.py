"""Getting the tensors of one call to where the device can use them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from kernel_cache.closing import Closing
from kernel_cache.errors import ArgumentError
from kernel_cache.loader.context import DeviceContext
from kernel_cache.loader.device_array import DeviceView, start_of
from kernel_cache.loader.host_arrays import HOST_ARRAYS, Array, check_memory
from kernel_cache.loader.memory import Address
from kernel_cache.pack.argument import Argument
from kernel_cache.pack.dtypes import ITEM_SIZES


class Staged(NamedTuple):
    """A tensor as its caller knows it, and as the kernel finds it. `held` must live while the kernel runs."""

    array: Any
    shape: tuple[int, ...]
    held: object = None
    strides: tuple[int, ...] | None = None  # in bytes, like the offset; None if it is C-contiguous
    offset: int = 0

    @property
    def is_dense(self) -> bool:
        return self.strides is None and not self.offset


class Staging(Closing):
    """Host arrays are copied in and out, and device arrays are used in place.

    New outputs are on the device if any tensor of the call is. With `copies` off, all of them must be.
    """

    def __init__(self, context: DeviceContext, stream: Any, *, copies: bool = True) -> None:
        self._context = context
        self._stream = stream
        self._copies = copies
        self._is_on_device = not copies
        self._buffers = ExitStack()
        self._fetches: list[Callable[[], object]] = []
        self._written: list[tuple[str, Array, object]] = []
        self._copied: dict[tuple[object, ...], Address] = {}

    def close(self) -> None:
        self._buffers.close()

    def take(self, argument: Argument, value: Any) -> tuple[Staged, int]:
        if self._context.shares_host_memory:
            return _in_place(*HOST_ARRAYS.take(argument, value))
        if argument.storage == "image":
            return self._take_image(argument, value)
        with naming(argument):
            if (view := self._context.view_of(value, self._stream)) is None:
                self._require_copies()
        if view is None:
            return self._copy_in(argument, *HOST_ARRAYS.take(argument, value))
        return self._take_view(argument, value, view)

    def make(self, argument: Argument, shape: tuple[int, ...]) -> tuple[Staged, int]:
        if self._context.shares_host_memory:
            return _in_place(*HOST_ARRAYS.make(argument, shape))
        if argument.direction == "work" and self._copies:
            return Staged(None, shape), self._allocate(prod(shape) * ITEM_SIZES[argument.dtype]).addr
        if argument.storage == "image":
            on_host = None if self._is_on_device else HOST_ARRAYS.make(argument, shape)[0]
            return self._stage_image(argument, on_host, None, shape)
        if self._is_on_device:
            return self.take(argument, self._context.empty(shape, argument.dtype, self._stream))
        array, _ = HOST_ARRAYS.make(argument, shape)
        buffer = self._allocate(array.nbytes)
        self._fetch_later(array, partial(self._context.copy_into, address=buffer, stream=self._stream))
        return Staged(array, shape), buffer.addr

    def finish(self) -> None:
        """Wait for the kernel, and copy what it wrote to the host's arrays."""
        self._context.sync_stream(self._stream)
        for fetch in self._fetches:
            fetch()

    def _take_view(self, argument: Argument, value: Any, view: DeviceView) -> tuple[Staged, int]:
        if view.dtype != argument.dtype:
            raise ArgumentError(f"argument {argument.name!r} has dtype {view.dtype}, expected {argument.dtype}")
        addr, alive = view.addr, None
        if view.offset and not argument.has_offset:
            with naming(argument):
                addr, alive = start_of(self._context, view)
        offset, item_size = view.offset if argument.has_offset else 0, ITEM_SIZES[view.dtype]
        strides = None if view.strides is None or view.is_contiguous else view.strides
        is_aligned = addr % min(item_size, 8) == 0 and offset % item_size == 0
        is_laid_out = strides is None or argument.takes_layout(view.shape, strides)
        check_memory(argument, is_laid_out, is_aligned, view.is_writable)
        self._is_on_device = True
        return Staged(value, view.shape, (view, alive), strides, offset), addr

    def _require_copies(self) -> None:
        if not self._copies:
            raise ArgumentError(f"must be on {self._context.key} to be bound; copy it there with to_device()")

    def _copy_in(self, argument: Argument, array: Array, host_addr: int) -> tuple[Staged, int]:
        # An array that is passed twice is one buffer, as on the CPU. An output that the caller supplies is
        # copied in too, so that what the kernel does not write stays as it was.
        place = (host_addr, array.nbytes, None if array.flags.c_contiguous else (array.shape, array.strides))
        buffer = self._copied.get(place)
        if buffer is None:
            buffer = self._copied[place] = self._allocate(array.nbytes)
            self._context.copy_to_device(buffer, np.ascontiguousarray(array), self._stream)
        if argument.direction != "in":
            for name, other, its_place in self._written:
                if its_place != place and np.shares_memory(array, other):  # each would be copied back over the other
                    raise ArgumentError(f"arguments {name!r} and {argument.name!r} overlap, and both are written")
            self._written.append((argument.name, array, place))
            self._fetch_later(array, partial(self._context.copy_into, address=buffer, stream=self._stream))
        return Staged(array, array.shape), buffer.addr

    def _take_image(self, argument: Argument, value: Any) -> tuple[Staged, int]:
        opencl: Any = self._context
        if opencl.is_image(value):
            self._is_on_device = True
            return self._stage_image(argument, None, value, ())
        if not self._copies or self._context.view_of(value, self._stream) is not None:
            otherwise = ", or on the host" if self._copies else ""
            raise ArgumentError(f"argument {argument.name!r} must be a pyopencl.Image{otherwise}")
        array, _ = HOST_ARRAYS.take(replace(argument, free_axes=tuple(range(len(argument.shape)))), value)
        return self._stage_image(argument, array, np.ascontiguousarray(array), array.shape)

    def _stage_image(
        self, argument: Argument, array: Array | None, contents: Any, shape: tuple[int, ...]
    ) -> tuple[Staged, int]:
        opencl: Any = self._context
        image, shape = opencl.stage_image(argument, contents, shape, self._stream)
        if array is not None and argument.direction != "in":
            self._fetch_later(array, partial(opencl.fetch_image, image=image, stream=self._stream))
        return Staged(image if array is None else array, shape, image), image.int_ptr

    def _fetch_later(self, array: Array, fetch_into: Callable[[Array], object]) -> None:
        def through_a_copy() -> None:
            fetch_into(packed := np.empty(array.shape, array.dtype))
            array[...] = packed

        self._fetches.append(partial(fetch_into, array) if array.flags.c_contiguous else through_a_copy)

    def _allocate(self, size: int) -> Address:
        """Allocate a buffer that the context does not track, or another thread's `close` could free it in use."""
        if size >= 1 << 62:
            raise ArgumentError(f"cannot allocate {size:,} bytes")
        addr = self._context.allocate_memory(self._context.aligned_size(size))
        self._buffers.callback(self._context.free_memory, addr)
        return Address(addr, size)


@contextmanager
def naming(argument: Argument) -> Iterator[None]:
    try:
        yield
    except ArgumentError as error:
        raise ArgumentError(f"argument {argument.name!r} {error}") from None


def _in_place(array: Array, addr: int) -> tuple[Staged, int]:
    return Staged(array, array.shape, None, None if array.flags.c_contiguous else array.strides), addr
