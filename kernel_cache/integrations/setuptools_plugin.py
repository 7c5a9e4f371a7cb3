"""`[tool.kcache]` in a pyproject.toml: build a manifest's kernels into the project's wheel.

The sdist gets the manifest, the sources, the headers beside them and the include folders.
"""

import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from setuptools import Command
from setuptools.errors import CompileError, SetupError

from kernel_cache.compiler.batch import Options, build_batch
from kernel_cache.compiler.flags import include_folders
from kernel_cache.compiler.manifest import DEFAULT_MANIFEST, check_keys, manifest_path, read_manifest
from kernel_cache.compiler.output import remove_stale, write_outputs
from kernel_cache.errors import ArgumentError, KernelCacheError, brief, printable
from kernel_cache.pack.files import read_toml
from kernel_cache.pack.names import is_file_name
from kernel_cache.source.kernel import Kernel
from kernel_cache.store.cache import KernelCache

_COMMAND = "build_kernels"
_HEADER_SUFFIXES = (".h", ".hh", ".hpp", ".hxx", ".cuh", ".inc", ".inl", ".def")


@dataclass(frozen=True, slots=True)
class _Project:
    """What `[tool.kcache]` of a project asks for."""

    manifest: str
    kernels: list[Kernel]
    package: str
    folder: str
    link: str | None

    @property
    def is_for_this_platform(self) -> bool:
        """GPU code runs under any host. Of another compiler's output we cannot tell."""
        return any(kernel.language != "cuda" for kernel in self.kernels)


def install(distribution: Any) -> None:
    try:
        project = _read_project()
    except KernelCacheError as error:
        raise SetupError(f"[tool.kcache]: {error}") from None
    if project is None:
        return
    # Wrapping the lookup, not `cmdclass`, keeps the classes that the project's own configuration sets later.
    find_class = distribution.get_command_class
    has_own_extensions = distribution.has_ext_modules

    def get_command_class(name: str) -> Any:
        if name == _COMMAND:
            return type(_COMMAND, (_BuildKernels,), {"project": project})
        base = find_class(name)
        if name == "build":
            return type(name, (base,), {"sub_commands": [*base.sub_commands, (_COMMAND, None)]})
        if name == "bdist_wheel" and project.is_for_this_platform and not has_own_extensions():
            # Kernels depend on the machine, but not on the version of Python.
            return type(name, (base,), {"get_tag": lambda self: ("py3", "none", base.get_tag(self)[2])})
        return base

    distribution.get_command_class = get_command_class
    if project.is_for_this_platform:
        distribution.has_ext_modules = lambda: True


class _BuildKernels(Command):
    """The setuptools command that builds a project's kernels."""

    description = "build the kernels of [tool.kcache]"
    user_options: ClassVar[list[Any]] = []
    project: ClassVar[_Project]
    editable_mode = False
    build_lib: str | None

    def initialize_options(self) -> None:
        self.build_lib = None

    def finalize_options(self) -> None:
        self.set_undefined_options("build_py", ("build_lib", "build_lib"))

    def run(self) -> None:
        project = self.project
        try:
            with KernelCache() as cache:
                outcomes = build_batch(project.kernels, cache, Options(project.link))
        except KernelCacheError as error:
            raise SetupError(f"[tool.kcache]: {error}") from None
        write_outputs(outcomes, self._source_folder() if self.editable_mode else self._build_folder())
        if not self.editable_mode:  # `build/` outlives a build, and whatever is in it goes into the wheel
            shipped = _files_under(self._source_folder())
            package_data = {os.path.basename(path).removesuffix(".json") for path in shipped}
            remove_stale(outcomes, self._build_folder(), package_data)
        for warnings in dict.fromkeys(outcome.build.warnings for outcome in outcomes if outcome.build):
            if warnings:
                sys.stderr.write(printable(warnings, keep="\n\t") + "\n")
        if errors := [outcome.error for outcome in outcomes if outcome.error]:
            raise CompileError("\n".join(errors))

    def get_outputs(self) -> list[str]:
        return list(self.get_output_mapping()) if self.editable_mode else list(_files_under(self._build_folder()))

    def get_output_mapping(self) -> dict[str, str]:
        source = self._source_folder()
        built = _files_under(source) if self.editable_mode else ()
        return {os.path.join(self._build_folder(), os.path.relpath(path, source)): path for path in built}

    def get_source_files(self) -> list[str]:
        """For the sdist, which compiles nothing: so each include folder whole, and the headers by each source."""
        paths = {self.project.manifest}
        folders: dict[str, tuple[str, ...]] = {}
        for kernel in self.project.kernels:
            named = (*kernel.sources, *kernel.inputs, *kernel.flags, *(kernel.command or ()), *(kernel.compiler or ()))
            paths.update(os.path.join(kernel.root, name) for name in named)
            for source in (kernel.source, *kernel.more_sources):
                folders.setdefault(os.path.dirname(os.path.join(kernel.root, source)), _HEADER_SUFFIXES)
            for folder in include_folders(kernel.flags):
                folders.setdefault(os.path.join(kernel.root, folder), _HEADER_SUFFIXES)
            folders |= {os.path.join(kernel.root, folder): ("",) for folder in kernel.include_dirs}
        for folder, suffixes in folders.items():
            if not os.path.relpath(folder).startswith(".."):
                paths.update(path for path in _files_under(folder) if path.endswith(suffixes))
        relative = (os.path.relpath(path) for path in paths if os.path.isfile(path))
        return sorted(path for path in relative if not path.startswith(("../", "build/")))

    def _build_folder(self) -> str:
        return os.path.join(str(self.build_lib), *self.project.package.split("."), self.project.folder)

    def _source_folder(self) -> str:
        build_py: Any = self.get_finalized_command("build_py")
        return os.path.join(build_py.get_package_dir(self.project.package), self.project.folder)


def _read_project() -> _Project | None:
    table = read_toml("pyproject.toml").get("tool", {}).get("kcache")
    if table is None:
        return None
    check_keys(table, ("manifest", "package", "folder", "link"))
    for key, value in table.items():
        if not isinstance(value, str):
            raise ArgumentError(f"{key}: expected text, not {brief(value)}")
    package, folder = table.get("package", ""), table.get("folder", "kernel_meta")
    if not all(part.isidentifier() for part in package.split(".")):
        raise ArgumentError('package: must name the package that gets the kernels, as in package = "my_ops"')
    if not all(map(is_file_name, folder.split("/"))):
        raise ArgumentError(f"folder: {brief(folder)} must be a plain relative path")
    manifest = manifest_path(table.get("manifest", DEFAULT_MANIFEST))
    return _Project(manifest, read_manifest(manifest), package, folder, table.get("link"))


def _files_under(folder: str) -> Iterator[str]:
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        yield from (os.path.join(parent, name) for name in files)
