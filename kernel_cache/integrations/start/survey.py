"""Which runtimes are installed, and what kcache can hook in each, for `kcache doctor`.

Their files tell the version. Only an import tells whether each patch fits, which is slow and leaves much behind, so
for that this runs as a program of its own.
"""

import json
import os
import shlex
import subprocess
import sys
from contextlib import suppress
from importlib import import_module
from importlib.util import cache_from_source, find_spec
from pathlib import Path
from typing import Any

from kernel_cache.integrations.adapters.table import RUNTIMES, Row
from kernel_cache.integrations.kit.versions import is_above, version_in, version_of, why_not_known
from kernel_cache.integrations.start.activation import hook_runtime, split_names
from kernel_cache.integrations.start.features import hook_of
from kernel_cache.runtime_names import RUNTIMES_VARIABLE


def survey_runtimes(*, may_import: bool) -> list[dict[str, Any]]:
    """Return the facts about each installed runtime that `kcache doctor --json` prints."""
    chosen, found = split_names(os.environ.get(RUNTIMES_VARIABLE, "")), []
    for runtime, row in RUNTIMES.items():
        spec = find_spec(row.package) if row.package else None
        if spec is None or spec.origin is None:  # a folder with no code in it only has the name
            continue
        folder = Path(spec.origin).parent
        facts = _by_version(row, version_in(str(folder)))
        if may_import and row.features:
            facts |= _by_importing(runtime)
        bytecode = {"has_bytecode": _has_bytecode(row, folder), "folder": str(folder)}
        found.append({"name": runtime, **facts, "is_on": runtime in chosen, **bytecode})
    return found


def note_on_bytecode(runtimes: list[dict[str, Any]]) -> str | None:
    """The command covers the folders that they are installed in, since what they import lacks bytecode too."""
    lacking = [each for each in runtimes if not each["has_bytecode"]]
    if not lacking:
        return None
    folders = dict.fromkeys(os.path.dirname(each["folder"]) for each in lacking)
    command = shlex.join([sys.executable, "-m", "compileall", "-qq", "-j0", *folders])
    names = ", ".join(each["name"] for each in lacking)
    return f"there is no bytecode for {names}, so a new node spends seconds compiling Python files; run: {command}"


def _by_version(row: Row, version: str | None) -> dict[str, Any]:
    facts = {"version": version, "hooked": ", ".join(row.features) or None, "problem": None}
    if row.builds_in:
        facts["problem"] = row.why_not_cached
    if version and (reason := why_not_known(version, row.oldest)):
        facts |= {"hooked": None, "problem": reason}
    is_newer = bool(version and is_above(version, row.tested_up_to))
    return {**facts, "is_newer_than_tested": is_newer}


def _has_bytecode(row: Row, folder: Path) -> bool:
    """The modules of the table stand for the rest, since a mere import of the package would not compile them all."""
    inside = [module.split(".")[1:] for module in row.modules if module.startswith(f"{row.package}.")]
    sources = [folder / "__init__.py", *(folder.joinpath(*parts).with_suffix(".py") for parts in inside)]
    return all(os.path.exists(cache_from_source(source)) for source in sources if source.exists())


def _by_importing(runtime: str) -> dict[str, Any]:
    variables = os.environ | {RUNTIMES_VARIABLE: "none", "KCACHE_LOG": "error", "KCACHE_DISABLE": "1"}
    command = [sys.executable, "-P", "-m", __name__, runtime]
    result = subprocess.run(command, env=variables, capture_output=True, text=True, errors="replace")
    if result.returncode != 0:
        return {"hooked": None, "problem": (result.stderr.strip().splitlines() or ["it cannot be imported"])[-1]}
    facts: dict[str, Any] = json.loads(result.stdout.splitlines()[-1])
    return facts


def _try_hooks(runtime: str) -> dict[str, Any]:
    hook_runtime(runtime)
    package = str(RUNTIMES[runtime].package)
    import_module(package)
    hooks = {}
    for feature, modules in RUNTIMES[runtime].features.items():
        for module in modules:
            # The others are copies in other packages. A plugin called `a_b` may be imported as `a.b`.
            if module.replace(".", "_").startswith(package):
                hooks[feature] = hook_of(runtime, feature)
                with suppress(ModuleNotFoundError):  # the feature has stepped aside, and says so
                    import_module(module)
    return {
        "version": version_of(package),
        "hooked": ", ".join(feature for feature, hook in hooks.items() if hook.why_off is None) or None,
        "problem": "; ".join(dict.fromkeys(hook.why_off for hook in hooks.values() if hook.why_off)) or None,
        "is_newer_than_tested": any(hook.is_newer_than_tested for hook in hooks.values()),
    }


if __name__ == "__main__":
    sys.stdout.write(f"\n{json.dumps(_try_hooks(sys.argv[1]))}\n")
