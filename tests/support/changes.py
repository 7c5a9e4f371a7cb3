"""Many changes in one program, since starting a runtime costs more than compiling a small kernel does."""

import json

from support.nodes import Node
from support.samples import write_all


def check_each_change(folder, before, after, **variables):
    """Check that a second node hits for the program `before`, and gives what the stock runtime gives for `after`.

    Each is a program's files by name. Its `main.py` prints a JSON object, of which every member must differ between
    the two. All nodes have the program in `folder / "job"`, as containers of one image do, so it may name that path.
    """
    program, remote = folder / "job/main.py", {"KCACHE_REMOTE": f"file://{folder}/remote"}
    first, unchanged, changed = (Node(folder / name, **variables, **remote) for name in ("first", "same", "changed"))

    write_all(program.parent, before)
    first.run(program)
    unchanged.run(program, options=["--fail-on-miss"])
    assert unchanged.stdout == first.stdout

    write_all(program.parent, after)
    old, right = json.loads(first.stdout), json.loads(Node(folder / "stock", **variables).run_alone(program))
    without_effect = [name for name in right if right[name] == old[name]]
    assert not without_effect, f"these changes show nothing: {without_effect}"

    report = changed.run(program)
    wrong = [name for name, result in json.loads(changed.stdout).items() if result != right[name]]
    assert not wrong, f"these differ from the stock runtime's: {wrong}"
    assert not any(runtime["unhooked"] for runtime in report.values())


def check_recache(folder, files, runtime, entries, **variables):
    """Check that `recache` builds a program's entries again, and that they hold no variable that is not a setting."""
    secret = "correct-horse-battery"
    names = ("PASSWORD", "TRITON_PASSWORD", "CUPY_PASSWORD", "CUDA_PASSWORD", "NVCC_PASSWORD", "POCL_PASSWORD")
    variables |= dict.fromkeys(names, secret) | {"KCACHE_REMOTE": f"file://{folder}/remote"}
    write_all(folder / "job", files)
    program, node = folder / "job/main.py", Node(folder / "first", **variables)
    assert node.run(program)[runtime]["builds"] == entries

    again = node.run(program, KCACHE_RECACHE="1")[runtime]
    assert (again["builds"], again["hits"]) == (entries, {})
    assert Node(folder / "second", **variables).run(program)[runtime]["hits"] == {"remote": entries}

    # The remote holds the same entries, but compressed.
    stored = [path for path in node.cache.rglob("*") if path.is_file()]
    assert len(stored) > entries
    assert [path.name for path in stored if secret.encode() in path.read_bytes()] == []
