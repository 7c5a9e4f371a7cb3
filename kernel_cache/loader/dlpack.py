"""Reading and writing DLPack's description of a tensor. NumPy does that only for its own dtypes, on the host.

A description is believed, except for torch's: its tensors keep their shapes when their memory has gone.
"""

import ctypes
import sys
from typing import Any

from kernel_cache.errors import ArgumentError
from kernel_cache.pack.dtypes import FLOAT8_DTYPES

HOST_DEVICES = (1, 3)  # ordinary and pinned memory
CUDA, OPENCL, EXTENSION, CUDA_MANAGED = 2, 4, 12, 13

_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_NAMED = dict(enumerate(("bool", *FLOAT8_DTYPES), 6))
_IMMUTABLE_PACKAGES = ("jax", "jaxlib", "tensorflow")
_READ_ONLY = 1


class Tensor(ctypes.Structure):
    """DLPack's `DLTensor`."""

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
        name = _NAMED.get(self.code) or f"{_KINDS.get(self.code, f'code {self.code}, bits ')}{self.bits}"
        return name if self.lanes == 1 else f"{name}x{self.lanes}"

    def layout(self) -> tuple[tuple[int, ...], tuple[int, ...] | None]:
        """Return its shape, and its strides in bytes unless it is C-contiguous."""
        strides = tuple(step * self.bits // 8 for step in self.strides[: self.rank]) if self.strides else None
        return tuple(self.shape[: self.rank]) if self.rank else (), strides


class _Versioned(ctypes.Structure):
    """DLPack's `DLManagedTensorVersioned`."""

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
    check_torch_memory(array)
    options = {} if stream is None else {"stream": stream}
    try:
        capsule = array.__dlpack__(**options, max_version=(1, 0))
    except TypeError:  # a producer from before versions
        capsule = array.__dlpack__(**options)
    tensor, is_writable = _tensor_in(capsule)
    return capsule, tensor, is_writable and not is_immutable(array)


def is_torch_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def check_torch_memory(array: Any) -> None:
    """Raise an ArgumentError if this is a torch tensor whose items do not all lie in its storage, as they are.

    FSDP frees a parameter by resizing its storage, and a fake tensor or a wrapper never had any memory.
    """
    if not is_torch_tensor(array):
        return
    try:
        is_plain = array.layout is sys.modules["torch"].strided and not array.is_conj() and not array.is_neg()
    except ValueError:  # the parameter of a lazy module answers no question
        raise ArgumentError("has no memory of its own, since it is not initialised") from None
    if not is_plain:
        raise ArgumentError("is sparse, or a lazy conjugate or negative; pass a plain tensor")
    try:
        shape, strides, first = array.shape, array.stride(), array.storage_offset()
        addr, item_size, present = array.data_ptr(), array.element_size(), array.untyped_storage().nbytes()
    except (RuntimeError, ValueError) as error:
        raise ArgumentError(f"has no memory of its own: {error}") from None
    if 0 in shape:
        return
    last = first
    for size, stride in zip(shape, strides, strict=True):
        last += (size - 1) * stride
    needed = (last + 1) * item_size
    if needed > present:
        raise ArgumentError(f"needs {needed:,} bytes of a storage that has {present:,}; it was freed or shrunk")
    # The address of a view of no memory is its offset from null.
    if addr in (0, first * item_size):
        raise ArgumentError("has no memory of its own; inside torch.compile, use as_op")


def is_immutable(array: object) -> bool:
    """JAX's and TensorFlow's arrays must never change, though their capsules do not say so."""
    return type(array).__module__.partition(".")[0] in _IMMUTABLE_PACKAGES


def is_versioned(capsule: object) -> bool:
    return bool(_name_of(capsule) != b"dltensor")


def relabel(capsule: object, device: tuple[int, int], dtype: str) -> None:
    """Change what a capsule says of its tensor, to a dtype of the same size."""
    tensor = _tensor_in(capsule)[0]
    tensor.device_type, tensor.device_id = device
    codes = {name: code for code, name in (_KINDS | _NAMED).items()}
    tensor.code = codes[dtype if dtype in codes else dtype.rstrip("0123456789")]


def _tensor_in(capsule: object) -> tuple[Tensor, bool]:
    name = _name_of(capsule)
    if name == b"dltensor":
        return Tensor.from_address(_pointer_of(capsule, name)), True
    managed = _Versioned.from_address(_pointer_of(capsule, b"dltensor_versioned"))
    if managed.version[0] != 1:
        raise BufferError(f"it has DLPack version {managed.version[0]}, and kcache reads 1")
    return managed.tensor, not managed.flags & _READ_ONLY
