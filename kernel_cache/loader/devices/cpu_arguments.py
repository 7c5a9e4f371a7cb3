"""The C type of a CPU kernel's function, so that each argument arrives in the registers that the kernel reads."""

import ctypes
import os
from collections.abc import Callable
from functools import lru_cache
from itertools import chain
from typing import Any

from kernel_cache.errors import ArgumentError
from kernel_cache.loader.by_value import layout_of
from kernel_cache.pack.argument import Argument
from kernel_cache.pack.enums import Processor
from kernel_cache.pack.signature import Signature
from kernel_cache.pack.value_types import HALF_DTYPES

_REGISTERS = (6, 8)  # for integers and for floats, on x86-64
_C_NAMES = {"float32": "float", "float64": "double"}


class _Bytes(ctypes.Structure):
    """A struct that a call makes from its bytes."""

    @classmethod
    def from_param(cls, data: bytes) -> "_Bytes":
        return cls.from_buffer_copy(data.ljust(ctypes.sizeof(cls), b"\0"))


def function_at(address: int, signature: Signature) -> Callable[..., None]:
    """Return the kernel as a function of its addresses, numbers and bytes."""
    prototype, halved = _prototype(signature)
    function: Callable[..., None] = prototype(address)

    def call_with_halves(*values: Any) -> None:
        pieces = ((value[:8], value[8:]) if slot in halved else (value,) for slot, value in enumerate(values))
        function(*chain.from_iterable(pieces))

    return call_with_halves if halved else function


@lru_cache(maxsize=1024)
def _prototype(signature: Signature) -> tuple[Any, frozenset[int]]:
    """Return the function's type, and the places of the structs that are passed as their two halves.

    libffi 3.4 overwrites another argument if a struct of an integer and a float takes x86-64's last integer register.
    So a struct that has a register for each half is passed as those halves, which a kernel cannot tell.
    """
    types, halved = [], set()
    integers, floats = _REGISTERS
    for slot, argument in enumerate(signature.arguments):
        if argument.is_packed:
            fields = _field_types(argument)
        else:
            fields = [ctypes.c_void_p if argument.direction else _number_type(argument.dtype)]
        float_count = sum(field in (ctypes.c_float, ctypes.c_double) for field in fields)
        has_registers = len(fields) <= 2 and float_count <= floats and len(fields) - float_count <= integers
        if has_registers:
            integers, floats = integers - (len(fields) - float_count), floats - float_count
        if has_registers and len(set(fields)) == 2:
            halved.add(slot)
            types += [_struct_of([field]) for field in fields]
        else:
            types.append(_struct_of(fields) if argument.is_packed else fields[0])
    return ctypes.CFUNCTYPE(None, *types), frozenset(halved)


def _struct_of(fields: list[Any]) -> Any:
    return type("Value", (_Bytes,), {"_fields_": [(f"field{number}", kind) for number, kind in enumerate(fields)]})


def _number_type(dtype: str) -> Any:
    return getattr(ctypes, f"c_{_C_NAMES.get(dtype, dtype)}")


def _field_types(argument: Argument) -> list[Any]:
    """Return the fields of a struct that is passed as the argument is. ctypes itself knows no half."""
    layout = layout_of(argument, Processor.CPU)
    dtypes = {dtype for _, dtype in layout.numbers}
    if os.uname().machine == "x86_64":
        # Each 8 bytes go in a floating-point register, unless an integer is among them.
        with_integers = {offset // 8 for offset, dtype in layout.numbers if "float" not in dtype}
        return [ctypes.c_uint64 if at in with_integers else ctypes.c_double for at in range(-(-layout.size // 8))]
    # AArch64 gives each of up to four floats of one kind a register of its own, and passes all else as plain bytes.
    if len(dtypes) > 1 or len(layout.numbers) > 4 or "float" not in (dtype := dtypes.pop()):
        return [ctypes.c_uint64] * -(-layout.size // 8)
    if dtype in HALF_DTYPES and len(layout.numbers) > 1:
        raise ArgumentError(f"'{argument}' holds only halves, which cannot be passed by value on this processor")
    return [ctypes.c_float if dtype in HALF_DTYPES else _number_type(dtype)] * len(layout.numbers)
