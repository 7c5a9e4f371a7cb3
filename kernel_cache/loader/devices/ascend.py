"""Ascend, through ACL, on the device's default context."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from kernel_cache.errors import ArgumentError, LoadError, WrongDeviceError, brief
from kernel_cache.loader import dlpack
from kernel_cache.loader.context import DeviceContext, Launcher
from kernel_cache.loader.devices import ascend_acl as acl
from kernel_cache.loader.devices.ascend_arguments import launch_config, lay_out, tiling_data
from kernel_cache.loader.launch_options import LaunchOptions
from kernel_cache.loader.scalars import argument_formats
from kernel_cache.loader.stub import Stub
from kernel_cache.pack.binary import elf
from kernel_cache.pack.binary.symbols import describe_missing_function, whole_elf
from kernel_cache.pack.enums import Processor
from kernel_cache.pack.pack import KernelPack
from kernel_cache.pack.signature import Signature

if TYPE_CHECKING:
    from kernel_cache.loader.device_array import DeviceView

_VECTOR_MAGIC = 0x41415246
# ACL takes no others: AI CPU kernels and plain binaries go through other libraries.
_MAGICS = {
    "RT_DEV_BINARY_MAGIC_ELF": 0x43554245,
    "RT_DEV_BINARY_MAGIC_ELF_AICUBE": 0x41494343,
    "RT_DEV_BINARY_MAGIC_ELF_AIVEC": _VECTOR_MAGIC,
    "FFTS_BINARY_MAGIC_ELF_MIX_AIC": _VECTOR_MAGIC,
    "FFTS_BINARY_MAGIC_ELF_MIX_AIV": _VECTOR_MAGIC,
}
_MOST_BLOCKS = 65535
_SPARE_BYTES = 32  # kernels move data in blocks of this size, and may run past a buffer's end


@dataclass(frozen=True, slots=True)
class _Binary:
    """A binary that CANN has loaded."""

    handle: int
    data: bytes  # ACL may read it again, for as long as it is loaded
    functions: frozenset[str] | None


class AscendContext(DeviceContext):
    """An Ascend device, through CANN's AscendCL library."""

    processor = Processor.AICORE
    alignment = 512
    dlpack_devices = (dlpack.EXTENSION,)

    @classmethod
    def list_devices(cls) -> list[str]:
        return [acl.text("aclrtGetSocName") or "Ascend"] * _count_devices()

    def open_device(self) -> None:
        number = self._pick(_count_devices())
        if self.given_context is not None:
            self.context = _handle(self.given_context, "context")
            return
        with _context_restored():
            acl.call("aclrtSetDevice", number)
            self.context = acl.fetch("aclrtGetCurrentContext")

    def close_device(self) -> None:
        if self.given_context is None:
            with _context_restored(unless=self.context):
                acl.call("aclrtResetDevice", self.key.device_id)

    def convert_stream(self, stream: Any) -> int:
        return _handle(getattr(stream, "npu_stream", stream), "stream")

    def open_stream(self) -> int:
        with self._current():
            return acl.fetch("aclrtCreateStream")

    def close_stream(self, stream: int) -> None:
        self._run("aclrtDestroyStream", stream)

    def wait_for_stream(self, stream: int) -> None:
        self._run("aclrtSynchronizeStream", stream)

    def wait_for_device(self) -> None:
        self._run("aclrtSynchronizeDevice")

    def aligned_size(self, size: int) -> int:
        return super().aligned_size(size + _SPARE_BYTES)

    def allocate_memory(self, size: int) -> int:
        pointer = ctypes.c_void_p()
        self._run("aclrtMalloc", pointer, size, 0)
        return pointer.value or 0

    def free_memory(self, addr: int) -> None:
        try:
            self.wait_for_device()  # aclrtFree does not wait for the kernels that use it
        finally:
            self._run("aclrtFree", addr)

    def write_memory(self, addr: int, source: memoryview, stream: int) -> None:
        self.wait_for_stream(stream)
        data = source.tobytes() if source.readonly else _start_of(source)
        self._run("aclrtMemcpy", addr, source.nbytes, data, source.nbytes, acl.TO_DEVICE)

    def read_memory(self, target: memoryview, addr: int, stream: int) -> None:
        self.wait_for_stream(stream)
        self._run("aclrtMemcpy", _start_of(target), target.nbytes, addr, target.nbytes, acl.TO_HOST)

    def copy_memory(self, target: int, source: int, size: int, stream: int) -> None:
        self._run("aclrtMemcpyAsync", target, size, source, size, acl.ON_DEVICE, stream)

    def fill_memory(self, addr: int, size: int, pattern: bytes, stream: int) -> None:
        if len(pattern) == 1:
            self._run("aclrtMemsetAsync", addr, size, pattern[0], size, stream)
        else:
            super().fill_memory(addr, size, pattern, stream)

    def view_of(self, array: Any, stream: int) -> "DeviceView | None":
        from kernel_cache.loader.frameworks import HOST, framework_of  # noqa: PLC0415 (it loads NumPy)

        # torch_npu renames torch's type of device, after which torch's own DLPack methods raise.
        framework = framework_of(array)
        if framework is None or (place := framework.location_of(array)) == HOST:
            return super().view_of(array, stream)
        if place != (self.key.device_name, self.key.device_id):
            raise ArgumentError(f"is on {place[0]}:{place[1]}, not {self.key}")
        self.order_streams(framework.current_stream(place), stream)
        return framework.view(array)

    def check(self, pack: KernelPack) -> None:
        super().check(pack)
        header, magic = elf.read_header(pack.binary), pack.json_info.magic
        if magic not in _MAGICS:
            raise WrongDeviceError(f"its magic is {magic or 'missing'}, and ACL loads only {', '.join(_MAGICS)}")
        if header is None or header.machine != elf.MACHINE_ASCEND:
            kind = f"for {header.machine_name}" if header else "not ELF"
            raise WrongDeviceError(f"the binary is {kind}, not Ascend's")

    def load_binary(self, pack: KernelPack) -> _Binary:
        functions = whole_elf(pack.binary).functions
        option = acl.Option(acl.OPTION_MAGIC, (_MAGICS[str(pack.json_info.magic)], 0, 0, 0))
        options = acl.Options(ctypes.pointer(option), 1)
        with self._current():
            handle = acl.fetch("aclrtBinaryLoadFromData", pack.binary, len(pack.binary), options)
        return _Binary(handle, pack.binary, functions)

    def unload_binary(self, handle: _Binary) -> None:
        self._run("aclrtBinaryUnLoad", handle.handle)

    def find_function(self, handle: _Binary, name: str) -> int:
        # A kernel for both kinds of core has two symbols, and ACL knows the pair by their common start.
        if handle.functions is not None and not handle.functions & {name, f"{name}_mix_aic", f"{name}_mix_aiv"}:
            raise LoadError(describe_missing_function(name, handle.functions))
        with self._current():
            return acl.fetch("aclrtBinaryGetFunction", handle.handle, name.encode(errors="surrogateescape"))

    def make_launcher(self, stub: Stub, signature: Signature | None) -> Launcher:
        function, info = stub.handle, stub.json_info
        if info.ascend.refusal:
            raise ArgumentError(f"cannot be launched: {info.ascend.refusal}")
        if signature is not None and info.ascend.debug_bytes:
            raise ArgumentError("cannot be launched by its args, which leave out its debugBufSize")
        with self._current():
            # On a chip that has no such address, such as the 950, a kernel has no parameter for it either.
            sync = info.intercore_sync and acl.fetch("aclrtGetHardwareSyncAddr", allowed=acl.NOT_SUPPORTED)
            has_overflow = info.overflow_size or _saturates()
            overflow = has_overflow and acl.fetch("aclrtCtxGetFloatOverflowAddr", allowed=acl.NOT_SUPPORTED)

        def launch(values: Sequence[Any], options: LaunchOptions) -> None:
            if not 1 <= options.block_dim <= _MOST_BLOCKS:
                blocks = options.block_dim
                given = "leaves its block count to the caller" if blocks == -1 else f"has {blocks:,} blocks"
                raise ArgumentError(f"{given}; pass a block_dim from 1 to {_MOST_BLOCKS:,}")
            codes = argument_formats(signature, len(values), self.processor)
            packed, placeholders = lay_out(sync, codes, values, tiling_data(info, options), overflow)
            places = (acl.Placeholder * len(placeholders))(*placeholders)
            arguments = (
                ctypes.create_string_buffer(packed),
                len(packed),
                places if placeholders else None,
                len(places),
            )
            blocks_and_stream = (options.block_dim, options.stream, launch_config(options))
            self._run("aclrtLaunchKernelWithHostArgs", function, *blocks_and_stream, *arguments)

        return launch

    def _run(self, name: str, *arguments: Any) -> None:
        with self._current():
            acl.call(name, *arguments)

    @contextmanager
    def _current(self) -> Iterator[None]:
        with _context_restored():
            acl.call("aclrtSetCurrentContext", self.context)
            yield


@contextmanager
def _context_restored(unless: int | None = None) -> Iterator[None]:
    previous = ctypes.c_void_p()
    has_one = acl.status_of("aclrtGetCurrentContext", previous) == 0 and previous.value not in (None, unless)
    try:
        yield
    finally:
        if has_one:
            acl.status_of("aclrtSetCurrentContext", previous)


def _count_devices() -> int:
    # A framework may have done this, and may go on after us: so there is no aclFinalize either.
    acl.call("aclInit", None, allowed=acl.REPEAT_INITIALIZE)
    count = ctypes.c_uint32()
    acl.call("aclrtGetDeviceCount", count)
    return count.value


def _saturates() -> bool:
    """Whether the device clamps what overflows, and notes that in a buffer. Otherwise it gives infinity."""
    mode = ctypes.c_uint32(acl.SATURATION)
    acl.status_of("aclrtGetDeviceSatMode", mode)
    return mode.value == acl.SATURATION


def _start_of(view: memoryview) -> Any:
    return (ctypes.c_char * view.nbytes).from_buffer(view)


def _handle(value: Any, what: str) -> int:
    number = getattr(value, "value", value) or 0
    if type(number) is not int or not 0 <= number < 1 << 64:
        raise ArgumentError(f"{brief(value)} is not an ACL {what}")
    return number
