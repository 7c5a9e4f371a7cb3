"""The `kcache` command. Its modules import the library inside each command, so that `--help` is quick."""

from .main import main

__all__ = ["main"]
