"""Kernel: a source file, and how to compile and call it."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from kernel_cache.errors import ArgumentError, brief
from kernel_cache.pack.enums import Processor
from kernel_cache.pack.names import check_stem
from kernel_cache.pack.signature import parse_signature
from kernel_cache.source import options
from kernel_cache.source.template import placeholders

LANGUAGES = {".c": "c", ".cc": "c++", ".cpp": "c++", ".cxx": "c++", ".C": "c++", ".cu": "cuda", ".cl": "opencl"}
_PROCESSORS = {"c": Processor.CPU, "c++": Processor.CPU, "cuda": Processor.CUDA, "opencl": Processor.OPENCL}

_Path = str | os.PathLike[str]


@dataclass(frozen=True, slots=True, kw_only=True)
class Kernel:
    """Make one with `from_file`.

    Its paths are relative to `root` where they can be, so that another checkout has the same key.
    """

    name: str
    language: str
    entry: str
    root: str
    source: str
    args: tuple[str, ...] | None = None
    flags: tuple[str, ...] = ()
    defines: tuple[tuple[str, str], ...] = ()
    include_dirs: tuple[str, ...] = ()
    compiler: tuple[str, ...] | None = None
    arch: tuple[str, ...] = ()
    output: str | None = None
    global_size: tuple[int | str, ...] = ()
    local_size: tuple[int | str, ...] = ()
    shared_memory: int | str = 0
    clear: tuple[str, ...] = ()
    command: tuple[str, ...] | None = None
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    env: tuple[str, ...] = ()

    @property
    def is_for_cpu(self) -> bool:
        return self.processor is Processor.CPU

    @property
    def processor(self) -> Processor:
        return _PROCESSORS.get(self.language, Processor.UNKNOWN)

    def for_architecture(self, arch: str | None) -> "Kernel":
        """A CUDA kernel that names no architecture, for a device's."""
        if arch is None or not arch.startswith("sm_"):
            raise ArgumentError(f'{self.name}: a CUDA kernel needs an arch, such as ["sm_90"], or a CUDA device')
        archs, output = options.cuda_target((arch,), self.output, is_nvrtc=self.compiler == ("nvrtc",))
        return replace(self, arch=archs, output=output)

    @classmethod
    def from_file(
        cls,
        path: _Path,
        *,
        name: str | None = None,
        entry: str | None = None,
        args: Iterable[str] | None = None,
        flags: Iterable[str] = (),
        defines: Mapping[str, str | int | float | bool] | None = None,
        include_dirs: Iterable[_Path] = (),
        compiler: _Path | None = None,
        arch: str | Iterable[str] = (),
        output: str | None = None,
        global_size: Iterable[int | str] = (),
        local_size: Iterable[int | str] = (),
        shared_memory: int | str = 0,
        clear: Iterable[str] = (),
        command: Iterable[str] | None = None,
        inputs: Iterable[_Path] = (),
        outputs: Iterable[str] = (),
        env: Iterable[str] = (),
        root: _Path | None = None,
    ) -> "Kernel":
        """The arguments are a manifest's keys. `name` defaults to the file's stem, and `entry` to the name.

        With `root`, all relative paths start there. Without it they start in the working directory, except
        inside `flags` and `command`, where they start beside the source.
        """
        source = options.text(path, "source")
        stem, suffix = os.path.splitext(os.path.basename(source))
        language = LANGUAGES.get(suffix) if command is None else "other"
        if language is None:
            known = " ".join(LANGUAGES)
            raise ArgumentError(f"{source}: cannot tell its language; use one of {known}, or give it a 'command'")
        name = check_stem(stem if name is None else name)
        entry = name if entry is None else options.text(entry, "entry")
        if command is None and not options.IDENTIFIER.fullmatch(entry):
            raise ArgumentError(f"entry: {brief(entry)} is not the name of a C function; set 'entry' to the function's")
        paths = _Paths(source, root)
        signature = None if args is None else parse_signature(args)
        words = None if compiler is None else options.split_command(options.text(compiler, "compiler"), paths.start)
        archs = options.texts([arch] if isinstance(arch, str) else arch, "arch")
        if language == "cuda":
            # With no arch it is built for the device that loads it, and any one checks the rest.
            checked = options.cuda_target(archs or ("sm_90",), output, is_nvrtc=words == ("nvrtc",))
            archs, output = checked[0] if archs else (), checked[1]
        elif language == "opencl":
            words = None  # a manifest's default is for its other kernels: the driver is the only compiler
        elif words == ("nvrtc",):
            raise ArgumentError("compiler: NVRTC compiles .cu files only")
        kernel = cls(
            name=name,
            language=language,
            entry=entry,
            root=paths.root,
            source=paths.file(source),
            args=None if signature is None else tuple(signature.texts),
            flags=options.texts(flags, "flags"),
            defines=options.defines({} if defines is None else defines),
            include_dirs=tuple(map(paths.folder, options.texts(include_dirs, "include_dirs"))),
            compiler=words,
            # A manifest's defaults may hold these for its CUDA kernels.
            arch=archs if language in ("cuda", "other") else (),
            output=output if language == "cuda" else None,
            global_size=options.launch_size(global_size, "global_size", signature),
            local_size=options.launch_size(local_size, "local_size", signature),
            shared_memory=options.byte_count(shared_memory, "shared_memory", signature),
            clear=options.cleared(clear, signature),
            command=None if command is None else _command(command, paths.root),
            inputs=tuple(map(paths.file, options.texts(inputs, "inputs"))),
            outputs=options.outputs(outputs, name),
            env=options.texts(env, "env"),
        )
        _check_command(kernel)
        return kernel


class _Paths:
    def __init__(self, source: str, root: _Path | None) -> None:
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


def _command(command: Iterable[str], root: str) -> tuple[str, ...]:
    words = options.texts(command, "command")
    if not words:
        raise ArgumentError("command: is empty")
    return options.located(words, root)


def _check_command(kernel: Kernel) -> None:
    if kernel.command is None:
        if kernel.outputs:
            raise ArgumentError("outputs: only a kernel with a 'command' has it")
    elif "output" in placeholders(kernel.command) and not kernel.outputs:
        raise ArgumentError("command: uses {output}, which is the first of 'outputs', and there are none")
