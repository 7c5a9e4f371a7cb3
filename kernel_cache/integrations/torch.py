"""A kernel as a torch custom operator, which torch.compile can trace: `as_op(mod)`."""

import itertools
import re
from typing import Any

import torch
from xxhash import xxh3_64_hexdigest

from kernel_cache import ArgumentError, KernelMod
from kernel_cache.loader.dlpack import check_torch_memory
from kernel_cache.loader.frameworks import HOST, torch_device
from kernel_cache.loader.launch.staging import naming
from kernel_cache.pack.argument import Argument
from kernel_cache.pack.dtypes import INTEGER_RANGES
from kernel_cache.pack.signature import Signature
from kernel_cache.pack.sizes import learn
from kernel_cache.pack.value_types import parse_value_type

_NAMESPACE = "kcache"


def as_op(mod: KernelMod, name: str | None = None) -> Any:
    """Return an operator that takes what a call must be given, and returns the outputs. `name` is as `my_ops::add`.

    It mutates the kernel's `inout` tensors. Its outputs need no gradient, unless you `register_autograd` on it.
    """
    signature = mod.signature
    if signature is None:
        raise ArgumentError(f"{mod.name}: has no args that describe it, so it cannot be an operator")
    key = mod.context.key
    own_device = torch_device((key.device_name, key.device_id) if key.device_name in ("cuda", "ascend") else HOST)

    def make_outputs(*values: Any) -> Any:
        outputs = _empty_outputs(signature, values, own_device)
        return tuple(outputs) if len(outputs) > 1 else next(iter(outputs), None)

    def run(*values: Any) -> Any:
        values = tuple(map(_laid_out, signature.passed, values))
        if signature.inputs:
            return mod.enqueue(*values)
        # With no input to say which framework is meant, the outputs say it.
        outputs = _empty_outputs(signature, values, own_device)
        return mod.enqueue(*values, **{each.name: out for each, out in zip(signature.outputs, outputs, strict=True)})

    mutated = [each.name for each in signature.inputs if each.direction == "inout"]
    op = torch.library.custom_op(name or _free_name(mod), run, mutates_args=mutated, schema=_schema(signature))
    op.register_fake(make_outputs)
    if signature.outputs and not mutated:
        op.register_autograd(lambda _context, *_: (None,) * len(signature.passed), setup_context=_take_as_data)
    return op


def _free_name(mod: KernelMod) -> str:
    """torch caches a graph by its operators' names, so a name must stand for one signature in every process."""
    stem = re.sub(r"\W", "_", mod.name, flags=re.ASCII)
    digest = xxh3_64_hexdigest(str(mod.signature and mod.signature.texts).encode())[:8]
    names = (f"k_{stem}_{digest}_{number}" for number in itertools.count())
    return f"{_NAMESPACE}::{next(name for name in names if not hasattr(getattr(torch.ops, _NAMESPACE), name))}"


def _schema(signature: Signature) -> str:
    def kind(location: int, argument: Argument) -> str:
        if argument.direction:
            return f"Tensor(a{location}!)" if argument.direction == "inout" else "Tensor"
        value = parse_value_type(argument.dtype)
        if value.kind == "struct":
            raise ArgumentError(f"'{argument}' is a struct, which a torch operator cannot take")
        dtype = value.parts[0].text if value.kind == "vector" else value.text
        number = "SymInt" if dtype in INTEGER_RANGES else re.findall("bool|complex|float", dtype)[0]
        return number + ("[]" if value.kind == "vector" else "")

    parameters = ", ".join(f"{kind(location, each)} {each.name}" for location, each in enumerate(signature.passed))
    results = ", ".join(["Tensor"] * len(signature.outputs))
    return f"({parameters}) -> ({results})"


def _empty_outputs(signature: Signature, values: tuple[Any, ...], own_device: str) -> list[Any]:
    """The sizes may be torch's symbols, so they are passed on and never compared."""
    sizes: dict[Any, Any] = {}
    for argument, value in zip(signature.passed, values, strict=True):
        if not argument.direction:
            sizes[argument.name] = value
        elif (rank := value.dim()) != len(argument.shape):
            raise ArgumentError(f"argument {argument.name!r} has {rank} dimensions, expected {len(argument.shape)}")
        else:
            for size, length in zip(argument.shape, value.shape, strict=True):
                learn(size, length, sizes)
    devices = [value.device for value in values if isinstance(value, torch.Tensor)] or [own_device]
    device = next((each for each in devices if str(each) != "cpu"), devices[0])
    return [
        torch.empty(each.shape_for(sizes), dtype=getattr(torch, each.dtype), device=device)
        for each in signature.outputs
    ]


def _laid_out(argument: Argument, value: Any) -> Any:
    """Inductor is free to choose an input's strides, and torch's own operators take any."""
    if argument.direction != "in" or len(argument.free_axes) == len(argument.shape) or value.is_contiguous():
        return value
    with naming(argument):  # torch would copy from a storage that has gone
        check_torch_memory(value)
    return value.contiguous()


def _take_as_data(ctx: Any, inputs: object, output: Any) -> None:  # torch passes these by their names
    ctx.mark_non_differentiable(*(output if isinstance(output, tuple) else [output]))
