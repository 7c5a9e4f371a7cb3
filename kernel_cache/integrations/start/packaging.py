"""The steps of kcache's own packaging that pyproject.toml cannot describe."""

import os
import sysconfig
from typing import Any

from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py


class WheelForEveryPython(bdist_wheel):
    """Tags the wheel for Python 3.11 and later, since its one extension uses the stable ABI."""

    def initialize_options(self) -> None:
        super().initialize_options()
        if not sysconfig.get_config_var("Py_GIL_DISABLED"):  # such a Python has no stable ABI, and refuses the tag
            self.py_limited_api = "cp311"


class BuildWithPth(build_py):
    """Also puts `kcache.pth` beside the package, where Python looks for it, in a wheel or an editable install."""

    def run(self) -> None:
        super().run()
        installing: Any = self.get_finalized_command("install")
        folder = installing.install_lib if self.editable_mode else self.build_lib
        self.copy_file(os.path.join(os.path.dirname(__file__), "kcache.pth"), os.path.join(folder, "kcache.pth"))
