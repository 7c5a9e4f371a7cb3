"""The step of kcache's own packaging that installs `kcache.pth`, in a wheel and in an editable install alike."""

import os
from typing import Any

from setuptools.command.build_py import build_py


class BuildWithPth(build_py):
    """Also puts the file beside the package, where Python looks for such files."""

    def run(self) -> None:
        super().run()
        installing: Any = self.get_finalized_command("install")
        folder = installing.install_lib if self.editable_mode else self.build_lib
        self.copy_file(os.path.join(os.path.dirname(__file__), "kcache.pth"), os.path.join(folder, "kcache.pth"))
