"""What a kernel's `parameters` ask to have in its outputs and workspaces before it starts."""

import struct
from collections.abc import Callable, Sequence

from kernel_cache.errors import ArgumentError
from kernel_cache.loader.context import DeviceContext
from kernel_cache.loader.scalars import STRUCT_CODES, bfloat16_bits
from kernel_cache.pack.enums import KernelType
from kernel_cache.pack.json_info import InitialValue, KernelJsonInfo
from kernel_cache.pack.signature import Signature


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
            return struct.pack("H", bfloat16_bits(initial.value))
        code = STRUCT_CODES[str(initial.dtype)]
        return struct.pack(code, initial.value if code in "efd" else int(initial.value))
    except (KeyError, ValueError, OverflowError, struct.error):
        raise ArgumentError(f"cannot fill a buffer of {initial.dtype} with {initial.value}") from None


def after_fills(
    context: DeviceContext, launch: Callable[[], object], fills: Sequence[Callable[[], object]], stream: object
) -> Callable[[], object]:
    """Return the fills and then the launch as one call, with the checks that can only be made then."""
    is_stream_ours = context.owns_stream(stream)

    def run() -> None:
        context.initialize()
        if is_stream_ours and not context.owns_stream(stream):
            raise ArgumentError(f"its stream on {context.key} has been destroyed")
        for fill in fills:
            fill()
        launch()

    return launch if context.shares_host_memory and not fills else run
