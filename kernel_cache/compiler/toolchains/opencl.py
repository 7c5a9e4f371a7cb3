"""OpenCL C, built by the device's own driver in a child process.

The key holds the platform, the device, the driver's version, the options, and the driver's variables that add options,
such as `POCL_EXTRA_BUILD_FLAGS`.

A file that is wrapped in a raw string of C++, `R"( ... )"`, is read without the wrapping.
"""

import json
import os
import re
import sys
from codecs import BOM_UTF8
from collections.abc import Mapping, Sequence
from typing import Any

from kernel_cache.compiler.dependencies.reads import Reads
from kernel_cache.compiler.host import Host
from kernel_cache.compiler.program import Program
from kernel_cache.compiler.recording.listed import Lister
from kernel_cache.compiler.scratch import Scratch, in_project
from kernel_cache.compiler.toolchains.functions import Compiled, FunctionToolchain
from kernel_cache.errors import CompileError
from kernel_cache.hardware.opencl import SUFFIX, VARIABLES, describe_device
from kernel_cache.loader.devices.registry import get_device
from kernel_cache.pack.binary.symbols import describe_missing_function
from kernel_cache.pack.enums import Processor
from kernel_cache.pack.pack import KernelPack
from kernel_cache.pack.signature import parse_signature
from kernel_cache.source.kernel import Kernel

# Some drivers' own caches go by the text of the source, and do not see a header change.
_NO_DRIVER_CACHE = {"NEO_CACHE_PERSISTENT": "0", "MESA_SHADER_CACHE_DISABLE": "true"}
_POCL = "Portable Computing Language"
# By the letters in which the worker lists them.
_PARAMETER_KINDS = {"g": "a pointer", "l": "a pointer to local memory", "v": "no global pointer"}
_STARTS_WITH_RAW_STRING = rb'(?s)(?:\xef\xbb\xbf)?(?:\s|//[^\n]*|/\*.*?\*/)*+R"\w*\('
_RAW_STRING = rb'(?s)R"(\w*)\((.*?)\)\1"'


class OpenClToolchain(FunctionToolchain):
    """Builds a program binary for one OpenCL device."""

    name_in_keys = "opencl"
    keyed_variables = VARIABLES
    may_read_any_variable = False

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

    def compile_binary(self, scratch: Scratch, names: Sequence[str]) -> Compiled:
        kernel = self.kernel
        # Neither a define's value nor a folder's name is safe among options that the driver splits at spaces.
        defines = "".join(f"#define {name} {value}\n\n" for name, value in kernel.defines)
        includes = "".join(f'#include "{self._includable(scratch, source)}"\n' for source in self._sources(scratch))
        scratch.write("main.cl", os.fsencode(defines + includes))
        folders = list(map(in_project, kernel.include_dirs))
        included = (f"-I{_plain_name(scratch, folder, number)}" for number, folder in enumerate(folders))
        options = " ".join(["-I.", "-cl-kernel-arg-info", *included, *self.flags()])
        groups = sorted({group for each in self.companions() if (group := self._work_group(each))})
        binary, parameters, log = build_binary(scratch, self.program.identity, options, groups)
        needs = {"device": describe_device(self.program.identity)}
        if not parameters:
            raise self.entry_error(describe_missing_function(kernel.entry, ()))
        notes = {"parameters": parameters, "work_groups": groups}
        return Compiled(binary, SUFFIX, needs, log, {name: name for name in parameters}, notes)

    def can_adopt(self, compiled: Compiled, symbol: str) -> bool:
        return "parameters" in compiled.notes and self._work_group(self.kernel) in (
            None,
            *compiled.notes["work_groups"],
        )

    def pack_function(self, scratch: Scratch, compiled: Compiled, symbol: str) -> KernelPack:
        # A number where the kernel has a pointer would crash the process at the launch.
        arguments = parse_signature(self.kernel.args or ()).arguments
        for argument, letter in zip(arguments, compiled.notes["parameters"][symbol], strict=False):
            if letter != ("g" if argument.direction else "l" if argument.storage == "local" else "v"):
                raise self.entry_error(f"args has '{argument}' where the kernel has {_PARAMETER_KINDS[letter]}")
        return super().pack_function(scratch, compiled, symbol)

    def list_reads(self, scratch: Scratch) -> Reads:
        added = [word for name in VARIABLES for word in os.environ.get(name, "").split()]
        lister = Lister(self, scratch)
        for source in self._sources(scratch):
            lister.add_by_scanning(source, [*self.include_flags(), *self.flags(), *added])
        return lister.reads

    def _sources(self, scratch: Scratch) -> list[str]:
        return [self.source(scratch), *map(self.reach, self.kernel.more_sources)]

    def _includable(self, scratch: Scratch, source: str) -> str:
        """Some libraries wrap each file in a raw string of C++, to compile it into their host code."""
        if found := re.search(r'["\n\r]', source):
            raise scratch.failure(f"OpenCL would misread the {found[0]!r} in the path {scratch.tidy(source)}")
        text = scratch.read(source)
        if not re.match(_STARTS_WITH_RAW_STRING, text):
            return source
        copy = f"unwrapped{self._sources(scratch).index(source)}.cl"
        scratch.write(
            copy, os.fsencode(f'#line 1 "{source}"\n') + re.sub(_RAW_STRING, rb"\2", text.removeprefix(BOM_UTF8))
        )
        return copy

    def _work_group(self, kernel: Kernel) -> str | None:
        """PoCL compiles again for each work-group size, so a kernel's own is compiled in advance."""
        sizes = kernel.local_size
        is_fixed = sizes and all(isinstance(size, int) for size in sizes)
        return (
            "-".join(map(str, (*sizes, 1, 1)[:3])) if is_fixed and self.program.identity["platform"] == _POCL else None
        )


def build_binary(
    scratch: Scratch, identity: Mapping[str, str], options: str, work_groups: Sequence[str] = ()
) -> tuple[bytes, dict[str, str], str]:
    """Build the file `main.cl`. Return the binary, the kinds of each kernel's parameters, and the log."""
    variables = _NO_DRIVER_CACHE | {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "POCL_CACHE_DIR": os.path.join(scratch.path, "pocl"),
        "POCL_KERNEL_CACHE": "1",
        "PYOPENCL_NO_CACHE": "1",
    }
    # PoCL has code for small grids and for large. A process can ask for one of those in advance, and its binary
    # takes in what earlier ones left in the folder.
    wanted = [f"{group}-goffs0{grid}" for group in work_groups for grid in ("-smallgrid", "")]
    rounds = [{"POCL_BINARY_SPECIALIZE_WG": each} for each in wanted] or [{}]
    command = [sys.executable, "-P", "-m", f"{__name__}_worker", json.dumps(identity), options]
    try:
        results = [scratch.compile(command, variables | more) for more in rounds]
    except CompileError as error:
        ending, _, words = str(error).partition("\n")
        crash = re.search(r"was killed.*", ending)
        raise scratch.failure(f"the OpenCL compiler {crash[0] if crash else 'failed'}", words) from None
    return scratch.read("out"), json.loads(scratch.read("kernels.json")), results[0][1]


def _plain_name(scratch: Scratch, folder: str, number: int) -> str:
    if re.fullmatch(r"[\w./+-]+", folder):
        return folder
    scratch.link(link := f"include{number}", folder)
    return link
