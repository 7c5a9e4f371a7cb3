"""The tensors of one `enqueue`: used where they lie if they can be, and made by their own framework."""

from math import prod
from typing import Any

from kernel_cache.errors import ArgumentError
from kernel_cache.loader.context import DeviceContext
from kernel_cache.loader.frameworks import HOST, Framework, Location, framework_of
from kernel_cache.loader.launch.staging import Staged, Staging, naming
from kernel_cache.pack.argument import Argument
from kernel_cache.pack.dtypes import ITEM_SIZES


class FrameworkArrays(Staging):
    """Stages as a call does, except for arrays of torch or CuPy. New ones are the `framework`'s, at its `location`."""

    def __init__(self, context: DeviceContext, stream: Any, framework: Framework | None, location: Location) -> None:
        super().__init__(context, stream)
        self._framework = framework
        self._location = location
        self._here = HOST if context.shares_host_memory else (context.key.device_name, context.key.device_id)
        # Whether every tensor is the framework's own and on the device, so that its allocator knows when it is free.
        self.is_all_native = True

    @property
    def has_copies(self) -> bool:
        return bool(self._copied or self._fetches)

    def take(self, argument: Argument, value: Any) -> tuple[Staged, int]:
        source, framework = value, framework_of(value)
        if framework is not None:
            location = framework.location_of(value)
            with naming(argument):
                if location != self._here and location != HOST:
                    raise ArgumentError(f"is on {location[0]}:{location[1]}, not {self._context.key}")
                view = framework.view(value)
            if location == self._here or view.dtype != argument.dtype:
                self.is_all_native &= type(framework) is type(self._framework)
                if location != HOST:  # its own stream is another if the kernel has been given one
                    self._context.order_streams(
                        self._context.convert_stream(framework.current_stream(location)), self._stream
                    )
                return self._take_view(argument, value, view)
            source = value.detach()
        self.is_all_native = False
        staged, addr = super().take(argument, source)
        return Staged(value, staged.shape, staged, staged.strides, staged.offset), addr

    def make(self, argument: Argument, shape: tuple[int, ...]) -> tuple[Staged, int]:
        is_scratch = argument.direction == "work" and not self._context.shares_host_memory
        if self._framework is not None and (self._location == self._here or not is_scratch):
            return self.take(argument, self._framework.empty(shape, argument.dtype, self._location))
        if is_scratch:  # as an array, which can outlive this call
            scratch = self._context.empty([prod(shape) * ITEM_SIZES[argument.dtype]], "uint8", self._stream)
            view = self._context.view_of(scratch, self._stream)
            assert view is not None
            return Staged(None, shape, scratch), view.addr
        return super().make(argument, shape)
