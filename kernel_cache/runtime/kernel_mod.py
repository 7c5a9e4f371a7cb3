"""KernelMod: a registered kernel that can be called with arrays or launched with addresses."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from kernel_cache.errors import ArgumentError, DeviceError, KernelCacheError
from kernel_cache.pack.signature import Argument, Signature, parse_signature
from kernel_cache.runtime.addresses import Scalars, check_addresses, check_workspaces, order_arguments, resolve_sizes
from kernel_cache.runtime.context import DeviceContext, Launcher
from kernel_cache.runtime.fills import fill_patterns
from kernel_cache.runtime.launch_options import LaunchOptions
from kernel_cache.runtime.memory import Address
from kernel_cache.runtime.stub import Stub

if TYPE_CHECKING:
    from kernel_cache.runtime.calls import Calls


class KernelMod:
    """One function of a loaded binary, which stays loaded until this is closed or dropped."""

    def __init__(self, context: DeviceContext, stub: Stub) -> None:
        self.context = context
        self.name = stub.name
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
        return _static_sizes(self.signature.workspaces) if self.signature else list(self.json_info.workspaces)

    def with_options(self, **options: Any) -> "KernelMod":
        """The same kernel with other launch options, which are the fields of LaunchOptions."""
        with self._naming():
            changed = KernelMod(self.context, self.stub)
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
            raise self._named(error) from error.__cause__

    def bind(self, /, *args: Any, **keywords: Any) -> "BoundLaunch":
        """Check a call's arguments and allocate its outputs once, for a launch that is repeated."""
        stub = self.stub
        with self._naming():
            launch, outputs, held = self._calls.bind(stub, args, keywords)
        return _bound(launch, outputs, (stub, held))

    def bind_addresses(
        self,
        inputs: Sequence[Address],
        workspaces: Sequence[Address],
        outputs: Sequence[Address],
        stream: Any = None,
        *,
        scalars: Scalars | None = None,
        **options: Any,
    ) -> "BoundLaunch":
        """Like `bind`, with the arguments of `launch`. The buffers must outlive it."""
        stub = self.stub
        with self._naming():
            values, resolved, fills = self._prepare(inputs, workspaces, outputs, stream, scalars, options)
            launch = self.context._bind(stub, self.signature, values, resolved, fills)
        return _bound(launch, list(outputs), stub)

    def launch(
        self,
        inputs: Sequence[Address],
        workspaces: Sequence[Address],
        outputs: Sequence[Address],
        stream: Any = None,
        *,
        scalars: Scalars | None = None,
        **options: Any,
    ) -> None:
        """Queue a run on buffers that the caller owns. `scalars` has what the inputs' sizes do not give."""
        _stub = self.stub
        with self._naming():
            values, resolved, fills = self._prepare(inputs, workspaces, outputs, stream, scalars, options)
            for fill in fills:
                fill()
            self._launcher(values, resolved)

    def gen_parameters(
        self,
        inputs: Sequence[Address],
        workspaces: Sequence[Address],
        outputs: Sequence[Address],
        *,
        scalars: Scalars | None = None,
    ) -> list[int | float]:
        """What the device is given: the order of `args`, or without them inputs, outputs, workspaces."""
        with self._naming():
            return self._values(inputs, workspaces, outputs, scalars)[0]

    def sizes_for(self, inputs: Sequence[Address], scalars: Scalars | None = None) -> tuple[list[int], list[int]]:
        """The bytes of each output and of each workspace, for a launch with these inputs."""
        signature = self.signature
        if signature is None:
            return self.output_sizes, self.workspace_sizes
        with self._naming():
            sizes = resolve_sizes(signature, inputs, scalars or {})
        return (
            [argument.bytes_for(sizes) for argument in signature.outputs],
            [argument.bytes_for(sizes) for argument in signature.workspaces],
        )

    def close(self) -> None:
        self._stub = None

    def __enter__(self) -> "KernelMod":
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        args = ", ".join(self.signature.texts) if self.signature else "..."
        return f"<KernelMod {self.name}({args}) on {self.context.key}>"

    @cached_property
    def _launcher(self) -> Launcher:
        return self.context.make_launcher(self.stub, self.signature)

    @cached_property
    def _patterns(self) -> list[bytes | None]:
        return fill_patterns(self.json_info, self.signature)

    @cached_property
    def _calls(self) -> "Calls":
        from kernel_cache.runtime.calls import Calls

        if self.signature is None:
            raise ArgumentError("has no args that describe it, so it takes addresses only: use launch()")
        return Calls(self.context, self.signature, self._launcher, self.options, self._patterns)

    def _prepare(
        self,
        inputs: Sequence[Address],
        workspaces: Sequence[Address],
        outputs: Sequence[Address],
        stream: Any,
        scalars: Scalars | None,
        changes: Mapping[str, Any],
    ) -> tuple[list[int | float], LaunchOptions, list[Callable[[], None]]]:
        """A launch's values and options, and the fills that come before it."""
        values, sizes = self._values(inputs, workspaces, outputs, scalars)
        options = self.options.changed(changes, self.signature)
        native = self.context.native_stream(options.stream if stream is None else stream)
        written = zip([*outputs, *workspaces], self._patterns[len(inputs) :], strict=False)
        fills = [partial(self.context.fill, address, pattern, native) for address, pattern in written if pattern]
        return values, options.resolved(sizes, native), list(fills)

    def _values(
        self,
        inputs: Sequence[Address],
        workspaces: Sequence[Address],
        outputs: Sequence[Address],
        scalars: Scalars | None,
    ) -> tuple[list[int | float], dict[str, Any]]:
        check_addresses(buffers := [*inputs, *outputs, *workspaces])
        if self.signature is not None:
            sizes = resolve_sizes(self.signature, inputs, scalars or {})
            return order_arguments(self.signature, sizes, inputs, workspaces, outputs), sizes
        if scalars:
            raise ArgumentError("has no args, so it takes addresses only")
        check_workspaces(self.json_info.workspaces, workspaces)
        return [address.addr for address in buffers], {}

    @contextmanager
    def _naming(self) -> Iterator[None]:
        try:
            yield
        except (ArgumentError, DeviceError) as error:
            raise self._named(error) from error.__cause__

    def _named(self, error: KernelCacheError) -> KernelCacheError:
        return type(error)(f"{self.name}: {error}")


class BoundLaunch(partial[Any]):
    """Call it to queue the launch, with no further check. It holds its arrays; `outputs` is as a call returns."""

    outputs: Any
    _held: object


def _bound(launch: Callable[[], object], outputs: Any, held: object) -> BoundLaunch:
    bound = BoundLaunch(launch)
    bound.outputs, bound._held = outputs, held
    return bound


def _static_sizes(arguments: Sequence[Argument]) -> list[int]:
    return [-1 if any(isinstance(size, str) for size in each.shape) else each.bytes_for({}) for each in arguments]
