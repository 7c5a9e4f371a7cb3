"""The package as a user gets it: built, installed elsewhere, and used as the README says."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from support.samples import FIXTURES, KCACHE, REPOSITORY

PIP = [sys.executable, "-m", "pip", "--quiet"]


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture
def checkout(tmp_path):
    """A copy, so that building leaves nothing in the real tree."""
    leftovers = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist", "*.abi3.so")
    return Path(shutil.copytree(REPOSITORY, tmp_path / "checkout", ignore=leftovers))


def check_installation(tmp_path, requirement):
    environment = tmp_path / "an environment"
    run(sys.executable, "-m", "venv", "--without-pip", environment)
    python = environment / "bin/python"
    run(*PIP, "--python", python, "install", "--no-deps", requirement)
    # The dependencies come from this environment. A path line does not bring its editable install along.
    next(environment.glob("lib/*/site-packages")).joinpath("dependencies.pth").write_text(sysconfig.get_path("purelib"))
    work = shutil.copytree(FIXTURES, tmp_path / "work/fixtures").parent
    assert str(environment) in run(python, "-c", "import kernel_cache.cli as cli; print(cli.__file__)", cwd=work)
    built = run(environment / "bin/kcache", "build", "fixtures/cpu/kernels.toml", cwd=work)
    assert built.endswith("2 built, 0 cached, 0 failed\n")
    (link := tmp_path / "cc").symlink_to(environment / "bin/kcache-cc")
    for _ in range(2):
        run(link, "-c", "fixtures/cpu/add.c", cwd=work, env=os.environ | {"PYTHONHOME": "/nonexistent"})
    assert re.search(r"hits +1,", run(environment / "bin/kcache", "stats"))
    is_hooking = "import sys; print('kernel_cache' in sys.modules)"
    for runtimes, answer in (("", "False\n"), ("all", "True\n")):
        assert run(python, "-I", "-c", is_hooking, env=os.environ | {"KCACHE_RUNTIMES": runtimes}) == answer
    example = re.search(r"```python\n(.*?)```", (REPOSITORY / "README.md").read_text(), re.DOTALL)[1]
    assert run(python, "-c", example, cwd=work) == "[0. 2. 4. 6.]\n"


def test_wheel_holds_the_whole_tree_and_works(checkout, tmp_path):
    run(*PIP, "wheel", "--no-deps", "--wheel-dir", tmp_path, checkout)
    (wheel,) = tmp_path.glob("*.whl")
    assert "-cp311-abi3-" in wheel.name
    shipped = {name for name in zipfile.ZipFile(wheel).namelist() if not name.startswith("kernel_cache-")}
    tree = {
        f"{package}/{path.relative_to(checkout / folder)}"
        for folder, package in (("kernel_cache", "kernel_cache"), ("cli", "kernel_cache/cli"))
        for path in (checkout / folder).rglob("*")
        if path.is_file()
    }
    assert shipped == tree | {"kcache.pth", "kernel_cache/loader/launch/repeat_call.abi3.so"}
    check_installation(tmp_path, wheel)


def test_install_needs_no_compiler(checkout, tmp_path):
    run(*PIP, "wheel", "--no-deps", "--wheel-dir", tmp_path, checkout, env=os.environ | {"CC": "/absent/cc"})
    (wheel,) = tmp_path.glob("*.whl")
    assert not [name for name in zipfile.ZipFile(wheel).namelist() if name.endswith(".so")]
    check_installation(tmp_path, wheel)


def test_install_from_a_git_url(checkout, tmp_path, need):
    git = [need("git"), "-C", checkout, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "test"]):
        run(*git, *arguments)
    check_installation(tmp_path, f"git+file://{checkout}")


def test_demo():
    environment = os.environ | {"PATH": f"{os.path.dirname(KCACHE)}:{os.environ['PATH']}"}
    summaries = re.findall(r"\d built, \d cached", run("sh", FIXTURES / "demo.sh", env=environment))
    assert summaries == ["2 built, 0 cached", "0 built, 2 cached", "1 built, 1 cached", "0 built, 2 cached"]
