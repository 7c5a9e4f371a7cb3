"""OpenCL, through PyOpenCL. An address is a `cl_mem` handle, and a stream is a CommandQueue."""

import struct
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from kernel_cache.errors import ArgumentError, DeviceError, LoadError, WrongDeviceError, install_advice
from kernel_cache.hardware.opencl import describe_device, identify_device, program_of_binaries
from kernel_cache.loader import dlpack
from kernel_cache.loader.context import DeviceContext, Launcher
from kernel_cache.loader.device_array import DeviceView
from kernel_cache.loader.host_arrays import checked_layout
from kernel_cache.loader.launch_options import LaunchOptions
from kernel_cache.loader.scalars import argument_formats
from kernel_cache.loader.stub import Stub
from kernel_cache.pack.argument import Argument
from kernel_cache.pack.binary.symbols import describe_missing_function
from kernel_cache.pack.enums import Processor
from kernel_cache.pack.pack import KernelPack
from kernel_cache.pack.signature import Signature

try:
    import pyopencl as cl

    from kernel_cache.loader.devices import opencl_images as images
    from kernel_cache.loader.devices.opencl_kernel import OpenClKernel, check
except ImportError as error:
    raise DeviceError(install_advice("pyopencl", "opencl")) from error

_NO_DRIVER = "there is no OpenCL driver; install your device's, or for the CPU Debian's pocl-opencl-icd"


@dataclass(slots=True)
class _Program:
    """A program that the driver has loaded."""

    program: Any
    kernels: dict[str, OpenClKernel] = field(default_factory=dict)


class OpenClContext(DeviceContext):
    """An OpenCL device, through PyOpenCL."""

    processor = Processor.OPENCL
    dlpack_devices = (dlpack.OPENCL,)

    @classmethod
    def list_devices(cls) -> list[str]:
        return [describe_device(identify_device(device)) for device in _all_devices()]

    def open_device(self) -> None:
        context, queue = self.given_context, self.given_stream
        if not isinstance(context, (cl.Context, type(None))) or not isinstance(queue, (cl.CommandQueue, type(None))):
            raise ArgumentError("on OpenCL, a context is a pyopencl.Context and a stream is a pyopencl.CommandQueue")
        with _driver_errors():
            if queue is None:
                devices = _all_devices() if context is None else context.devices
                self.device = devices[self._pick(len(devices))]
            else:
                self.device, context = queue.device, context or queue.context
            self.context: Any = context or vars(self).get("context") or cl.Context([self.device])
            self.queue = queue or self.open_stream()
            self.alignment = max(self.device.mem_base_addr_align // 8, 16)
            self.identity = identify_device(self.device)
        # Each allocation, followed by the parts that were made of it.
        self._buffers: dict[int, list[Any]] = {}
        self._held: deque[tuple[Any, object]] = deque()  # each with the event after which it is not needed

    def close_device(self) -> None:
        """The context stays, since PyOpenCL arrays that were made here may live on."""
        del self.queue

    def convert_stream(self, stream: Any) -> Any:
        if stream is None:
            return self.queue
        if not isinstance(stream, cl.CommandQueue):
            raise ArgumentError(f"a stream of {self.key} is a pyopencl.CommandQueue, not {type(stream).__name__}")
        if stream.context != self.context or stream.device != self.device:
            raise ArgumentError(f"the queue is of another context or device than {self.key}")
        if stream.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE:
            raise ArgumentError("the queue runs out of order, and a stream must run in order")
        return stream

    def open_stream(self) -> Any:
        with _driver_errors():
            return cl.CommandQueue(self.context, self.device)

    def close_stream(self, stream: Any) -> None:
        """PyOpenCL releases a queue with its last reference."""

    def wait_for_stream(self, stream: Any) -> None:
        with _driver_errors():
            stream.finish()
        self._let_go_of_the_done()

    def hold_until_done(self, stream: Any, held: object) -> None:
        """The driver keeps a buffer for as long as queued work uses it, but not the host memory behind one."""
        self._let_go_of_the_done()
        with _driver_errors():
            self._held.append((cl.enqueue_marker(stream), held))
            stream.flush()

    def allocate_memory(self, size: int) -> int:
        with _driver_errors():
            buffer = cl.Buffer(self.context, cl.mem_flags.READ_WRITE, size)
        self._buffers[buffer.int_ptr] = [buffer]
        return int(buffer.int_ptr)

    def part_of_memory(self, addr: int, offset: int, size: int) -> int:
        part_addr, part = self.offset_address(addr, offset, size)
        self._buffers[addr].append(part)
        return part_addr

    def offset_address(self, addr: int, offset: int, size: int) -> tuple[int, object]:
        with _driver_errors():
            buffer = _buffer(addr)
            if (parent := buffer.associated_memobject) is not None:  # a part cannot have parts
                buffer, offset = _buffer(parent.int_ptr), offset + buffer.offset
            if offset % self.alignment:
                raise ArgumentError(f"starts {offset:,} bytes into its buffer, not a multiple of {self.alignment}")
            part = buffer.get_sub_region(offset, size) if size else buffer
        return part.int_ptr, part

    def free_memory(self, addr: int) -> None:
        with _driver_errors():
            for buffer in reversed(self._buffers.pop(addr)):
                buffer.release()

    def write_memory(self, addr: int, source: memoryview, stream: Any) -> None:
        with _driver_errors():
            cl.enqueue_copy(stream, _buffer(addr), source)

    def read_memory(self, target: memoryview, addr: int, stream: Any) -> None:
        with _driver_errors():
            cl.enqueue_copy(stream, target, _buffer(addr))

    def copy_memory(self, target: int, source: int, size: int, stream: Any) -> None:
        with _driver_errors():
            cl.enqueue_copy(stream, _buffer(target), _buffer(source), byte_count=size)

    def fill_memory(self, addr: int, size: int, pattern: bytes, stream: Any) -> None:
        if len(pattern) not in (1, 2, 4, 8, 16):
            super().fill_memory(addr, size, pattern, stream)
            return
        with _driver_errors():
            cl.enqueue_fill_buffer(stream, _buffer(addr), pattern, 0, size)

    def empty(self, shape: Sequence[int], dtype: Any, stream: Any = None) -> Any:
        from pyopencl.array import Array  # noqa: PLC0415 (a call with NumPy's arrays does without it)

        with _driver_errors():
            return Array(self.native_stream(stream), *checked_layout(shape, dtype))

    def view_of(self, array: Any, stream: Any) -> DeviceView | None:
        # Nothing is such an array before its module has been imported.
        array_class: Any = getattr(sys.modules.get("pyopencl.array"), "Array", ())
        if not isinstance(array, array_class):
            return super().view_of(array, stream)
        buffer = array.base_data
        if buffer is not None and not isinstance(buffer, cl.MemoryObjectHolder):
            raise ArgumentError("is in shared virtual memory, and must be in a buffer")
        if array.context != self.context:
            raise ArgumentError("is of another OpenCL context; pass that one to get_device(context=...)")
        with _driver_errors():
            if array.events:
                array.finish()
            if array.queue not in (None, stream):
                array.queue.finish()
        is_writable = buffer is None or not buffer.flags & cl.mem_flags.READ_ONLY
        addr, offset = (0, 0) if buffer is None else (buffer.int_ptr, array.offset)
        return DeviceView(array, addr, array.shape, str(array.dtype), array.strides, offset, is_writable)

    def stage_image(
        self, argument: Argument, value: Any, shape: tuple[int, ...], stream: Any
    ) -> tuple[Any, tuple[int, ...]]:
        """The image that `value` is, or a new one with the contents of that host array, or of `shape`."""
        with _driver_errors():
            if isinstance(value, cl.Image):
                return value, images.image_shape(stream, argument, value)
            image = images.new_image(stream, argument, shape)
            if value is not None:
                images.copy_image(stream, image, value)
        return image, shape

    def fetch_image(self, array: Any, image: Any, stream: Any) -> None:
        with _driver_errors():
            images.copy_image(stream, array, image)

    def is_image(self, value: Any) -> bool:
        return isinstance(value, cl.Image)

    def check(self, pack: KernelPack) -> None:
        super().check(pack)
        self.initialize()
        # A driver may abort on another's binary, where it should return an error.
        built_for, here = pack.json_info.needs.device, describe_device(self.identity)
        if built_for not in (None, here):
            raise WrongDeviceError(f"the binary is for {built_for}, and {self.key} is {here}")

    def load_binary(self, pack: KernelPack) -> _Program:
        with _driver_errors():
            return _Program(
                program_of_binaries(self.context, [self.device], [pack.binary]).build(devices=[self.device])
            )

    def unload_binary(self, handle: _Program) -> None:
        while handle.kernels:
            handle.kernels.popitem()[1].release()
        handle.program = None

    def find_function(self, handle: _Program, name: str) -> int:
        with _driver_errors(), self._lock:
            if name not in handle.kernels:
                if name not in (names := set(filter(None, handle.program.kernel_names.split(";")))):
                    raise LoadError(describe_missing_function(name, names))
                handle.kernels[name] = OpenClKernel(handle.program, name)
            return handle.kernels[name].handle

    def make_launcher(self, stub: Stub, signature: Signature | None) -> Launcher:
        kernel = stub.module.handle.kernels[stub.name]
        count = kernel.argument_count
        local_slots = [signature.arguments.index(each) for each in signature.locals] if signature else []

        def launch(values: Sequence[Any], options: LaunchOptions) -> None:
            # A kernel gets its dynamic shared memory as one last `__local` pointer.
            shared = [options.shared_memory] if options.shared_memory else []
            if len(values) + len(shared) != count:
                raise ArgumentError(f"its function takes {count} arguments, and is given {len(values) + len(shared)}")
            local = options.shared_memory + sum(values[slot] for slot in local_slots)
            if local > (most := self.device.local_mem_size):  # a driver may abort on it
                what = "its local memory" if local_slots else "shared_memory"
                raise ArgumentError(f"{what} is {local:,} bytes, and {self.key} has {most:,}")
            formats = argument_formats(signature, len(values), self.processor)
            arguments: list[bytes | int] = list(map(struct.pack, formats, values))
            for slot in local_slots:
                arguments[slot] = max(values[slot], 1)  # a driver refuses a size of 0
            if options.has_work():
                kernel.enqueue([*arguments, *shared], options)

        return launch

    def _let_go_of_the_done(self) -> None:
        done = []  # dropped only after the loop, since unloading a kernel comes back here
        with self._lock, _driver_errors():
            while self._held and self._held[0][0].command_execution_status <= cl.command_execution_status.COMPLETE:
                done.append(self._held.popleft())


def _all_devices() -> list[Any]:
    try:
        platforms = cl.get_platforms()
        devices = [device for platform in platforms for device in platform.get_devices()]
    except cl.Error as error:
        raise DeviceError(f"{_NO_DRIVER} ({error})") from None
    if platforms and not devices:
        names = ", ".join(platform.name for platform in platforms)
        raise DeviceError(f"the OpenCL driver ({names}) lists no device; PoCL needs a POCL_CACHE_DIR that it can write")
    if not devices:
        raise DeviceError(_NO_DRIVER)
    return devices


def _buffer(addr: int) -> Any:
    if not addr:
        raise ArgumentError("the address is null")
    return cl.Buffer.from_int_ptr(addr)


@contextmanager
def _driver_errors() -> Iterator[None]:
    try:
        yield
    except cl.Error as error:
        if hasattr(error, "code"):
            check(error.routine, error.code)
        raise DeviceError(str(error)) from error
