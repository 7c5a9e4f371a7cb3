import json
import zipfile

import pytest

from kernel_cache import KernelManager, KernelMeta
from kernel_cache.pack.elf import read_contents


def test_published_ascendc_wheel(kcache, tmp_path, root, wheels):
    """Every pair of a real wheel verifies, has its entries' symbols, and is the same after an import."""
    with zipfile.ZipFile(wheels["vllm"]) as wheel:
        wheel.extractall(tmp_path / "wheel")

    report = json.loads(kcache("verify", "wheel", "--json").stdout)
    assert (report["ok"], report["damaged"], report["skipped"]) == (175, 0, 40)

    assert json.loads(kcache("add", "wheel", "--json").stdout)["added"] == 175
    original, imported = KernelMeta(tmp_path / "wheel"), KernelMeta(root)
    for name in original:
        assert imported[name] == original[name]


@pytest.mark.parametrize(("wheel", "count"), [("vllm", 175), ("fbgemm", 630)])
def test_every_real_pair_registers_on_the_ascend_double(wheels, ascend_double, tmp_path, wheel, count):
    with zipfile.ZipFile(wheels[wheel]) as archive:
        archive.extractall(tmp_path, [name for name in archive.namelist() if name.endswith((".json", ".o"))])
    meta = KernelMeta(tmp_path)
    magics = {"ELF": "0x43554245", "AIVEC": "0x41415246", "AICUBE": "0x41494343"}
    assert len(list(meta)) == count
    for pack in map(meta.get, meta):
        ascend_double.forget()
        with KernelManager("ascend") as manager:
            assert list(manager.load_all(pack)) == [entry.name for entry in pack.json_info.entries]
        (loaded,) = ascend_double.calls("aclrtBinaryLoadFromData")
        assert loaded == {"size": str(len(pack.binary)), "magic": magics[pack.json_info.magic.rpartition("_")[2]]}
        functions = read_contents(pack.binary).functions
        for entry, asked in zip(pack.json_info.entries, ascend_double.calls("aclrtBinaryGetFunction"), strict=True):
            assert functions & {asked["name"] + ending for ending in ("", "_mix_aic", "_mix_aiv")}
            assert asked["name"].endswith(f"_{entry.tiling_key}")
