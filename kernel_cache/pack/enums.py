"""The kinds of kernel that kcache tells apart."""

from enum import StrEnum

from kernel_cache.errors import ArgumentError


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
        try:
            return cls(str(value).lower())
        except ValueError:
            raise ArgumentError(f"unknown processor {value!r}; choose from {', '.join(cls)}") from None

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
