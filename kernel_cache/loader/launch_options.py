"""What a launch needs besides its arguments."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from kernel_cache.errors import ArgumentError, brief, suggestion
from kernel_cache.pack.json_info import KernelJsonInfo
from kernel_cache.pack.signature import Signature
from kernel_cache.pack.sizes import evaluate, names_in
from kernel_cache.source.options import byte_count, launch_size


@dataclass(frozen=True, slots=True)
class LaunchOptions:
    """A device reads those that it has a use for. By then the stream is a native one, each size is a number,
    and `global_size` is a whole number of `local_size` groups, of the same rank if there is one."""

    stream: Any = None
    global_size: tuple[Any, ...] = ()
    local_size: tuple[Any, ...] = ()
    shared_memory: Any = 0
    block_dim: int = 1
    tiling: bytes | None = None
    schedule_mode: int = 0

    @classmethod
    def of(cls, info: KernelJsonInfo) -> "LaunchOptions":
        shared_memory = info.shared_memory or info.ascend.local_memory
        return cls(None, *info.launch_sizes, shared_memory, info.block_dim, None, info.ascend.schedule_mode)

    def changed(self, options: Mapping[str, Any], signature: Signature | None) -> "LaunchOptions":
        checked = {}
        for name, value in options.items():
            if name in ("global_size", "local_size"):
                value = launch_size([value] if hasattr(value, "__index__") else value, name, signature, least=0)
            elif name == "shared_memory":
                value = byte_count(value, name, signature)
            elif name == "block_dim":
                if not hasattr(value, "__index__") or value < 1:
                    raise ArgumentError(f"block_dim: {brief(value)} is not a positive number")
                value = int(value)
            elif name == "schedule_mode":
                if value not in (0, 1):
                    raise ArgumentError(f"schedule_mode: {brief(value)} is neither 0 nor 1")
                value = int(value)
            elif name == "tiling":
                try:
                    value = None if value is None else memoryview(value).tobytes()
                except TypeError:
                    raise ArgumentError(f"tiling: expected bytes, not {type(value).__name__}") from None
            elif name != "stream":
                known = [field.name for field in fields(self)]
                hint = suggestion(name, known) or f"; the options are {', '.join(known)}"
                raise ArgumentError(f"there is no launch option {name!r}{hint}")
            checked[name] = value
        return replace(self, **checked) if checked else self

    def names(self) -> set[str]:
        """Return the arguments and symbols that its sizes are written in."""
        sizes = (*self.global_size, *self.local_size, self.shared_memory)
        return {name for size in sizes for name in names_in(size)}

    def resolved(self, sizes: Mapping[str, Any], stream: Any) -> "LaunchOptions":
        """Return the options with this stream, and with each size worked out from the values in `sizes`."""

        def number(size: int | str, what: str, least: int) -> int:
            names = names_in(size)
            value = evaluate(size, sizes) if all(isinstance(sizes.get(name), int) for name in names) else None
            if value is None or value < least:
                cause = "is not among its args" if value is None else f"is {value}"
                raise ArgumentError(f"{what} needs numbers from {least} up, and {brief(size)} {cause}")
            return int(value)

        items = [number(size, "global_size", 0) for size in self.global_size]
        group = [number(size, "local_size", 1) for size in self.local_size]
        if items and group:
            items, group = (each + [1] * (max(len(items), len(group)) - len(each)) for each in (items, group))
            items = [-(-count // size) * size for count, size in zip(items, group, strict=True)]
        shared_memory = number(self.shared_memory, "shared_memory", 0)
        return replace(
            self, stream=stream, global_size=tuple(items), local_size=tuple(group), shared_memory=shared_memory
        )

    def has_work(self) -> bool:
        """For a device that launches a grid: whether it has any items."""
        if not self.global_size:
            raise ArgumentError("has no global_size; give it one in its manifest, or with with_options()")
        return 0 not in self.global_size
