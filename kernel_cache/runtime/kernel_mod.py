"""KernelMod: a registered kernel that can be called with arrays or launched with addresses."""

import struct
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from kernel_cache.errors import ArgumentError, KernelCacheError, suggestion
from kernel_cache.pack.enums import Dialect
from kernel_cache.pack.json_info import InitialValue
from kernel_cache.pack.signature import Argument, Signature, parse_signature
from kernel_cache.runtime.context import Address, DeviceContext, Launcher, Stub
from kernel_cache.runtime.scalars import bind_scalars

if TYPE_CHECKING:
    from kernel_cache.runtime.arrays import ArrayBinder

_STRUCT_CODES = {
    **dict(zip(("int8", "int16", "int32", "int64"), "bhiq", strict=True)),
    **dict(zip(("uint8", "uint16", "uint32", "uint64"), "BHIQ", strict=True)),
    **dict(zip(("float16", "float32", "float64"), "efd", strict=True)),
}
Scalars = Mapping[str, int | float]


class KernelMod:
    """One function of a loaded binary, which stays loaded until this is closed or dropped."""

    def __init__(self, context: DeviceContext, stub: Stub) -> None:
        self.context = context
        self.name = stub.name
        self.json_info = stub.json_info
        self._args = stub.args
        self._stub: Stub | None = stub
        # Made at the first launch: of a library's thousand kernels, a job may call ten.
        self._launcher: Launcher | None = None

    @property
    def stub(self) -> Stub:
        stub = self._stub
        if stub is None:
            raise KernelCacheError(f"{self.name}: this KernelMod is closed")
        return stub

    @cached_property
    def signature(self) -> Signature | None:
        return None if self._args is None else parse_signature(self._args)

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

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        """Check the arrays, allocate outputs and workspaces, and run. Several outputs come as a tuple."""
        # Holding the stub keeps the code loaded, should another thread close this object meanwhile.
        _stub, launcher = self._open()
        try:
            signature, binder = self._binder
            values, arrays = binder.bind(args, keywords)
        except ArgumentError as error:
            raise ArgumentError(f"{self.name}: {error}") from None
        if any(self._initial_values):
            written = [arrays[each.name] for each in signature.outputs + signature.workspaces]
            self._initialise(len(signature.inputs), [Address(each.ctypes.data, each.nbytes) for each in written], None)
        launcher(values, None)
        outputs = tuple([arrays[each.name] for each in signature.outputs])
        return outputs[0] if len(outputs) == 1 else outputs or None

    def launch(
        self,
        inputs: Sequence[Address],
        workspaces: Sequence[Address],
        outputs: Sequence[Address],
        stream: Any = None,
        *,
        scalars: Scalars | None = None,
    ) -> None:
        """Run on buffers that the caller owns. `scalars` has what the inputs' sizes do not give."""
        _stub, launcher = self._open()
        values = self.gen_parameters(inputs, workspaces, outputs, scalars=scalars)
        self._initialise(len(inputs), [*outputs, *workspaces], stream)
        launcher(values, stream)

    def gen_parameters(
        self,
        inputs: Sequence[Address],
        workspaces: Sequence[Address],
        outputs: Sequence[Address],
        *,
        scalars: Scalars | None = None,
    ) -> list[int | float]:
        """What the device is given: the order of `args`, or without them inputs, outputs, workspaces."""
        signature = self.signature
        self._check_addresses([*inputs, *outputs, *workspaces])
        if signature is None:
            if scalars:
                raise ArgumentError(f"{self.name}: has no args, so it takes addresses only")
            return [address.addr for address in (*inputs, *outputs, *workspaces)]
        symbols, values = self._resolve(signature, inputs, scalars or {})
        for kind, arguments, addresses in (
            ("inputs", signature.inputs, inputs),
            ("outputs", signature.outputs, outputs),
            ("workspaces", signature.workspaces, workspaces),
        ):
            self._check_count(kind, arguments, addresses)
            for argument, address in zip(arguments, addresses, strict=True):
                if address.size < (needed := argument.bytes_for(symbols)):
                    raise ArgumentError(
                        f"{self.name}: argument {argument.name!r} has {address.size:,} bytes, and needs {needed:,}"
                    )
                values[argument.name] = address.addr
        return [values[argument.name] for argument in signature.arguments]

    def sizes_for(self, inputs: Sequence[Address], scalars: Scalars | None = None) -> tuple[list[int], list[int]]:
        """The bytes of each output and of each workspace, for a launch with these inputs."""
        signature = self.signature
        if signature is None:
            return self.output_sizes, self.workspace_sizes
        self._check_addresses(inputs)
        symbols, _ = self._resolve(signature, inputs, scalars or {})
        return (
            [argument.bytes_for(symbols) for argument in signature.outputs],
            [argument.bytes_for(symbols) for argument in signature.workspaces],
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

    def _open(self) -> tuple[Stub, Launcher]:
        stub = self.stub
        if self._launcher is None:
            self._launcher = self.context.make_launcher(stub, self.signature)
        return stub, self._launcher

    @cached_property
    def _initial_values(self) -> tuple[InitialValue | None, ...]:
        args = self._args or ()
        if self.json_info.dialect is Dialect.AKG_CPU and any(text.startswith("inout") for text in args):
            return (InitialValue(),) * len(args)  # for each input that it updates, AKG lists an output it never writes
        return self.json_info.parameters

    @cached_property
    def _binder(self) -> tuple[Signature, "ArrayBinder"]:
        from kernel_cache.runtime.arrays import ArrayBinder

        if self.signature is None:
            raise ArgumentError("has no args that describe it, so it takes addresses only: use launch()")
        if not self.context.shares_host_memory:
            raise ArgumentError(f"{self.context.key} cannot use host arrays: use launch()")
        return self.signature, ArrayBinder(self.signature)

    def _resolve(
        self, signature: Signature, inputs: Sequence[Address], scalars: Scalars
    ) -> tuple[dict[str, int], dict[str, int | float]]:
        self._check_count("inputs", signature.inputs, inputs)
        try:
            symbols = _read_symbols(signature, inputs, scalars)
            return symbols, bind_scalars(signature, scalars, symbols)
        except ArgumentError as error:
            raise ArgumentError(f"{self.name}: {error}") from None

    def _check_addresses(self, addresses: Sequence[object]) -> None:
        for address in addresses:
            if not isinstance(address, Address):
                raise ArgumentError(f"{self.name}: a launch takes Address objects, not {type(address).__name__}")

    def _check_count(self, kind: str, arguments: Sequence[Argument], addresses: Sequence[Address]) -> None:
        if len(arguments) != len(addresses):
            names = ", ".join(argument.name for argument in arguments)
            raise ArgumentError(f"{self.name}: the {kind} are [{names}], but {len(addresses)} were given")

    def _initialise(self, input_count: int, written: Sequence[Address], stream: Any) -> None:
        """`parameters` has one flag per input, output and workspace; a short list is padded with 0."""
        for address, initial in zip(written, self._initial_values[input_count:], strict=False):
            if initial is not None:
                self.context.fill(address, self._pattern(initial), stream)

    def _pattern(self, initial: InitialValue) -> bytes:
        if initial.value == 0:
            return b"\0"
        try:
            code = _STRUCT_CODES[str(initial.dtype)]
            return struct.pack(code, initial.value if code in "efd" else int(initial.value))
        except (KeyError, ValueError, OverflowError, struct.error):
            raise KernelCacheError(
                f"{self.name}: cannot fill a buffer of {initial.dtype} with {initial.value}"
            ) from None


def _static_sizes(arguments: Sequence[Argument]) -> list[int]:
    return [-1 if any(isinstance(size, str) for size in each.shape) else each.bytes_for({}) for each in arguments]


def _read_symbols(signature: Signature, inputs: Sequence[Address], scalars: Scalars) -> dict[str, int]:
    """The inputs' symbols: those in `scalars`, then each that is the one unknown in some input's size."""
    known = signature.symbols | {argument.name for argument in signature.scalars}
    symbols = {}
    for name, value in scalars.items():
        if name not in known:
            raise ArgumentError(f"has no scalar {name!r}{suggestion(name, known)}")
        if name in signature.symbols:
            if not hasattr(value, "__index__") or value < 0:
                raise ArgumentError(f"argument {name!r} is a size, and cannot be {value!r}")
            symbols[name] = int(value)
    for _ in signature.inputs:
        for argument, address in zip(signature.inputs, inputs, strict=True):
            unknown = [size for size in argument.shape if isinstance(size, str) and size not in symbols]
            if len(unknown) == 1:
                step = argument.bytes_for({**symbols, unknown[0]: 1})
                if step and address.size % step == 0:
                    symbols[unknown[0]] = address.size // step
        if signature.input_symbols <= symbols.keys():
            break
    if missing := sorted(signature.input_symbols - symbols.keys()):
        raise ArgumentError(f"the inputs' sizes do not give {missing[0]!r}; pass scalars={{{missing[0]!r}: ...}}")
    # A buffer may be larger than it needs to be, but then its size is no evidence of a symbol.
    for argument, address in zip(signature.inputs, inputs, strict=True):
        guessed = [size for size in argument.shape if isinstance(size, str) and size not in scalars]
        if guessed and address.size != argument.bytes_for(symbols):
            raise ArgumentError(f"the inputs' sizes disagree on {guessed[0]!r}; pass scalars={{{guessed[0]!r}: ...}}")
    return symbols
