"""The C modules that Triton builds, such as its launchers. Their own key holds no header and no library."""

import os
import re
import sysconfig
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import triton

from kernel_cache import RuntimeHook, UncacheableError, host_target

# Without this feature the manager still sees each module, and counts one that it cannot keep.
HOOK = RuntimeHook("triton", feature="modules", builds_in=())
_TRITON_FOLDER = Path(triton.__file__).parent
# Such a flag names no file and no processor.
_PLAIN_FLAG = r"-D\w+(=\w*)?|-O\w?|-g|-std=[\w+]+|-W[\w-]+|-f(no-)?(PIC|openmp|exceptions|rtti)|-fvisibility=\w+"

_last_build = threading.local()


def module_fields() -> dict[str, str]:
    """Return what stands for the headers and libraries of the C library, of Python and of Triton."""
    return {"host": host_target(), "python": str(sysconfig.get_config_var("SOABI")), "version": triton.__version__}


def why_module_is_not_shared() -> str | None:
    """Say what else the module that this thread has just built may have taken in. Each build is told of once."""
    if HOOK.why_off is not None:
        return "kcache cannot see how this Triton builds it"
    reason: str | None = vars(_last_build).pop("reason", None)
    return reason


@HOOK.around("triton:runtime.build._build", knows="name srcdir language")
def _build(original: Any, src: str, include_dirs: Any, libraries: Any, library_dirs: Any, ccflags: Any = None) -> Any:
    built = original()
    _last_build.reason = _other_input(src, include_dirs, ccflags or ()) or _static_library(libraries, library_dirs)
    return built


def _static_library(libraries: Sequence[str], folders: Sequence[str]) -> str | None:
    for library in libraries:
        if library.endswith(".a") or any(Path(folder, f"lib{library}.a").exists() for folder in folders):
            return "it is linked with a static library"
    return None


def _other_input(source: str, include_folders: Sequence[str], flags: Sequence[str]) -> str | None:
    if not all(map(_is_tritons, filter(None, include_folders))):
        return "it is built with headers that are not Triton's"
    if not all(re.fullmatch(_PLAIN_FLAG, flag) for flag in flags):
        return "it is built with a flag that may name a file or a processor"
    if _is_tritons(source):
        return None
    from kernel_cache import included_files  # noqa: PLC0415 (a job that only hits should not wait for this import)

    try:
        files = included_files(Path(source).read_bytes(), beside=os.path.dirname(source))
    except UncacheableError as reason:
        return str(reason)
    return "it is built with headers that are not Triton's" if len(files) > 1 else None


def _is_tritons(path: str) -> bool:
    # Triton's back ends give real paths, and an installation from source links to them.
    folders = [_TRITON_FOLDER, *(_TRITON_FOLDER / "backends").iterdir()]
    return any(Path(path).resolve().is_relative_to(folder.resolve()) for folder in folders)
