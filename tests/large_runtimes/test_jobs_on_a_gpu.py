"""On a real GPU, what one node has compiled runs on a new node, with the same results and no compiler."""

import re
import runpy

import pytest

from support.nodes import builds
from support.samples import FIXTURES, write_all

JOBS = FIXTURES / "runtimes/gpu_jobs.py"
GATE = {"options": ["--fail-on-miss"]}
# Several jobs share the GPU, and JAX would take most of its memory.
SHARING = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}

# A witness that does not depend on kcache's own counts. It runs in each Python process of a job.
NOTE_COMMANDS = """
import os, sys
def note(event, arguments):
    if event == "subprocess.Popen":
        with open(os.environ["HOME"] + "/commands", "a") as file:
            print(*arguments[1], file=file)
sys.addaudithook(note)
"""
COMPILES = re.compile(r"^\S*(ptxas|nvcc|cc|\+\+)\S* .* -o ")


def compiles_of(node):
    log = node.folder / "home/commands"
    commands = log.read_text().splitlines() if log.exists() else []
    return [each for each in commands if COMPILES.match(each) and "kcache-cc" not in each and " -E " not in each]


@pytest.mark.gpu
@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("name", runpy.run_path(JOBS)["JOBS"])
def test_new_node_gets_the_same_results_and_compiles_nothing(node, tmp_path, name):
    write_all(tmp_path / "witness", {"sitecustomize.py": NOTE_COMMANDS})
    variables = {"PYTHONPATH": tmp_path / "witness", **SHARING}
    first = node(**variables)
    assert builds(first.run(JOBS, name)) > 0

    second = node(KCACHE_LAYERS=first.export(), **variables)
    second.run(JOBS, name, **GATE)
    assert second.stdout == first.stdout
    assert compiles_of(second) == []
