"""The first call of TileLang, Warp and the other compilers: cold, on a new node, and with their own caches warm.

A new node has an empty home, temporary folder and cache. Each program prints the seconds after its imports. Contenders
take turns, and the best round counts. A kernel for a GPU is compiled and not launched.
"""

import argparse
import itertools
import sys
import tempfile
from pathlib import Path

from machine import describe_machine

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.compiler_programs import files_of
from support.nodes import Node
from support.samples import FIXTURES, write_all

TIMED = "import os, time\n{}\nstarted = time.perf_counter()\n{}\nprint(time.perf_counter() - started)"
WORKLOADS = FIXTURES / "compilers"
HELION = "os.environ |= {'HELION_PALLAS_INTERPRET': '1', 'JAX_PLATFORMS': 'cpu'}\nimport helion.autotuner, jax"


def programs():
    """Each file of the folder has its imports, and then a function `first_call`."""
    found = {
        path.stem.removesuffix("_job"): f"import runpy; job = runpy.run_path('{path}')"
        for path in sorted(WORKLOADS.glob("*_job.py"))
    }
    timed = {name: TIMED.format(imports, "job['first_call']()") for name, imports in found.items()}
    return timed | {"helion": TIMED.format(HELION, files_of("helion")["main.py"])}


def main(scratch, runtimes, rounds):
    numbers = itertools.count()

    def node(**variables):
        return Node(scratch / str(next(numbers)), **variables)

    print("| Runtime | Own cache, cold | kcache, cold | Own cache, warm | kcache, new node | Over warm | Over cold |")
    for name in runtimes:
        write_all(scratch, {f"{name}_job.py": programs()[name]})

        def seconds(on, program=scratch / f"{name}_job.py"):
            return float(on.run_alone(program).split()[-1])

        stock, ours = node(), node(KCACHE_RUNTIMES="all")
        cold, cold_ours = seconds(stock), seconds(ours)
        bundle = {"KCACHE_RUNTIMES": "all", "KCACHE_LAYERS": ours.export(), "KCACHE_NO_COMPILE": 1}
        warm, new = map(min, zip(*[(seconds(stock), seconds(node(**bundle))) for _ in range(rounds)], strict=True))
        times = " | ".join(f"{each:.3g} s" for each in (cold, cold_ours, warm, new))
        print(f"| {name} | {times} | {new / warm:.2f} | {new / cold:.2f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runtimes", nargs="+", choices=programs(), default=list(programs()))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(f"The first call ({describe_machine()})")
    with tempfile.TemporaryDirectory(prefix="kcache-bench-") as folder:
        main(Path(folder), options.runtimes, options.rounds)
