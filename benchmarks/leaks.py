"""What 10,000 launches and 1,000 loads and unloads leave behind, on each device that is here."""

import gc
import os
import tempfile
from pathlib import Path

import numpy as np

from kernel_cache import DeviceError, KernelCache, KernelManager, KernelPack, read_manifest

EXAMPLES = Path(__file__).parents[1] / "fixtures/devices"
VALUES = np.ones(4096, np.float32)


def footprint():
    gc.collect()
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return np.array([resident >> 10, len(os.listdir("/proc/self/fd")), Path("/proc/self/maps").read_text().count("\n")])


def launches(manager, pack, count):
    add = manager.load(pack)
    for _ in range(count):
        add(VALUES, VALUES)


def loads(manager, pack, count):
    for _ in range(count):
        manager.unload(pack)
        launches(manager, pack, 1)


def measure(kind, folder):
    manager = KernelManager(kind, KernelCache(folder))
    manager.load(read_manifest(EXAMPLES / f"{kind}.toml")[0])
    pack = KernelPack.load(next(Path(folder).glob("add_*.json")))
    for work, count in ((launches, 10_000), (loads, 1000)):
        work(manager, pack, count)  # so that allocators' pools have their full size
        before = footprint()
        work(manager, pack, count)
        kibibytes, descriptors, mappings = footprint() - before
        print(
            f"{kind}, {count:,} {work.__name__}: {kibibytes:+,} KiB resident, {descriptors:+} descriptors, "
            f"{mappings:+} mappings, {manager.context.allocated_bytes} bytes on the device"
        )


if __name__ == "__main__":
    for name in ("cpu", "opencl", "cuda"):
        with tempfile.TemporaryDirectory(prefix="kcache-bench-") as scratch:
            try:
                measure(name, scratch)
            except DeviceError as error:
                print(f"{name}: not run: {error}")
