"""Which runtimes are installed, and what kcache can hook in each. `kcache doctor` runs this as a program of its own.

Only importing a runtime can tell, which is slow and leaves much behind.
"""

import json
import os
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from kernel_cache.integrations.hooks.activation import HOOKED_MODULES, activate
from kernel_cache.runtime_names import NAMED_VARIABLE, chosen_runtimes

_WHAT_IS_HOOKED = {
    "cupy": "kernels",
    "deepgemm": "nvcc commands",
    "flashinfer": "compiler commands",
    "jax": "programs",
    "numba": "functions with cache=True",
    "torch": "graphs, C++ libraries, probes, autotune results, extensions",
    "triton": "kernels, launchers, autotune results",
}


def survey_runtimes() -> list[dict[str, Any]]:
    """Return each installed runtime's name and version, what is `hooked` or the `problem`, and whether it `is_on`."""
    packages = {runtime: module.partition(".")[0] for module, (runtime, _, _) in reversed(HOOKED_MODULES.items())}
    rows = []
    for runtime in sorted(runtime for runtime, package in packages.items() if find_spec(package)):
        variables = os.environ | {NAMED_VARIABLE: "none", "KCACHE_LOG": "error"}
        command = [sys.executable, "-P", "-m", __name__, runtime, packages[runtime]]
        result = subprocess.run(command, env=variables, capture_output=True, text=True, errors="replace")
        crash = {"version": None, "problem": (result.stderr.strip().splitlines() or ["it cannot be imported"])[-1]}
        found = crash if result.returncode else json.loads(result.stdout.splitlines()[-1])
        hooked = None if found["problem"] else _WHAT_IS_HOOKED[runtime]
        rows.append({"name": runtime, **found, "hooked": hooked, "is_on": runtime in chosen_runtimes()})
    return rows


def _try_hooks(runtime: str, package: str) -> dict[str, Any]:
    activate(runtime)
    problem = None
    for module, (_, file, _) in HOOKED_MODULES.items():
        if module.partition(".")[0] == package:
            import_module(module)
            problem = problem or import_module(f"kernel_cache.integrations.{file}").HOOK.why_off
    return {"version": str(getattr(sys.modules[package], "__version__", "")), "problem": problem}


if __name__ == "__main__":
    sys.stdout.write(f"\n{json.dumps(_try_hooks(*sys.argv[1:]))}\n")
