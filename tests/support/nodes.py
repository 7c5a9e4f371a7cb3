"""A node of a fleet: a process tree with a home, a temporary folder and a cache of its own, all empty at first."""

import json
import os
import subprocess
import sys
from pathlib import Path

BIN = Path(sys.executable).parent
# A node inherits only the variables that say what the machine has. Any other may lead it to a cache that is not its
# own: torch, for one, writes its folder into the environment of the process that runs the tests.
OF_THE_MACHINE = ("LANG", "LD_LIBRARY_PATH", "CUDA_HOME", "CUDA_PATH", "CUDA_VISIBLE_DEVICES")


class Node:
    """Runs Python programs under `kcache exec`, or with the runtimes' own caches."""

    def __init__(self, folder, **variables):
        self.folder, self.cache = Path(folder), Path(folder, "kcache")
        for name in ("home", "tmp"):
            (self.folder / name).mkdir(parents=True)
        inherited = {name: value for name, value in os.environ.items() if name in OF_THE_MACHINE}
        own = {"HOME": self.folder / "home", "TMPDIR": self.folder / "tmp", "KCACHE_DIR": self.cache}
        own |= {"PATH": f"{BIN}:{os.environ['PATH']}", "PYTHONDONTWRITEBYTECODE": 1, **variables}
        self.variables = inherited | {name: str(value) for name, value in own.items()}

    def start(self, *arguments, options=(), **variables):
        command = [BIN / "kcache", "exec", "--report", self.folder / "report.json", *options, "--", sys.executable]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen([*command, *map(str, arguments)], env=self.variables | variables, **pipes)

    def finish(self, process, status=0):
        """Return the job's report by runtime. What it printed is kept in `stdout` and `stderr`."""
        self.stdout, self.stderr = process.communicate()
        assert process.returncode == status, self.stderr
        return json.loads((self.folder / "report.json").read_text())["runtimes"]

    def run(self, *arguments, status=0, **options):
        return self.finish(self.start(*arguments, **options), status)

    def run_alone(self, *arguments, **variables):
        """Run without `kcache exec`, and return what the program prints."""
        command = [sys.executable, *map(str, arguments)]
        result = subprocess.run(command, env=self.variables | variables, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        self.stderr = result.stderr
        return result.stdout

    def export(self):
        subprocess.run(
            [BIN / "kcache", "export", self.folder / "k.zip"], env=self.variables, check=True, capture_output=True
        )
        return self.folder / "k.zip"


def builds(report):
    return sum(runtime["builds"] for runtime in report.values())
