"""The start of a real vLLM on the CPU: on a new node under kcache, beside stock vLLM's cold and warm starts.

Each figure is the whole process, from its start to its exit after 16 tokens. Contenders take turns, and the best round
counts. The quickest warm start of stock vLLM is with VLLM_USE_AOT_COMPILE=0, since it cannot load its own default.
"""

import argparse
import itertools
import resource
import shutil
import sys
import tempfile
import time
from pathlib import Path

from machine import describe_machine

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.nodes import Node
from support.vllm_nodes import GENERATE, IN_ONE_PROCESS, VARIABLES, download_model, tokens_in


def main(scratch, rounds):
    model, numbers, answers = download_model(), itertools.count(), set()

    def node(**variables):
        return Node(scratch / str(next(numbers)), **VARIABLES, **IN_ONE_PROCESS, **variables)

    def seconds(on):
        """Return those of the clock, and those of the processors."""
        started, used = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        answers.add(tokens_in(on.run_alone(GENERATE, model)))
        return time.perf_counter() - started, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - used

    def with_copied_folder():
        new = node()
        shutil.copytree(stock.folder / "home/.cache/vllm", new.folder / "home/.cache/vllm")
        return new

    stock, without_aot, ours = node(), node(VLLM_USE_AOT_COMPILE=0), node(KCACHE_RUNTIMES="all")
    times = {"Stock, cold": [seconds(stock)], "kcache, cold": [seconds(ours)]}
    seconds(without_aot)
    times["Stock, new node with a copied VLLM_CACHE_ROOT"] = [seconds(with_copied_folder())]
    bundle = {"KCACHE_RUNTIMES": "all", "KCACHE_LAYERS": ours.export(), "KCACHE_NO_COMPILE": 1}
    for _ in range(rounds):
        times.setdefault("Stock, warm", []).append(seconds(stock))
        times.setdefault("Stock, warm, VLLM_USE_AOT_COMPILE=0", []).append(seconds(without_aot))
        times.setdefault("kcache, new node with a bundle", []).append(seconds(node(**bundle)))
    assert len(answers) == 1, answers

    best = {name: min(each) for name, each in times.items()}
    quickest = min(each[0] for name, each in best.items() if name.startswith("Stock, warm"))
    print("| Start | Seconds | CPU seconds | Over the quickest warm stock start |")
    for name, (clock, processors) in best.items():
        print(f"| {name} | {clock:.1f} | {processors:.1f} | {clock / quickest:.2f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(f"The start of vLLM ({describe_machine()})")
    with tempfile.TemporaryDirectory(prefix="kcache-bench-") as folder:
        main(Path(folder), options.rounds)
