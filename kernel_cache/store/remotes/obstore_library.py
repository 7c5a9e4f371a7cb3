"""obstore's native library, in a state that this process can use.

Its worker threads start once, and are not in a forked child, where every request would wait for ever. A second
copy of the library has threads of its own, and the dynamic loader takes another file for another library.
"""

import os
import shutil
import sys
import tempfile
from importlib.util import module_from_spec, spec_from_file_location
from typing import Any

from kernel_cache.errors import RemoteError, install_advice
from kernel_cache.forks import ProcessLock

_libraries: dict[int, Any] = {}
_lock = ProcessLock()


def native_library(extra: str) -> Any:
    try:
        from obstore import _obstore  # noqa: PLC0415 (slow to import, and a hit on this host does not need it)
    except ImportError as error:
        raise RemoteError(install_advice("obstore", extra)) from error
    with _lock:
        if os.getpid() not in _libraries:
            _libraries[os.getpid()] = _load_copy(_obstore) if _libraries else _obstore
        return _libraries[os.getpid()]


def _load_copy(original: Any) -> Any:
    # Loading it registers submodules, which would change what the program's own obstore raises.
    modules = {name: module for name, module in sys.modules.copy().items() if name.startswith("obstore.")}
    try:
        with tempfile.NamedTemporaryFile(prefix="kcache-obstore-", suffix=".so") as copy:
            shutil.copyfile(original.__file__, copy.name)
            spec: Any = spec_from_file_location(original.__name__, copy.name)
            spec.loader.exec_module(library := module_from_spec(spec))
        return library
    finally:
        sys.modules.update(modules)
