"""LaunchKernel: a launch that finds its own outputs and workspaces."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from kernel_cache.closing import Closing
from kernel_cache.errors import ArgumentError
from kernel_cache.loader.launch.addresses import Buffers, Scalars
from kernel_cache.loader.launch.kernel_mod import KernelMod
from kernel_cache.loader.memory import Address


class LaunchKernel(Closing):
    """Allocates aligned buffers on the kernel's device. The outputs live until `close`."""

    def __init__(self, mod: KernelMod) -> None:
        self.mod = mod
        self._outputs = ExitStack()

    def launch(
        self,
        inputs: Sequence[Buffers],
        stream: Any = None,
        *,
        scalars: Scalars | None = None,
        output_sizes: Sequence[int] | None = None,
        workspace_sizes: Sequence[int] | None = None,
        **options: Any,
    ) -> list[Address]:
        """Run to completion and return the outputs. A kernel without `args` needs `output_sizes`."""
        mod = self.mod
        if output_sizes is None and mod.signature is None:
            raise ArgumentError(f"{mod.name}: has no args that describe it, so pass output_sizes")
        own_outputs, own_workspaces = mod.sizes_for(inputs, scalars)
        if workspace_sizes is None and -1 in own_workspaces:
            raise ArgumentError(f"{mod.name}: leaves its workspace size to the caller, so pass workspace_sizes")
        if workspace_sizes is not None:
            own_workspaces = mod.json_info.ascend.with_debug_buffer(workspace_sizes)
        with ExitStack() as kept, ExitStack() as scratch:
            outputs = self._allocate(own_outputs if output_sizes is None else output_sizes, kept)
            workspaces = self._allocate(own_workspaces, scratch)
            mod.launch(inputs, workspaces, outputs, stream, scalars=scalars, **options)
            mod.context.sync_stream(mod.options.stream if stream is None else stream)
            self._outputs.push(kept.pop_all())
        return outputs

    def close(self) -> None:
        """Free the outputs of every launch so far."""
        self._outputs.close()

    def _allocate(self, sizes: Sequence[int], owner: ExitStack) -> list[Address]:
        addresses = []
        for size in sizes:
            addresses.append(self.mod.context.allocate(size))
            owner.callback(self._free, addresses[-1])
        return addresses

    def _free(self, address: Address) -> None:
        if not address.is_freed:  # as it is once its context has been closed
            self.mod.context.free(address)
