import os

import pytest

from kernel_cache import KernelCache

from support.cc import KERNEL, LAUNCHER, MAIN
from support.samples import write_all


@pytest.fixture(autouse=True)
def settings(root, tmp_path, monkeypatch):
    monkeypatch.setenv("KCACHE_DIR", str(root))
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{os.path.dirname(LAUNCHER)}")
    write_all(
        tmp_path / "one", {"src/main.c": MAIN, "src/k.cu": KERNEL, "include/n.h": "#define N 1\n", "build/.keep": ""}
    )
    monkeypatch.chdir(tmp_path / "one")


@pytest.fixture
def builds(root):
    """A function that gives the number of compiles since it was last called."""
    seen = [0]

    def count():
        with KernelCache(root) as cache:
            seen.append(cache.stats()["builds"])
        return seen[-1] - seen[-2]

    return count
