"""Repeating a call that has passed its checks, in native code.

`repeat_call.c` reads each argument's dtype, shape, strides and device, and makes a key of those. Python checks the
first call with each key, and leaves a plan under it. The native code then only fills in addresses and numbers. It
decides nothing and words no error, so everything works without it, only more slowly.

The arrays must be NumPy's, CuPy's, or those of a torch that has DLPack's C interface. Each call is checked if the
kernel has over 32 arguments, or on the CPU over 8 floats. So it is with an image, local memory, a complex tensor, or a
scalar that is no plain number.
"""

import itertools
import struct
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from kernel_cache.loader.dlpack import is_torch_tensor
from kernel_cache.loader.frameworks import CuPy, Framework, Location, Torch, framework_of
from kernel_cache.loader.host_arrays import HOST_ARRAYS
from kernel_cache.loader.launch.binder import MOST_LAYOUTS, Layout
from kernel_cache.loader.launch.torch_storage import show_torch_to
from kernel_cache.loader.scalars import argument_formats, slot_format
from kernel_cache.loader.stub import Stub
from kernel_cache.pack.argument import Argument
from kernel_cache.pack.dtypes import ITEM_SIZES
from kernel_cache.pack.enums import Dialect, Processor
from kernel_cache.pack.signature import Signature

native: Any = None
with suppress(ImportError):  # it is built only where there is a compiler
    native = import_module(f"{__package__}.repeat_call")

_MOST_FLOATS = 8  # what a call passes in registers, on x86-64 and AArch64 alike
_WIDENED = str.maketrans("bhi", "qqq")
_numbers = itertools.count()


class Checked(NamedTuple):
    """A call that has just been made. Without `launch`, the kernel is a C function that takes `values` as they are."""

    stub: Stub
    values: Sequence[Any]
    tensors: Sequence[Any]
    layout: Layout
    framework: Framework | None
    location: Location
    launch: Callable[[Sequence[Any]], None] | None


class Repeats:
    """The plans for one kernel. `sizing` has the places of the scalars that a launch's sizes depend on."""

    def __init__(self, signature: Signature, sizing: Sequence[int]) -> None:
        self._signature = signature
        self._sizing = sizing
        self._plans: dict[bytes, tuple[Any, ...]] = {}
        self._formats = argument_formats(signature, 0, Processor.CPU)
        self._slots = struct.Struct(slot_format(self._formats))

    def in_front_of(self, run: Callable[..., Any]) -> Callable[..., Any]:
        """Return a function that follows a plan if there is one, and else passes the key and its arguments to `run`."""
        arguments = self._signature.arguments
        is_plain = all(each.storage == "buffer" and not each.is_packed for each in arguments)
        is_simple = native and len(arguments) <= native.MOST_SLOTS and is_plain
        # torch's description of a complex tensor leaves out that it is a lazy conjugate.
        if not is_simple or any(each.dtype.startswith("complex") for each in arguments):
            return partial(run, None)
        roles = {each.name: self._role(slot, each) for slot, each in enumerate(arguments) if not each.component}
        by_place = tuple(roles[each.name] for each in self._signature.passed)
        function: Callable[..., Any] = native.make((by_place, roles, self._plans, run, np.ndarray, _describe))
        return function

    def remember(self, key: bytes, call: Checked) -> None:
        arguments, made = self._signature.arguments, {slot for slot, _, _ in call.layout.to_make}
        floats = [slot for slot, code in enumerate(self._formats) if code in "fd"]
        is_direct = call.stub.json_info.dialect is not Dialect.AKG_CPU and len(floats) <= _MOST_FLOATS
        given = [staged.array for slot, staged in enumerate(call.tensors) if staged and slot not in made]
        is_known = all(type(each) is np.ndarray or framework_of(each) for each in given)
        if any(map(_may_be_negated, given)):
            return
        # Each call must see a tensor of torch_npu, whose format is no part of the key.
        if not is_known or call.location[0] == "ascend" or (call.launch is None and not is_direct):
            return
        # A storage can go at any time, so the native code must be able to ask about it at each call.
        if any(map(is_torch_tensor, given)) and not show_torch_to(native):
            return
        # Signed integers fill their slots, as a C function expects of its registers.
        constants = struct.pack(slot_format([code.translate(_WIDENED) for code in self._formats]), *call.values)
        launch, unpack = call.launch, self._slots.unpack
        if len(self._plans) >= MOST_LAYOUTS:
            self._plans.clear()
        self._plans[key] = (
            constants,
            tuple((slot, _maker(call, argument, shape)) for slot, argument, shape in call.layout.to_make),
            call.stub.handle if launch is None else lambda slots: launch(unpack(slots)),
            sum(1 << slot for slot in floats),
            tuple(map(arguments.index, self._signature.outputs)),
            # The key holds the addresses of these objects, and the plan that of the code.
            (call.stub, [(type(each), each.dtype) for each in given]),
        )

    def forget(self) -> None:
        self._plans.clear()

    def _role(self, slot: int, argument: Argument) -> bytes:
        """The C file's `Role`: the slot, its `struct` code or T, whether its value is keyed, and its size."""
        is_keyed = slot in self._sizing or argument.name in self._signature.symbols
        code = "T" if argument.direction else self._formats[slot]
        return bytes([slot, ord(code), is_keyed, min(ITEM_SIZES[argument.dtype], 8)])


def _may_be_negated(array: Any) -> bool:
    """Whether a torch tensor lies as `z.conj().imag` does, whose sign is a flag that its description leaves out."""
    if type(framework_of(array)) is not Torch or not array.is_floating_point():
        return False
    is_every_second = all(size == 1 or step % 2 == 0 for size, step in zip(array.shape, array.stride(), strict=True))
    return is_every_second and bool(array.data_ptr() % (2 * array.element_size()))


def _describe(array: Any) -> tuple[int, int] | None:
    """Describe an array that native code cannot read: its address, and a number for all else about it."""
    if type(framework_of(array)) is not CuPy:
        return None
    data = array.data
    return data.ptr, _number_for(data.device_id, array.dtype, array.shape, array.strides)


@lru_cache(maxsize=4096)
def _number_for(*_description: object) -> int:
    return next(_numbers)


def _maker(call: Checked, argument: Argument, shape: tuple[int, ...]) -> Callable[[], Any]:
    if call.framework is not None:
        return partial(call.framework.empty, shape, argument.dtype, call.location)
    return lambda: HOST_ARRAYS.make(argument, shape)[0]
