"""A program that runs NVRTC once: `LIBRARY SOURCE cubin|ptx OPTION...` writes the file `out`.

With the library alone it prints the version. It imports nothing of kcache's, so that it starts quickly.
"""

import ctypes
import os
import sys


def main(library: str, source: str | None = None, kind: str = "cubin", *options: str) -> int:
    nvrtc = ctypes.CDLL(library)
    if source is None:
        major, minor = ctypes.c_int(), ctypes.c_int()
        nvrtc.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
        sys.stdout.write(f"{major.value}.{minor.value}\n")
        return 0
    program = ctypes.c_void_p()

    def fetch(what: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, buffer)
        return buffer.raw if what == "CUBIN" else buffer.value

    with open(source, "rb") as file:
        text = file.read().removeprefix(b"\xef\xbb\xbf")
    status = nvrtc.nvrtcCreateProgram(ctypes.byref(program), text, os.fsencode(source), 0, None, None)
    if status == 0:
        words = (ctypes.c_char_p * len(options))(*map(os.fsencode, options))
        status = nvrtc.nvrtcCompileProgram(program, len(options), words)
        sys.stderr.buffer.write(fetch("ProgramLog"))
    if status != 0:
        nvrtc.nvrtcGetErrorString.restype = ctypes.c_char_p
        sys.stderr.buffer.write(nvrtc.nvrtcGetErrorString(status) + b"\n")
        return 1
    with open("out", "wb") as output:
        output.write(fetch(kind.upper()))
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
