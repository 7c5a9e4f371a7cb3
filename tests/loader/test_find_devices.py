"""`kcache devices` and device plugins, each in a new process that has loaded no driver."""

import json
import os
import subprocess
import sys

from support.samples import FIXTURES, KCACHE, write_all

PLUGIN = """
from kernel_cache import get_device

class Toy(type(get_device("cpu"))):
    @classmethod
    def list_devices(cls):
        return ["A toy"]
"""
POINTS = "[kernel_cache.devices]\ntoy = toy_device:Toy\nbroken = toy_device:Absent\n"


def devices(**variables):
    result = subprocess.run([KCACHE, "devices", "--json"], env=os.environ | variables, capture_output=True, check=True)
    return {
        each["name"]: each["description"] if each["available"] else [each["description"]]
        for each in json.loads(result.stdout)
    }


def test_devices_are_listed(opencl, cuda_double, ascend_double):
    found = devices(LD_LIBRARY_PATH=f"{cuda_double.folder}:{ascend_double.folder}")
    assert opencl.identity["device"] in found["opencl:0"] and "cores" in found["cpu:0"]
    assert (found["cuda:1"], found["ascend:0"]) == ("Double 1, sm_75", "Ascend Double")


def test_missing_driver_or_library_says_what_to_install(opencl, cuda_double, tmp_path):
    (tmp_path / "none").mkdir()
    found = devices(OCL_ICD_VENDORS=str(tmp_path / "none"))
    assert "Debian's pocl-opencl-icd" in found["opencl"][0]
    assert "ascend:0" in found or "install CANN" in found["ascend"][0]
    assert "cuda:0" in found or "install NVIDIA's driver" in found["cuda"][0] or "CUDA_ERROR" in found["cuda"][0]
    write_all(
        tmp_path, {"sitecustomize.py": "import sys; sys.modules.update({'pyopencl': None, 'cuda.bindings': None})"}
    )
    found = devices(PYTHONPATH=str(tmp_path))
    assert found["opencl"] == ["pyopencl is not installed; run: pip install 'kernel-cache[opencl]'"]
    assert found["cuda"] == ["cuda-bindings is not installed; run: pip install 'kernel-cache[cuda]'"]


def test_another_package_adds_a_device(tmp_path):
    metadata = {"toy-1.dist-info/METADATA": "Name: toy\nVersion: 1\n", "toy-1.dist-info/entry_points.txt": POINTS}
    write_all(tmp_path, {"toy_device.py": PLUGIN, **metadata})
    found = devices(PYTHONPATH=str(tmp_path))
    assert found["toy:0"] == "A toy"
    assert "toy_device:Absent cannot be loaded: AttributeError" in found["broken"][0]
    program = f"""if True:
        import numpy, kernel_cache as k
        add = k.KernelManager("toy").load(k.read_manifest({str(FIXTURES / "cpu")!r})[0])
        print(add.context, add(numpy.ones(1, "f"), numpy.ones(1, "f")))
    """
    result = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout == "toy:0 [2.]\n", result.stderr
