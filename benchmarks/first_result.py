"""The time to a job's first result: cold, on a new node and warm, beside each runtime's own cache.

A new node has an empty home, temporary folder and cache. Each program prints the seconds after its imports.
Contenders take turns, and the best round counts.
"""

import argparse
import itertools
import sys
import tempfile
from pathlib import Path

from machine import describe_machine

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.nodes import Node

FIXTURES = Path(__file__).parents[1] / "fixtures"
TIMED = "import time\n{}\nstarted = time.perf_counter()\n{}\nprint(time.perf_counter() - started)"
TORCH = f"""import runpy, sys, torch
sys.argv = ["", "mlp", "16", "DEVICE"]
runpy.run_path("{FIXTURES}/runtimes/torch_model.py", run_name="__main__")"""
EXTENSION = """import torch
from torch.utils.cpp_extension import load_inline
source = "torch::Tensor twice(torch::Tensor x) { return x * 2; }\""""
JAX = """import jax, jax.numpy as jnp, numpy as np
def loss(weights, x):
    for layer in weights:
        x = jax.nn.gelu(x @ layer)
    return jnp.square(x).mean()
weights, x = [np.ones((64, 64), np.float32)] * 8, np.ones((16, 64), np.float32)
jax.devices()"""
NUMBA = """import numba, numpy as np
@numba.njit(cache=True)
def spread(x):
    return np.sort(x)[-1] - np.median(x) + x.std()"""
TRITON = f"""import runpy
kernels = runpy.run_path("{FIXTURES}/triton/kernels.py")"""
PROGRAMS = {
    "torch.compile": TORCH,
    "transformers": TORCH.replace('"mlp"', '"llama"'),
    "torch extension": TIMED.format(EXTENSION, "load_inline('ops', source, functions='twice').twice(torch.ones(2))"),
    "Triton": TIMED.format(TRITON, "list(map(kernels['compile_kernel'], kernels['KERNELS']))"),
    "JAX": TIMED.format(JAX, "jax.block_until_ready(jax.jit(jax.grad(loss))(weights, x))"),
    "Numba": TIMED.format(NUMBA, "spread(np.arange(9.0))"),
}
SAVE_MEGA = "\nopen('{}', 'wb').write(torch.compiler.save_cache_artifacts()[0])"
LOAD_MEGA = "import torch\ntorch.compiler.load_cache_artifacts(open('{}', 'rb').read())\n"


def main(scratch, runtimes, cold_seconds, rounds, device):
    numbers = itertools.count()

    def node(**variables):
        folder = scratch / str(next(numbers))
        own_caches = {"NUMBA_CACHE_DIR": folder / "numba", "JAX_COMPILATION_CACHE_DIR": folder / "jax"}
        return Node(folder, JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS=0, **own_caches, **variables)

    def write(text):
        (path := scratch / f"program{next(numbers)}.py").write_text(text.replace("DEVICE", device))
        return path

    def seconds(on, program):
        return float(on.run_alone(program).split()[-1])

    print("| Job | Own cache, cold | kcache, cold | kcache, new node | Own cache, warm | kcache, warm |")
    for name in runtimes:
        program, cold = write(PROGRAMS[name]), []
        while len(cold) < rounds and sum(map(sum, cold)) < cold_seconds:
            stock, ours = node(), node(KCACHE_RUNTIMES="all")
            cold.append((seconds(stock, program), seconds(ours, program)))
        bundle = {"KCACHE_RUNTIMES": "all", "KCACHE_LAYERS": ours.export(), "KCACHE_NO_COMPILE": 1}
        warm = [[seconds(each, program) for each in (node(**bundle), stock, ours)] for _ in range(rounds)]
        best = [*map(min, zip(*cold, strict=True)), *map(min, zip(*warm, strict=True))]
        print(f"| {name} | " + " | ".join(f"{each:.3g} s" for each in best) + " |", flush=True)
        print(f"Cold over stock cold: {best[1] / best[0]:.2f}x. A new node over a warm stock one: ", end="")
        print(f"{best[2] / best[3]:.2f}x, and over a cold one: {best[2] / best[0]:.3f}x", flush=True)
        if name in ("torch.compile", "transformers"):
            # The gate fails on any compile, and on a graph that cannot be cached.
            node(**bundle).run(program, options=["--fail-on-miss"])
        if name == "torch.compile":
            seconds(stock, write(TORCH + SAVE_MEGA.format(scratch / "mega")))
            mega = seconds(node(), write(LOAD_MEGA.format(scratch / "mega") + TORCH))
            print(f"A new node with torch's mega-cache: {mega:.3g} s", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runtimes", nargs="+", choices=PROGRAMS, default=list(PROGRAMS))
    parser.add_argument("--cold-seconds", type=float, default=40, help="after which a job gets no more cold rounds")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--device", default="cpu", help="of the torch.compile and transformers jobs")
    options = parser.parse_args()
    print(f"The first result ({describe_machine()})")
    with tempfile.TemporaryDirectory(prefix="kcache-bench-") as folder:
        main(Path(folder), options.runtimes, options.cold_seconds, options.rounds, options.device)
