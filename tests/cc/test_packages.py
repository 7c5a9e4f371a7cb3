"""A real package with a C extension, built in isolation as pip and uv do it."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from support.cc import run

PIP = [sys.executable, "-m", "pip", "--quiet"]


@pytest.fixture(scope="module")
def markupsafe(tmp_path_factory, unavailable):
    """Its source. It builds a wheel without its extension, and reports success, if the compiler fails."""
    folder = tmp_path_factory.mktemp("markupsafe")
    download = [*PIP, "download", "--no-deps", "--no-binary", "markupsafe", "-d", folder, "markupsafe==3.0.2"]
    if (ended := subprocess.run(download, capture_output=True)).returncode:
        unavailable(f"MarkupSafe could not be downloaded: {ended.stderr[-300:]}")
    run("tar", "-xf", next(folder.glob("*.tar.gz")), "-C", folder)
    return folder / "markupsafe-3.0.2"


@pytest.mark.parametrize("tool", ["pip", "uv"])
def test_second_build_comes_from_the_cache(tmp_path, markupsafe, builds, tool):
    extensions = []
    for out, compiles in (("first", 2), ("second", 0)):
        shutil.rmtree(tmp_path / "package", ignore_errors=True)
        package = shutil.copytree(markupsafe, tmp_path / "package")
        if tool == "pip":
            run(*PIP, "wheel", "--no-deps", "-w", out, package, CC="kcache-cc gcc")
        else:  # uv builds in a new folder each time, which debug information would name
            uv = [sys.executable, "-m", "uv", "build", "--python", sys.executable]
            run(*uv, "-o", out, package, CC="kcache-cc gcc", PWD="/proc/self/cwd", UV_CACHE_DIR=str(tmp_path / "uv"))
        with zipfile.ZipFile(f"{out}/{next(name for name in os.listdir(out) if name.endswith('.whl'))}") as wheel:
            extensions += [wheel.read(name) for name in wheel.namelist() if name.endswith(".so")]
        assert builds() == compiles
    assert len(extensions) == 2 and extensions[0] == extensions[1]
