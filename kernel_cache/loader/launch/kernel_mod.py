"""KernelMod: a registered kernel that can be called with arrays or launched with addresses."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from kernel_cache.closing import Closing
from kernel_cache.errors import ArgumentError, DeviceError, KernelCacheError, blaming
from kernel_cache.forks import cached_property
from kernel_cache.loader.by_value import encoded, encoder
from kernel_cache.loader.context import DeviceContext, Launcher
from kernel_cache.loader.launch import addresses
from kernel_cache.loader.launch.addresses import Buffers, Scalars
from kernel_cache.loader.launch.fills import after_fills, fill_patterns
from kernel_cache.loader.launch.torch_storage import guarded
from kernel_cache.loader.launch_options import LaunchOptions
from kernel_cache.loader.memory import Address
from kernel_cache.loader.stub import Stub
from kernel_cache.pack.argument import Argument
from kernel_cache.pack.enums import Processor
from kernel_cache.pack.signature import Signature, parse_signature

if TYPE_CHECKING:
    from kernel_cache.loader.launch.calls import Calls
    from kernel_cache.loader.launch.enqueue import Enqueuer


class _MethodMadeOnce(cached_property[Callable[..., Any]]):
    """Decorates a function that makes an object's method. It can be called through the class too, as methods can."""

    def __call__(self, owner: object, /, *args: Any, **keywords: Any) -> Any:
        return self.__get__(owner)(*args, **keywords)


class KernelMod(Closing):
    """One function of a loaded binary, which stays loaded until this is closed or dropped."""

    # Set by a manager: loads the same kernel on another device of this kind, given its number.
    load_elsewhere: "Callable[[int], KernelMod] | None" = None

    def __init__(self, context: DeviceContext, stub: Stub) -> None:
        self.context = context
        self.name = stub.json_info.source_name or stub.name
        self.json_info = stub.json_info
        self._args = stub.args
        self._stub: Stub | None = stub
        # All else is made at the first launch: of a library's thousand kernels, a job may call ten.

    @property
    def stub(self) -> Stub:
        stub = self._stub
        if stub is None:
            raise KernelCacheError(f"{self.name}: this KernelMod is closed")
        return stub

    @cached_property
    def signature(self) -> Signature | None:
        return None if self._args is None else parse_signature(self._args)

    @cached_property
    def options(self) -> LaunchOptions:
        return LaunchOptions.of(self.json_info)

    @property
    def input_sizes(self) -> list[int]:
        """The bytes of each `in` and `inout` tensor; -1 where that depends on the call."""
        return _static_sizes(self.signature.inputs) if self.signature else []

    @property
    def output_sizes(self) -> list[int]:
        return _static_sizes(self.signature.outputs) if self.signature else []

    @property
    def workspace_sizes(self) -> list[int]:
        if self.signature:
            return _static_sizes(self.signature.workspaces)
        return self.json_info.ascend.with_debug_buffer(self.json_info.workspaces)

    def with_options(self, **options: Any) -> "KernelMod":
        """The same kernel with other launch options, which are the fields of LaunchOptions."""
        with blaming(self.name, DeviceError):
            changed = KernelMod(self.context, self.stub)
            changed.load_elsewhere = self.load_elsewhere
            changed.options = self.options.changed(options, self.signature)
            if self.signature is not None:
                changed._launcher = self._launcher
        return changed

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        """Check the arrays, allocate outputs and workspaces, run and wait. Several outputs come as a tuple."""
        # Holding the stub keeps the code loaded, should another thread close this object meanwhile.
        _stub = self._stub or self.stub
        try:
            return self._calls.run(args, keywords)
        except (ArgumentError, DeviceError) as error:
            raise type(error)(f"{self.name}: {error}") from error.__cause__

    @_MethodMadeOnce
    def enqueue(self) -> Callable[..., Any]:
        """Like a call, but on the current stream of the arrays' framework, with its allocator, and without waiting."""
        # A method would put a Python call before the native function, for a caller who keeps it in a variable.
        try:
            return self._enqueuer.as_function()
        except KernelCacheError:
            # As with a method, only calling it is an error.
            return lambda *args, **keywords: self._enqueuer.as_function()(*args, **keywords)

    def bind(self, /, *args: Any, **keywords: Any) -> "BoundLaunch":
        """Check a call's arguments and allocate its outputs once, for a launch that is repeated."""
        stub = self.stub
        with blaming(self.name, DeviceError):
            launch, outputs, held = self._calls.bind(stub, args, keywords)
        return _bound(guarded(self.name, launch, (*args, *keywords.values())), outputs, (stub, held))

    def bind_addresses(
        self,
        inputs: Sequence[Buffers],
        workspaces: Sequence[Address],
        outputs: Sequence[Buffers],
        stream: Any = None,
        *,
        scalars: Scalars | None = None,
        **options: Any,
    ) -> "BoundLaunch":
        """Like `bind`, with the arguments of `launch`. The buffers must outlive it."""
        stub = self.stub
        with blaming(self.name, DeviceError):
            values, resolved, fills = self._prepare(inputs, workspaces, outputs, stream, scalars, options)
            launch = self.context.bind_launch(
                stub, self.signature, encoded(self.signature, self.context.processor, values), resolved
            )
        return _bound(after_fills(self.context, launch, fills, resolved.stream), list(outputs), stub)

    def launch(
        self,
        inputs: Sequence[Buffers],
        workspaces: Sequence[Address],
        outputs: Sequence[Buffers],
        stream: Any = None,
        *,
        scalars: Scalars | None = None,
        **options: Any,
    ) -> None:
        """Queue a run on buffers that the caller owns. `scalars` has what the inputs' sizes do not give."""
        _stub = self.stub
        with blaming(self.name, DeviceError):
            values, resolved, fills = self._prepare(inputs, workspaces, outputs, stream, scalars, options)
            for fill in fills:
                fill()
            self._launcher(values, resolved)

    def gen_parameters(
        self,
        inputs: Sequence[Buffers],
        workspaces: Sequence[Address],
        outputs: Sequence[Buffers],
        *,
        scalars: Scalars | None = None,
    ) -> list[Any]:
        """What the device is given: the order of `args`, or without them inputs, outputs, workspaces."""
        with blaming(self.name, DeviceError):
            values, _ = self._values(inputs, workspaces, outputs, scalars)
        return encoded(self.signature, self.context.processor, values)

    def sizes_for(self, inputs: Sequence[Address], scalars: Scalars | None = None) -> tuple[list[int], list[int]]:
        """The bytes of each output and of each workspace, for a launch with these inputs."""
        signature = self.signature
        if signature is None:
            return self.output_sizes, self.workspace_sizes
        with blaming(self.name, DeviceError):
            sizes = addresses.resolve_sizes(signature, inputs, scalars or {})
        outputs = [argument.bytes_for(sizes) for argument in signature.outputs]
        return outputs, [argument.bytes_for(sizes) for argument in signature.workspaces]

    def close(self) -> None:
        self._stub = None
        if "_enqueuer" in vars(self):
            self._enqueuer.close()

    def __repr__(self) -> str:
        args = ", ".join(self.signature.texts) if self.signature else "..."
        return f"<KernelMod {self.name}({args}) on {self.context.key}>"

    @cached_property
    def _launcher(self) -> Launcher:
        if self.signature and self.signature.locals and self.context.processor is not Processor.OPENCL:
            raise ArgumentError(f"takes local memory, which {self.context.key} does not have")
        launcher = self.context.make_launcher(self.stub, self.signature)
        encode = encoder(self.signature, self.context.processor)
        return launcher if encode is None else lambda values, options: launcher(encode(values), options)

    @cached_property
    def _patterns(self) -> list[bytes | None]:
        return fill_patterns(self.json_info, self.signature)

    @cached_property
    def _calls(self) -> "Calls":
        from kernel_cache.loader.launch.calls import Calls  # noqa: PLC0415 (it loads NumPy)

        if self.signature is None:
            raise ArgumentError("has no args that describe it, so it takes addresses only: use launch()")
        return Calls(self.context, self.signature, self._launcher, self.options, self._patterns)

    @cached_property
    def _enqueuer(self) -> "Enqueuer":
        from kernel_cache.loader.launch.enqueue import Enqueuer  # noqa: PLC0415 (it loads NumPy)

        with blaming(self.name, DeviceError):
            stub, calls = self.stub, self._calls
        assert self.signature is not None
        on_device = self.load_elsewhere and partial(_enqueue_elsewhere, self.load_elsewhere, self.options)
        return Enqueuer(self.context, stub, self.signature, calls, self.options.stream, on_device)

    def _prepare(
        self,
        inputs: Sequence[Buffers],
        workspaces: Sequence[Address],
        outputs: Sequence[Buffers],
        stream: Any,
        scalars: Scalars | None,
        changes: Mapping[str, Any],
    ) -> tuple[list[Any], LaunchOptions, Sequence[Callable[[], None]]]:
        """A launch's values and options, and the fills that come before it."""
        values, sizes = self._values(inputs, workspaces, outputs, scalars)
        options = self.options.changed(changes, self.signature)
        native = self.context.native_stream(options.stream if stream is None else stream)
        written = zip([*outputs, *workspaces], self._patterns[len(inputs) :], strict=False)
        filled = ((address, pattern) for each, pattern in written if pattern for address in addresses.buffers_in(each))
        fills = [partial(self.context.fill, address, pattern, native) for address, pattern in filled if address.size]
        return values, options.resolved(sizes, native), fills

    def _values(
        self,
        inputs: Sequence[Buffers],
        workspaces: Sequence[Address],
        outputs: Sequence[Buffers],
        scalars: Scalars | None,
    ) -> tuple[list[Any], dict[str, Any]]:
        if self.signature is not None:
            addresses.check_addresses([*outputs, *workspaces])
            sizes = addresses.resolve_sizes(self.signature, inputs, scalars or {})
            return addresses.order_arguments(self.signature, sizes, inputs, workspaces, outputs), sizes
        if scalars:
            raise ArgumentError("has no args, so it takes addresses only")
        return addresses.as_the_json_says(self.json_info, inputs, workspaces, outputs), {}


class BoundLaunch(partial[Any]):
    """Call it to queue a launch that was checked once. It holds its arrays; `outputs` is as a call returns."""

    outputs: Any
    held: object


def _enqueue_elsewhere(load: Callable[[int], KernelMod], options: LaunchOptions, number: int) -> Callable[..., Any]:
    if options.stream is not None:
        raise ArgumentError(f"the tensors are on device {number}, and the stream of with_options is another's")
    mod = load(number)
    mod.options = options
    return lambda *args, **keywords: mod.enqueue(*args, **keywords)


def _bound(launch: Callable[[], object], outputs: Any, held: object) -> BoundLaunch:
    bound = BoundLaunch(launch)
    bound.outputs, bound.held = outputs, held
    return bound


def _static_sizes(arguments: Sequence[Argument]) -> list[int]:
    return [-1 if any(isinstance(size, str) for size in each.shape) else each.bytes_for({}) for each in arguments]
