"""What the readers return, and what a KernelPack holds."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

from kernel_cache.pack.files import DISK, Source

if TYPE_CHECKING:
    from kernel_cache.pack.json_info import KernelJsonInfo
else:
    KernelJsonInfo = object  # a name in quotes would make `NamedTuple` start Python's compiler, which is slow

NO_FILES: Mapping[str, bytes] = MappingProxyType({})


class Contents(NamedTuple):
    """The verified files of one kernel, and where they came from."""

    name: str
    path: str | None
    raw: bytes  # the JSON's bytes
    document: Mapping[str, Any]  # the JSON's value
    binary: bytes
    sha256: str
    suffix: str
    files: Mapping[str, bytes] = NO_FILES
    json_info: KernelJsonInfo | None = None  # None until somebody needs it
    source: Source = DISK
    used_at: float = 0.0  # the modification time of the JSON, which eviction goes by
