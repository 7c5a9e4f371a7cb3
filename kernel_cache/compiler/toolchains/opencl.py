"""OpenCL C, built by the device's own driver in a child process."""

import json
import os
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from kernel_cache.compiler.flags import include_folders
from kernel_cache.compiler.host import Host
from kernel_cache.compiler.program import Program
from kernel_cache.compiler.scratch import Scratch, in_project
from kernel_cache.compiler.toolchains.base import Output, Toolchain
from kernel_cache.errors import CompileError
from kernel_cache.pack.enums import Processor
from kernel_cache.pack.signature import parse_signature
from kernel_cache.pack.symbols import describe_missing_function
from kernel_cache.runtime.devices import get_device
from kernel_cache.runtime.opencl_devices import describe_device
from kernel_cache.source.kernel import Kernel

SUFFIX = ".clbin"
# Drivers read these as they build.
VARIABLES = (
    *("POCL_EXTRA_BUILD_FLAGS", "POCL_WORK_GROUP_METHOD", "POCL_LLVM_CPU_NAME", "POCL_KERNELLIB_NAME"),
    *("POCL_VECTORIZER_FORCE_VECTOR_WIDTH", "POCL_VECTORIZER_PREFER_VECTOR_WIDTH", "POCL_LLVM_VERIFY"),
    *("AMD_OCL_BUILD_OPTIONS", "AMD_OCL_BUILD_OPTIONS_APPEND", "AMD_OCL_LINK_OPTIONS", "AMD_OCL_LINK_OPTIONS_APPEND"),
    *("CLOVER_EXTRA_BUILD_OPTIONS", "RUSTICL_FEATURES", "IGC_ExtraOCLOptions"),
)
# Some drivers' own caches go by the text of the source, and do not see a header change.
_NO_DRIVER_CACHE = {"CUDA_CACHE_DISABLE": "1", "NEO_CACHE_PERSISTENT": "0", "MESA_SHADER_CACHE_DISABLE": "true"}
_POCL = "Portable Computing Language"


class OpenClToolchain(Toolchain):
    variables = VARIABLES

    def __init__(self, kernel: Kernel, host: Host) -> None:
        is_chosen = host.device is not None and host.device.processor is Processor.OPENCL
        device: Any = host.device if is_chosen else host.once("opencl", lambda: get_device("opencl"))
        device.initialize()
        # The driver's own headers come with its version, so no folder holds a toolchain.
        super().__init__(kernel, host, Program(("opencl",), "/nonexistent", device.identity))

    def version(self, scratch: Scratch) -> str:
        return describe_device(self.program.identity)

    def given_flags(self) -> list[str]:
        """A driver takes one string, so `"-I include"` is as good as two flags."""
        return [word for flag in super().given_flags() for word in flag.split()]

    def compile(self, scratch: Scratch) -> Output:
        kernel, source = self.kernel, self.source
        if found := re.search(r'["\n\r]', source):
            raise scratch.failure(f"OpenCL would misread the {found[0]!r} in the path {kernel.source}")
        # Neither a define's value nor a folder's name is safe among options that the driver splits at spaces.
        defines = "".join(f"#define {name} {value}\n\n" for name, value in kernel.defines)
        scratch.write("main.cl", os.fsencode(f'{defines}#include "{source}"\n'))
        folders = list(map(in_project, kernel.include_dirs))
        flags, flag_files = self.flags()
        options = [
            "-I.",
            "-cl-kernel-arg-info",
            *(f"-I{_plain_name(scratch, folder, number)}" for number, folder in enumerate(folders)),
        ]
        binary, kernels, log = build_binary(
            scratch, self.program.identity, " ".join(options + flags), kernel.local_size
        )
        if kernel.entry not in kernels:
            raise scratch.failure(describe_missing_function(kernel.entry, kernels))
        # A number where the kernel has a pointer would crash the process at the launch.
        for argument, is_pointer in zip(
            parse_signature(kernel.args or ()).arguments, kernels[kernel.entry], strict=False
        ):
            if bool(argument.direction) != is_pointer:
                has = "a pointer" if is_pointer else "no global pointer"
                raise scratch.failure(f"args has '{argument}' where the kernel has {has}")
        added = [word for name in VARIABLES for word in os.environ.get(name, "").split()]
        folders += include_folders([*flags, *added])
        reads = self.reads_by_scanning(scratch, folders, flag_files, "an OpenCL driver", added)
        needs = {"device": describe_device(self.program.identity)}
        return Output(self.pack(scratch, binary, SUFFIX, needs), log, reads)


def build_binary(
    scratch: Scratch, identity: Mapping[str, str], options: str, local_size: Sequence[int | str] = ()
) -> tuple[bytes, dict[str, list[bool]], str]:
    """Build the file `main.cl`. Returns the binary, which parameters of each kernel are pointers, and the log."""
    variables = _NO_DRIVER_CACHE | {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "POCL_CACHE_DIR": os.path.join(scratch.path, "pocl"),
        "POCL_KERNEL_CACHE": "1",
        "PYOPENCL_NO_CACHE": "1",
    }
    rounds: list[dict[str, str]] = [{}]
    if identity["platform"] == _POCL and local_size and all(isinstance(size, int) for size in local_size):
        # PoCL compiles again for each work-group size, once for small grids and once for large. A process
        # can ask for one of those in advance, and its binary takes in what earlier ones left in the folder.
        group = "-".join(map(str, (*local_size, 1, 1)[:3]))
        rounds = [{"POCL_BINARY_SPECIALIZE_WG": f"{group}-goffs0{grid}"} for grid in ("-smallgrid", "")]
    command = [sys.executable, "-P", "-m", f"{__name__}_worker", json.dumps(identity), options]
    try:
        results = [scratch.run(command, variables | more) for more in rounds]
    except CompileError as error:
        ending, _, words = str(error).partition("\n")
        crash = re.search(r"was killed.*", ending)
        raise scratch.failure(f"the OpenCL compiler {crash[0] if crash else 'failed'}", words) from None
    return scratch.read("out"), json.loads(scratch.read("kernels.json")), results[0][1]


def _plain_name(scratch: Scratch, folder: str, number: int) -> str:
    if re.fullmatch(r"[\w./+-]+", folder):
        return folder
    os.symlink(folder, os.path.join(scratch.path, link := f"include{number}"))
    return link
