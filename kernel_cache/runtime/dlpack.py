"""Reading where a DLPack tensor lies. NumPy does this for host tensors only."""

import ctypes
from typing import Any

HOST_DEVICES = (1, 3)  # ordinary and pinned memory
CUDA, OPENCL, EXTENSION, CUDA_MANAGED = 2, 4, 12, 13

_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_BOOL = 6
_READ_ONLY = 1


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),  # in items; null if it is C-contiguous
        ("byte_offset", ctypes.c_uint64),
    )

    @property
    def dtype(self) -> str:
        name = "bool" if self.code == _BOOL else f"{_KINDS.get(self.code, f'code {self.code}, bits ')}{self.bits}"
        return name if self.lanes == 1 else f"{name}x{self.lanes}"


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", Tensor),
    )


_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def borrow(array: Any, stream: int | None) -> tuple[object, Tensor, bool]:
    """A capsule, the tensor that is valid while it lives, and whether that may be written.

    The capsule is not marked as used, so it still lets go of the tensor when it is dropped.
    """
    try:
        capsule = array.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:  # a producer from before versions
        capsule = array.__dlpack__(stream=stream)
    name = _name_of(capsule)
    if name == b"dltensor":
        return capsule, Tensor.from_address(_pointer_of(capsule, name)), True
    managed = _Versioned.from_address(_pointer_of(capsule, b"dltensor_versioned"))
    if managed.version[0] != 1:
        raise BufferError(f"it has DLPack version {managed.version[0]}, and kcache reads 1")
    return capsule, managed.tensor, not managed.flags & _READ_ONLY
