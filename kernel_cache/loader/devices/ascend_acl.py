"""The part of CANN's ACL library that kcache calls, as `acl_rt.h` declares it."""

import ctypes
import os
from ctypes import POINTER, c_char_p, c_int32, c_size_t, c_uint32, c_void_p
from functools import cache
from typing import Any

from kernel_cache.errors import DeviceError

TO_DEVICE, TO_HOST, ON_DEVICE = 1, 2, 3
OPTION_MAGIC = 2
SCHEDULE_MODE, LOCAL_MEMORY_SIZE = 1, 2
SATURATION = 0
REPEAT_INITIALIZE = 100002
NOT_SUPPORTED = 207000


class Option(ctypes.Structure):
    """AscendCL's `aclrtBinaryLoadOption`, and `aclrtLaunchKernelAttr`, which is laid out alike."""

    _fields_ = (("type", c_uint32), ("value", c_uint32 * 4))


class Options(ctypes.Structure):
    """AscendCL's `aclrtBinaryLoadOptions` and `aclrtLaunchKernelCfg`."""

    _fields_ = (("options", POINTER(Option)), ("count", c_size_t))


class Placeholder(ctypes.Structure):
    """ACL copies the arguments to the device, and writes the address that the data gets into this slot."""

    _fields_ = (("slot_offset", c_uint32), ("data_offset", c_uint32))


_OUT = POINTER(c_void_p)
PARAMETERS: dict[str, tuple[Any, ...]] = {
    "aclInit": (c_char_p,),
    "aclrtGetDeviceCount": (POINTER(c_uint32),),
    "aclrtSetDevice": (c_int32,),
    "aclrtResetDevice": (c_int32,),
    "aclrtGetCurrentContext": (_OUT,),
    "aclrtSetCurrentContext": (c_void_p,),
    "aclrtCreateStream": (_OUT,),
    "aclrtDestroyStream": (c_void_p,),
    "aclrtSynchronizeStream": (c_void_p,),
    "aclrtSynchronizeDevice": (),
    "aclrtMalloc": (_OUT, c_size_t, c_uint32),
    "aclrtFree": (c_void_p,),
    "aclrtMemcpy": (c_void_p, c_size_t, c_void_p, c_size_t, c_uint32),
    "aclrtMemcpyAsync": (c_void_p, c_size_t, c_void_p, c_size_t, c_uint32, c_void_p),
    "aclrtMemsetAsync": (c_void_p, c_size_t, c_int32, c_size_t, c_void_p),
    "aclrtBinaryLoadFromData": (c_char_p, c_size_t, POINTER(Options), _OUT),
    "aclrtBinaryGetFunction": (c_void_p, c_char_p, _OUT),
    "aclrtBinaryUnLoad": (c_void_p,),
    "aclrtGetHardwareSyncAddr": (_OUT,),
    "aclrtGetDeviceSatMode": (POINTER(c_uint32),),
    "aclrtCtxGetFloatOverflowAddr": (_OUT,),
    "aclrtLaunchKernelWithHostArgs": (
        *(c_void_p, c_uint32, c_void_p, c_void_p),
        *(c_void_p, c_size_t, POINTER(Placeholder), c_size_t),
    ),
}
# ACL has no call that names a code. These are the ones that the calls above can be expected to give.
ERROR_NAMES = {
    100000: "INVALID_PARAM",
    100001: "UNINITIALIZE",
    100002: "REPEAT_INITIALIZE",
    107000: "RT_PARAM_INVALID",
    107001: "RT_INVALID_DEVICEID",
    107002: "RT_CONTEXT_NULL",
    107003: "RT_STREAM_CONTEXT",
    107008: "RT_ADDR_UNALIGNED",
    107017: "RT_INVALID_HANDLE",
    107019: "RT_WAIT_TIMEOUT",
    107020: "RT_TASK_TIMEOUT",
    107042: "RT_SYMBOL_NOT_FOUND",
    200000: "BAD_ALLOC",
    200001: "API_NOT_SUPPORT",
    200002: "INVALID_DEVICE",
    200006: "FEATURE_UNSUPPORTED",
    207000: "RT_FEATURE_NOT_SUPPORT",
    207001: "RT_MEMORY_ALLOCATION",
    207002: "RT_MEMORY_FREE",
    207003: "RT_AICORE_OVER_FLOW",
    207004: "RT_NO_DEVICE",
    207005: "RT_RESOURCE_ALLOC_FAIL",
    207006: "RT_NO_PERMISSION",
    207008: "RT_NO_STREAM_RESOURCE",
    207016: "RT_AIVEC_OVER_FLOW",
    207018: "RT_DEVICE_OOM",
    500000: "INTERNAL_ERROR",
    500001: "FAILURE",
    500003: "RT_FAILURE",
    500004: "DRV_FAILURE",
    507000: "RT_INTERNAL_ERROR",
    507001: "RT_TS_ERROR",
    507008: "RT_SOC_VERSION",
    507010: "RT_LOST_HEARTBEAT",
    507014: "RT_AICORE_TIMEOUT",
    507015: "RT_AICORE_EXCEPTION",
    507016: "RT_AICORE_TRAP_EXCEPTION",
    507027: "RT_KERNEL_LOOKUP",
    507028: "RT_KERNEL_DUPLICATE",
    507033: "RT_DEV_SETUP_ERROR",
    507034: "RT_VECTOR_CORE_TIMEOUT",
    507035: "RT_VECTOR_CORE_EXCEPTION",
    507036: "RT_VECTOR_CORE_TRAP_EXCEPTION",
    507046: "RT_STREAM_SYNC_TIMEOUT",
    507899: "RT_DRV_INTERNAL_ERROR",
}


def status_of(name: str, *arguments: Any) -> int:
    return int(_function(name, c_int32)(*arguments))


def call(name: str, *arguments: Any, allowed: int = 0) -> None:
    if (status := status_of(name, *arguments)) not in (0, allowed):
        code = f"ACL_ERROR_{ERROR_NAMES[status]} ({status})" if status in ERROR_NAMES else f"ACL error {status}"
        words = " ".join(text("aclGetRecentErrMsg").split())
        raise DeviceError(f"{name} failed: {code}{'; ' if words else ''}{words}")


def fetch(name: str, *arguments: Any, allowed: int = 0) -> int:
    """Call a function whose last parameter receives a pointer, and return that."""
    result = c_void_p()
    call(name, *arguments, result, allowed=allowed)
    return result.value or 0


def text(name: str) -> str:
    return bytes(_function(name, c_char_p)() or b"").decode(errors="replace")


@cache
def _function(name: str, result: Any) -> Any:
    try:
        return ctypes.CFUNCTYPE(result, *PARAMETERS.get(name, ()))((name, _library()))
    except AttributeError:
        raise DeviceError(f"this CANN has no {name}; install a newer one") from None


@cache
def _library() -> ctypes.CDLL:
    homes = [os.environ.get("ASCEND_HOME_PATH"), "/usr/local/Ascend/ascend-toolkit/latest", "/usr/local/Ascend/cann"]
    cause = ""
    for path in ("libascendcl.so", *(f"{home}/lib64/libascendcl.so" for home in homes if home)):
        try:
            return ctypes.CDLL(path)
        except OSError as error:
            if not str(error).startswith(f"{path}: cannot open"):
                cause = f" ({error})"
    raise DeviceError(f"libascendcl.so cannot be loaded{cause}; install CANN, and source its set_env.sh")
