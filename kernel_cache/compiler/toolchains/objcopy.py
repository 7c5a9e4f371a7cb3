"""Making an object export one function, so that it can be linked beside others of the same source."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress

from kernel_cache.compiler.host import Host
from kernel_cache.compiler.scratch import Scratch
from kernel_cache.errors import CompileError
from kernel_cache.pack.binary.symbols import functions_of


def export_only(
    scratch: Scratch, host: Host, compiler: Sequence[str], binary: bytes, renames: Mapping[str, str], symbol: str
) -> tuple[bytes, str]:
    """Return the object with its symbols renamed and only `symbol` exported, and the program that did it.

    Variants of one source define the same symbols, and a linker would keep one of each inline function.
    """
    exported = functions_of(binary, ".o")
    name = renames[symbol]
    options = [
        "--remove-section=.group",
        *(f"--redefine-sym={old}={new}" for old, new in renames.items() if old != new),
    ]
    if exported is None or symbol in exported:
        options.append(f"--keep-global-symbol={name}")
    else:  # the object is a companion's, in which all else is hidden already
        options += [f"--globalize-symbol={name}", *(f"--localize-symbol={each}" for each in sorted(exported))]
    scratch.write("out", binary)
    program = os.environ.get("OBJCOPY") or _of_compiler(scratch, host, compiler)
    try:
        scratch.compile([program, *options, "out"])
    except CompileError:
        # GNU's knows one machine, and clang needs none for its target. LLVM's knows them all.
        if not host.which(program := "llvm-objcopy"):
            raise
        scratch.compile([program, *options, "out"])
    return scratch.read("out"), program


def _of_compiler(scratch: Scratch, host: Host, compiler: Sequence[str]) -> str:
    def ask() -> str:
        with suppress(CompileError):
            return scratch.run([*compiler, "-print-prog-name=objcopy"])[0].strip() or "objcopy"
        return "objcopy"

    return host.once(("objcopy", *compiler), ask)
