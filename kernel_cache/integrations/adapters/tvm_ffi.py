"""tvm-ffi: the compiles and the link of `tvm_ffi.cpp.load`, `load_inline` and their like go through `kcache-cc`."""

from pathlib import Path
from typing import Any

from kernel_cache import RuntimeHook
from kernel_cache.integrations.kit.launcher import with_launcher

_BUILD = "tvm_ffi.cpp.extension:build_ninja"
HOOK = RuntimeHook("tvm_ffi", feature="extensions", builds_in=[_BUILD])


@HOOK.around(_BUILD)
def _build(original: Any, build_dir: str) -> None:
    file = Path(build_dir, "build.ninja")
    file.write_text(with_launcher(file.read_text(), file.parent, "tvm_ffi"))
    original()
