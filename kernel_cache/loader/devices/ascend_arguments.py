"""The block of arguments that an Ascend kernel is launched with, as CANN's own executors lay it out:

    the sync address, if it has one | inputs, outputs, workspaces | the tiling's address | the overflow buffer | data

The data is the tiling, and a descriptor for each list of tensors. ACL copies the block to the device, and writes each
piece's address there into the slot that a placeholder names.

A kernel has a sync address if its JSON has `intercoreSync` and the chip has one, and a tiling if `opParaSize` is above
0 and the shapes are not static. An absent tensor has no slot in a static kernel. The overflow buffer is null unless the
device saturates or the JSON asks for it.
"""

import ctypes
import struct
from collections.abc import Sequence
from typing import Any

from kernel_cache.errors import ArgumentError
from kernel_cache.loader.devices import ascend_acl as acl
from kernel_cache.loader.launch_options import LaunchOptions
from kernel_cache.loader.memory import TensorList
from kernel_cache.pack.json_info import KernelJsonInfo


def lay_out(
    sync: int, codes: Sequence[str], values: Sequence[Any], tiling: bytes, overflow: int
) -> tuple[bytes, list[acl.Placeholder]]:
    """`codes` has the `struct` code of each value."""
    slots: list[tuple[str, Any]] = [("Q", sync)] if sync else []
    slots += zip(codes, values, strict=True)
    data = [(len(slots), tiling)] if tiling else []
    data += [(at, _descriptor(value)) for at, (_, value) in enumerate(slots) if isinstance(value, TensorList)]
    slots += [("Q", 0), ("Q", overflow)] if tiling else [("Q", overflow)]
    layout = [code for code, _ in slots]  # aligned as in a C struct
    block = struct.pack("".join(layout), *(0 if isinstance(value, TensorList) else value for _, value in slots))
    placeholders = []
    for at, piece in data:
        placeholders.append(acl.Placeholder(struct.calcsize("".join(layout[:at]) + "0Q"), len(block)))
        block += piece
    return block, placeholders


def tiling_data(info: KernelJsonInfo, options: LaunchOptions) -> bytes:
    size, data = info.op_para_size, options.tiling
    if info.ascend.is_static:  # it has no parameter for any, whatever its opParaSize
        if data and any(data):
            raise ArgumentError("has static shapes, so its tiling is compiled in, and it takes none")
        return b""
    if size and data is None:
        raise ArgumentError(f"takes up to {size:,} bytes of tiling data; pass tiling")
    if len(data or b"") > size:
        raise ArgumentError(f"takes {size:,} bytes of tiling data, and is given {len(data or b''):,}")
    if size > 1 << 24:
        raise ArgumentError(f"its opParaSize of {size:,} is past the limit of 16 MiB")
    return (data or b"").ljust(-(-size // 8) * 8, b"\0")


def launch_config(options: LaunchOptions) -> Any:
    if options.shared_memory >= 1 << 32:
        raise ArgumentError(f"a localMemorySize of {options.shared_memory:,} bytes is too large")
    settings = {acl.SCHEDULE_MODE: options.schedule_mode, acl.LOCAL_MEMORY_SIZE: options.shared_memory}
    listed = [acl.Option(name, (value, 0, 0, 0)) for name, value in settings.items() if value]
    return ctypes.pointer(acl.Options((acl.Option * len(listed))(*listed), len(listed))) if listed else None


def _descriptor(tensors: TensorList) -> bytes:
    """Return a list's descriptor: the offset of its addresses, each tensor's rank, 1 and sizes, and the addresses."""
    shapes = b"".join(struct.pack(f"II{len(shape)}q", len(shape), 1, *shape) for shape in tensors.shapes)
    return struct.pack("Q", 8 + len(shapes)) + shapes + struct.pack(f"{len(tensors.addrs)}Q", *tensors.addrs)
