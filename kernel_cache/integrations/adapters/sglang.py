"""SGLang: the compiles and the link of its own `load_jit` go through `kcache-cc`. Its graphs are torch's."""

import re
from pathlib import Path
from typing import Any

from kernel_cache import RuntimeHook
from kernel_cache.integrations.kit.launcher import with_launcher

_BUILD = "sglang.kernels.jit.utils.compile.ninja:build"
HOOK = RuntimeHook("sglang", feature="extensions", builds_in=[_BUILD])


@HOOK.around(_BUILD)
def _build(original: Any, spec: Any, build_dir: Path, build_file: str) -> Any:
    """The file is changed only now, since SGLang hashes it for the name of its own folder."""
    # These flags change nothing. They tell kcache-cc that the sources do not move with the build's folder.
    folders = dict.fromkeys(Path(source).parent for source in (*spec.cpp_files, *spec.cuda_files))
    flags = [f"-fdebug-prefix-map={folder}={folder}" for folder in folders if re.fullmatch(r"[\w/.+@-]+", str(folder))]
    return original(build_file=with_launcher(build_file, build_dir, "sglang", flags))
