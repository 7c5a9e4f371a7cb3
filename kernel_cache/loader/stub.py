"""A loaded binary, and a function registered in one."""

from typing import Any, Final

from kernel_cache.pack.json_info import KernelJsonInfo


class Module:
    """A binary loaded on a device. It is unloaded when the last reference to it goes."""

    __slots__ = ("__weakref__", "handle")

    def __init__(self, handle: Any) -> None:
        self.handle = handle


class Stub:
    """One registered function. Its `handle`, on the CPU its address, is valid while the Stub is alive."""

    __slots__ = ("__weakref__", "args", "handle", "id", "json_info", "module", "name")

    def __init__(
        self, id: int, name: str, handle: int, args: tuple[str, ...] | None, json_info: KernelJsonInfo, module: Module
    ) -> None:
        self.id: Final = id
        self.name: Final = name
        self.handle: Final = handle
        self.args: Final = args
        self.json_info: Final = json_info
        self.module: Final = module

    @property
    def block_dim(self) -> int:
        return self.json_info.block_dim

    def __repr__(self) -> str:
        return f"<Stub {self.id}: {self.name!r} at {self.handle:#x}>"
