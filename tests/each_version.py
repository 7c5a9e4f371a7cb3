"""Run the contract and the differential tests at the oldest and at the newest tested version of each runtime.

The versions come from the adapters' table. Each gets an environment of its own, which is deleted before the next is
made, since a CUDA build of torch takes 5.5 GB. With arguments such as `jax` or `jax-0.6`, only those are run.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from kernel_cache.integrations.adapters.table import RUNTIMES

from support.runtime_programs import PROGRAMS

REPOSITORY = Path(__file__).parents[1]
UV = Path(sys.executable).with_name("uv")
# What to install for `runtime` or for `runtime-version`, if it is more than the package of that name.
PACKAGES = {
    "cupy": ["cupy-cuda13x{}", "nvidia-cuda-nvrtc", "nvidia-cuda-runtime"],
    "cupy-14.3": ["cupy-cuda12x{}", "nvidia-cuda-nvrtc-cu12", "nvidia-cuda-runtime-cu12"],
    "torch": ["torch{}", "ninja", "setuptools"],
    "triton": ["triton{}", "setuptools"],
}
PYTHONS = {"jax-0.12": ">=3.12,<3.14"}
DIFFERENTIAL_TESTS = {"triton": "tests/integrations/test_triton_keys.py"}


def passes(runtime, version, wanted):
    name = f"{runtime}-{version}"
    packages = [each.format(wanted) for each in PACKAGES.get(name) or PACKAGES.get(runtime, [runtime + "{}"])]
    tests = ["tests/large_runtimes/test_contract.py"]
    tests.append(DIFFERENTIAL_TESTS.get(runtime, f"tests/large_runtimes/test_{runtime}.py"))
    with tempfile.TemporaryDirectory(prefix="kcache-versions-") as folder:
        python = f"{folder}/bin/python"
        subprocess.run([UV, "venv", "--quiet", "--python", PYTHONS.get(name, sys.executable), folder], check=True)
        install = [UV, "pip", "install", "--quiet", "--no-cache", "--compile-bytecode", "--python", python]
        subprocess.run([*install, *packages, ".[redis]", "hypothesis", "pytest-xdist"], cwd=REPOSITORY, check=True)
        subprocess.run([python, "-c", f"import {runtime}; print('{runtime}', {runtime}.__version__)"], check=True)
        chosen = f"differential or (test_contract and {runtime})"
        if version == RUNTIMES[runtime].oldest:  # it cannot pose as a future one, which must have more functions
            chosen = f"({chosen}) and not above_the_tested"
        # Without -P, the tests would import the package from the working folder, and their programs the installed one.
        command = [python, "-P", "-m", "pytest", "-q", "-n", "auto", f"--basetemp={folder}/tests", *tests, "-k", chosen]
        variables = os.environ | {"PATH": f"{folder}/bin:{os.environ['PATH']}"}
        return subprocess.run(command, cwd=REPOSITORY, env=variables).returncode == 0


def main(asked):
    outcomes = {}
    for runtime, row in RUNTIMES.items():
        if runtime not in PROGRAMS:  # `each_compiler.py` and `make test-vllm` have the others
            continue
        ends = {row.oldest: f"=={row.oldest}.0", row.tested_up_to: f"=={row.tested_up_to}.*"}
        for version, wanted in ends.items():
            if not asked or asked & {runtime, f"{runtime}-{version}"}:
                outcomes[f"{runtime}-{version}"] = passes(runtime, version, wanted)
    for name, has_passed in outcomes.items():
        print(name, "passed" if has_passed else "FAILED")
    if not outcomes:
        sys.exit(f"no runtime of the table has the name or the version {' or '.join(sorted(asked))}")
    sys.exit(not all(outcomes.values()))


if __name__ == "__main__":
    main(set(sys.argv[1:]))
