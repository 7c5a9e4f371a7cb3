"""Calling a kernel with arrays."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

from kernel_cache.errors import ArgumentError
from kernel_cache.loader.by_value import encoded
from kernel_cache.loader.context import DeviceContext, Launcher
from kernel_cache.loader.host_arrays import HOST_ARRAYS
from kernel_cache.loader.launch.binder import MOST_LAYOUTS, Binder, Layout
from kernel_cache.loader.launch.fills import after_fills
from kernel_cache.loader.launch.staging import Staging
from kernel_cache.loader.launch_options import LaunchOptions
from kernel_cache.loader.memory import Address
from kernel_cache.loader.stub import Stub
from kernel_cache.pack.enums import Processor
from kernel_cache.pack.signature import Signature


class Calls:
    """Checks a call's arrays, gets them to the device, and launches one kernel with them."""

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
        self.binder = Binder(signature)
        place = signature.arguments.index
        # The arguments whose values a launch's sizes depend on, and the options as they came out for some of those.
        named = options.names()
        self.sizing = [index for index, argument in enumerate(signature.arguments) if argument.name in named]
        self._resolved_before: dict[object, LaunchOptions] = {}
        written = zip(signature.outputs + signature.workspaces, patterns[len(signature.inputs) :], strict=False)
        self._filled = [(place(argument), argument, pattern) for argument, pattern in written if pattern]
        self.outputs: Callable[[Any], Any] = (
            itemgetter(*map(place, signature.outputs)) if signature.outputs else lambda _tensors: None
        )
        # The CPU reads no option, and there a call's own cost matters.
        self.is_bare = context.key.device_name == "cpu" and not self._filled
        if context.processor is not Processor.OPENCL and any(each.storage == "image" for each in signature.arguments):
            raise ArgumentError(f"takes an image, which {context.key} does not have")

    def run(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        if self.is_bare:
            values, tensors, _ = self.binder.bind(args, keywords, HOST_ARRAYS)
            self._launcher(values, self._options)
            return self.outputs(tensors)
        stream = self._context.native_stream(self._options.stream)
        with Staging(self._context, stream) as staging:
            values, tensors, layout = self.check(args, keywords, staging)
            self.launch(values, layout, stream)
            staging.finish()
        return self.outputs([staged and staged.array for staged in tensors])

    def bind(
        self, stub: Stub, args: Sequence[Any], keywords: Mapping[str, Any]
    ) -> tuple[Callable[[], object], Any, object]:
        """The launch, its outputs, and what it needs kept alive."""
        stream = self._context.native_stream(self._options.stream)
        values, tensors, layout = self.check(args, keywords, Staging(self._context, stream, copies=False))
        options, fills = self._resolved(values, layout, stream), self._fills(values, layout, stream)
        outputs = self.outputs([staged and staged.array for staged in tensors])
        values = encoded(self._signature, self._context.processor, values)
        launch = self._context.bind_launch(stub, self._signature, values, options)
        return after_fills(self._context, launch, fills, stream), outputs, tensors

    def check(
        self, args: Sequence[Any], keywords: Mapping[str, Any], staging: Staging
    ) -> tuple[list[Any], list[Any], Layout]:
        values, tensors, layout = self.binder.bind(args, keywords, staging)
        for index, argument, _ in self._filled:
            if not tensors[index].is_dense:
                raise ArgumentError(f"argument {argument.name!r} is cleared before the launch, so it cannot be a view")
        return values, tensors, layout

    def launch(self, values: Sequence[Any], layout: Layout, stream: Any) -> None:
        """Queue the fills and the kernel, with values that `check` has passed."""
        options = self._options if self.is_bare else self._resolved(values, layout, stream)
        if self._filled:
            for fill in self._fills(values, layout, stream):
                fill()
        self._launcher(values, options)

    def _resolved(self, values: Sequence[Any], layout: Layout, stream: Any) -> LaunchOptions:
        key = (*layout.symbols.items(), *[values[index] for index in self.sizing])
        options = self._resolved_before.get(key)
        if options is None or options.stream != stream:
            named = {argument.name: value for argument, value in zip(self._signature.arguments, values, strict=True)}
            if len(self._resolved_before) >= MOST_LAYOUTS:
                self._resolved_before.clear()
            options = self._resolved_before[key] = self._options.resolved(named | layout.symbols, stream)
        return options

    def _fills(self, values: Sequence[Any], layout: Layout, stream: Any) -> list[Callable[[], object]]:
        return [
            partial(self._context.fill, Address(values[index], argument.bytes_for(layout.symbols)), pattern, stream)
            for index, argument, pattern in self._filled
        ]
