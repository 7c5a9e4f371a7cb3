"""An OpenCL kernel object, through the library that PyOpenCL has loaded.

Making a `pyopencl.Kernel` opens a database of pickles under the home directory. That is slow, and it fails
where the home cannot be written.
"""

import ctypes
import struct
import threading
from collections.abc import Sequence
from ctypes import POINTER, c_char_p, c_int32, c_size_t, c_uint32, c_void_p
from typing import Any

import pyopencl as cl

from kernel_cache.errors import DeviceError
from kernel_cache.loader.launch_options import LaunchOptions

_library = ctypes.CDLL(cl._cl.__file__)  # noqa: SLF001 (the native module has no public name)


def _function(name: str, result: Any, *parameters: Any) -> Any:
    return ctypes.CFUNCTYPE(result, *parameters)((name, _library))


_create = _function("clCreateKernel", c_void_p, c_void_p, c_char_p, POINTER(c_int32))
_release = _function("clReleaseKernel", c_int32, c_void_p)
_get_info = _function("clGetKernelInfo", c_int32, c_void_p, c_uint32, c_size_t, POINTER(c_uint32), c_void_p)
_set_argument = _function("clSetKernelArg", c_int32, c_void_p, c_uint32, c_size_t, c_char_p)
_enqueue = _function(
    "clEnqueueNDRangeKernel", c_int32, c_void_p, c_void_p, c_uint32, *[c_char_p] * 3, c_uint32, c_void_p, c_void_p
)


class OpenClKernel:
    """One kernel of a program, which is given its arguments and queued through the driver's C functions."""

    def __init__(self, program: Any, name: str) -> None:
        status, count = c_int32(), c_uint32()
        self.handle: int = _create(program.int_ptr, name.encode(), status)
        check("clCreateKernel", status.value)
        check("clGetKernelInfo", _get_info(self.handle, cl.kernel_info.NUM_ARGS, 4, count, None))
        self.argument_count = count.value
        self._lock = threading.Lock()  # the object holds its arguments until they are queued

    def enqueue(self, arguments: Sequence[bytes | int], options: LaunchOptions) -> None:
        """An argument is its bytes, or for a `__local` pointer the size of its memory."""
        items, group = (struct.pack(f"{len(each)}N", *each) for each in (options.global_size, options.local_size))
        with self._lock:
            for index, value in enumerate(arguments):
                size, data = (value, None) if isinstance(value, int) else (len(value), value)
                if status := _set_argument(self.handle, index, size, data):
                    check(f"clSetKernelArg of argument {index}", status)
            queue, rank = options.stream.int_ptr, len(options.global_size)
            status = _enqueue(queue, self.handle, rank, None, items, group or None, 0, None, None)
        check("clEnqueueNDRangeKernel", status)

    def release(self) -> None:
        _release(self.handle)


def check(routine: str, status: int) -> None:
    if status:
        raise DeviceError(f"{routine} failed: CL_{cl.status_code.to_string(status, 'ERROR_%d')}")
