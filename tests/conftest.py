import importlib.util
import os
import shutil
import subprocess
import sys
from importlib.metadata import entry_points

import filelock
import pytest
from click.testing import CliRunner
from hypothesis import HealthCheck, settings

from kernel_cache import DeviceError, KernelCache, KernelManager, get_device
from kernel_cache.compiler.build import build_kernel

from support.drivers import Double, cuda_include_folder
from support.servers import redis_server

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
def redis_url(need, tmp_path):
    """A Redis of this test's own, with no password."""
    with redis_server(need("redis-server"), tmp_path) as (port, _):
        yield f"redis://127.0.0.1:{port}"


@pytest.fixture
def manager(cache):
    with KernelManager("cpu", cache=cache) as opened:
        yield opened


@pytest.fixture
def outcome(cache):
    """A function that builds and runs a kernel, and gives its answer and whether it was compiled."""

    def run(kernel):
        build = build_kernel(kernel, cache)
        return KernelManager("cpu", cache).load(build.pack)()[0], build.compiled

    return run


@pytest.fixture
def unwatched(monkeypatch):
    monkeypatch.setenv("KCACHE_WATCH", "0")


@pytest.fixture(params=["watched", "unwatched"])
def either_way(request):
    if request.param == "unwatched":
        request.getfixturevalue("unwatched")
    return request.param


@pytest.fixture(params=["native", "python"])
def with_and_without_c(request, monkeypatch, unavailable):
    from kernel_cache.loader.launch import repeats

    if request.param == "python":
        monkeypatch.setattr(repeats, "native", None)
    elif repeats.native is None:
        unavailable("repeat_call.c was not compiled")
    return request.param


@pytest.fixture
def warnings(caplog):
    """A function that gives the warnings logged so far."""
    return lambda: [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


@pytest.fixture(scope="session")
def unavailable():
    """Skip for want of something, except in CI, which must have it all."""

    def report(reason):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)

    return report


@pytest.fixture(scope="session")
def need(unavailable):
    return lambda program: shutil.which(program) or unavailable(f"{program} is not installed")


@pytest.fixture
def kcache(root, tmp_path, monkeypatch):
    """Run the command through its entry point, in `tmp_path`, with `root` as the cache."""
    (script,) = {each.value: each for each in entry_points(group="console_scripts", name="kcache")}.values()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KCACHE_DIR", str(root))

    def invoke(*arguments, status=0):
        if "exec" in arguments and "--help" not in arguments:  # it takes over its process's signals, and ends it
            command = [os.path.join(os.path.dirname(sys.executable), "kcache"), *map(str, arguments)]
            result = subprocess.run(command, capture_output=True, text=True)
            result.exit_code, result.output = result.returncode, result.stdout + result.stderr
        else:
            result = CliRunner().invoke(script.load(), list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return invoke


@pytest.fixture(scope="session")
def opencl(unavailable, tmp_path_factory):
    """The real driver, with its own cache in a folder of ours."""
    os.environ["POCL_CACHE_DIR"] = str(tmp_path_factory.mktemp("pocl"))
    try:
        return get_device("opencl")
    except DeviceError as error:
        unavailable(str(error))


@pytest.fixture(scope="session")
def cuda_double(need, unavailable, tmp_path_factory):
    if not importlib.util.find_spec("cuda"):
        unavailable("cuda-bindings is not installed")
    return Double("cuda.c", "libcuda.so.1", tmp_path_factory.mktemp("cuda"), "-I", cuda_include_folder(need("nvcc")))


@pytest.fixture(scope="session")
def ascend_double(tmp_path_factory):
    header = os.environ.get("ACL_HEADER")
    flags = [f'-DACL_HEADER="{header}"', "-I", os.path.dirname(os.path.dirname(header))] if header else []
    return Double("ascendcl.c", "libascendcl.so", tmp_path_factory.mktemp("ascend"), *flags)


@pytest.fixture(scope="session")
def wheels(unavailable, tmp_path_factory):
    """The two published wheels of AscendC kernels, fetched once for all the workers of a run."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "wheels"
    platform = ["--only-binary=:all:", "--platform", "manylinux_2_34_x86_64", "--python-version", "3.11"]
    command = [sys.executable, "-m", "pip", "download", "--no-deps", "--retries", "1", *platform, "-d", folder]
    with filelock.FileLock(f"{folder}.lock"):
        if not folder.exists():
            download = subprocess.run([*command, "vllm-ascend==0.23.0", "fbgemm-ascend==1.5.0"], capture_output=True)
            if download.returncode:
                unavailable(f"the wheels could not be downloaded: {download.stderr[-300:]}")
    return {wheel.name.partition("_")[0]: wheel for wheel in folder.glob("*.whl")}


@pytest.fixture(scope="session")
def gpu(request):
    """A process holds the real driver or its double, so these tests run apart from the others."""
    if request.config.option.markexpr != "gpu":
        pytest.skip("needs a GPU; run: make test-gpu")
    try:
        return get_device("cuda")
    except DeviceError as error:
        pytest.skip(str(error))
