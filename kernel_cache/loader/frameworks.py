"""The array libraries whose streams and allocators `enqueue` follows. None is imported here: its arrays bring it."""

import sys
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import numpy as np

from kernel_cache.errors import ArgumentError
from kernel_cache.loader.device_array import DeviceArray, DeviceView
from kernel_cache.loader.dlpack import check_torch_memory

# A kind of device as kcache names it, and its number.
Location = tuple[str, int]
HOST: Location = ("cpu", 0)

_TORCH_DEVICES = {"npu": "ascend"}
_TORCH_DEVICE_TYPES = {ours: torchs for torchs, ours in _TORCH_DEVICES.items()}
# torch_npu's numbers for the formats in which items lie as the strides say.
_PLAIN_NPU_FORMATS = (-1, 0, 1, 2, 30, 35, 47)


class Framework:
    """A library whose arrays say where they lie without DLPack, which is slow, and refuses a torch Parameter."""

    def __init__(self, module: Any) -> None:
        self.module = module

    def location_of(self, array: Any) -> Location:
        raise NotImplementedError

    def view(self, array: Any) -> DeviceView:
        raise NotImplementedError

    def empty(self, shape: tuple[int, ...], dtype: str, location: Location) -> Any:
        raise NotImplementedError

    def current_stream(self, location: Location) -> int:
        raise NotImplementedError


class Torch(Framework):
    """PyTorch, on the CPU, on CUDA, and through torch_npu on Ascend."""

    def location_of(self, array: Any) -> Location:
        if array.is_cpu:
            return HOST
        device = array.device
        return _TORCH_DEVICES.get(device.type, device.type), device.index or 0

    def view(self, array: Any) -> DeviceView:
        npu = sys.modules.get("torch_npu")
        if npu and array.device.type == "npu" and int(npu.get_npu_format(array)) not in _PLAIN_NPU_FORMATS:
            raise ArgumentError("is in a private format of torch_npu; cast it to ND, or launch with its address")
        check_torch_memory(array)
        strides = None if array.is_contiguous() else tuple(step * array.element_size() for step in array.stride())
        return DeviceView(array, array.data_ptr(), tuple(array.shape), _dtype_name(array.dtype), strides)

    def empty(self, shape: tuple[int, ...], dtype: str, location: Location) -> Any:
        if not hasattr(self.module, dtype):
            raise ArgumentError(f"torch has no dtype {dtype}")
        return self.module.empty(shape, dtype=getattr(self.module, dtype), device=torch_device(location))

    def current_stream(self, location: Location) -> int:
        kind = _TORCH_DEVICE_TYPES.get(location[0], location[0])
        return int(getattr(getattr(self.module, kind).current_stream(location[1]), f"{kind}_stream"))


class CuPy(Framework):
    """CuPy, which allocates on its current device."""

    def location_of(self, array: Any) -> Location:
        return "cuda", array.data.device_id

    def view(self, array: Any) -> DeviceView:
        strides = None if array.flags.c_contiguous else array.strides
        return DeviceView(array, array.data.ptr, array.shape, _dtype_name(array.dtype), strides)

    def empty(self, shape: tuple[int, ...], dtype: str, location: Location) -> Any:
        with self.module.cuda.Device(location[1]):
            return self.module.empty(shape, dtype)

    def current_stream(self, location: Location) -> int:
        return int(self.module.cuda.get_current_stream(location[1]).ptr)


_ARRAY_TYPES = (("torch", "Tensor", Torch), ("cupy", "ndarray", CuPy))


def framework_of(value: object) -> Framework | None:
    kind: type = type(value)
    return _framework_of_type(kind)


@lru_cache(maxsize=256)
def _framework_of_type(kind: type) -> Framework | None:
    for package, name, framework in _ARRAY_TYPES:
        if (module := sys.modules.get(package)) and issubclass(kind, getattr(module, name, ())):
            return framework(module)
    return None


def torch_device(location: Location) -> str:
    return "cpu" if location == HOST else f"{_TORCH_DEVICE_TYPES.get(location[0], location[0])}:{location[1]}"


def other_library(arrays: Iterable[Any]) -> Any:
    """Return the module of the first array that has DLPack and the Array API, and is not NumPy's or ours."""
    for array in arrays:
        is_dlpack_array = not isinstance(array, (np.ndarray, np.generic, DeviceArray)) and hasattr(array, "__dlpack__")
        if is_dlpack_array and hasattr(array, "__array_namespace__"):
            return array.__array_namespace__()
    return None


@lru_cache(maxsize=256)
def _dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")
