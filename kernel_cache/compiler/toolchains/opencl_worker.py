"""A program that builds OpenCL C once: `DEVICE OPTIONS` compiles the file `main.cl` and writes the file `out`.

DEVICE is the JSON of its identity. `kernels.json` describes the kernels, and the build log goes to stderr.
"""

import json
import sys
import warnings
from typing import Any

import pyopencl as cl

from kernel_cache.runtime.opencl_devices import bare_program, identify_device


def main(identity: str, options: str) -> int:
    warnings.simplefilter("ignore")  # PyOpenCL's own note that there is a log
    devices = (device for platform in cl.get_platforms() for device in platform.get_devices())
    device = next((each for each in devices if identify_device(each) == json.loads(identity)), None)
    if device is None:
        sys.stderr.write("a new process does not see this device\n")
        return 1
    with open("main.cl", "rb") as source:
        program = bare_program(cl.Context([device]), source.read())
    failure = None
    try:
        program._build(options=options.encode(errors="surrogateescape"), devices=[device])
    except cl.Error as error:
        failure = str(error)
    log = program.get_build_info(device, cl.program_build_info.LOG).strip()
    sys.stderr.write(log or failure or "")
    if failure:
        return 1
    with open("kernels.json", "w") as listing:
        json.dump({kernel.function_name: _pointers(kernel) for kernel in program.all_kernels()}, listing)
    with open("out", "wb") as output:
        output.write(program.get_info(cl.program_info.BINARIES)[0])
    return 0


def _pointers(kernel: Any) -> list[bool]:
    """Whether each parameter takes a buffer; nothing if the driver does not say."""
    buffers = (cl.kernel_arg_address_qualifier.GLOBAL, cl.kernel_arg_address_qualifier.CONSTANT)
    try:
        return [
            kernel.get_arg_info(at, cl.kernel_arg_info.ADDRESS_QUALIFIER) in buffers for at in range(kernel.num_args)
        ]
    except cl.Error:
        return []


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
