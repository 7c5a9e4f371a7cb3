"""The versions of runtimes."""

import os
import re
import sys
from contextlib import suppress
from glob import glob


def version_of(package: str) -> str:
    """Return a package's version. One that is still being imported may have it only in a module of its own."""
    for module in (package, f"{package}._version", f"{package}.version"):
        if version := getattr(sys.modules.get(module), "__version__", None):
            return str(version)
    file = getattr(sys.modules.get(package), "__file__", None)
    return version_in(os.path.dirname(file) if file else package) or "unknown"


def version_in(folder: str) -> str | None:
    """Return the version of the package in a folder.

    It is often published under a longer name, such as one for its CUDA, so the installer's list of files decides.
    """
    site, name = os.path.split(folder)
    for record in sorted(glob(f"*{name}*.dist-info/RECORD", root_dir=site) if site else ()):
        with suppress(OSError), open(os.path.join(site, record), "rb") as file:
            if os.fsencode(f"\n{name}/__init__.py,") in b"\n" + file.read():
                return record.removesuffix(".dist-info/RECORD").rpartition("-")[2]
    from importlib.metadata import distributions  # noqa: PLC0415 (slow to import)

    return next((each.version for each in distributions(name=name)), None)  # an editable install


def why_not_known(version: str, oldest: str | None, newest: str | None = None) -> str | None:
    """Return why kcache keeps out of this version, or None if it is within the bounds."""
    if not is_below(version, oldest) and not is_above(version, newest):
        return None
    known = f"{oldest} to {newest}" if newest else f"{oldest} and later"
    return f"its version is {version}, and kcache knows {known}"


def is_below(version: str, bound: str | None) -> bool:
    return bound is not None and _numbers_of(version) < _numbers_of(bound)


def is_above(version: str, bound: str | None) -> bool:
    """Only as many numbers count as the bound has, so 2.13.1 is not above 2.13."""
    return bound is not None and _numbers_of(version)[: len(_numbers_of(bound))] > _numbers_of(bound)


def _numbers_of(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]
