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


def why_not_known(version: str, oldest: str | None, newest: str | None = None) -> str | None:
    """Return why kcache keeps out of this version, or None if it is within the bounds."""
    is_too_old = oldest is not None and numbers_of(version) < numbers_of(oldest)
    is_too_new = newest is not None and numbers_of(version) > numbers_of(newest)
    if not is_too_old and not is_too_new:
        return None
    known = f"{oldest} to {newest}" if newest else f"{oldest} and later"
    return f"its version is {version}, and kcache knows {known}"


def numbers_of(version: str) -> list[int]:
    """Return the major and the minor number, by which versions are compared."""
    return [int(number) for number in re.findall(r"\d+", version)[:2]]
