"""How long a new node takes to get 200 kernels of 16 KiB over a network with a round trip of 20 ms.

The servers are real, and a relay on loopback delays their traffic. Each node is a new process, timed from opening
its cache, so the import of the remote's library counts. It asks for the kernels one after another, as a job does.
"""

import os
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from machine import describe_machine

from kernel_cache import KernelCache, KernelKey, KernelPack

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.servers import KEY_ID, SECRET, minio_server, redis_server, relay

KERNELS, ROUND_TRIP, ROUNDS = 200, 0.02, 5
NODE = f"""
import time
from kernel_cache import KernelCache, KernelKey
keys, started = [KernelKey("bench", {{"index": index}}) for index in range({KERNELS})], time.perf_counter()
cache = KernelCache(no_compile=True, strict=True)
for key in keys:
    cache.get_or_build(key, None)
print(time.perf_counter() - started)
"""


def new_node(folder, url, job):
    variables = os.environ | {"KCACHE_DIR": tempfile.mkdtemp(dir=folder), "KCACHE_REMOTE": url, "KCACHE_JOB": job}
    return float(subprocess.check_output([sys.executable, "-P", "-c", NODE], env=variables))


def measure(name, folder, url, port):
    with KernelCache(folder / name / "first", remote=url.format(port), job="bench", strict=True) as cache:
        for index in range(KERNELS):
            pack = KernelPack.create("bench", random.Random(index).randbytes(16 << 10))
            cache.insert(KernelKey("bench", {"index": index}), pack)
    with relay(port, ROUND_TRIP) as network:
        rounds = [[new_node(folder, url.format(network.port), job) for job in ("", "bench")] for _ in range(ROUNDS)]
    one_by_one, ahead = map(min, zip(*rounds, strict=True))
    print(f"{name:<8}{one_by_one * 1e3:>12,.0f}{ahead * 1e3:>8,.0f}{one_by_one / ahead:>8.1f}x", flush=True)


def main():
    print(f"{KERNELS} kernels at {ROUND_TRIP * 1e3:.0f} ms, in ms ({describe_machine()})")
    print(f"{'remote':<8}{'one by one':>12}{'ahead':>8}{'faster':>9}")
    with tempfile.TemporaryDirectory(prefix="kcache-bench-") as name:
        folder = Path(name)
        with redis_server("redis-server", folder) as (port, _):
            measure("Redis", folder, "redis://127.0.0.1:{}", port)
        if not (minio := shutil.which("minio")):
            print("S3 is not measured, since minio is not installed")
            return
        with minio_server(minio, folder / "minio") as endpoint:
            url = f"s3://{KEY_ID}:{SECRET}@kernels?endpoint=http://127.0.0.1:{{}}"
            measure("S3", folder, url, int(endpoint.rpartition(":")[2]))


if __name__ == "__main__":
    main()
