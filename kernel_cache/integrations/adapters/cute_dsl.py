"""CuTe DSL: the passes that turn a traced module into one with binaries, for `cute.compile` as for a plain call.

The DSL never keeps what `cute.compile` makes. Its key for a plain call leaves out the libraries that are linked in.
"""

import io
import os
import re
import sys
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

from kernel_cache import (
    KernelCacheError,
    KernelPack,
    RuntimeCache,
    RuntimeHook,
    UncacheableError,
    host_target,
    included_files,
)
from kernel_cache.integrations.kit.compile_once import compile_once
from kernel_cache.log import logger

_COMPILE = "cutlass.base_dsl.compiler:Compiler.compile"
_HELPERS = "cutlass.base_dsl.cache_helpers"
HOOK = RuntimeHook("cute_dsl", feature="kernels", builds_in=[_COMPILE])
_LIBRARIES = r"link-libraries='([^']*)'"
# Only with these do the places in the Python files reach the binary.
_KEEPS_PLACES = r"(preserve-line-info|enable-assertions|debug\S*)=true"
_ASKS_FOR_REPORTS = ("collect_compiler_diagnostics", "remark_output", "warnings_filter")

_cache = RuntimeCache("cute_dsl")


@HOOK.around(_COMPILE)
def _compile(original: Any, self: Any, module: Any, pipeline: str, **options: Any) -> Any:
    # The passes change the module in place, so it is printed before them.
    text = module.operation.get_asm(enable_debug_info=bool(re.search(_KEEPS_PLACES, pipeline)))

    def load(pack: KernelPack) -> Any:
        _replace_contents(module, sys.modules["cutlass._mlir.ir"].Module.parse(pack.binary, module.context))
        return module

    def describe(_look_again: bool) -> dict[str, Any]:
        if self._post_compile_hook:
            raise UncacheableError("the program looks at its compiled module, and may change it")
        return _describe(text, pipeline, options)

    name, chip = re.search(r"func\.func @(\w{1,60})", text), re.search(r"\bsm_\w+", pipeline)
    try:
        return compile_once(
            _cache,
            name[1] if name else "cute_dsl",
            original,
            describe=describe,
            save=lambda _: _bytecode_of(module),
            load=load,
            target=chip[0] if chip else None,
        )
    except KernelCacheError as error:
        # The DSL shows any error as a fault of its own, and drops what is written to `sys.stderr` meanwhile.
        with redirect_stderr(sys.__stderr__):
            logger().error("kcache: %s: %s", type(error).__name__, error)
        raise


@HOOK.around(f"{_HELPERS}:load_cache_from_path")
@HOOK.around(f"{_HELPERS}:dump_cache_to_path")
def _leave_own_cache_alone(_original: Any) -> None:
    """It would answer before the compile is reached."""


def _describe(text: str, pipeline: str, options: dict[str, Any]) -> dict[str, Any]:
    passes = re.sub(_LIBRARIES, "", pipeline)
    if re.search(r"/|-path='?[^\s']", passes) or any(map(options.get, _ASKS_FOR_REPORTS)):
        raise UncacheableError("its compile is asked to read or write other files, or to print remarks")
    for words in re.findall(r"ptx-options='([^']*)'", pipeline):
        included_files(b"", flags=[f"-Xptxas={words}"])  # this refuses an option that may name a file
    libraries = []
    for path in filter(None, ",".join(re.findall(_LIBRARIES, pipeline)).split(",")):
        try:
            libraries.append(Path(path).read_bytes())
        except OSError as error:
            raise UncacheableError(f"a library cannot be read: {error}") from None
        text = text.replace(f'"{path}"', f"library {len(libraries)}")
    toolkits = filter(None, map(os.environ.get, ("CUDA_ROOT", "CUDA_HOME", "CUDA_PATH")))
    libdevices = [Path(toolkit, "nvvm/libdevice/libdevice.10.bc") for toolkit in toolkits]
    return {
        "module": text.encode(),
        "passes": passes,
        "options": options,
        "libraries": libraries,
        "compiler": _cache.hash_of(str(sys.modules["cutlass._mlir._mlir_libs._cutlass_ir"].__file__)),
        "libdevice": [_cache.hash_of(path) for path in libdevices if path.exists()][:1],
        "host": host_target(),
    }


def _bytecode_of(module: Any) -> bytes:
    written = io.BytesIO()
    module.operation.write_bytecode(written)
    return written.getvalue()


def _replace_contents(module: Any, compiled: Any) -> None:
    """The DSL goes on with the object that it gave."""
    for operation in list(module.body.operations):
        operation.operation.erase()
    for operation in list(compiled.body.operations):
        module.body.append(operation)
    attributes = module.operation.attributes
    for name in _names_of(attributes):
        del attributes[name]
    for name in _names_of(compiled.operation.attributes):
        attributes[name] = compiled.operation.attributes[name]


def _names_of(attributes: Any) -> list[str]:
    return [attributes[number].name for number in range(len(attributes))]
