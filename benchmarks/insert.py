"""The average cost of an insert with a size limit in force, in a cache with room and in a full one.

"With room" times the last inserts that fill each cache. "Full" then times whole cycles of eviction, so every
scan and every deletion is counted. diskcache gets the same values, under a limit of about as many of them.
The caches take turns in short blocks, so that each meets the same state of the machine and the file system.
"Bare" is only the file calls of our format, and in a full cache those that delete the oldest entry.
"""

import itertools
import os
import random
import tempfile
import time
from collections import deque
from contextlib import ExitStack

import diskcache
from machine import describe_machine

from kernel_cache import KernelCache, KernelKey, KernelPack

SIZE = 16 << 10
PAYLOAD = random.Random(0).randbytes(SIZE)
PACK = KernelPack.create("bench", PAYLOAD)
ENTRIES = (1000, 100_000)
BLOCK = 100
# Eviction frees a fifth of a cache at a time, so the second number is whole cycles at either size.
INSERTS = {"with room": 900, "full": 20_000}

numbers = itertools.count()


def new_keys(count):
    return [KernelKey("bench", {"index": f"{next(numbers):07}"}) for _ in range(count)]


def bare_inserter(folder, entries):
    os.makedirs(f"{folder}/tmp")
    present, files = deque(), {".o": PAYLOAD, ".info": bytes(128), ".json": bytes(512)}

    def insert(key):
        draft, base = f"{folder}/tmp/{key.name}", f"{folder}/{key.name}"
        for suffix, data in files.items():
            descriptor = os.open(draft + suffix, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
            os.write(descriptor, data)
            os.close(descriptor)
        os.link(draft + ".o", base + ".o")
        os.rename(draft + ".info", base + ".info")
        os.rename(draft + ".json", base + ".json")
        os.unlink(draft + ".o")
        present.append(base)
        if len(present) > entries:
            oldest = present.popleft()
            for suffix in files:
                os.unlink(oldest + suffix)

    return insert


def open_caches(folder, stack):
    """A function that inserts a key, for each size and each cache."""
    with KernelCache(f"{folder}/probe") as probe:
        probe.insert(new_keys(1)[0], PACK)
        entry_size = probe.stats()["bytes"]
    inserters = {}
    for entries in ENTRIES:
        ours = stack.enter_context(KernelCache(f"{folder}/k{entries}", max_size=entries * entry_size, strict=True))
        peer = stack.enter_context(diskcache.Cache(f"{folder}/d{entries}", size_limit=entries * (SIZE + 1024)))
        inserters[entries, "kcache"] = lambda key, ours=ours: ours.insert(key, PACK)
        inserters[entries, "diskcache"] = lambda key, peer=peer: peer.set(key.name, PAYLOAD)
        inserters[entries, "bare"] = bare_inserter(f"{folder}/b{entries}", entries)
    return inserters


def averages(inserters, count):
    """Return each cache's average insert in µs, and its longest in ms."""
    seconds, longest = dict.fromkeys(inserters, 0.0), dict.fromkeys(inserters, 0.0)
    for _ in range(count // BLOCK):
        for name, insert in inserters.items():
            for key in new_keys(BLOCK):
                started = time.perf_counter()
                insert(key)
                seconds[name] += (taken := time.perf_counter() - started)
                longest[name] = max(longest[name], taken * 1e3)
    return {name: total / count * 1e6 for name, total in seconds.items()}, longest


def main():
    print(f"Insert of 16 KiB, µs ({describe_machine()})")
    print(f"{'cache':<10}{'entries':>9}{'kcache':>9}{'diskcache':>11}{'ratio':>8}{'bare':>8}{'longest, ms':>13}")
    with tempfile.TemporaryDirectory(prefix="kcache-bench-") as folder, ExitStack() as stack:
        inserters = open_caches(folder, stack)
        for (entries, _), insert in inserters.items():
            for key in new_keys(entries - INSERTS["with room"]):
                insert(key)
        os.sync()
        for state, count in INSERTS.items():
            costs, longest = averages(inserters, count)
            for entries in ENTRIES:
                ours, theirs, bare = (costs[entries, name] for name in ("kcache", "diskcache", "bare"))
                print(
                    f"{state:<10}{entries:>9,}{ours:>9.0f}{theirs:>11.0f}{ours / theirs:>7.2f}x{bare:>8.0f}"
                    f"{longest[entries, 'kcache']:>13.0f}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
