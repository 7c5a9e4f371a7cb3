"""The entry point that setuptools calls for every project built beside kcache, so it does little."""

from typing import Any


def configure(distribution: Any) -> None:
    try:
        with open("pyproject.toml", "rb") as file:
            is_mentioned = b"kcache" in file.read()
    except OSError:
        return
    if is_mentioned:
        from kernel_cache.integrations.setuptools_plugin import install  # noqa: PLC0415 (see the top of this file)

        install(distribution)
