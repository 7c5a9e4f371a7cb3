"""The versions of runtimes."""

import re
import sys


def version_of(package: str) -> str:
    """Return a package's version. One that is still being imported may have it only in a module of its own."""
    for module in (package, f"{package}._version", f"{package}.version"):
        if version := getattr(sys.modules.get(module), "__version__", None):
            return str(version)
    from importlib.metadata import distributions  # noqa: PLC0415 (slow to import)

    return next((each.version for each in distributions(name=package)), "unknown")


def numbers_of(version: str) -> list[int]:
    """Return the major and the minor number, by which versions are compared."""
    return [int(number) for number in re.findall(r"\d+", version)[:2]]
