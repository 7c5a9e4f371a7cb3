"""A kernel's paths, as seen from its root."""

import os


class Paths:
    """Turns the paths that a user gave into paths from the project's root."""

    def __init__(self, source: str, root: str | os.PathLike[str] | None) -> None:
        self.start = os.path.abspath(root or ".")
        self.root = os.path.realpath(os.path.join(self.start, os.path.dirname(source))) if root is None else self.start
        self._starts_at_root = root is not None

    def file(self, path: str) -> str:
        folder, name = os.path.split(path)
        return os.path.normpath(os.path.join(self.folder(folder), name))

    def folder(self, path: str) -> str:
        """As seen from `root`. An absolute path that leads elsewhere is the same from any checkout."""
        if self._starts_at_root and not os.path.isabs(path) and ".." not in path:
            return os.path.normpath(path)
        real = os.path.realpath(os.path.join(self.start, path))
        relative = os.path.relpath(real, os.path.realpath(self.root))
        return path if os.path.isabs(path) and relative.partition("/")[0] == ".." else relative
