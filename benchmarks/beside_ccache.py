"""kcache-cc beside ccache and the bare compiler, in CPU time: one small file, lz4 through its CMake files, and a link.

LZ4 names a copy of lz4's source. Contenders take turns, and the median round counts.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from machine import describe_machine

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.servers import redis_server

BIN = Path(sys.executable).parent
LAUNCHERS = {"none": "", "ccache": "ccache", "kcache-cc": str(BIN / "kcache-cc")}


def cpu_seconds(command, folder, variables):
    """The CPU time of a command and of all that it started."""
    process = subprocess.Popen(
        command, cwd=folder, env=os.environ | variables, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    _, process.returncode, usage = os.wait4(process.pid, 0)
    assert process.returncode == 0, command
    return usage.ru_utime + usage.ru_stime


def caches(folder):
    """ccache shares between checkouts only with a base folder. kcache has no such setting."""
    return {"KCACHE_DIR": f"{folder}/kcache", "CCACHE_DIR": f"{folder}/ccache", "CCACHE_BASEDIR": str(folder.parent)}


def row(title, rounds, unit=1.0, note=""):
    seconds = {name: median(each[name] for each in rounds) for name in rounds[0]}
    times = "".join(f"{name} {value / unit:8.2f}   " for name, value in seconds.items())
    ratios = [
        f"{median(each['kcache-cc'] / each[peer] for each in rounds):.2f}x {peer}"
        for peer in seconds
        if peer != "kcache-cc"
    ]
    print(f"{title:<30}{times}{', '.join(ratios)}   {note}", flush=True)


def small_file(scratch, rounds):
    (scratch / "k.c").write_text('#include <stdio.h>\nint main(void) { return puts("k") < 0; }\n')
    time.sleep(2.1)  # ccache does not trust a younger file
    commands = {name: [*launcher.split(), "gcc", "-O2", "-c", "k.c"] for name, launcher in LAUNCHERS.items()}
    variables = caches(scratch / "caches")
    timed = [
        {name: cpu_seconds(each, scratch, variables) for name, each in commands.items()} for _ in range(rounds * 40)
    ]
    row("a repeated small hit, ms", timed[1:], 0.001)


class Build:
    """One build folder of lz4, configured for one launcher."""

    def __init__(self, checkout, folder, launcher, flags):
        self.folder = folder
        options = [f"-DCMAKE_C_FLAGS={flags}", f"-DCMAKE_C_COMPILER_LAUNCHER={launcher}"]
        configure = ["cmake", "-G", "Ninja", "-S", checkout / "build/cmake", "-B", folder, *options]
        subprocess.run(configure, check=True, stdout=subprocess.DEVNULL)

    def seconds(self, variables, before=()):
        subprocess.run(["ninja", "-t", "clean"], cwd=self.folder, check=True, stdout=subprocess.DEVNULL)
        return cpu_seconds([*before, "ninja", "-j1"], self.folder, variables)

    def objects(self):
        return sorted(path.read_bytes() for path in self.folder.rglob("*.c.o"))


def hits(variables):
    stats = subprocess.check_output([BIN / "kcache", "stats", "--json", "--zero"], env=os.environ | variables)
    return sum(json.loads(stats)["hits"].values())


def lz4(scratch, rounds, flags):
    one, two, three = (shutil.copytree(os.environ["LZ4"], scratch / name) for name in ("one", "two", "far/three"))
    first = {name: Build(one, one / f"out-{name}", each, flags) for name, each in LAUNCHERS.items()}
    peers = ("ccache", "kcache-cc")
    second = {name: Build(two, two / f"out-{name}", LAUNCHERS[name], flags) for name in peers}
    third = {name: Build(three, scratch / f"builds/of/{name}", LAUNCHERS[name], flags) for name in peers}
    cold, warm, moved, apart, fetched = [], [], [], [], []
    for number in range(rounds):
        variables = caches(scratch / f"caches{number}")
        cold.append({name: build.seconds(variables) for name, build in first.items()})
        for _ in range(3):
            warm.append({name: first[name].seconds(variables) for name in peers})
        hits(variables)
        moved.append({name: build.seconds(variables) for name, build in second.items()})
        moved_hits = hits(variables)
    # ccache compiles these, so once will do.
    apart.append({name: build.seconds(variables) for name, build in third.items()})
    count = len(first["none"].objects())
    assert (
        first["none"].objects()
        == first["kcache-cc"].objects()
        == second["kcache-cc"].objects()
        == third["kcache-cc"].objects()
    )
    row("cold, s", cold)
    row("warm, s", warm)
    row("another checkout, s", moved, note=f"{moved_hits} hits of {count}")
    row("and its build folder apart, s", apart, note=f"{hits(variables)} hits of {count}")
    with redis_server(shutil.which("redis-server"), scratch) as (port, _):
        url = f"redis://127.0.0.1:{port}"
        remote = {"KCACHE_REMOTE": url, "KCACHE_JOB": "lz4", "CCACHE_REMOTE_STORAGE": url}
        before = {"ccache": [], "kcache-cc": [BIN / "kcache", "exec", "--"]}
        for number in range(1 + rounds):  # the first node fills the remote
            variables = caches(scratch / f"node{number}") | remote
            fetched.append({name: first[name].seconds(variables, before[name]) for name in before})
            fetched[-1] = {"none": median(each["none"] for each in cold), **fetched[-1]}
        row("a new machine with Redis, s", fetched[1:], note=f"{hits(variables)} hits of {count}")


def folders(scratch, rounds):
    (scratch / "e.c").write_text("static int e;\n")
    subprocess.run(["gcc", "-c", "e.c"], cwd=scratch, check=True)
    (scratch / "build").mkdir()
    objects = [scratch / f"parts/{number}/e.o" for number in range(2400)]
    for path in objects:
        path.parent.mkdir(parents=True)
        shutil.copy(scratch / "e.o", path)
    for count in (150, 600, 2400):
        link = ["gcc", "-shared", *objects[:count], "-o", "all.so"]
        commands = {"none": link, "kcache-cc": [LAUNCHERS["kcache-cc"], *link]}
        variables = [caches(scratch / f"caches{count}-{number}") for number in range(rounds)]
        timed = [{name: cpu_seconds(each, scratch / "build", v) for name, each in commands.items()} for v in variables]
        row(f"a miss with {count:,} folders, s", timed)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=("small", "lz4", "folders"), default=("small", "lz4", "folders"))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--flags", default="-O1 -DNDEBUG", help="lz4's compiler flags")
    options = parser.parse_args()
    print(f"kcache-cc beside ccache ({describe_machine()})")
    if not os.environ.get("LZ4") or not all(map(shutil.which, ("cmake", "ninja", "ccache", "redis-server"))):
        print("not run, as it needs LZ4, CMake, Ninja, ccache and redis-server")
        return
    parts = {"small": small_file, "lz4": lambda *given: lz4(*given, options.flags), "folders": folders}
    for name in options.parts:
        with tempfile.TemporaryDirectory(prefix="kcache-bench-") as scratch:
            parts[name](Path(scratch), options.rounds)


if __name__ == "__main__":
    main()
