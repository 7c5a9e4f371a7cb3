"""Running kcache-cc on a small project."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

from kernel_cache.cc.main import START

from support.samples import REPOSITORY, files_in

LAUNCHER = str(Path(sys.executable).with_name("kcache-cc"))
MAIN = '#include <stdio.h>\n#include "n.h"\nint main(void) { int unused; printf("%d\\n", N); }\n'
KERNEL = '#include "n.h"\n__global__ void fill(int *x) { *x = N; }\nint from_cuda() { return N; }\n'


def run(*command, status=0, cwd=None, **variables):
    result = subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=os.environ | variables)
    assert result.returncode == status, result.stderr + result.stdout
    return result


def outputs(folder):
    return {name: Path(folder, name).read_bytes() for name in files_in(folder)}


def behaviour(*command, cwd=".", **variables):
    """Return a command's status, what it prints, and the files in `build`, which is emptied first."""
    build = Path(cwd, "build")
    for name in files_in(build):
        (build / name).unlink()
    ended = subprocess.run(command, capture_output=True, cwd=cwd, env=os.environ | variables)
    return ended.returncode, ended.stdout, ended.stderr, outputs(build)


def stats():
    return json.loads(run("kcache", "stats", "--json").stdout)


def imports_of(*arguments, **variables):
    """Return the modules that kcache-cc imports for these arguments, besides those of Python's own start."""
    python = [sys.executable, "-X", "importtime", "-ISc"]
    printed = run(*python, START, REPOSITORY, LAUNCHER, *arguments, PWD=os.getcwd(), **variables).stderr
    names = [set(re.findall(r"(?m)^import time:.*\| +(\S+)$", each)) for each in (printed, run(*python, "").stderr)]
    return names[0] - names[1]
