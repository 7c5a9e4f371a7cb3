"""A program that builds OpenCL C once: `DEVICE OPTIONS` compiles the file `main.cl` and writes the file `out`.

DEVICE is the JSON of its identity. `kernels.json` describes the kernels, and the build log goes to stderr.
"""

import json
import os
import re
import sys
import warnings
from contextlib import suppress
from typing import Any

import pyopencl as cl

from kernel_cache.compiler.watch.events import END_MARK, START_MARK
from kernel_cache.hardware.opencl import bare_program, identify_device


def main(identity: str, options: str) -> int:
    warnings.simplefilter("ignore")  # PyOpenCL's own note that there is a log
    of_python = _loaded_libraries()
    devices = (device for platform in cl.get_platforms() for device in platform.get_devices())
    device = next((each for each in devices if identify_device(each) == json.loads(identity)), None)
    if device is None:
        sys.stderr.write("a new process does not see this device\n")
        return 1
    with open("main.cl", "rb") as source:
        program = bare_program(cl.Context([device]), source.read())
    # What a driver reads to find its devices differs from host to host, but the libraries that it loads do the work.
    for path in (START_MARK, *sorted(_loaded_libraries() - of_python)):
        os.access(path, os.F_OK)
    failure = None
    try:
        program._build(options.encode(errors="surrogateescape"), [device])  # noqa: SLF001 (see bare_program)
    except cl.Error as error:
        failure = str(error)
    log = program.get_build_info(device, cl.program_build_info.LOG).strip()
    sys.stderr.write(log or failure or "")
    if failure:
        return 1
    with open("out", "wb") as output:
        output.write(program.get_info(cl.program_info.BINARIES)[0])
    os.access(END_MARK, os.F_OK)
    with open("kernels.json", "w") as listing:
        json.dump({kernel.function_name: _parameters(kernel) for kernel in program.all_kernels()}, listing)
    return 0


def _loaded_libraries() -> set[str]:
    with suppress(OSError), open("/proc/self/maps", "rb") as maps:
        return set(map(os.fsdecode, re.findall(rb"(?m) r-xp .*? (/.*)$", maps.read())))
    return set()


def _parameters(kernel: Any) -> str:
    """Return a letter for each: g for a buffer, l for local memory and v for a value; none if the driver cannot say."""
    space = cl.kernel_arg_address_qualifier
    letters = {space.GLOBAL: "g", space.CONSTANT: "g", space.LOCAL: "l"}
    try:
        qualifier = cl.kernel_arg_info.ADDRESS_QUALIFIER
        return "".join(letters.get(kernel.get_arg_info(at, qualifier), "v") for at in range(kernel.num_args))
    except cl.Error:
        return ""


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
