"""Running kcache-cc on a small project."""

import os
import subprocess
import sys
from pathlib import Path

from support.samples import files_in

LAUNCHER = str(Path(sys.executable).with_name("kcache-cc"))
MAIN = '#include <stdio.h>\n#include "n.h"\nint main(void) { int unused; printf("%d\\n", N); }\n'
KERNEL = '#include "n.h"\n__global__ void fill(int *x) { *x = N; }\nint from_cuda() { return N; }\n'


def run(*command, status=0, cwd=None, **variables):
    result = subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=os.environ | variables)
    assert result.returncode == status, result.stderr + result.stdout
    return result


def outputs(folder):
    return {name: Path(folder, name).read_bytes() for name in files_in(folder)}
