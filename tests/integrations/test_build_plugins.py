"""The CMake and setuptools examples under fixtures/, built for real."""

import os
import shutil
import sys
import sysconfig
import tarfile
import zipfile

import numpy as np
import pytest

from kernel_cache import KernelMeta

from support.processes import run_with_kcache as run
from support.samples import FIXTURES, KCACHE, write_all


@pytest.mark.parametrize(("generator", "program"), [("Ninja", "ninja"), ("Unix Makefiles", "make")])
def test_cmake(tmp_path, manager, need, configure, generator, program):
    need(program)
    source, build = shutil.copytree(FIXTURES / "cmake", tmp_path / "my project"), tmp_path / "my build"
    configure(source, build, "-G", generator)

    def factor_after_building():
        assert "Building the kernels" in run("cmake", "--build", build)
        again = run("cmake", "--build", build)
        assert "Building" not in again and "Linking" not in again
        separate = KernelMeta(build / "separate")
        assert run(build / "list_kernels") == "".join(f"{name} {separate[name].sha256}\n" for name in separate)
        return manager.load(KernelMeta(build / "kernel_meta")["ops"], "scale_double")(np.ones(1))[0]

    assert factor_after_building() == 2
    write_all(source, {"kernels/include/factor.h": "#define FACTOR 3"})
    assert factor_after_building() == 3
    write_all(source, {"kernels/factor.h": "#define FACTOR 4"})
    assert factor_after_building() == 4
    shutil.rmtree(build / "kernel_meta")
    assert factor_after_building() == 4

    manifest = (source / "kernels/kernels.toml").read_text()
    write_all(
        source / "kernels", {"old.c": "void old(void) {}", "kernels.toml": f'{manifest}[[kernel]]\nsource = "old.c"'}
    )
    assert factor_after_building() == 4 and "old" in KernelMeta(build / "separate")
    write_all(source, {"kernels/kernels.toml": manifest})
    (source / "kernels/old.c").unlink()
    assert factor_after_building() == 4 and "old" not in KernelMeta(build / "separate")
    run("cmake", "--install", build, "--prefix", tmp_path / "prefix")
    assert sorted(os.listdir(tmp_path / "prefix/share/example/kernel_meta")) == ["ops.json", "ops.so"]


def test_cmake_deletes_nothing_among_sources_that_lie_in_the_build_directory(tmp_path, configure):
    source = shutil.copytree(FIXTURES / "cmake", tmp_path / "build/src")
    lists = (source / "CMakeLists.txt").read_text().replace("OUT separate", "OUT ${CMAKE_SOURCE_DIR}/shipped")
    write_all(source, {"CMakeLists.txt": lists})
    run(KCACHE, "build", FIXTURES / "cpu", "--out", source / "shipped")
    configure(source, source.parent)
    run("cmake", "--build", source.parent)
    assert list(KernelMeta(source / "shipped")) == ["add", "scale_double", "scale_float", "softmax"]


def test_cmake_refuses_two_targets_in_one_folder(tmp_path, configure):
    source = shutil.copytree(FIXTURES / "cmake", tmp_path / "project")
    write_all(source, {"CMakeLists.txt": (source / "CMakeLists.txt").read_text().replace("OUT separate", "")})
    output = configure(source, tmp_path / "build", status=1)
    assert "give ops_table another OUT" in " ".join(output.split())


def test_cmake_passes_on_the_compilers_arguments(tmp_path, need, configure, monkeypatch):
    monkeypatch.setenv("CC", f"{need('gcc')} -DFROM_CC=7")
    source = shutil.copytree(FIXTURES / "cmake", tmp_path / "project")
    write_all(source, {"kernels/include/factor.h": "#define FACTOR FROM_CC"})
    configure(source, tmp_path / "build")
    monkeypatch.delenv("CC")
    assert "2 built" in run("cmake", "--build", tmp_path / "build", "--target", "ops")


@pytest.fixture
def project(tmp_path):
    return shutil.copytree(FIXTURES / "setuptools", tmp_path / "project")


def test_sdist_holds_every_source_of_a_kernel(project):
    manifest = '[[kernel]]\nname = "a"\nsource = ["a.c", "lib/b.c"]'
    write_all(project / "kernels", {"kernels.toml": manifest, "a.c": "", "lib/b.c": "", "lib/b.h": ""})
    with tarfile.open(backend(project, "build_sdist")) as sdist:
        assert {"a.c", "lib/b.c", "lib/b.h"} <= {name.partition("/kernels/")[2] for name in sdist.getnames()}


def backend(project, hook, **options):
    """Call the build backend as pip does."""
    script = f"from setuptools import build_meta; build_meta.{hook}({str(project.parent / hook)!r})"
    output = run(sys.executable, "-c", script, cwd=project, **options)
    return output if options else next((project.parent / hook).iterdir())


USE = "import example_ops, numpy; print(example_ops.kernels['scale_double'](numpy.ones(2)))"


def test_wheel_built_from_the_sdist_holds_the_kernels_and_is_tagged(project, tmp_path):
    with tarfile.open(backend(project, "build_sdist")) as sdist:
        sdist.extractall(tmp_path / "unpacked", filter="data")
    wheel = backend(tmp_path / "unpacked/example_ops-1.0", "build_wheel")
    assert wheel.name == f"example_ops-1.0-py3-none-{sysconfig.get_platform().replace('-', '_')}.whl"
    with zipfile.ZipFile(wheel) as archive:
        assert b"Root-Is-Purelib: false" in archive.read("example_ops-1.0.dist-info/WHEEL")
        assert sorted(name for name in archive.namelist() if name.startswith("example_ops/")) == [
            "example_ops/__init__.py",
            "example_ops/kernel_meta/ops.json",
            "example_ops/kernel_meta/ops.so",
        ]
        archive.extractall(tmp_path / "installed")
    assert run(sys.executable, "-c", USE, cwd=tmp_path / "installed") == "[2. 2.]\n"


def test_wheel_holds_no_kernel_of_an_earlier_build(project):
    backend(project, "build_wheel")
    write_all(project, {"pyproject.toml": (project / "pyproject.toml").read_text().replace('"ops"', '"renamed"')})
    names = zipfile.ZipFile(backend(project, "build_wheel")).namelist()
    assert sorted(name.rpartition("/")[2] for name in names if "kernel_meta" in name) == ["renamed.json", "renamed.so"]


def test_editable_install_builds_in_place(project):
    backend(project, "build_editable")
    assert run(sys.executable, "-c", USE, cwd=project) == "[2. 2.]\n"


def test_wheel_of_gpu_kernels_is_for_any_platform(project, need):
    need("nvcc")
    shutil.copy(FIXTURES / "cuda/relu.cu", project / "kernels")
    manifest = '[[kernel]]\nsource = "relu.cu"\nentry = "relu_kernel0"\narch = "sm_80"'
    settings = (project / "pyproject.toml").read_text().replace('link = "ops"', "")
    write_all(project, {"kernels/kernels.toml": manifest, "pyproject.toml": settings})
    wheel = backend(project, "build_wheel")
    assert wheel.name == "example_ops-1.0-py3-none-any.whl"
    assert "example_ops/kernel_meta/relu.cubin" in zipfile.ZipFile(wheel).namelist()


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("kernels/scale.c", "FACTOR *", "OOPS *", "OOPS"),
        (
            "pyproject.toml",
            "manifest =",
            "manifets =",
            "[tool.kcache]: unknown key 'manifets'; did you mean 'manifest'",
        ),
    ],
)
def test_mistake_fails_the_build_with_its_cause(project, file, old, new, message):
    write_all(project, {file: (project / file).read_text().replace(old, new)})
    output = backend(project, "build_wheel", status=1)
    assert message in output and "Traceback" not in output
