"""A kind of remote from another package: the manual's example, found through its entry point."""

import json
import os
import re
import subprocess

from support.samples import FIXTURES, KCACHE, REPOSITORY, write_all

POINTS = "[kernel_cache.remotes]\nfolder = my_package:FolderRemote\nbroken = my_package:Path\n"


def test_another_package_adds_a_remote(tmp_path):
    examples = re.findall(r"```python\n(.*?)```", (REPOSITORY / "docs/extending.md").read_text(), re.DOTALL)
    (plugin,) = [each for each in examples if "class FolderRemote" in each]
    metadata = {"my-1.dist-info/METADATA": "Name: my\nVersion: 1\n", "my-1.dist-info/entry_points.txt": POINTS}
    write_all(tmp_path, {"my_package.py": plugin, **metadata})
    (tmp_path / "shared").mkdir()

    def build(host, remote):
        variables = os.environ | {"PYTHONPATH": str(tmp_path), "KCACHE_REMOTE": remote, "KCACHE_STRICT": "1"}
        command = [KCACHE, "--dir", tmp_path / host, "build", FIXTURES / "cpu", "--json"]
        return subprocess.run(command, env=variables, capture_output=True, text=True)

    first, second = (json.loads(build(host, f"folder://localhost{tmp_path}/shared").stdout) for host in "ab")
    assert first["built"] == second["cached"] > 0 == second["built"]
    assert "my_package:Path is not a subclass of Remote" in build("c", "broken://host").stderr
    assert "folder://" in build("c", "fodler://host").stderr
