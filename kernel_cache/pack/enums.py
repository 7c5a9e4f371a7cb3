"""The kinds of kernel that kcache tells apart."""

from enum import StrEnum
from typing import TypeVar

from kernel_cache.errors import ArgumentError

_Enum = TypeVar("_Enum", bound=StrEnum)


class Processor(StrEnum):
    """What runs a binary."""

    UNKNOWN = "unknown"
    AICORE = "aicore"
    AICPU = "aicpu"
    CUDA = "cuda"
    CPU = "cpu"
    OPENCL = "opencl"
    ROCM = "rocm"

    @classmethod
    def parse(cls, value: str) -> "Processor":
        return value if isinstance(value, cls) else _member(cls, value, "processor")

    def admits(self, other: "Processor") -> bool:
        """Whether a binary for `other` may be one for this processor. Unknown rules nothing out."""
        return self is other or Processor.UNKNOWN in (self, other)


class KernelType(StrEnum):
    """The family of compiler that made a binary."""

    UNKNOWN = "unknown"
    TBE = "tbe"
    ASCENDC = "ascendc"
    AKG = "akg"
    AICPU = "aicpu"
    CPU = "cpu"
    GPU = "gpu"


class Dialect(StrEnum):
    """Which set of keys a kernel's JSON uses."""

    TBE = "tbe"
    ASCENDC = "ascendc"
    AKG_CPU = "akg-cpu"
    AKG_CUDA = "akg-cuda"
    GENERIC = "generic"


class OpPattern(StrEnum):
    """How an operator treats the formats of its tensors."""

    COMMON = "common"
    FORMAT_AGNOSTIC = "format_agnostic"
    BROADCAST = "broadcast"
    REDUCE = "reduce"

    @classmethod
    def parse(cls, value: str) -> "OpPattern":
        return _member(cls, value, "pattern")


class FusionType(StrEnum):
    """The kind of operator, as TBE's fusion goes by it."""

    UNKNOWN = "unknown"
    OPAQUE = "opaque"
    ELEMWISE = "elemwise"
    BROADCAST = "broadcast"
    PURE_BROADCAST = "pure_broadcast"
    COMM_REDUCE = "comm_reduce"
    SEGMENT = "segment"
    DYNAMIC = "dynamic"
    MATMUL = "matmul"
    BATCH_MATMUL = "batch_matmul"
    CONVOLUTION = "convolution"
    CONV2D_BACKPROP_INPUT = "conv2d_backprop_input"
    CONV2D_BACKPROP_FILTER = "conv2d_backprop_filter"
    POOL2D = "pool2d"
    BN_REDUCE = "bn_reduce"
    BN_UPDATE = "bn_update"
    BN_GRAD_REDUCE = "bn_grad_reduce"
    BN_UPDATE_GRAD = "bn_update_grad"
    SOFTMAX_CROSS_ENTROPY_WITH_LOGITS = "softmax_cross_entropy_with_logits"

    @classmethod
    def parse(cls, value: str) -> "FusionType":
        return _member(cls, value, "fusion type")


def _member(kind: type[_Enum], value: str, what: str) -> _Enum:
    """Compilers write these in any case, with and without underscores."""
    for member in kind:
        if member.replace("_", "") == str(value).lower().replace("_", "").replace("-", ""):
            return member
    raise ArgumentError(f"unknown {what} {value!r}; choose from {', '.join(kind)}")
