"""A program that runs NVRTC once: `MARK LIBRARY SOURCE OUTPUT cubin|ptx OPTION...`.

It instantiates the C++ names in OUTPUT.names, one to a line, and writes their symbols to OUTPUT.symbols.
Looking for the path MARK tells a watcher that Python's own start is over. With no source, it prints the version.
It imports nothing of kcache's, so that it starts quickly.
"""

import ctypes
import os
import sys


def main(mark: str, library: str, source: str | None = None, out: str = "", kind: str = "", *options: str) -> int:
    os.access(mark, os.F_OK)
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
    with open(out + ".names", "rb") as file:
        names = file.read().splitlines()
    for name in names:
        status = status or nvrtc.nvrtcAddNameExpression(program, name)
    if status == 0:
        words = (ctypes.c_char_p * len(options))(*map(os.fsencode, options))
        status = nvrtc.nvrtcCompileProgram(program, len(options), words)
        sys.stderr.buffer.write(fetch("ProgramLog"))
    if status != 0:
        nvrtc.nvrtcGetErrorString.restype = ctypes.c_char_p
        sys.stderr.buffer.write(nvrtc.nvrtcGetErrorString(status) + b"\n")
        return 1
    with open(out, "wb") as output:
        output.write(fetch(kind.upper()))
    with open(out + ".symbols", "wb") as output:
        for name in names:
            symbol = ctypes.c_char_p()
            nvrtc.nvrtcGetLoweredName(program, name, ctypes.byref(symbol))
            output.write((symbol.value or name) + b"\n")
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
