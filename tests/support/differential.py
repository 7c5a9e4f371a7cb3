"""A differential test: under kcache, a job gives what it gives on a machine with empty caches.

A runtime's test gives its knobs, each with the values that it can take, and a function that writes a program for one
choice of them. A seed makes a choice, and then turns one knob. Seeds take the knobs in turn, so list first those that
CI should cover. `make stress` runs many more seeds.
"""

import os
import random

from support.nodes import Node, builds
from support.samples import write_all


def seeds(in_ci):
    """Return the seeds to run: as many as DIFFERENTIAL_SEEDS says, or else the few that CI has time for."""
    return range(int(os.environ.get("DIFFERENTIAL_SEEDS", in_ci)))


def check_seed(folder, seed, knobs, write_program, **variables):
    """Check the program of one seed. `write_program(choice, chance)` returns its files by name, with a `main.py`.

    `chance` is a `random.Random` for the parts that no knob sets. It gives the same numbers for both programs.
    """
    chance = random.Random(seed)
    before = {name: chance.choice(values) for name, values in knobs.items()}
    turned = list(knobs)[seed % len(knobs)]
    after = before | {turned: chance.choice([value for value in knobs[turned] if value != before[turned]])}
    programs = [write_program(choice, random.Random(seed)) for choice in (before, after)]
    print(f"seed {seed} turns {turned} from {before[turned]!r} to {after[turned]!r}")
    check_change(folder, *programs, **variables)


def check_change(folder, before, after, **variables):
    """Check that a second node hits for the program `before`, and gives what the stock runtime gives for `after`.

    Each is a program's files by name. Its `main.py` prints the result, which must differ between the two.
    """

    def node_with(name, files, **more):
        node = Node(folder / name, **variables, **more)
        write_all(node.folder / "job", files)
        return node, node.folder / "job/main.py"

    remote = {"KCACHE_REMOTE": f"file://{folder}/remote"}
    first, program = node_with("first", before, **remote)
    assert builds(first.run(program)) > 0

    unchanged, program = node_with("unchanged", before, **remote)
    unchanged.run(program, options=["--fail-on-miss"])
    assert unchanged.stdout == first.stdout

    stock, program = node_with("stock", after)
    right = stock.run_alone(program)
    assert right != first.stdout, "the change has no effect, so this shows nothing"

    changed, program = node_with("changed", after, **remote)
    report = changed.run(program)
    assert changed.stdout == right
    assert not any(runtime["unhooked"] for runtime in report.values())
