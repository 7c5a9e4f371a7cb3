import pytest

from support.processes import run_with_kcache as run
from support.samples import KCACHE


@pytest.fixture
def configure(need):
    """Configure a CMake project so that it finds kcache."""

    def configure(source, build, *options, status=0):
        found = f"-Dkcache_DIR={run(KCACHE, '--cmake-dir').strip()}"
        return run(need("cmake"), "-S", source, "-B", build, found, *options, status=status)

    return configure
