"""obstore's native library, in a state that this process can use.

Its worker threads start once, and are not in a forked child, where every request would wait for ever. A second
copy of the library has threads of its own, and the dynamic loader takes another file for another library.
"""

import os
import sys
import threading
from typing import Any

from kernel_cache.errors import RemoteError, install_advice

try:
    from obstore import _obstore
except ImportError as error:
    raise RemoteError(install_advice("obstore", "s3")) from error

_libraries: dict[int, Any] = {}
_locks: dict[int, threading.Lock] = {}


def native_library() -> Any:
    pid = os.getpid()
    with _locks.setdefault(pid, threading.Lock()):
        if pid not in _libraries:
            _libraries[pid] = _load_copy() if _libraries else _obstore
        return _libraries[pid]


def _load_copy() -> Any:
    import importlib.util
    import shutil
    import tempfile

    # Loading it registers submodules, which would change what the program's own obstore raises.
    modules = {name: module for name, module in sys.modules.copy().items() if name.startswith("obstore.")}
    try:
        with tempfile.NamedTemporaryFile(prefix="kcache-obstore-", suffix=".so") as copy:
            shutil.copyfile(str(_obstore.__file__), copy.name)
            spec: Any = importlib.util.spec_from_file_location(_obstore.__name__, copy.name)
            spec.loader.exec_module(library := importlib.util.module_from_spec(spec))
        return library
    finally:
        sys.modules.update(modules)
