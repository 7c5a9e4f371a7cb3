"""`torch.utils.cpp_extension.load` and `load_inline`: their compiles and their link go through `kcache-cc`."""

import sys
from pathlib import Path
from typing import Any

from kernel_cache import RuntimeHook
from kernel_cache.integrations.kit.launcher import with_launcher

HOOK = RuntimeHook("torch", feature="extensions", builds_in=["torch.utils.cpp_extension:_jit_compile"])


# Another function writes the file for a package's extensions, which setuptools builds and which are no part of a job.
@HOOK.around("torch.utils.cpp_extension:_write_ninja_file_to_build_library")
def _write_ninja_file(original: Any, path: str) -> None:
    original()
    file = Path(path)
    is_rocm = bool(sys.modules["torch"].version.hip)
    file.write_text(with_launcher(file.read_text(), file.parent, "torch", is_rocm=is_rocm))
