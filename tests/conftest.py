import os
import shutil
from importlib.metadata import entry_points

import pytest
from click.testing import CliRunner
from hypothesis import HealthCheck, settings

from kernel_cache import KernelCache, KernelManager

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=100, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def isolated_environment(monkeypatch, tmp_path_factory):
    """No test sees the user's settings or cache."""
    for name in list(os.environ):
        if name.startswith("KCACHE_") or name in ("CC", "CXX", "XDG_CACHE_HOME"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("user-cache")))


@pytest.fixture
def root(tmp_path):
    """A cache's path. The directory is not there yet, so kcache creates it."""
    return tmp_path / "cache"


@pytest.fixture
def cache(root):
    with KernelCache(root) as opened:
        yield opened


@pytest.fixture
def manager(cache):
    with KernelManager("cpu", cache=cache) as opened:
        yield opened


@pytest.fixture
def warnings(caplog):
    """A function that gives the warnings logged so far."""
    return lambda: [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


@pytest.fixture
def unavailable():
    """Skip for want of something, except in CI, which must have it all."""

    def report(reason):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)

    return report


@pytest.fixture
def need(unavailable):
    return lambda program: shutil.which(program) or unavailable(f"{program} is not installed")


@pytest.fixture
def kcache(root, tmp_path, monkeypatch):
    """Run the command through its entry point, in `tmp_path`, with `root` as the cache."""
    (script,) = {each.value: each for each in entry_points(group="console_scripts", name="kcache")}.values()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KCACHE_DIR", str(root))

    def invoke(*arguments, status=0):
        result = CliRunner().invoke(script.load(), list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return invoke
