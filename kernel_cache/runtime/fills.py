"""What a kernel's `parameters` ask to have in its outputs and workspaces before it starts."""

import struct

from kernel_cache.errors import ArgumentError
from kernel_cache.pack.enums import KernelType
from kernel_cache.pack.json_info import InitialValue, KernelJsonInfo
from kernel_cache.pack.signature import Signature
from kernel_cache.runtime.scalars import STRUCT_CODES


def fill_patterns(info: KernelJsonInfo, signature: Signature | None) -> list[bytes | None]:
    """One per input, output and workspace, though the list may end early. Those of inputs are never used."""
    if info.kernel_type is KernelType.AKG and signature and any(each.direction == "inout" for each in signature.inputs):
        # For each input that it updates, AKG lists an output that it never writes.
        return [b"\0"] * len(signature.arguments)
    return [None if initial is None else _pattern(initial) for initial in info.parameters]


def _pattern(initial: InitialValue) -> bytes:
    if initial.value == 0:
        return b"\0"
    try:
        if initial.dtype == "bfloat16":
            (bits,) = struct.unpack("I", struct.pack("f", initial.value))
            return struct.pack("H", (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)  # to the nearest even
        code = STRUCT_CODES[str(initial.dtype)]
        return struct.pack(code, initial.value if code in "efd" else int(initial.value))
    except (KeyError, ValueError, OverflowError, struct.error):
        raise ArgumentError(f"cannot fill a buffer of {initial.dtype} with {initial.value}") from None
