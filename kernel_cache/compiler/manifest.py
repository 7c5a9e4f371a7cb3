"""The manifest: a TOML file that lists kernels to build."""

import os
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from kernel_cache.errors import ArgumentError, DamagedError, blaming, brief, explain_os_error, suggestion
from kernel_cache.pack.files import read_toml
from kernel_cache.source.kernel import Kernel, KernelOptions
from kernel_cache.source.languages import language_of
from kernel_cache.source.variants import expand_variants
from kernel_cache.store.trees.open import split_archive

DEFAULT_MANIFEST = "kernels.toml"
_KERNEL_KEYS = ("name", "source", "body", "language", "variants", *KernelOptions.__annotations__)

Amend = Callable[[dict[str, Any]], dict[str, Any]]


def manifest_path(path: str) -> str:
    return os.path.normpath(os.path.join(path, DEFAULT_MANIFEST)) if os.path.isdir(path) else path


def is_prebuilt(path: str) -> bool:
    """Whether a path names a directory that has no manifest, or names or leads into a bundle or a wheel."""
    if os.path.isdir(path):
        return not os.path.lexists(manifest_path(path))
    archive = split_archive(path)
    return archive is not None and archive[0].endswith((".zip", ".whl"))


def read_manifest(path: str | os.PathLike[str]) -> list[Kernel]:
    """The kernels of the manifest at `path`, or of `kernels.toml` in the directory there."""
    return read_amended(path, dict)


def read_amended(path: str | os.PathLike[str], amend: Amend) -> list[Kernel]:
    """Like `read_manifest`, where `amend` may change each kernel's keys first."""
    path = manifest_path(os.fsdecode(path))
    try:
        manifest = read_toml(path)
    except OSError as error:
        raise ArgumentError(explain_os_error(error, path)) from None
    except DamagedError as error:
        raise ArgumentError(str(error)) from None
    with blaming(path):
        return _kernels(manifest, os.path.realpath(os.path.dirname(path)), amend)


def _kernels(manifest: Mapping[str, Any], root: str, amend: Amend) -> list[Kernel]:
    check_keys(manifest, ("defaults", "kernel"))
    defaults, tables = manifest.get("defaults", {}), manifest.get("kernel", [])
    if not isinstance(tables, list) or not tables:
        raise ArgumentError("lists no kernel; start each one with [[kernel]], in double brackets")
    with blaming("[defaults]"):
        check_keys(defaults, _KERNEL_KEYS)
    kernels: dict[str, Kernel] = {}
    for number, table in enumerate(tables, 1):
        try:
            check_keys(table, _KERNEL_KEYS)
            # Its own source or body takes the place of the default's, of either kind.
            has_own = "source" in table or "body" in table
            merged = {key: value for key, value in defaults.items() if not (has_own and key in ("source", "body"))}
            merged |= table
            if ("source" in merged) == ("body" in merged):
                raise ArgumentError("has both a source and a body" if "body" in merged else "has no source")
            if "language" in merged and "language" not in table and _has_known_suffix(merged.get("source")):
                del merged["language"]  # a default serves bodies, and files whose suffix says nothing
            for variant in expand_variants(merged):
                kernel = _kernel(amend(variant), root)
                if kernels.setdefault(kernel.name, kernel) is not kernel:
                    raise ArgumentError(f"an earlier kernel is named {kernel.name!r} too")
        except ArgumentError as error:
            name = table.get("name") if isinstance(table, dict) else None
            raise ArgumentError(f"kernel {brief(name) if name else number}: {error}") from None
    groups: dict[Hashable, list[Kernel]] = {}
    for kernel in kernels.values():
        kernel.companions = group = groups.setdefault(kernel.compile_settings(), [])
        group.append(kernel)
    return list(kernels.values())


def _has_known_suffix(source: object) -> bool:
    return all(language_of(str(each)) for each in (source if isinstance(source, list) else [source]))


def _kernel(table: dict[str, Any], root: str) -> Kernel:
    for key in ("source", "include_dirs", "inputs"):
        if isinstance(table.get(key), list):
            table[key] = [_with_slashes(path, root) for path in table[key]]
    language = table.pop("language", None)
    if "body" in table:
        kernel = Kernel(language, root=root, **table)
        kernel.arguments()  # so that a mistake shows with its place in the manifest
        return kernel
    return Kernel.from_file(_with_slashes(table.pop("source"), root), root=root, language=language, **table)


def _with_slashes(path: Any, root: str) -> Any:
    """A path as written on Windows, unless a file really has a backslash in its name."""
    if isinstance(path, str) and "\\" in path and not os.path.exists(os.path.join(root, path)):
        return path.replace("\\", "/")
    return path


def check_keys(table: object, known: tuple[str, ...]) -> None:
    if not isinstance(table, dict):
        raise ArgumentError(f"expected a table, not {brief(table)}")
    for key in table:
        if key not in known:
            hint = suggestion(key.lower(), known) or f"; the keys are {', '.join(known)}"
            raise ArgumentError(f"unknown key {brief(key)}{hint}")
