"""Release 1 from the repository's history, and the working tree, each as a folder for PYTHONPATH."""

import compileall
import os
import shutil
import subprocess
import sys
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
RELEASE_1 = "f9645ff"


class Release:
    """The package at `commit`, or as it is now, with its bytecode. It runs with this Python's dependencies."""

    def __init__(self, folder, commit=None):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True)
        if commit is None:
            for top in ("kernel_cache", "cli"):
                shutil.copytree(REPOSITORY / top, self.folder / top, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            archive = subprocess.check_output(["git", "-C", REPOSITORY, "archive", commit, "kernel_cache", "cli"])
            subprocess.run(["tar", "-xC", self.folder], input=archive, check=True)
        (self.folder / "cli").rename(self.folder / "kernel_cache/cli")
        compileall.compile_dir(self.folder, quiet=1)
        assert self.python("-c", "import kernel_cache; print(kernel_cache.__file__)").startswith(str(self.folder))

    def python(self, *arguments, cwd=None, **variables):
        """Run Python with this release, and return what it prints."""
        environment = os.environ | {"PYTHONPATH": str(self.folder)} | {k: str(v) for k, v in variables.items()}
        return subprocess.check_output([sys.executable, "-P", *arguments], cwd=cwd, env=environment, text=True)

    def kcache(self, *arguments, **options):
        return self.python("-m", "kernel_cache.cli", *arguments, **options)


def real_nvcc():
    """nvcc itself, even where PATH has a script for it. What release 1 built through a script is built once more."""
    plan = subprocess.run(["nvcc", "--dryrun", "none.cu"], capture_output=True, text=True).stderr
    return next(line.partition("=")[2] for line in plan.splitlines() if line.startswith("#$ _HERE_=")) + "/nvcc"
