"""The cost of a first verified hit, beside its peers, in one run.

Every reader fetches the same sample of entries, each once, through a newly opened cache object, with the
files in the page cache. Readers take turns, and the best round of each counts.
"""

import argparse
import hashlib
import json
import os
import random
import shutil
import tempfile
import time
from pathlib import Path

import diskcache
from machine import describe_machine

from kernel_cache import KernelCache, KernelKey, KernelPack

SIZES = {"2 KiB": 2 << 10, "16 KiB": 16 << 10, "1 MiB": 1 << 20}
METADATA = {"magic": "RT_DEV_BINARY_MAGIC_ELF", "blockDim": 32, "opParaSize": 0, "parameters": [0, 0, 0]}
SAMPLE = 1000


def floor(folder, keys):
    """The least that a verified read can do: open, fstat, read and close on both files, plus sha256."""

    def read(path):
        descriptor = os.open(path, os.O_RDONLY)
        data = os.read(descriptor, os.fstat(descriptor).st_size)
        os.close(descriptor)
        return data

    paths = [(f"{folder}/kcache/{key.name}.json", f"{folder}/kcache/{key.name}.o") for key in keys]
    started = time.perf_counter()
    for json_path, binary_path in paths:
        read(json_path)
        hashlib.sha256(read(binary_path)).digest()
    return time.perf_counter() - started


def plain(folder, keys):
    names = [key.name for key in keys]
    started = time.perf_counter()
    for name in names:
        with open(f"{folder}/kcache/{name}.json") as file:
            metadata = json.load(file)
        with open(f"{folder}/kcache/{name}.o", "rb") as file:
            assert hashlib.sha256(file.read()).hexdigest() == metadata["sha256"]
    return time.perf_counter() - started


def kcache(folder, keys):
    with KernelCache(f"{folder}/kcache", strict=True) as cache:
        started = time.perf_counter()
        for key in keys:
            assert cache.search(key).binary
        return time.perf_counter() - started


def kcache_and_close(folder, keys):
    """With the bookkeeping that a hit puts off: marking each entry as used, and writing the counters."""
    started = time.perf_counter()
    kcache(folder, keys)
    return time.perf_counter() - started


def unverified_diskcache(folder, keys):
    with diskcache.Cache(f"{folder}/diskcache") as cache:
        return timed(cache.get, keys)


def timed(get, keys):
    names = [key.name for key in keys]
    started = time.perf_counter()
    for name in names:
        assert get(name)
    return time.perf_counter() - started


def triton_manager(folder, name):
    from triton import knobs
    from triton.runtime.cache import FileCacheManager

    if knobs.cache.dir != f"{folder}/triton":
        knobs.cache.dir = f"{folder}/triton"
    return FileCacheManager(name)


def triton(folder, keys):
    """A group of two files, read as `triton.compile` reads them."""

    def get(name):
        group = triton_manager(folder, name).get_group("k.json")
        return json.loads(Path(group["k.json"]).read_text()) and Path(group["k.cubin"]).read_bytes()

    return timed(get, keys)


def other_caches(folder):
    """The get and the put of CuPy's, JAX's and cuda.core's own classes."""
    from cuda.core.utils import FileStreamProgramCache
    from cupy.cuda._compiler_cache import DiskKernelCacheBackend
    from jax._src.compilation_cache import compress_executable, decompress_executable
    from jax._src.lru_cache import LRUCache

    cupy, jax = DiskKernelCacheBackend(f"{folder}/cupy"), LRUCache(f"{folder}/jax", max_size=-1)
    core = FileStreamProgramCache(f"{folder}/core")
    return {
        "CuPy": (cupy.load, lambda name, binary: cupy.save(name, binary, "")),
        "JAX": (
            lambda name: decompress_executable(jax.get(name)),
            lambda name, binary: jax.put(name, compress_executable(binary)),
        ),
        "cuda.core": (core.get, core.__setitem__),
    }


def runtimes(folder, keys, rounds):
    """At 16 KiB. Only CuPy checks a hash. The bytes are random, which makes JAX's decompression cheap."""
    fill(folder, keys, SIZES["16 KiB"])
    others, payload = other_caches(folder), random.Random(0).randbytes(SIZES["16 KiB"])
    for key in keys:
        manager = triton_manager(folder, key.name)
        files = {"k.cubin": payload, "k.json": json.dumps(METADATA)}
        manager.put_group("k.json", {name: manager.put(data, name) for name, data in files.items()})
        for _, put in others.values():
            put(key.name, payload)
    os.sync()
    readers = {"kcache": kcache, "Triton": triton}
    readers |= {name: lambda _, keys, get=get: timed(get, keys) for name, (get, _) in others.items()}
    print("; ".join(f"{name} {cost:.1f}" for name, cost in measure(folder, keys, rounds, readers).items()))


READERS = {
    "floor": floor,
    "kcache": kcache,
    "+close": kcache_and_close,
    "plain": plain,
    "diskcache": unverified_diskcache,
}


def fill(folder, keys, size):
    payload = random.Random(size).randbytes(size)
    peer = diskcache.Cache(f"{folder}/diskcache", size_limit=1 << 40)
    with peer, KernelCache(f"{folder}/kcache", max_size=0, strict=True) as cache:
        for key in keys:
            binary = key.digest.encode() + payload[64:]
            cache.insert(key, KernelPack.create("bench", binary, metadata=METADATA))
            peer.set(key.name, binary)
    os.sync()  # so that no write-back competes with the readers


def measure(folder, keys, rounds, readers=READERS):
    sample = random.Random(0).sample(keys, min(SAMPLE, len(keys)))
    best = dict.fromkeys(readers, float("inf"))
    for _ in range(rounds):
        for name, reader in readers.items():
            best[name] = min(best[name], reader(folder, sample) / len(sample) * 1e6)
    return best


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--entries", type=int, nargs="+", default=[1000, 10000])
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    print(f"First verified hit, µs ({describe_machine()})")
    print(f"{'binary':>8}{'entries':>9}{''.join(f'{name:>11}' for name in READERS)}{'kcache/floor':>14}")
    for label in options.sizes:
        with tempfile.TemporaryDirectory(prefix="kcache-bench-") as folder:
            keys = []
            for count in sorted(options.entries)[: 1 if SIZES[label] >= 1 << 20 else None]:
                needed = 2.2 * SIZES[label] * (count - len(keys))
                if needed > shutil.disk_usage(folder).free:
                    print(f"{label:>8}{count:>9,}  not run: it needs {needed / 2**30:.0f} GiB free in TMPDIR")
                    continue
                new = [KernelKey("bench", {"index": index}) for index in range(len(keys), count)]
                fill(folder, new, SIZES[label])
                keys += new
                best = measure(folder, keys, options.rounds)
                cells = "".join(f"{value:>11.1f}" for value in best.values())
                print(f"{label:>8}{count:>9,}{cells}{best['kcache'] / best['floor']:>13.2f}x", flush=True)
    print("Beside the runtimes' own caches, 16 KiB, µs")
    with tempfile.TemporaryDirectory(prefix="kcache-bench-") as folder:
        runtimes(folder, [KernelKey("bench", {"index": index}) for index in range(SAMPLE)], options.rounds)


if __name__ == "__main__":
    main()
