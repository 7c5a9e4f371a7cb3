"""Which runtimes are installed, and what kcache can hook in each. `kcache doctor` runs this as a program of its own.

Only importing a runtime can tell, which is slow and leaves much behind.
"""

import json
import os
import subprocess
import sys
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from kernel_cache.integrations.adapters.table import RUNTIMES
from kernel_cache.integrations.start.activation import hook_runtime, split_names
from kernel_cache.integrations.start.features import hook_of
from kernel_cache.runtime_names import RUNTIMES_VARIABLE


def survey_runtimes() -> list[dict[str, Any]]:
    """Return each installed runtime's name and version, what is `hooked`, any `problem`, and whether it `is_on`."""
    chosen, found = split_names(os.environ.get(RUNTIMES_VARIABLE, "")), []
    for runtime, row in RUNTIMES.items():
        package = next(iter(row.features.values()))[0].partition(".")[0]
        if find_spec(package) is None:
            continue
        variables = os.environ | {RUNTIMES_VARIABLE: "none", "KCACHE_LOG": "error"}
        command = [sys.executable, "-P", "-m", __name__, runtime, package]
        result = subprocess.run(command, env=variables, capture_output=True, text=True, errors="replace")
        last_words = (result.stderr.strip().splitlines() or ["it cannot be imported"])[-1]
        facts = {"version": None, "hooked": None, "problem": last_words, "is_newer_than_tested": False}
        if result.returncode == 0:
            facts = json.loads(result.stdout.splitlines()[-1])
        found.append({"name": runtime, **facts, "is_on": runtime in chosen})
    return found


def _try_hooks(runtime: str, package: str) -> dict[str, Any]:
    hook_runtime(runtime)
    version, hooks = str(getattr(import_module(package), "__version__", "")), {}
    for feature, modules in RUNTIMES[runtime].features.items():
        for module in modules:
            if module.partition(".")[0] == package:
                hooks[feature] = hook_of(runtime, feature)
                with suppress(ModuleNotFoundError):  # the feature has stepped aside, and says so
                    import_module(module)
    return {
        "version": version,
        "hooked": ", ".join(feature for feature, hook in hooks.items() if hook.why_off is None) or None,
        "problem": "; ".join(dict.fromkeys(hook.why_off for hook in hooks.values() if hook.why_off)) or None,
        "is_newer_than_tested": any(hook.is_newer_than_tested for hook in hooks.values()),
    }


if __name__ == "__main__":
    sys.stdout.write(f"\n{json.dumps(_try_hooks(*sys.argv[1:]))}\n")
