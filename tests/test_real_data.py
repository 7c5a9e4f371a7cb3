import json
import subprocess
import sys
import zipfile

from kernel_cache import KernelMeta
from kernel_cache.pack.elf import read_contents


def test_published_ascendc_wheel(kcache, tmp_path, root, unavailable):
    """Every pair of a real wheel verifies, has its entries' symbols, and is the same after an import."""
    platform = ["--only-binary=:all:", "--platform", "manylinux_2_34_x86_64", "--python-version", "3.11"]
    command = [sys.executable, "-m", "pip", "download", "--no-deps", "--retries", "1", *platform, "vllm-ascend==0.23.0"]
    download = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    if download.returncode:
        unavailable(f"the wheel could not be downloaded: {download.stderr[-300:]}")
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "wheel")

    report = json.loads(kcache("verify", "wheel", "--json").stdout)
    assert (report["ok"], report["damaged"], report["skipped"]) == (175, 0, 40)

    assert json.loads(kcache("add", "wheel", "--json").stdout)["added"] == 175
    original, imported = KernelMeta(tmp_path / "wheel"), KernelMeta(root)
    for name in original:
        pack = original[name]
        assert imported[name] == pack
        functions = read_contents(pack.binary).functions
        for entry in pack.json_info.entries:
            assert functions & {entry.name, entry.name + "_mix_aic", entry.name + "_mix_aiv"}
            assert entry.name.endswith(f"_{entry.tiling_key}")
