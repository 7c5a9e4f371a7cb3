"""The rules that keep adapters alike, and the manual's example of a new one."""

import ast
import re
import shutil

import pytest

import kernel_cache
from kernel_cache.integrations.adapters.table import RUNTIMES

from support.nodes import Node
from support.samples import FIXTURES, REPOSITORY

PACKAGE = REPOSITORY / "kernel_cache"
INTEGRATIONS = PACKAGE / "integrations"


def found(pattern, *paths):
    """Return the names of the source files at or under these paths that have the pattern."""
    files = [file for path in paths for file in ([path] if path.is_file() else path.rglob("*.py"))]
    assert files
    return {file.name for file in files if re.search(pattern, file.read_text())}


def test_no_adapter_reads_a_frames_variables_or_searches_the_stack():
    assert not found(r"f_locals|getargvalues|inspect\.stack|import traceback", INTEGRATIONS)
    # No patch wraps the compiles of the first two, so each hands a frame to `building_in`.
    with_frames = found(r"_getframe\(1|currentframe|f_back|\.caller\(", INTEGRATIONS)
    assert with_frames == {"manager.py", "cuda_core.py", "runtime_hook.py", "watched_reservation.py"}


def test_only_the_table_and_the_adapters_name_a_runtime():
    general = [INTEGRATIONS / "kit", INTEGRATIONS / "start/features.py", INTEGRATIONS / "start/survey.py"]
    general += [
        INTEGRATIONS / "start/own_caches.py",
        REPOSITORY / "cli/gate.py",
        REPOSITORY / "cli/exec.py",
        REPOSITORY / "cli/configure.py",
        PACKAGE / "runtime_names.py",
    ]
    assert not found(rf"(?i)\b({'|'.join(RUNTIMES)})\b", *general)


def test_neither_adapters_nor_kcache_cc_reach_into_the_tiers():
    assert not found(r"\.tiers\b", INTEGRATIONS / "adapters", PACKAGE / "cc")


@pytest.mark.parametrize(
    "adapter", ["adapters/triton", "adapters/jax", "adapters/cupy.py", "cuda_core.py", "pyopencl.py"]
)
def test_adapters_use_only_what_a_third_party_could(adapter):
    pinned = set((REPOSITORY / "tests/public_api.txt").read_text().splitlines())
    files = list(INTEGRATIONS.glob(adapter if adapter.endswith(".py") else f"{adapter}/*.py"))
    assert files
    for node in (node for file in files for node in ast.walk(ast.parse(file.read_text()))):
        if isinstance(node, ast.ImportFrom) and not node.level and node.module.startswith("kernel_cache"):
            prefix = "" if node.module == kernel_cache.__name__ else f"{node.module}:"
            assert {prefix + each.name for each in node.names} <= pinned
        assert not (isinstance(node, ast.Attribute) and node.attr in ("tiers", "sealed", "member", "source", "raw"))


def test_manuals_table_of_versions_is_the_codes():
    rows = re.findall(
        r"(?m)^\| \[`(\w+)`\]\(\S+\) \| (.*?) \| (.*?) \| (.*?) \|", (REPOSITORY / "docs/runtimes.md").read_text()
    )
    in_code = [
        (name, row.oldest or "any", row.tested_up_to or "", ", ".join(row.features))
        for name, row in RUNTIMES.items()
        if row.features
    ]
    assert sorted(rows) == in_code


def test_manuals_table_of_watched_runtimes_is_the_codes():
    section = (REPOSITORY / "docs/exec.md").read_text().partition("## Runtimes with no adapter")[2]
    rows = {name: re.findall(r"\w+", cell) for name, cell in re.findall(r"(?m)^\| `(\w+)` \|.*?\|(.*?)\|", section)}
    assert rows == {name: list(row.cache_variables) for name, row in RUNTIMES.items() if not row.features}


def test_manuals_new_adapter_is_one_row_and_one_file(tmp_path):
    page = (REPOSITORY / "docs/extending.md").read_text()
    adapter, row = re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0], re.search(r'(?m)^"toy": Row.*', page)[0]
    copy = shutil.copytree(PACKAGE, tmp_path / "site/kernel_cache")
    shutil.copytree(REPOSITORY / "cli", copy / "cli")
    shutil.copy(FIXTURES / "adapter/toy.py", tmp_path / "site")
    (copy / "integrations/adapters/toy.py").write_text(adapter)
    table = copy / "integrations/adapters/table.py"
    table.write_text(table.read_text().replace("_CACHED = {", f"_CACHED = {{{row}"))

    job = ("-P", "-c", "import toy; print(toy.compile('add', 2), toy.compile('add', 3))")
    first = Node(tmp_path / "first", PYTHONPATH=tmp_path / "site")
    assert first.run(*job)["toy"]["builds"] == 2
    second = Node(tmp_path / "second", PYTHONPATH=tmp_path / "site", KCACHE_LAYERS=first.export())
    assert second.run(*job, options=["--fail-on-miss"])["toy"]["hits"] == {"layer": 2}
    assert first.stdout == second.stdout == "b'ADD -O2' b'ADD -O3'\n"
