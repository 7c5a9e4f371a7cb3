"""Switching the adapters on. No runtime is imported: each is hooked just after the program has imported it.

`kcache.pth` comes here at the start of every Python of a job, so this imports only what Python has loaded by then.
"""

import os
import sys

from kernel_cache.integrations.adapters.table import RUNTIMES
from kernel_cache.runtime_names import GATE_VARIABLE, PRESENCE_FILE, RUN_VARIABLE, RUNTIMES_VARIABLE

TYPE_CHECKING = False  # `typing` is slow to import, and type checkers go by the name
if TYPE_CHECKING:
    from collections.abc import Iterable
    from types import ModuleType
    from typing import Any

_MOVABLE = {row.package for row in RUNTIMES.values() if row.cache_variables}
# For each module that is waited for, the runtimes whose adapters need it.
_awaited: dict[str, set[str]] = {}
# The runtimes that are chosen. The gate waits for the others too, but only to watch them.
_chosen: set[str] = set()


def activate(runtimes: "str | Iterable[str] | None" = None) -> None:
    """Put the runtimes' compiles in kcache, in this process and in those that it starts from now on.

    `runtimes` is `all`, or names such as `torch`. Without it, they are those that KCACHE_RUNTIMES names, or else all.
    """
    named = os.environ.get(RUNTIMES_VARIABLE, "").strip()
    if runtimes is None:
        os.environ[RUNTIMES_VARIABLE] = named or "all"
    else:
        names = split_names(runtimes if isinstance(runtimes, str) else " ".join(map(str, runtimes)))
        if mistake := why_unknown(names):
            from kernel_cache.errors import ArgumentError  # noqa: PLC0415 (see the top of this file)

            raise ArgumentError(mistake)
        os.environ[RUNTIMES_VARIABLE] = ",".join(sorted(names | split_names(named))) or "none"
    hook_chosen()
    _fetch_ahead()


def split_names(text: str) -> set[str]:
    names = set(text.lower().replace(",", " ").split()) - {"none"}
    if "all" in names:
        return names - {"all"} | set(RUNTIMES)
    return names


def why_unknown(names: set[str]) -> str | None:
    unknown = sorted(names.difference(RUNTIMES))
    return f"{unknown[0]!r} is not a runtime; choose among {', '.join(RUNTIMES)}, or all" if unknown else None


def hook_chosen() -> None:
    """Hook the runtimes that the environment chooses."""
    chosen = split_names(os.environ.get(RUNTIMES_VARIABLE, ""))
    if mistake := why_unknown(chosen):
        sys.stderr.write(f"kcache: {RUNTIMES_VARIABLE}: {mistake}\n")
    if run_folder := os.environ.get(RUN_VARIABLE):
        try:  # noqa: SIM105 (`contextlib` is slow to import)
            os.close(os.open(f"{run_folder}/{PRESENCE_FILE}", os.O_WRONLY | os.O_CREAT))
        except OSError:
            pass  # the job has outlived `kcache exec`
    # A build changes its folder, and so may the program.
    for name in ("KCACHE_DIR", "KCACHE_LAYERS"):
        if paths := os.environ.get(name):
            parts = paths.split(os.pathsep) if name == "KCACHE_LAYERS" else [paths]
            os.environ[name] = os.pathsep.join(os.path.abspath(os.path.expanduser(part)) for part in parts if part)
    for runtime in sorted(chosen.intersection(RUNTIMES)):
        hook_runtime(runtime)
    if GATE_VARIABLE in os.environ:
        _keep_caches_empty(None)
        for runtime in sorted(RUNTIMES.keys() - _chosen):
            _await(runtime, is_news=False)


def hook_runtime(runtime: str) -> None:
    """Hook one runtime in this process alone: now if it is imported, and else when it is."""
    is_news = runtime not in _chosen
    _chosen.add(runtime)
    _await(runtime, is_news)


def _await(runtime: str, is_news: bool) -> None:
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
    row = RUNTIMES[runtime]
    modules = row.modules
    if row.package is not None and (row.oldest is not None or row.builds_in):
        modules.append(row.package)  # another version may have none of the others
    for module in dict.fromkeys(modules):
        if is_news or runtime not in _awaited.get(module, ()):
            _awaited.setdefault(module, set()).add(runtime)
            if sys.modules.get(module) is not None:
                _hook(runtime, module, sys.modules[module])


def _keep_caches_empty(package: str | None) -> None:
    from kernel_cache.integrations.start.own_caches import keep_caches_empty  # noqa: PLC0415 (see the top of this file)

    keep_caches_empty(package)


def _fetch_ahead() -> None:
    """Open the cache of a named job now, so that its kernels arrive while the program imports and loads."""
    if os.environ.get("KCACHE_JOB"):
        from kernel_cache.errors import KernelCacheError  # noqa: PLC0415 (see the top of this file)
        from kernel_cache.integrations.kit.runtime_cache import default_cache  # noqa: PLC0415

        try:  # noqa: SIM105 (`contextlib` is slow to import too)
            default_cache()
        except KernelCacheError:
            pass  # a wrong setting is raised where the cache is first used


def _hook(runtime: str, name: str, module: "ModuleType") -> None:
    try:
        from kernel_cache.integrations.start import features  # noqa: PLC0415 (see the top of this file)

        if runtime not in _chosen:
            features.watch_left_out(runtime, name, module, lambda: runtime not in _chosen)
        elif RUNTIMES[runtime].features:
            features.apply_features(runtime, name, module)
        else:
            features.watch_builds(runtime, name, module)
    except Exception as error:  # the program's import must not fail
        sys.stderr.write(f"kcache: {runtime} keeps its own cache, because its adapter cannot be imported: {error}\n")
        from kernel_cache.store.run_log import UNHOOKED, RunLog  # noqa: PLC0415 (see the top of this file)

        if log := RunLog.of_this_job():
            log.add(UNHOOKED, runtime, "", reason=f"its adapter cannot be imported: {error}")


class _Finder:
    """Has the other finders find an awaited module, and wraps the loader that they give."""

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if path is None and any(module.partition(".")[0] == name for module in list(_awaited)):
            _fetch_ahead()
        # A runtime reads its variables in one of its imports, and the program may have set them just before.
        if (package := name.partition(".")[0]) in _MOVABLE and GATE_VARIABLE in os.environ:
            _keep_caches_empty(package)
        if name not in _awaited:
            return None
        # Only the later ones, since an earlier one may be asking us in the same way.
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if spec := hasattr(finder, "find_spec") and finder.find_spec(name, path, target):
                # A finder that redirects an import, as numba-cuda's does, may have asked us already.
                if hasattr(spec.loader, "exec_module") and not isinstance(spec.loader, _Loader):
                    spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    """Runs a module with its own loader, and then hooks it."""

    def __init__(self, loader: "Any") -> None:
        self._loader = loader
        self._has_run = False

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "Any") -> None:
        # A child that is forked before the end of this comes here again, and must not run a whole module twice.
        if not self._has_run:
            module.__loader__ = self._loader
            self._loader.exec_module(module)
            self._has_run = True
        for runtime in sorted(_awaited[module.__spec__.name]):
            _hook(runtime, module.__spec__.name, module)
        module.__spec__.loader = self._loader
