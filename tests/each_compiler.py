"""Run the tests of TileLang, Warp and the other compilers in one environment, at each end of their rows' ranges.

`each_compiler.py ENVIRONMENT [oldest] [newest]`. The oldest versions are those that SGLang and vLLM pin.
"""

import os
import subprocess
import sys
from pathlib import Path

from kernel_cache.integrations.adapters.table import RUNTIMES

from support import compiler_programs

UV = Path(sys.executable).with_name("uv")
# The rows that cover more than one version. TileLang holds tvm-ffi back, and CI has its newest.
PUBLISHED_AS = {
    "cute_dsl": "nvidia-cutlass-dsl",
    "helion": "helion",
    "tilelang": "tilelang",
    "tvm_ffi": "apache-tvm-ffi",
}
TESTS = [f"tests/large_runtimes/test_{name}.py" for name in ("contract", "compilers")]


def passes(environment, end):
    variables = os.environ | {"PATH": f"{environment}/bin:{os.environ['PATH']}", "WATCHED": "pytensor"}
    if end == "oldest":
        pins = [f"{name}=={RUNTIMES[runtime].oldest}" for runtime, name in PUBLISHED_AS.items()]
        variables["COMPILERS"] = " ".join(PUBLISHED_AS)
        tests = [*TESTS, "-k", "fleet or undo or test_compilers"]
    else:
        pins = [f"{name}<={RUNTIMES[runtime].tested_up_to}.999" for runtime, name in PUBLISHED_AS.items()]
        pins += [f"--upgrade-package={name}" for name in PUBLISHED_AS.values()]
        variables["COMPILERS"] = " ".join(compiler_programs.RUNTIMES)
        tests = [*TESTS, "tests/large_runtimes/test_watched.py"]
    subprocess.run([UV, "pip", "install", "--compile-bytecode", "--python", environment, *pins], check=True)
    command = [f"{environment}/bin/python", "-m", "pytest", "-q", "-n", "auto", *tests]
    return subprocess.run(command, cwd=Path(__file__).parents[1], env=variables).returncode == 0


if __name__ == "__main__":
    outcomes = {end: passes(sys.argv[1], end) for end in sys.argv[2:] or ("oldest", "newest")}
    for end, has_passed in outcomes.items():
        print(end, "passed" if has_passed else "FAILED")
    sys.exit(not all(outcomes.values()))
