import json
import zipfile

import pytest

from kernel_cache import Address, KernelManager, KernelMeta
from kernel_cache.pack.binary.elf import read_contents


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


def launch_as_its_json_says(mod, metadata, double):
    """The double is told what the kernel reads, from the JSON alone, and refuses anything else."""
    device, support = mod.context, metadata["supportInfo"]
    buffer = device.allocate(64)
    workspace = device.allocate(1000 + metadata.get("debugBufSize", 0))

    def given(tensor):
        if isinstance(tensor, list):
            return "l", [(buffer, (2, 4)), (buffer, (8,))]
        return ("-", Address(0, 0)) if tensor["paramType"] == "optional" else ("t", buffer)

    inputs, outputs = ([given(tensor) for tensor in support[side]] for side in ("inputs", "outputs"))
    letters = "s" * metadata["intercoreSync"] + "".join(letter for letter, _ in inputs + outputs) + "wT"
    # Some pairs have the compiler's own list of their parameters.
    assert len(metadata.get("sub_operator_params", letters)) == len(letters)
    double.expect(letters + "o", workspace.size)
    mod.launch([each for _, each in inputs], [workspace], [each for _, each in outputs], block_dim=8, tiling=b"tile")
    assert len(double.calls("aclrtLaunchKernelWithHostArgs")) == 1
    device.free(buffer), device.free(workspace)


@pytest.mark.parametrize(("wheel", "count"), [("vllm", 175), ("fbgemm", 630)])
def test_every_real_pair_is_launched_on_the_ascend_double(wheels, ascend_double, tmp_path, wheel, count):
    with zipfile.ZipFile(wheels[wheel]) as archive:
        archive.extractall(tmp_path, [name for name in archive.namelist() if name.endswith((".json", ".o"))])
    meta = KernelMeta(tmp_path)
    magics = {"ELF": "0x43554245", "AIVEC": "0x41415246", "AICUBE": "0x41494343"}
    assert len(list(meta)) == count
    ascend_double.forget()
    for pack in map(meta.get, meta):
        ascend_double.clear_calls()
        with KernelManager("ascend") as manager:
            mods = manager.load_all(pack)
            assert list(mods) == [entry.name for entry in pack.json_info.entries]
            launch_as_its_json_says(mods.popitem()[1], pack.metadata, ascend_double)
            mods.clear()
        (loaded,) = ascend_double.calls("aclrtBinaryLoadFromData")
        assert loaded == {"size": str(len(pack.binary)), "magic": magics[pack.json_info.magic.rpartition("_")[2]]}
        functions = read_contents(pack.binary).functions
        for entry, asked in zip(pack.json_info.entries, ascend_double.calls("aclrtBinaryGetFunction"), strict=True):
            assert functions & {asked["name"] + ending for ending in ("", "_mix_aic", "_mix_aiv")}
            assert asked["name"].endswith(f"_{entry.tiling_key}")
