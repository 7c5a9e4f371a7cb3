"""Noticing that a torch tensor's storage was freed after its call was checked, when that call is repeated."""

import ctypes
import sys
from collections.abc import Callable, Iterable
from typing import Any

from kernel_cache.errors import ArgumentError
from kernel_cache.loader.dlpack import is_torch_tensor

# These belong to torch's stable C interface. Each takes the address of a pointer to the tensor's C++ object.
_QUESTIONS = ("aoti_torch_get_storage_size", "aoti_torch_get_storage_offset")
_WORD_BYTES = ctypes.sizeof(ctypes.c_void_p)


def show_torch_to(native: Any) -> bool:
    """Tell the native code how to ask a tensor about its storage. Return False if this torch offers no way."""
    if native.knows_torch():
        return True
    torch = sys.modules["torch"]
    try:
        library = ctypes.CDLL(torch._C.__file__)  # noqa: SLF001 (the library that links to all of torch)
        functions = [ctypes.cast(library[name], ctypes.c_void_p).value for name in _QUESTIONS]
        sample = torch.empty(0, device="cpu")
        implementation = sample._cdata  # noqa: SLF001 (the only way to the C++ object's address)
    except (AttributeError, OSError):
        return False
    # The pointer follows Python's own header, in some releases after a flag.
    for place in (object.__basicsize__, object.__basicsize__ + _WORD_BYTES):
        if ctypes.c_void_p.from_address(id(sample) + place).value == implementation:
            native.learn_torch(torch.Tensor, place, *functions)
            return True
    return False


def guarded(name: str, launch: Callable[[], object], arguments: Iterable[Any]) -> Callable[[], object]:
    """Return a bound launch that first checks that its torch tensors' memory is still where it was."""
    storages = [each.untyped_storage() for each in arguments if is_torch_tensor(each) and each.numel()]
    if not storages:
        return launch
    places = [(storage, storage.data_ptr(), storage.nbytes()) for storage in storages]

    def check_and_launch() -> object:
        for storage, addr, size in places:
            if storage.nbytes() < size or storage.data_ptr() != addr:
                raise ArgumentError(f"{name}: a bound tensor's storage was freed, shrunk or moved; bind it again")
        return launch()

    return check_and_launch
