"""What it costs to bring kernels to a new node: their size on a remote, a hit there, a slow link, and a bundle.

The peer is kcache 0.2.0, which is taken from git, or a plain copy of the same bytes. Each node is a new process.
"""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack
from pathlib import Path

from machine import describe_machine

from kernel_cache.store.remotes.connection import Connection
from kernel_cache.store.remotes.url import RemoteUrl

REPOSITORY = Path(__file__).resolve().parents[1]
sys.path.append(str(REPOSITORY / "tests"))
from support.servers import KEY_ID, SECRET, minio_server, redis_server, relay  # noqa: E402

PEER_COMMIT = "2b99928"
COPIES, ROUNDS = 40, 9
LINK = 100e6 / 8
SIZES = [150_000_000] + [25_000_000] * 8 + [250_000] * 200

START = "import sys, time, random\nfrom kernel_cache import *\ncache = KernelCache()\n"
STORE_TRITON = f"""
meta = KernelMeta(sys.argv[1])
packs = [meta[name] for name in meta if meta[name].suffix == ".cubin"]
for number, pack in enumerate(packs * {COPIES}):
    binary = pack.binary + b"%d" % number  # so that no two copies share it
    cache.insert(KernelKey("triton", {{"n": number}}), KernelPack.create("k", binary, pack.suffix, files=pack.files))
print(len(packs) * {COPIES}, cache.stats()["bytes"])
"""
HIT_TRITON = """
keys = [KernelKey("triton", {"n": number}) for number in range(int(sys.argv[1]))]
assert cache.search(keys.pop())  # which imports the remote's library, and connects
started = time.perf_counter()
assert all(map(cache.search, keys))
print((time.perf_counter() - started) / len(keys))
"""
JOB = f"""
built, started = [], time.perf_counter()
for number, size in enumerate({SIZES}):
    build = lambda: built.append(number) or KernelPack.create("k", random.Random(number).randbytes(size))
    cache.get_or_build(KernelKey("k", {{"n": number}}), build)
seconds, status = time.perf_counter() - started, open("/proc/self/status").read()
print(len(built), seconds, int(status.partition("VmHWM:")[2].split()[0]) * 1024)
"""
EXPORT = """
binary = random.Random(0).randbytes(5_000_000)
for number in range(100):
    cache.insert(KernelKey("k", {"n": number}), KernelPack.create("k", binary, metadata={"blockDim": number + 1}))
cache.export(sys.argv[1])
print(cache.stats()["bytes"])
"""


def node(folder, version, program, *arguments, **settings):
    """Run a program with an empty cache, and return the numbers that it prints."""
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        variables = {
            f"KCACHE_{name.upper()}": value for name, value in (settings | {"dir": f"{scratch}/cache"}).items()
        }
        if version == "peer":
            variables["PYTHONPATH"] = str(folder / "peer")
        command = [sys.executable, "-P", "-c", START + program, *map(str, arguments)]
        return list(map(float, subprocess.check_output(command, env=os.environ | variables).split()))


def unpack_peer(folder):
    (folder / "peer").mkdir()
    archive = subprocess.check_output(["git", "-C", REPOSITORY, "archive", PEER_COMMIT, "kernel_cache"])
    subprocess.run(["tar", "-x", "-C", folder / "peer"], input=archive, check=True)
    subprocess.run([sys.executable, "-m", "compileall", "-q", folder / "peer"], check=True)


def size_on(url):
    return sum(each.size for each in Connection(RemoteUrl(url), 60).remote.list_objects().values())


def triton_kernels(folder, remotes):
    variables = {"KCACHE_DIR": f"{folder}/triton", "KCACHE_RUNTIMES": "triton", "TRITON_HOME": str(folder)}
    program = [sys.executable, REPOSITORY / "fixtures/triton/kernels.py"]
    subprocess.run(program, env=os.environ | variables, check=True, capture_output=True)
    for name, (address, port) in remotes.items():
        urls = {version: address.format(port=port, prefix=f"triton-{version}") for version in ("peer", "ours")}
        for version, url in urls.items():
            count, plain = node(folder, version, STORE_TRITON, folder / "triton", remote=url, strict="1")
        peer, ours = (size_on(url) / plain for url in urls.values())
        print(f"{name}: Triton kernels of {plain / count / 1e3:.0f} kB take {ours:.3f}x their size; 0.2.0 {peer:.3f}x")
        rounds = [
            [node(folder, version, HIT_TRITON, int(count), remote=url, strict="1")[0] for version, url in urls.items()]
            for _ in range(ROUNDS)
        ]
        peer, ours = map(min, zip(*rounds, strict=True))
        print(f"{name}: a hit takes {ours * 1e6:,.0f} µs; 0.2.0 {peer * 1e6:,.0f} µs: {ours / peer:.2f}x", flush=True)


def plain_copy(size):
    """Return the seconds that one connection needs for this many bytes on the same link."""
    with socket.create_server(("127.0.0.1", 0)) as server, relay(server.getsockname()[1], 0, LINK) as network:

        def send():
            with server.accept()[0] as connection:
                connection.sendall(bytes(size))

        threading.Thread(target=send).start()
        started = time.perf_counter()
        with socket.create_connection(("127.0.0.1", network.port)) as connection:
            while size > 0:
                size -= len(connection.recv(1 << 20))
        return time.perf_counter() - started


def slow_link(folder, remotes):
    copy = plain_copy(sum(SIZES))
    print(f"{sum(SIZES) / 1e6:.0f} MB that do not compress, at 100 Mbit/s: a plain copy takes {copy:.1f} s")
    for name, (address, port) in remotes.items():
        for version, jobs in {"ours": ["", "bench"], "peer": [""]}.items():
            node(folder, version, JOB, remote=address.format(port=port, prefix=version), job="bench", strict="1")
            for job in jobs:
                with relay(port, 0, LINK) as network:
                    url = address.format(port=network.port, prefix=version)
                    builds, seconds, peak = node(folder, version, JOB, remote=url, job=job, log="error")
                who = "0.2.0" if version == "peer" else f"{'with' if job else 'without'} a job's name"
                line = f"{name}, {who}: {builds:.0f} builds"
                if not builds:
                    line += f", {network.downloaded / 1e6:.0f} MB in {seconds:.1f} s: {seconds / copy:.2f}x the copy"
                    line += f"; peak {peak / 1e6:.0f} MB: {peak / max(SIZES):.1f}x the largest"
                print(line, flush=True)


def shared_binary(folder):
    for version, name in {"ours": "now", "peer": "0.2.0"}.items():
        (counted,) = node(folder, version, EXPORT, bundle := folder / "shared.zip")
        size = bundle.stat().st_size
        print(
            f"100 kernels of one 5 MB binary, {name}: a bundle of {size / 1e6:.2f} MB; {counted / 1e6:.2f} MB counted"
        )
        bundle.unlink()


def main():
    print(f"Delivery ({describe_machine()})")
    with tempfile.TemporaryDirectory(prefix="kcache-bench-") as name, ExitStack() as servers:
        unpack_peer(folder := Path(name))
        port, _ = servers.enter_context(redis_server("redis-server", folder))
        remotes = {"Redis": ("redis://127.0.0.1:{port}?prefix={prefix}", port)}
        if minio := shutil.which("minio"):
            port = int(servers.enter_context(minio_server(minio, folder / "minio")).rpartition(":")[2])
            remotes["S3"] = (f"s3://{KEY_ID}:{SECRET}@kernels/{{prefix}}?endpoint=http://127.0.0.1:{{port}}", port)
        else:
            print("S3 is not measured, since minio is not installed")
        triton_kernels(folder, remotes)
        shared_binary(folder)
        slow_link(folder, remotes)


if __name__ == "__main__":
    main()
