"""Building and loading the doubles of the CUDA and Ascend drivers, and making kernels for each device.

CUDA's double is compiled against the toolkit's `cuda.h`. Set ACL_HEADER to the path of CANN's `acl_rt.h` to check
Ascend's in the same way.
"""

import ctypes
import gc
import re
import runpy
import struct
import subprocess
from pathlib import Path

from kernel_cache import KernelPack, read_manifest

from support.samples import FIXTURES, compile_c

DOUBLES = Path(__file__).with_name("doubles")
EXAMPLES = FIXTURES / "devices"
check_examples = runpy.run_path(str(EXAMPLES / "run.py"))["check"]


class Double:
    def __init__(self, source, soname, folder, *flags):
        self.folder = folder
        options = ["-shared", "-fPIC", "-O1", "-pthread", "-Werror=incompatible-pointer-types", f"-Wl,-soname,{soname}"]
        subprocess.run(["cc", *options, *flags, DOUBLES / source, "-o", folder / soname, "-ldl"], check=True)
        # Whoever asks for this name from now on gets the double.
        self.library = ctypes.CDLL(str(folder / soname))
        self.library.double_calls.restype = ctypes.c_char_p

    def calls(self, name):
        """The `key=value` pairs of each recent call of a function."""
        lines = (line.split() for line in self.library.double_calls().decode().splitlines()[1:])
        return [dict(word.split("=") for word in words[1:]) for words in lines if words[0] == name]

    def forget(self):
        gc.collect()  # or what an earlier test left in a cycle is unloaded in the middle of this one
        self.clear_calls()

    def clear_calls(self):
        self.library.double_forget()

    def fail(self, name, code):
        self.library.double_fail(name.encode(), code)

    def expect(self, letters, workspace_bytes=0):
        self.library.double_expect(letters.encode(), ctypes.c_size_t(workspace_bytes))

    def count(self, name):
        return ctypes.c_int.in_dll(self.library, name).value

    def live(self):
        return {kind: self.count(f"live_{kind}") for kind in ("buffers", "modules", "streams", "contexts")}


def cuda_include_folder(nvcc):
    steps = subprocess.run([nvcc, "--dryrun", "-E", "x.cu"], capture_output=True, text=True).stderr
    return re.search(r'INCLUDES="-I([^"]+)"', steps)[1]


def ascend_binary(*functions):
    """An ELF file for Ascend's machine with these symbols. Its code is the host's, and never runs."""
    binary = compile_c("".join(f"void {name}(void) {{}}" for name in functions), "-c")
    return binary[:18] + struct.pack("<H", 0x1029) + binary[20:]


def example_kernels(kind):
    """add, sum and matmul."""
    if kind != "ascend":
        return read_manifest(EXAMPLES / f"{kind}.toml")
    metadata = {"magic": "RT_DEV_BINARY_MAGIC_ELF", "blockDim": 8}
    return [
        KernelPack.create(
            each.name, ascend_binary(each.name), ".o", metadata | {"parameters": [0, len(each.clear)]}, args=each.args
        )
        for each in read_manifest(EXAMPLES / "cpu.toml")
    ]
