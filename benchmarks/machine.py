"""Where a benchmark ran, and what a command cost there."""

import os
import platform
import subprocess
import sys
from pathlib import Path


def describe_machine():
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    model = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), "unknown")
    return f"{model}, {len(os.sched_getaffinity(0))} cores, Python {platform.python_version()}"


def run_kcache(*arguments):
    """The seconds, and the peak MiB of its largest process. A child starts with its parent's peak, so that is small."""
    parent = "import os, subprocess, sys, time; started = time.perf_counter()\n"
    parent += "_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL).pid, 0)\n"
    parent += "assert status == 0; print(time.perf_counter() - started, usage.ru_maxrss / 1024)"
    command = [sys.executable, "-c", parent, Path(sys.executable).with_name("kcache"), *arguments]
    return tuple(map(float, subprocess.check_output(command).split()))
