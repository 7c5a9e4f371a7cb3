"""The `kcache` command. A module is imported only when one of its commands runs, so that `--help` is quick."""

from .main import main

__all__ = ["main"]
