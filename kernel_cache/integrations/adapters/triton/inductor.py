"""Triton's own folder under Inductor, whose static launcher and bundler go round the cache manager.

Of the kernels in that folder, kcache takes only those that Inductor has unpacked from a graph while `torch` was hooked.
The others are compiled once more, so that a node which was warm before kcache still fills it.
"""

from collections.abc import Mapping
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

from kernel_cache import KernelKey, RuntimeHook, Scope

# The torch adapter puts this empty file beside each kernel that Inductor unpacks from a graph.
_UNPACKED_MARK = "kcache-unpacked"
# The folder is named by Triton's hash, which two different kernels can share. This file ties a kernel's files to our
# key, and the bundler takes it into the graph with them.
_SEAL = "kcache-seal"

# Without this feature, Inductor launches its kernels through Triton, and a graph comes without them.
HOOK = RuntimeHook("triton", feature="inductor", builds_in=())
INDUCTOR = "torch._inductor.runtime.triton_heuristics"
for_inductor: Scope[bool] = Scope()


@HOOK.around(f"{INDUCTOR}:CachingAutotuner._precompile_config")
def _compile_for_inductor(original: Any) -> Any:
    with for_inductor.enter(True):
        return original()


class InductorsFolder:
    """Holds the files of one kernel, through Triton's own `manager` for its hash."""

    def __init__(self, manager: Any) -> None:
        self._manager = manager

    def show(self, filename: str, files: Mapping[str, bytes], key: KernelKey | None) -> None:
        """Put a kernel where Inductor looks for it."""
        with suppress(OSError):
            self._manager.put(_seal(key, files), _SEAL)
            paths = {name: self._manager.put(data, name) for name, data in files.items()}
            self._manager.put_group(filename, paths)

    def has_unpacked(self) -> bool:
        """Whether the kernel came with a graph. Any other may be damaged, and no other node would get it."""
        return bool(self._manager.has_file(_UNPACKED_MARK))

    def unpacked(self, filename: str, key: KernelKey, *, needs_seal: bool) -> dict[str, str] | None:
        """Return the paths of the kernel's files, if they were compiled for this key.

        A graph that was saved without kcache has no seal.
        """
        with suppress(OSError, ValueError):
            paths: dict[str, str] = self._manager.get_group(filename) or {}
            seal = self._manager.get_file(_SEAL)
            if seal is None:
                is_right = not needs_seal
            else:
                files = {name: Path(path).read_bytes() for name, path in paths.items()}
                is_right = Path(seal).read_bytes() == _seal(key, files)
            if paths and is_right:
                return paths
        return None


def _seal(key: KernelKey | None, files: Mapping[str, bytes]) -> bytes:
    hashes = sorted((name, sha256(data).hexdigest()) for name, data in files.items())
    return sha256(ascii([key and key.digest, hashes]).encode()).hexdigest().encode()
