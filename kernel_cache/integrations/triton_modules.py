"""The C modules that Triton builds, such as its launchers. Their own key holds no header and no library."""

import inspect
import os
import re
import sysconfig
import threading
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import triton
from triton.runtime import build

from kernel_cache import RuntimeHook, UncacheableError, host_target

_HOOK = RuntimeHook("triton")
_TRITON_FOLDER = Path(triton.__file__).parent
# Such a flag names no file and no processor.
_PLAIN_FLAG = r"-D\w+(=\w*)?|-O\w?|-g|-std=[\w+]+|-W[\w-]+|-f(no-)?(PIC|openmp|exceptions|rtti)|-fvisibility=\w+"

_last_build = threading.local()


def watch_builds() -> None:
    _HOOK.install(_hook_build, build)


def module_fields() -> dict[str, str]:
    """Return what stands for the headers and libraries of the C library, of Python and of Triton."""
    return {"host": host_target(), "python": str(sysconfig.get_config_var("SOABI")), "version": triton.__version__}


def why_module_is_not_shared() -> str | None:
    """Say what else the module that this thread has just built may have taken in. Each build is told of once."""
    if _HOOK.why_off is not None:
        return "kcache cannot see how this Triton builds it"
    reason: str | None = vars(_last_build).pop("reason", None)
    return reason


def _hook_build(module: Any) -> None:
    signature = inspect.signature(module._build)  # noqa: SLF001 (no public function is told the folders)
    _HOOK.replace(module, "_build", None, partial(_build, signature))


def _build(signature: inspect.Signature, original: Any, *arguments: Any, **options: Any) -> Any:
    built = original(*arguments, **options)
    _last_build.reason = _other_input(signature.bind(*arguments, **options).arguments)
    return built


def _other_input(given: Mapping[str, Any]) -> str | None:
    if not all(map(_is_tritons, filter(None, given["include_dirs"]))):
        return "it is built with headers that are not Triton's"
    if not all(re.fullmatch(_PLAIN_FLAG, flag) for flag in given.get("ccflags") or ()):
        return "it is built with a flag that may name a file or a processor"
    for library in given["libraries"]:
        archives = [os.path.join(folder, f"lib{library}.a") for folder in given["library_dirs"]]
        if library.endswith(".a") or any(map(os.path.exists, archives)):
            return "it is linked with a static library"
    if _is_tritons(given["src"]):
        return None
    from kernel_cache import included_files  # noqa: PLC0415 (a job that only hits should not wait for this import)

    try:
        files = included_files(Path(given["src"]).read_bytes(), beside=os.path.dirname(given["src"]))
    except UncacheableError as reason:
        return str(reason)
    return "it is built with headers that are not Triton's" if len(files) > 1 else None


def _is_tritons(path: str) -> bool:
    # Triton's back ends give real paths, and an installation from source links to them.
    folders = [_TRITON_FOLDER, *(_TRITON_FOLDER / "backends").iterdir()]
    return any(Path(path).resolve().is_relative_to(folder.resolve()) for folder in folders)
