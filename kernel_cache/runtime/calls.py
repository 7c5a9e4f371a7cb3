"""Calling a kernel with arrays."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

from kernel_cache.errors import ArgumentError
from kernel_cache.pack.enums import Processor
from kernel_cache.pack.signature import Signature
from kernel_cache.runtime.binder import Binder, Layout
from kernel_cache.runtime.context import DeviceContext, Launcher
from kernel_cache.runtime.host_arrays import HostArrays
from kernel_cache.runtime.launch_options import LaunchOptions
from kernel_cache.runtime.memory import Address
from kernel_cache.runtime.staging import Staging
from kernel_cache.runtime.stub import Stub

_HOST = HostArrays()


class Calls:
    def __init__(
        self,
        context: DeviceContext,
        signature: Signature,
        launcher: Launcher,
        options: LaunchOptions,
        patterns: Sequence[bytes | None],
    ) -> None:
        self._context = context
        self._signature = signature
        self._launcher = launcher
        self._options = options
        self._binder = Binder(signature)
        place = signature.arguments.index
        written = zip(signature.outputs + signature.workspaces, patterns[len(signature.inputs) :], strict=False)
        self._filled = [(place(argument), argument, pattern) for argument, pattern in written if pattern]
        self._outputs: Callable[[Any], Any] = (
            itemgetter(*map(place, signature.outputs)) if signature.outputs else lambda _tensors: None
        )
        # The CPU reads no option, and there a call's own cost matters.
        self._is_plain = context.key.device_name == "cpu"
        if context.processor is not Processor.OPENCL and any(each.storage == "image" for each in signature.arguments):
            raise ArgumentError(f"takes an image, which {context.key} does not have")

    def run(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        if self._is_plain and not self._filled:
            values, tensors, _ = self._binder.bind(args, keywords, _HOST)
            self._launcher(values, self._options)
            return self._outputs(tensors)
        stream = self._context.native_stream(self._options.stream)
        with Staging(self._context, stream) as staging:
            values, tensors, layout = self._binder.bind(args, keywords, staging)
            options = self._resolved(values, layout, stream)
            for fill in self._fills(values, tensors, layout, stream):
                fill()
            self._launcher(values, options)
            staging.finish()
        return self._outputs([staged and staged.array for staged in tensors])

    def bind(
        self, stub: Stub, args: Sequence[Any], keywords: Mapping[str, Any]
    ) -> tuple[Callable[[], object], Any, object]:
        """The launch, its outputs, and what it needs kept alive."""
        stream = self._context.native_stream(self._options.stream)
        values, tensors, layout = self._binder.bind(args, keywords, Staging(self._context, stream, copies=False))
        options, fills = self._resolved(values, layout, stream), self._fills(values, tensors, layout, stream)
        outputs = self._outputs([staged and staged.array for staged in tensors])
        return self._context._bind(stub, self._signature, values, options, fills), outputs, tensors

    def _resolved(self, values: Sequence[Any], layout: Layout, stream: Any) -> LaunchOptions:
        named = {argument.name: value for argument, value in zip(self._signature.arguments, values, strict=True)}
        return self._options.resolved(named | layout.symbols, stream)

    def _fills(
        self, values: Sequence[Any], tensors: Sequence[Any], layout: Layout, stream: Any
    ) -> list[Callable[[], object]]:
        for index, argument, _ in self._filled:
            if not tensors[index].is_dense:
                raise ArgumentError(f"argument {argument.name!r} is cleared before the launch, so it cannot be a view")
        return [
            partial(self._context.fill, Address(values[index], argument.bytes_for(layout.symbols)), pattern, stream)
            for index, argument, pattern in self._filled
        ]
