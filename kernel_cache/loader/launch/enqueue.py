"""`enqueue`: a call that follows its arrays' framework, and does not wait."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from kernel_cache.errors import ArgumentError, DeviceError, KernelCacheError
from kernel_cache.loader import dlpack
from kernel_cache.loader.context import DeviceContext
from kernel_cache.loader.device_array import DeviceArray
from kernel_cache.loader.frameworks import HOST, Framework, Location, framework_of, other_library
from kernel_cache.loader.launch.binder import Layout
from kernel_cache.loader.launch.calls import Calls
from kernel_cache.loader.launch.framework_arrays import FrameworkArrays
from kernel_cache.loader.launch.repeats import Checked, Repeats
from kernel_cache.loader.stub import Stub
from kernel_cache.pack.argument import Argument
from kernel_cache.pack.signature import Signature, dtype_name


class Enqueuer:
    """Checks and queues the calls of one kernel. `on_device` gives the same kernel's `enqueue` on another device."""

    def __init__(
        self,
        context: DeviceContext,
        stub: Stub,
        signature: Signature,
        calls: Calls,
        stream: Any,
        on_device: Callable[[int], Callable[..., Any]] | None,
    ) -> None:
        self._context = context
        self._name = stub.json_info.source_name or stub.name
        self._stub: Stub | None = stub
        self._calls = calls
        self._stream = stream
        self._on_device = on_device
        self._others: dict[int, Callable[..., Any]] = {}
        self._repeats = Repeats(signature, calls.sizing)

    def as_function(self) -> Callable[..., Any]:
        """Return `enqueue` itself: native code that comes here for what it has not seen, or else plain Python."""
        return self._repeats.in_front_of(self._run)

    def close(self) -> None:
        self._stub = None
        self._repeats.forget()
        self._others.clear()

    def _run(self, key: bytes | None, /, *args: Any, **keywords: Any) -> Any:
        """`key` stands for all that the checks depend on, if the native code could tell that."""
        stub = self._stub  # which keeps the code loaded, should another thread close the kernel meanwhile
        if stub is None:
            raise KernelCacheError(f"{self._name}: this KernelMod is closed")
        given = (*args, *keywords.values())
        framework, location = _framework_among(given)
        if self._on_device and (number := self._device_of(location, given)) != self._context.key.device_id:
            if number not in self._others:
                self._others[number] = self._on_device(number)
            return self._others[number](*args, **keywords)
        try:
            return self._run_here(stub, key, framework, location, args, keywords)
        except (ArgumentError, DeviceError) as error:
            raise type(error)(f"{self._name}: {error}") from error.__cause__

    def _run_here(
        self,
        stub: Stub,
        key: bytes | None,
        framework: Framework | None,
        location: Location,
        args: Sequence[Any],
        keywords: Mapping[str, Any],
    ) -> Any:
        context, calls = self._context, self._calls
        find_stream = self._stream_finder(framework, location)
        stream = find_stream()
        with FrameworkArrays(context, stream, framework, location) as arrays:
            values, tensors, layout = calls.check(args, keywords, arrays)
            calls.launch(values, layout, stream)
            is_orderly = framework is not None and arrays.is_all_native and self._stream is None
            if arrays.has_copies:
                arrays.finish()
            elif not (is_orderly or context.shares_host_memory):
                context.hold_until_done(stream, (tensors, stub))  # or their memory could be used again meanwhile
                for own_stream in {_stream_of(staged.array) for staged in tensors if staged} - {None}:
                    context.order_streams(stream, own_stream)  # an array is read on its own stream
        if key is not None and (is_orderly or context.shares_host_memory):
            launch = None if calls.is_bare else partial(_launch_again, self._name, calls, layout, find_stream)
            self._repeats.remember(key, Checked(stub, values, tensors, layout, framework, location, launch))
            if self._stub is None:  # another thread has closed it meanwhile
                self._repeats.forget()
        outputs = [staged and staged.array for staged in tensors]
        if framework is None and layout.to_make and (library := other_library((*args, *keywords.values()))):
            for index, argument, _ in layout.to_make:
                if argument.direction == "out" and isinstance(outputs[index], (np.ndarray, DeviceArray)):
                    outputs[index] = _in_library(library, argument, outputs[index])
        return calls.outputs(outputs)

    def _device_of(self, location: Location, values: Sequence[Any]) -> int:
        """Return the number of the device of our kind that the first array on one lies on."""
        own = self._context.key
        if location[0] == own.device_name:
            return location[1]
        devices = (
            each.__dlpack_device__() for each in values if not framework_of(each) and hasattr(each, "__dlpack_device__")
        )
        return next(
            (number for kind, number in devices if kind == dlpack.CUDA and own.device_name == "cuda"), own.device_id
        )

    def _stream_finder(self, framework: Framework | None, location: Location) -> Callable[[], Any]:
        context, given = self._context, self._stream
        if given is not None or framework is None or location[0] != context.key.device_name or location == HOST:
            return lambda: context.native_stream(given)
        return lambda: context.native_stream(framework.current_stream(location))


def _launch_again(
    name: str, calls: Calls, layout: Layout, find_stream: Callable[[], Any], values: Sequence[Any]
) -> None:
    try:
        calls.launch(values, layout, find_stream())
    except DeviceError as error:
        raise DeviceError(f"{name}: {error}") from error.__cause__


def _framework_among(values: Sequence[Any]) -> tuple[Framework | None, Location]:
    """The first array that is on a device decides, or else the first of a framework."""
    first = None
    for value in values:
        if (framework := framework_of(value)) is not None:
            if (location := framework.location_of(value)) != HOST:
                return framework, location
            first = first or framework
    return first, HOST


def _stream_of(array: Any) -> Any:
    """Our own arrays and PyOpenCL's each belong to a stream."""
    return array.stream if isinstance(array, DeviceArray) else getattr(array, "queue", None)


def _in_library(library: Any, argument: Argument, array: Any) -> Any:
    """An immutable array cannot be allocated first and filled later, so the library takes over the filled one."""
    try:
        taken = library.from_dlpack(array)
    except (BufferError, TypeError):  # NumPy exports no bfloat16
        taken = library.asarray(array)
    if (dtype := dtype_name(taken.dtype).rpartition(".")[2]) != argument.dtype:
        cause = f"{library.__name__} would turn its {argument.dtype} into {dtype}"
        raise ArgumentError(f"output {argument.name!r} cannot be returned: {cause}; in JAX, set jax_enable_x64")
    return taken
