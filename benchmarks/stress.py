"""Put kcache through what breaks kernel caches, with real processes, and print how it fared.

R: one clean rebuild. W: wrong bytes. X: an exception. U: the right answer, but never cached again.
It exits with 1 if any answer was wrong, lost or hung.
"""

import argparse
import contextlib
import json
import logging
import multiprocessing
import os
import random
import resource
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

import first_hit
from machine import describe_machine

from kernel_cache import KernelCache, KernelKey, KernelMeta, KernelPack

FORK = multiprocessing.get_context("fork")
WORKERS = 4
HANG_SECONDS = 20


def key_of(number):
    return KernelKey("stress", {"n": number})


def build(number, size=4096):
    """No two builds are alike, and each part names its build, so that a wrong or mixed entry shows."""
    stamp = f"{number}:{os.urandom(8).hex()};"
    binary = (stamp.encode() * size)[:size]
    return KernelPack.create("stress", binary, metadata={"stamp": stamp}, files={"ir": stamp.encode()})


def is_right(pack, number):
    stamp = pack.metadata["stamp"].encode()
    size = len(pack.binary)
    return stamp.startswith(b"%d:" % number) and (pack.binary, pack.files["ir"]) == ((stamp * size)[:size], stamp)


def run_together(count, function):
    processes = [FORK.Process(target=function, args=(index,)) for index in range(count)]
    for process in processes:
        process.start()
    return processes


def compiles(root):
    count, barrier = FORK.Value("i"), FORK.Barrier(16)

    def slow_build(number):
        with count.get_lock():
            count.value += 1
        time.sleep(0.05)
        return build(number)

    def work(_index):
        cache = KernelCache(root)
        barrier.wait()
        for number in range(10):
            assert is_right(cache.get_or_build(key_of(number), lambda number=number: slow_build(number)), number)

    processes = run_together(16, work)
    for process in processes:
        process.join()
    return str(count.value), count.value == 10 and not any(process.exitcode for process in processes)


def damage(root):
    def change_metadata(binary):
        path = binary.with_suffix(".json")
        path.write_text(json.dumps(json.loads(path.read_text()) | {"stamp": "other"}))

    harms = [
        lambda binary: binary.write_bytes(binary.read_bytes()[:-1] + b"!"),
        lambda binary: os.truncate(binary, 100),
        lambda binary: os.truncate(binary, 0),
        Path.unlink,
        change_metadata,
    ]
    letters = []
    for number, harm in enumerate(harms):
        harm(Path(KernelCache(root).insert(key_of(number), build(number)).path).with_suffix(".o"))
        try:
            pack = KernelCache(root).get_or_build(key_of(number), lambda number=number: build(number))
            letters.append(
                "W" if not is_right(pack, number) else "R" if KernelCache(root).search(key_of(number)) else "U"
            )
        except Exception:
            letters.append("X")
    return " ".join(letters), set(letters) == {"R"}


class KillTrial:
    """Workers build, replace, invalidate and evict, and are killed at random moments."""

    def __init__(self, root):
        self.churned, self.kept, self.journal = f"{root}/churned", f"{root}/kept", Path(f"{root}/journal")
        # No locks: a killed worker would keep them.
        self.heartbeats = FORK.RawArray("d", WORKERS)
        self.answers = FORK.RawArray("q", WORKERS)
        self.journal.touch()

    def work(self, index):
        dice = random.Random()
        # Strict, so that false damage or a failed write is an error too.
        churned, kept = KernelCache(self.churned, max_entries=20, strict=True), KernelCache(self.kept, strict=True)
        journal = os.open(self.journal, os.O_WRONLY | os.O_APPEND)
        try:
            while True:
                self.heartbeats[index] = time.monotonic()
                number, choice = dice.randrange(40), dice.random()
                if choice < 0.2:
                    number = dice.getrandbits(60)
                    pack = kept.insert(key_of(number), build(number, 64))
                    os.write(journal, b"stored %d\n" % number)
                elif choice < 0.4:
                    pack = churned.insert(f"plain/{number}", build(number), replace=True)
                else:
                    key = key_of(number) if choice < 0.8 else f"plain/{number}"
                    pack = churned.get_or_build(key, lambda number=number: build(number))
                    if dice.random() < 0.2:
                        churned.invalidate(key, pack)
                self.answers[index] += 1
                if not is_right(pack, number):
                    os.write(journal, b"wrong %d\n" % number)
        except Exception:
            traceback.print_exc()
            os.write(journal, b"raised 0\n")

    def run(self, kills, seed):
        dice = random.Random(seed)
        KernelCache(self.churned).insert(key_of(0), build(0))  # so that no worker is killed while importing
        self.heartbeats[:] = [time.monotonic()] * WORKERS
        processes = run_together(WORKERS, self.work)
        hung = 0
        try:
            for _ in range(kills):
                time.sleep(dice.uniform(0, 0.03))
                index = dice.randrange(WORKERS)
                processes[index].kill()
                processes[index].join()
                processes[index] = FORK.Process(target=self.work, args=(index,))
                processes[index].start()
                hung += self.count_hung()
        finally:
            for process in processes:
                process.kill()
                process.join()
        return self.judge(kills, hung)

    def count_hung(self):
        """Every worker must go on to another request before the next kill, which would hide a hang."""
        since = time.monotonic()
        while waiting := sum(beat < since for beat in self.heartbeats):
            if time.monotonic() > since + HANG_SECONDS:
                return waiting
            time.sleep(0.001)
        return 0

    def judge(self, kills, hung):
        events = [line.split() for line in self.journal.read_text().splitlines()]
        kept = KernelCache(self.kept)
        lost = sum(kept.search(key_of(int(number))) is None for event, number in events if event == "stored")
        counts = {name: sum(event == name for event, _ in events) for name in ("wrong", "raised")}
        counts |= {"lost": lost, "hung": hung, "damaged": 0, "left over": 0}
        for root in (self.churned, self.kept):
            KernelCache(root).prune()
            statuses = [verdict.status for verdict in KernelMeta(root).scan()]
            counts["damaged"] += statuses.count("damaged")
            state = [
                path for path in Path(root, ".kcache").rglob("*.*") if path.name not in ("tally.json", "CACHEDIR.TAG")
            ]
            counts["left over"] += statuses.count("litter") + len(state)
        summary = ", ".join(f"{number} {name}" for name, number in counts.items())
        return f"{kills:,} kills, {sum(self.answers):,} answers: {summary}", not any(counts.values())


def goes_on(root):
    """Whether a job gets its kernels from a cache that takes no writes."""
    cache = KernelCache(root)
    packs = [cache.get_or_build(key_of(number), lambda number=number: build(number, 100_000)) for number in range(10)]
    return all(map(is_right, packs, range(10))) and packs[-1].path is None


def under_mount(root, mount, stand_in):
    """Run `goes_on` on a real mount, or where mounting is not allowed, under a limit on file sizes."""
    os.mkdir(root)
    unshare = ["unshare", "--map-root-user", "--mount", "sh", "-ec"]
    job = [sys.executable, __file__, "--goes-on", root]
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        subprocess.run([*unshare, mount, root], check=True, capture_output=True)
        passed = subprocess.run([*unshare, f'{mount}; exec "$@"', root, *job]).returncode == 0
        return "goes on" if passed else "X", passed

    def limit_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (stand_in, stand_in))

    passed = subprocess.run(job, preexec_fn=limit_files).returncode == 0
    return "goes on (no mounts here: a file size limit stood in)" if passed else "X", passed


def size_limit(root):
    limit = 2 << 20

    def write(index):
        cache = KernelCache(root, max_size=limit, strict=True)
        for number in range(index, 4000, WORKERS):
            cache.insert(key_of(number), build(number, 16 << 10))

    os.mkdir(root)
    processes, peak = run_together(WORKERS, write), 0
    while any(process.is_alive() for process in processes):
        time.sleep(0.01)
        # Stopped, so that what is measured was there all at once. `is_alive` has reaped those that ended.
        running = [process.pid for process in processes if process.is_alive()]
        for pid in running:
            os.kill(pid, signal.SIGSTOP)
        size = 0
        for path in [*Path(root).glob("stress_*.*"), *Path(root).glob("stress_*/*")]:
            with contextlib.suppress(FileNotFoundError):
                size += path.stat().st_size * path.is_file()
        peak = max(peak, size)
        for pid in running:
            os.kill(pid, signal.SIGCONT)
    held = peak <= 1.1 * limit and not any(process.exitcode for process in processes)
    return f"{'held' if held else 'exceeded'}: at most {peak / limit:.1%} with {WORKERS} writers", held


def hit_time(root):
    keys = [key_of(number) for number in range(1000)]
    first_hit.fill(root, keys, 16 << 10)
    best = first_hit.measure(root, keys, rounds=5)
    return f"{best['kcache']:.0f} (diskcache, unverified: {best['diskcache']:.0f})", True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--goes-on", metavar="DIR", help=argparse.SUPPRESS)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    if options.goes_on:
        return not goes_on(options.goes_on)

    def kill_trial(root):
        os.mkdir(root)
        return KillTrial(root).run(options.kills, options.seed)

    trials = {
        "Compiles when 16 processes want 10 kernels": compiles,
        "Flip / truncate / empty / delete / bad metadata": damage,
        "Writer killed": kill_trial,
        "Disk full": lambda root: under_mount(root, 'mount -t tmpfs -o size=400k none "$0"', 50_000),
        "Read-only": lambda root: under_mount(root, 'mount --bind -o ro "$0" "$0"', 0),
        "Size limit": size_limit,
        "16 KiB hit, µs": hit_time,
    }
    print(f"kcache under stress ({describe_machine()})")
    failed = False
    for title, trial in trials.items():
        with tempfile.TemporaryDirectory(prefix="kcache-stress-") as folder:
            result, passed = trial(f"{folder}/cache")
        print(f"{title:<49}{result}{'' if passed else '  FAILED'}", flush=True)
        failed |= not passed
    return failed


if __name__ == "__main__":
    sys.exit(main())
