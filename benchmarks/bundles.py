"""Bundles beside diskcache, and `pull` beside a plain fetch from Redis."""

import argparse
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

import diskcache
import redis
from machine import describe_machine, run_kcache

from kernel_cache import KernelCache, KernelKey, KernelMeta, KernelPack

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.servers import redis_server

METADATA = {"magic": "RT_DEV_BINARY_MAGIC_ELF", "blockDim": 32, "opParaSize": 0, "parameters": [0, 0, 0]}
KEYS = [KernelKey("bench", {"index": index}) for index in range(100_000)]
SAMPLE = random.Random(0).sample(KEYS[:1000], 1000)


def binary_of(key, size):
    return key.digest.encode() * (size // 64)


def fill(cache, keys, size):
    for key in keys:
        cache.insert(key, KernelPack.create("bench", binary_of(key, size), metadata=METADATA))


def best(contenders, rounds):
    """The least seconds of each. A contender that returns a number has timed itself."""
    seconds = dict.fromkeys(contenders, float("inf"))
    for _ in range(rounds):
        for name, run in contenders.items():
            started = time.perf_counter()
            seconds[name] = min(seconds[name], run() or time.perf_counter() - started)
    return seconds


def bundles(folder):
    with KernelCache(f"{folder}/cache", max_size=0) as cache, diskcache.Cache(f"{folder}/diskcache") as peer:
        for count, start in ((1000, 0), (100_000, 1000)):
            fill(cache, KEYS[start:count], 2048)
            seconds, peak = run_kcache("--dir", cache.path, "export", f"{folder}/{count}.zip")
            print(f"export of {count:,} entries: {seconds:.1f} s in {peak:.0f} MiB")
        for key in SAMPLE:
            peer.set(key.name, binary_of(key, 2048))
    os.sync()

    def open_and_get(count, keys=SAMPLE):
        for key in keys:
            with KernelMeta(f"{folder}/{count}.zip") as meta:
                assert meta[key.name].binary

    times = best({count: lambda count=count: open_and_get(count) for count in (1000, 100_000)}, 9)
    for count, seconds in times.items():
        tracemalloc.start()
        open_and_get(count, SAMPLE[:1])
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        print(f"open and get one of {count:,}: {seconds * 1e3:.1f} µs, {seconds / times[1000]:.2f}x; {peak:,} bytes")

    def hits(opened, method, keys):
        with opened:
            get = getattr(opened, method)
            started = time.perf_counter()
            for key in keys:
                assert get(key)
            return time.perf_counter() - started

    names = [key.name for key in SAMPLE]
    readers = {
        "diskcache, unverified": lambda: hits(diskcache.Cache(f"{folder}/diskcache"), "get", names),
        "KernelMeta": lambda: hits(KernelMeta(f"{folder}/1000.zip"), "get", names),
        "a layer, after a miss in the directory": lambda: hits(
            KernelCache(f"{folder}/empty", layers=[f"{folder}/1000.zip"]), "search", SAMPLE
        ),
    }
    times = best(readers, 25)
    for name, seconds in times.items():
        print(f"first 2 KiB hit, {name}: {seconds * 1e3:.1f} µs, {seconds / times['diskcache, unverified']:.2f}x")


def pull(folder):
    with redis_server("redis-server", folder) as (port, _), KernelCache(f"{folder}/source") as source:
        url, client = f"redis://127.0.0.1:{port}", redis.Redis("127.0.0.1", port)
        fill(source, SAMPLE, 16 << 10)
        KernelCache(source.path, remote=url).push()
        for path in Path(source.path).glob("bench_*"):
            client.set(f"plain:{path.name}", path.read_bytes())

        def plain():
            target, names = tempfile.mkdtemp(dir=folder), list(client.scan_iter("plain:*", 5000))
            pipeline = client.pipeline(transaction=False)
            for name in names:
                pipeline.get(name)
            for name, data in zip(names, pipeline.execute(), strict=True):
                with open(f"{target}/{name[6:].decode()}", "wb") as file:
                    file.write(data)

        def ours():
            with KernelCache(f"{tempfile.mkdtemp(dir=folder)}/cache", remote=url) as cache:
                assert cache.pull().copied == len(SAMPLE)

        times = best({"plain": plain, "kcache": ours}, 9)
        print(
            f"pull of 1,000 16 KiB kernels: {times['kcache'] * 1e3:.0f} ms, plain pipelined fetch "
            f"{times['plain'] * 1e3:.0f} ms: {times['kcache'] / times['plain']:.2f}x"
        )


def past_four_gibibytes(folder):
    with KernelCache(f"{folder}/cache", max_size=0) as cache:
        fill(cache, KEYS[:45], 100 << 20)
    _, peak = run_kcache("--dir", cache.path, "export", f"{folder}/large.zip")
    assert all(verdict.ok for verdict in KernelMeta(f"{folder}/large.zip").scan())
    subprocess.run(["unzip", "-tqq", f"{folder}/large.zip"], check=True)
    print(f"a bundle of {os.path.getsize(f'{folder}/large.zip') / 2**30:.1f} GiB verifies; export took {peak:.0f} MiB")


if __name__ == "__main__":
    parts = {each.__name__: each for each in (bundles, pull, past_four_gibibytes)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    print(f"Bundles and remotes ({describe_machine()})")
    for name, part in parts.items():
        if only in (None, name) and (name != "pull" or shutil.which("redis-server")):
            with tempfile.TemporaryDirectory(prefix="kcache-bench-") as scratch:
                part(scratch)
