"""Pairs in the shapes that real compilers write, and small helpers for them."""

import json
import struct
import subprocess
import sys
import tempfile
from hashlib import sha256
from pathlib import Path

from kernel_cache import Kernel, KernelPack

REPOSITORY = Path(__file__).parents[2]
FIXTURES = REPOSITORY / "fixtures"
KCACHE = str(Path(sys.executable).with_name("kcache"))
ADD_ARGS = ["in a: float32[n]", "in b: float32[n]", "out c: float32[n]", "n: int64"]
ASCEND_BINARY = b"\x7fELF\x02\x01\x01".ljust(16, b"\0") + struct.pack("<HH", 2, 0x1029).ljust(48, b"\0") + b"code\n" * 9
PTX = b".version 8.0\n.target sm_80\n.visible .entry add_kernel0()\n{\n\tret;\n}\n"


def digest(data):
    return sha256(data).hexdigest()


def tbe(name="add", binary=ASCEND_BINARY, **more):
    return {
        "binFileName": name,
        "binFileSuffix": ".o",
        "blockDim": 32,
        "kernelName": f"{name}__kernel0",
        "magic": "RT_DEV_BINARY_MAGIC_ELF",
        "opParaSize": 0,
        "parameters": [0, 0, 1],
        "sha256": digest(binary),
        **more,
    }


def ascendc(name="add", binary=ASCEND_BINARY):
    tensor = {"name": "x", "dtype": "float16", "format": "ND", "paramType": "required", "shape": [-2]}
    return tbe(name, binary) | {
        "blockDim": -1,
        "coreType": "MIX",
        "intercoreSync": 1,
        "kernelName": name,
        "kernelList": [{"kernelName": f"{name}_7"}, {"kernelName": f"{name}_x", "tilingKey": 2**64 - 1}],
        "opParaSize": 104,
        "parameters": [None, {"dtype": "float32", "init_value": 1.5}, []],
        "supportInfo": {"inputs": [[tensor]], "outputs": [tensor | {"name": "y"}]},
        "workspace": {"num": 1, "size": [-1], "type": [0]},
    }


def akg_cpu(name, library, object_file):
    return {
        "kernelName": f"{name}_kernel",
        "objSha256": digest(object_file),
        "sha256": digest(library),
        "threadNumber": "null",
    }


def akg_cuda(name="add"):
    launch = {"blockIdx.x": 4, "blockIdx.y": 2, "blockIdx.z": 1, "threadIdx.x": 256, "threadIdx.y": 1, "threadIdx.z": 1}
    return {"kernelName": f"{name}_kernel0", **launch, "sha256": digest(PTX)}


def write_pair(folder, name="add", binary=ASCEND_BINARY, metadata=None, suffix=".o"):
    """Write a foreign pair, TBE's by default, and return the path of its JSON."""
    path = Path(folder, name + ".json")
    path.parent.mkdir(parents=True, exist_ok=True)
    Path(folder, name + suffix).write_bytes(binary)
    path.write_text(json.dumps(metadata or tbe(Path(name).name, binary), indent=4))
    return path


def edit_json(path, change):
    """Rewrite a JSON file as another tool would, after `change(document)`."""
    document = json.loads(Path(path).read_text())
    change(document)
    Path(path).write_text(json.dumps(document, indent=2, sort_keys=True))


def make_pack(binary=b"binary", **options):
    return KernelPack.create("kernel", binary, **options)


def never_build():
    raise AssertionError("a hit was expected, and a build was asked for")


def files_in(folder):
    """The relative path of each file, apart from the cache's tag, tally and remembered hashes."""
    paths = (str(path.relative_to(folder)) for path in Path(folder).rglob("*") if not path.is_dir())
    return sorted(
        path
        for path in paths
        if not path.startswith(
            ("CACHEDIR.TAG", ".kcache/CACHEDIR.TAG", ".kcache/tally", ".kcache/runtimes", ".kcache/hashes")
        )
    )


def compile_c(source, *flags, compiler="cc", suffix=".c"):
    """The bytes of a library, or with `-c` of an object file."""
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "kernel" + suffix).write_text(source)
        kind = [] if "-c" in flags else ["-shared"]
        subprocess.run([compiler, "-fPIC", *kind, "kernel" + suffix, *flags, "-o", "out"], cwd=scratch, check=True)
        return Path(scratch, "out").read_bytes()


def source_kernel(folder, source, name="answer.c", args=("out x: int32[1]",), **options):
    path = Path(folder, name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(source)
    return Kernel.from_file(path, args=args, **options)


def script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return str(path)


def write_all(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def answer_source(expression, prelude=""):
    return f"{prelude}\nvoid answer(int *x) {{ x[0] = {expression}; }}\n"
