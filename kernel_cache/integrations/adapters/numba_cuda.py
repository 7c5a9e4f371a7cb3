"""numba-cuda: its three compilers, which are NVVM for a kernel, NVRTC for a linked `.cu` file, and the linker.

Typing and lowering come before these and make their input, so each process still does those.
"""

import os
import re
import sys
from pathlib import Path
from typing import Any

from cuda.core import ObjectCode
from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib, locate_nvidia_header_directory

from kernel_cache import KernelPack, RuntimeCache, RuntimeHook, UncacheableError, included_files
from kernel_cache.integrations.kit.compile_once import compile_once

_NVVM = "numba.cuda.cudadrv.nvvm:compile_ir"
_NVRTC = "numba.cuda.cudadrv.nvrtc:compile"
_LINK = "numba.cuda.cudadrv.driver:_Linker.complete"
_LINK_TO_PTX = "numba.cuda.cudadrv.driver:_Linker.get_linked_ptx"
HOOK = RuntimeHook("numba_cuda", feature="kernels", builds_in=[_NVVM, _NVRTC, _LINK, _LINK_TO_PTX])

_cache = RuntimeCache("numba_cuda")


@HOOK.around(_NVVM, knows="")
def _compile_ir(original: Any, llvmir: str | list[str], options: dict[str, Any]) -> bytes:
    # The callees come from a set, so their order follows addresses. The compiler gets the order that is in the key.
    modules = [llvmir] if isinstance(llvmir, str) else [*llvmir[:1], *sorted(llvmir[1:])]

    def describe(_look_again: bool) -> dict[str, Any]:
        libdevice = sys.modules["numba.cuda.cudadrv.libs"].get_libdevice()
        if libdevice is None:
            raise UncacheableError("there is no libdevice")
        return {
            "modules": [module.encode() for module in modules],
            "options": list(options.items()),
            "compiler": [*_compiler("nvvm", "nvvm"), _cache.hash_of(libdevice)],
        }

    def build() -> bytes:
        return bytes(original(llvmir=modules))

    name = re.search(r"; ModuleID = \"([\w.<>]{1,60})", "".join(modules[:1]))
    return compile_once(
        _cache, name[1] if name else "nvvm", build, describe=describe, save=bytes, load=lambda pack: pack.binary
    )


@HOOK.around(_NVRTC, knows="")
def _compile_source(original: Any, src: str | bytes, name: str, cc: Any, ltoir: Any, lineinfo: Any, debug: Any) -> Any:
    def describe(look_again: bool) -> dict[str, Any]:
        installed = _installed_headers()
        own = filter(None, (sys.modules["numba.cuda"].config.CUDA_NVRTC_EXTRA_SEARCH_PATHS or "").split(":"))
        text = src.encode() if isinstance(src, str) else src
        beside = os.path.dirname(name) or "."
        return {
            "options": [name, list(cc), bool(ltoir), bool(lineinfo), bool(debug)],
            "files": included_files(
                text, [*installed, *own], beside=beside, installed=installed, look_again=look_again
            ),
            "compiler": _compiler("nvrtc", "nvrtc"),
        }

    def load(pack: KernelPack) -> tuple[Any, str]:
        from_bytes = ObjectCode.from_ltoir if ltoir else ObjectCode.from_ptx
        return from_bytes(pack.binary, name=name), ""

    return compile_once(_cache, name, original, describe=describe, save=lambda made: bytes(made[0].code), load=load)


@HOOK.around(_LINK, knows="")
def _link(original: Any, self: Any) -> Any:
    def describe(_look_again: bool) -> dict[str, Any]:
        if not all(isinstance(each.code, bytes) for each in self._object_codes):
            raise UncacheableError("it links a file that the linker reads by itself")
        # The files come from a set too. An archive must follow what needs it.
        self._object_codes.sort(key=lambda each: (True, b"") if each.code_type == "library" else (False, each.code))
        return {
            "inputs": [[each.code_type, each.name, each.code] for each in self._object_codes],
            "options": repr(self._get_linker_options(ptx=False)),
            "compiler": _compiler("nvJitLink", "driver"),
        }

    def save(linked: Any) -> dict[str, bytes]:
        return {"linked.cubin": bytes(linked.code), "info.txt": self.info_log.encode()}

    def load(pack: KernelPack) -> Any:
        # Its logs are refused unless it seems to have had a linker.
        vars(self).update(linker=True, _complete=True, _info_log=pack.files["info.txt"].decode(), _error_log="")
        return ObjectCode.from_cubin(pack.binary)

    return compile_once(_cache, "linked", original, describe=describe, save=save, load=load, target=self.arch)


@HOOK.around(_LINK_TO_PTX)
def _count_link_to_ptx(original: Any) -> Any:
    with _cache.uncacheable("a link to PTX", "it serves only for reading the code"):
        return original()


def _compiler(library: str, module: str) -> list[str]:
    """Return the hashes of a compiler, and of numba-cuda's module that gives it its options."""
    try:
        path = load_nvidia_dynamic_lib(library).abs_path
    except DynamicLibNotFoundError:
        raise UncacheableError(f"there is no {library}") from None
    return [_cache.hash_of(path), _cache.hash_of(str(sys.modules[f"numba.cuda.cudadrv.{module}"].__file__))]


def _installed_headers() -> list[str]:
    """Return the folders that numba-cuda puts on the include path: its own, and the toolkit's."""
    package = Path(str(sys.modules["numba.cuda.cudadrv.nvrtc"].__file__)).parents[1]
    toolkit, cccl = sys.modules["numba.cuda.cuda_paths"].get_cuda_paths(), locate_nvidia_header_directory("cccl")
    folders = [*sorted(package.glob("include/*")), package / "memory_management", toolkit["include_dir"].info]
    return [str(folder) for folder in (*folders, cccl and cccl.abs_path) if folder]
