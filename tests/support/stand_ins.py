"""Stand-ins for the parts of torch, torch_npu and CuPy that need a device. Their memory is a driver double's."""

from contextlib import contextmanager
from math import prod
from types import SimpleNamespace

import numpy as np

from kernel_cache import Address, get_device


class Allocator:
    """Takes each device's memory from one block that it got beforehand, as a caching allocator does."""

    def __init__(self, kind, count):
        self.devices = [get_device(f"{kind}:{number}") for number in range(count)]
        self.blocks = [device.allocate(1 << 20) for device in self.devices]
        self.made = []  # the device and dtype of each array
        self.streams = [0x70 + number for number in range(count)]
        self.current_device = 0

    def address(self, shape, dtype, number):
        self.made.append((number, dtype))
        return Address(self.blocks[number].addr + 8192 * (len(self.made) % 128), prod(shape) * 4)

    def upload(self, empty, values, number=0):
        array = empty(values.shape, values.dtype.name, number)
        self.devices[number].copy_to_device(array.address, values)
        return array

    def download(self, array):
        data = self.devices[array.number].copy_to_host(array.address, self.streams[array.number])
        return np.frombuffer(data, str(array.dtype).removeprefix("torch.")).reshape(array.shape)

    def close(self):
        for device, block in zip(self.devices, self.blocks, strict=True):
            device.free(block)


def torch_on(allocator, kind):
    class Tensor:
        is_cpu, layout = False, "strided"

        def __init__(self, shape, dtype, number):
            self.shape, self.dtype, self.number = shape, f"torch.{dtype}", number
            self.address, self.device = (
                allocator.address(shape, dtype, number),
                SimpleNamespace(type=kind, index=number),
            )

        def data_ptr(self):
            return self.address.addr

        def is_contiguous(self):
            return True

        def is_conj(self):
            return False

        is_neg = is_conj

        def __dlpack_device__(self):
            raise ValueError(f"Unknown device type {kind} for Dlpack")

    def current_stream(number):
        return SimpleNamespace(**{f"{kind}_stream": allocator.streams[number]})

    def empty(shape, dtype, device):
        assert device.startswith(f"{kind}:")
        return Tensor(shape, dtype, int(device[-1]))

    dtypes = {name: name for name in ("float32", "int32")}
    streams = {kind: SimpleNamespace(current_stream=current_stream)}
    return SimpleNamespace(Tensor=Tensor, strided="strided", empty=empty, **dtypes, **streams), Tensor


def cupy_on(allocator):
    class ndarray:
        flags, strides = SimpleNamespace(c_contiguous=True), None

        def __init__(self, shape, dtype, number):
            self.shape, self.dtype, self.number = shape, np.dtype(dtype), number
            self.address = allocator.address(shape, dtype, number)
            self.data = SimpleNamespace(ptr=self.address.addr, device_id=number)

    @contextmanager
    def device(number):
        before, allocator.current_device = allocator.current_device, number
        yield
        allocator.current_device = before

    cuda = SimpleNamespace(
        Device=device, get_current_stream=lambda number: SimpleNamespace(ptr=allocator.streams[number])
    )
    module = SimpleNamespace(ndarray=ndarray, cuda=cuda)
    module.empty = lambda shape, dtype: ndarray(shape, dtype, allocator.current_device)
    return module, ndarray
