"""A program that builds OpenCL C once: `DEVICE OPTIONS` compiles the file `main.cl` and writes the file `out`.

DEVICE is the JSON of its identity. The names of the kernels go to stdout, and the build log to stderr.
"""

import json
import sys
import warnings

import pyopencl as cl

from kernel_cache.runtime.opencl_devices import identify_device


def main(identity: str, options: str) -> int:
    warnings.simplefilter("ignore")  # PyOpenCL's own note that there is a log
    devices = (device for platform in cl.get_platforms() for device in platform.get_devices())
    device = next((each for each in devices if identify_device(each) == json.loads(identity)), None)
    if device is None:
        sys.stderr.write("a new process does not see this device\n")
        return 1
    with open("main.cl", "rb") as source:
        # Not `cl.Program`: that adds options and a cache of its own, which no key would hold.
        program = cl._cl._Program(cl.Context([device]), source.read())
    failure = None
    try:
        program._build(options=options.encode(errors="surrogateescape"), devices=[device])
    except cl.Error as error:
        failure = str(error)
    log = program.get_build_info(device, cl.program_build_info.LOG).strip()
    sys.stderr.write(log or failure or "")
    if failure:
        return 1
    sys.stdout.write(program.get_info(cl.program_info.KERNEL_NAMES))
    with open("out", "wb") as output:
        output.write(program.get_info(cl.program_info.BINARIES)[0])
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
