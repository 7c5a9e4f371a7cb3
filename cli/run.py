"""`kcache run`."""

import os
import re
import signal
import time
from typing import Any

import click
import numpy as np

from kernel_cache import KernelManager
from kernel_cache.errors import ArgumentError
from kernel_cache.store.resolve import find_pack

from .opening import complete_name, open_cache
from .output import complain, count, json_option, print_json, print_table, say
from .run_inputs import gather_inputs

_VALUES_SHOWN = 4
_DEVICES = {"opencl": "opencl", "cuda": "cuda", "aicore": "ascend"}


@click.command(context_settings={"ignore_unknown_options": True})  # so that -0.5 is a value
@click.argument("target", metavar="NAME|FILE", shell_complete=complete_name)
@click.argument("values", metavar="[VALUE]...", nargs=-1)
@click.option("--device", metavar="DEVICE", help="Such as cuda:1. Default: the first of the kernel's kind.")
@click.option("--entry", metavar="NAME", help="The function to run, if the kernel lists several.")
@click.option(
    "--size", type=click.IntRange(min=0), default=256, show_default=True, help="Each size not given.", metavar="N"
)
@click.option(
    "--seed", type=click.IntRange(min=0), default=0, show_default=True, help="For random inputs.", metavar="N"
)
@click.option("--repeat", type=click.IntRange(min=1), default=10, show_default=True, help="Calls to time.", metavar="N")
@click.option("--out", type=click.Path(file_okay=False), metavar="DIR", help="Save each result here as NAME.npy.")
@json_option
@click.pass_obj
def run(directory: str | None, /, target: str, values: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Run a kernel and time it.

    A VALUE is a .npy file or a number, in the kernel's order or as NAME=VALUE. Tensors that are not given
    are random: floats from 0 to 1, integers 0 or 1. A struct or a vector is its numbers with commas between them.
    The time is that of a whole checked call, with its copies.

    \b
    Examples:
      kcache run add n=1000000
      kcache run kernels.zip/add
      kcache run build/add.json a.npy b.npy --out results
    """
    for value in (target, *values):
        if re.match(r"-(?![0-9.]|inf)", value):
            raise click.NoSuchOption(value)
    cache, repeat, out = open_cache(directory, is_job=True), options["repeat"], options["out"]
    name, pack = find_pack(cache.tiers.settings, target, complain)
    cache.tiers.lookup.is_usable(name, pack)  # it raises if a signature is missing
    device = options["device"] or _DEVICES.get(pack.json_info.processor, "cpu")
    mod = KernelManager(device, cache).load(pack, options["entry"])
    signature = mod.signature
    if signature is None:
        is_akg = pack.json_info.kernel_type == "akg"
        cause = "its .info is missing, damaged or another kernel's" if is_akg else "give it 'args' in its manifest"
        raise ArgumentError(f"{pack.name}: nothing describes its arguments: {cause}")
    inputs = gather_inputs(signature, values, options["size"], options["seed"])
    updated = [argument.name for argument in signature.inputs if argument.direction == "inout"]
    seconds = []
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # no handler would run inside a kernel that never returns
    for _ in range(repeat):
        results = {name: inputs[name].copy() for name in updated}
        arguments = inputs | results
        started = time.perf_counter()
        returned = mod(**arguments)
        seconds.append(time.perf_counter() - started)
    outputs = returned if isinstance(returned, tuple) else (returned,)
    results.update(zip((argument.name for argument in signature.outputs), outputs, strict=False))
    if out:
        os.makedirs(out, exist_ok=True)
        for name, array in results.items():
            np.save(os.path.join(out, f"{name}.npy"), array)
    best, median = min(seconds), float(np.median(seconds))
    described = [_describe(name, array) for name, array in results.items()]
    if as_json:
        timing = {"calls": repeat, "best_seconds": best, "median_seconds": median}
        print_json({"name": pack.name, "entry": mod.name, "device": str(mod.context), "outputs": described, **timing})
        return
    print_table((each["name"], f"{each['dtype']}{each['shape']}", _preview(each)) for each in described)
    say(f"{mod.name}: best {_duration(best)}, median {_duration(median)} of {count(repeat, 'call')}")


def _describe(name: str, array: Any) -> dict[str, Any]:
    first = [str(value) if isinstance(value, complex) else value for value in array.ravel()[:_VALUES_SHOWN].tolist()]
    return {"name": name, "dtype": str(array.dtype), "shape": list(array.shape), "size": array.size, "first": first}


def _preview(output: dict[str, Any]) -> str:
    shown = [f"{value:.6g}" if isinstance(value, float) else str(value) for value in output["first"]]
    return " ".join([*shown, "..."] if output["size"] > len(shown) else shown)


def _duration(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} µs" if seconds < 1e-3 else f"{seconds * 1e3:,.2f} ms"
