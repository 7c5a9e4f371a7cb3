"""Kernel: a source file or a body, and how to compile and call it."""

# Operands and bodies are imported by the methods that use them, since a warm build of files needs neither.
# ruff: noqa: PLC0415

import os
from collections.abc import Hashable, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypedDict, TypeVar, Unpack

from kernel_cache.errors import ArgumentError, blaming, brief, suggestion
from kernel_cache.pack.argument import parse_argument
from kernel_cache.pack.enums import Processor
from kernel_cache.pack.names import check_stem
from kernel_cache.pack.signature import parse_signature
from kernel_cache.source import options
from kernel_cache.source.architectures import NATIVE, cuda_target, listed
from kernel_cache.source.entry import checked_cpp_name
from kernel_cache.source.languages import choose_language
from kernel_cache.source.paths import Paths
from kernel_cache.source.template import placeholders

if TYPE_CHECKING:
    from kernel_cache.source.operands import KernelArgument, Operand

_PROCESSORS = {"c": Processor.CPU, "c++": Processor.CPU, "cuda": Processor.CUDA, "opencl": Processor.OPENCL}
_BODY_LANGUAGES = {Processor.CPU: "c", Processor.OPENCL: "opencl", Processor.CUDA: "cuda"}
_NOT_FOR_BODIES = ("entry", "command", "outputs", "shared_memory")
_NEED_OPERANDS = ("global_size", "local_size", "clear", "formats")

_Path = str | os.PathLike[str]
_Operand = TypeVar("_Operand", bound="Operand | str")


class KernelOptions(TypedDict, total=False):
    """A manifest's keys, but for `name`, `source`, `body`, `language` and `variants`."""

    entry: str | None
    args: Iterable[Any] | None
    flags: Iterable[str]
    defines: Mapping[str, str | int | float | bool] | None
    include_dirs: Iterable[_Path]
    compiler: _Path | None
    arch: str | int | Iterable[str | int]
    output: str | None
    global_size: Iterable[int | str]
    local_size: Iterable[int | str]
    shared_memory: int | str
    clear: Iterable[str]
    command: Iterable[str] | None
    inputs: Iterable[_Path]
    outputs: Iterable[str]
    env: Iterable[str]
    op: str | None
    pattern: str | None
    formats: Mapping[str, str] | None
    attrs: Mapping[str, Any] | None


@dataclass(init=False)
class Kernel:
    """A body with operands, around which kcache writes the rest; or with `from_file`, a whole source file.

    `language` is `c`, `opencl` or `cuda`, and by default that of the device that loads it. Paths are relative to
    `root` where they can be, so that another checkout has the same key.
    """

    name: str
    language: str | None
    entry: str
    root: str
    source: str
    body: str | None
    args: tuple[str, ...] | None
    flags: tuple[str, ...]
    defines: tuple[tuple[str, str], ...]
    include_dirs: tuple[str, ...]
    compiler: tuple[str, ...] | None
    arch: tuple[str, ...]
    output: str | None
    global_size: tuple[int | str, ...]
    local_size: tuple[int | str, ...]
    shared_memory: int | str
    clear: tuple[str, ...]
    command: tuple[str, ...] | None
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    env: tuple[str, ...]
    operator: dict[str, Any]  # what `select` goes by, besides `args`
    text: str | None = None  # the code that was written around a body
    more_sources: tuple[str, ...] = ()
    is_language_stated: bool = False  # otherwise each source is in the language of its suffix
    # The kernels of its manifest that have its compile settings, itself among them.
    companions: Sequence["Kernel"] = field(default=(), compare=False, repr=False)

    def __init__(
        self,
        language: str | None = None,
        name: str | None = None,
        *,
        body: str = "",
        root: _Path | None = None,
        **given: Unpack[KernelOptions],
    ) -> None:
        if language is not None and language not in _BODY_LANGUAGES.values():
            raise ArgumentError(f"language: {brief(language)} is not c, opencl or cuda; a file needs Kernel.from_file")
        for key in _NOT_FOR_BODIES:
            if given.get(key):
                raise ArgumentError(f"{key}: a kernel with a body has none")
        self.body = body
        self._given: dict[str, Any] = {key: options.settled(value) for key, value in given.items() if key != "args"}
        self._operands: list[Operand] = []
        self._paths = Paths("", "." if root is None else root)
        early = {key: value for key, value in self._given.items() if key not in _NEED_OPERANDS}
        self._describe("unnamed" if name is None else name, language, "", self._paths, early)
        for operand in options.items(given.get("args") or (), "args"):
            self.register_operand(operand)

    @classmethod
    def from_file(
        cls,
        path: _Path | Sequence[_Path],
        *,
        name: str | None = None,
        root: _Path | None = None,
        language: str | None = None,
        **given: Unpack[KernelOptions],
    ) -> "Kernel":
        """The arguments are a manifest's keys. `name` defaults to the first file's stem, and `entry` to the name.

        With `root`, all relative paths start there. Without it they start in the working directory, except
        inside `flags` and `command`, where they start beside the first source.
        """
        sources = options.texts(path if isinstance(path, (list, tuple)) else [path], "source")
        if not sources:
            raise ArgumentError("source: is an empty list")
        kernel: Kernel = cls.__new__(cls)
        kernel.body, kernel.is_language_stated = None, language is not None
        language = choose_language(sources, language) if given.get("command") is None else "other"
        paths = Paths(sources[0], root)
        name = os.path.splitext(os.path.basename(sources[0]))[0] if name is None else name
        kernel._describe(name, language, sources[0], paths, given)
        if len(sources) > 1:
            kernel.more_sources = tuple(map(paths.file, sources[1:]))
            if len(set(kernel.sources)) < len(sources):
                raise ArgumentError("source: lists a file twice")
        return kernel

    @property
    def sources(self) -> tuple[str, ...]:
        return (self.source, *self.more_sources) if self.source else ()

    @property
    def processor(self) -> Processor:
        return _PROCESSORS.get(self.language or "", Processor.UNKNOWN)

    @property
    def operands(self) -> "list[Operand]":
        from kernel_cache.source.operands import operand_of

        if self.body is not None:
            return list(self._operands)
        arguments = parse_signature(self.args or ()).arguments
        return [operand_of(each) for each in arguments if not each.component and each.storage != "local"]

    def register_operand(self, operand: _Operand) -> _Operand:
        """Add a TensorOperand, a ScalarOperand, a TileOperand, or a line of `args`."""
        from kernel_cache.source.operands import Operand, TileOperand, operand_of
        from kernel_cache.source.writer import check_names

        if self.body is None:
            raise ArgumentError(f"{self.name}: has a source file, so its operands are its 'args'")
        if isinstance(operand, str) and parse_argument(operand).component:
            raise ArgumentError(f"{self.name}: {operand!r}: a body gets the components that it uses by itself")
        added = operand_of(parse_argument(operand)) if isinstance(operand, str) else operand
        if not isinstance(added, Operand):
            raise ArgumentError(f"{self.name}: expected an operand, not {brief(operand)}")
        with blaming(self.name):
            check_names([*self._operands, added])
        self._operands.append(added)
        self.args = tuple(str(each) for each in self._operands if not isinstance(each, TileOperand))
        return operand

    def arguments(self) -> "list[KernelArgument]":
        """The function's parameters: each tensor's storage followed by the components that the body uses."""
        from kernel_cache.source.operands import kernel_arguments

        kernel = self if self.body is None else self.for_device(self.processor if self.language else Processor.OPENCL)
        return kernel_arguments(parse_signature(kernel.args or ()).arguments)

    def describe_operator(self) -> dict[str, Any]:
        """What `select` goes by, besides `args`. The operator's name is left out where it is the function's."""
        described = dict(self.operator)
        if self.body is not None and self.text is None and (formats := self._given.get("formats")):
            described["formats"] = formats  # they are checked once the operands are known
        return described if self.name == self.entry else {"op": self.name} | described

    def for_device(self, processor: Processor | str = Processor.CPU) -> "Kernel":
        """A copy that is ready to compile, and is not to be changed. For a body, `text` is the whole source."""
        kernel: Kernel = copy(self)
        if self.body is None or self.text is not None:
            return kernel
        from kernel_cache.source.writer import write_kernel

        language = self.language or _BODY_LANGUAGES.get(Processor.parse(processor), "c")
        with blaming(self.name):
            if not isinstance(self.body, str) or not self.body.strip() or "\0" in self.body:
                raise ArgumentError("its body is empty, or is not text")
            shape = self._given.get("global_size", ())
            items = options.launch_size(shape, "global_size", parse_signature(self.args or ()), least=0)
            macros = "\n".join(value for _, value in self.defines)
            written = write_kernel(self.name, language, self._operands, self.body, items, macros)
            local_size = self._given.get("local_size") or written.local_size
            sizes = {"global_size": (), "local_size": local_size}
            given = self._given | sizes | {"entry": written.entry, "args": written.args}
            kernel._describe(self.name, language, "", self._paths, given)
            if len(kernel.local_size) > 1:
                raise ArgumentError("local_size: a body's work-items are launched in one dimension")
        kernel.text, kernel.global_size, kernel._operands = written.text, written.global_size, list(self._operands)
        return kernel

    def for_architecture(self, arch: str | None) -> "Kernel":
        """Return a CUDA kernel that names no architecture, or `native`, for a device's."""
        if arch is None or not arch.startswith("sm_"):
            raise ArgumentError(f'{self.name}: a CUDA kernel needs an arch, such as ["sm_90"], or a CUDA device')
        kernel = copy(self)
        archs = (arch, *(each for each in self.arch if each != NATIVE))
        with blaming(self.name):
            kernel.arch, kernel.output = cuda_target(archs, self.output, is_nvrtc=self.compiler == ("nvrtc",))
        return kernel

    def compile_settings(self) -> Hashable:
        """Return all that it gives its compiler, but for the entry. Kernels with equal settings share a compile."""
        if self.body is not None or self.command is not None:
            return self.name
        files = (self.root, self.sources, self.language, self.is_language_stated, self.include_dirs, self.inputs)
        return (*files, self.compiler, self.flags, self.defines, self.arch, self.output, self.env)

    def _describe(self, name: str, language: str | None, source: str, paths: Paths, given: Mapping[str, Any]) -> None:
        if unknown := given.keys() - KernelOptions.__optional_keys__:
            key = min(unknown)
            raise ArgumentError(f"a kernel has no option {key!r}{suggestion(key, KernelOptions.__optional_keys__)}")
        get = {key: value for key, value in given.items() if value is not None}.get
        self.name, self.language, self.root = check_stem(name), language, paths.root
        self.entry = options.text(get("entry", name), "entry")
        if language != "other" and not options.IDENTIFIER.fullmatch(self.entry):
            if language not in ("c++", "cuda") or not source or get("entry") is None:
                advice = "; set 'entry' to the function's" if source else ""
                raise ArgumentError(f"entry: {brief(self.entry)} is not the name of a C function{advice}")
            self.entry = checked_cpp_name(self.entry)
        self.source = source and paths.file(source)
        signature = None if get("args") is None else parse_signature(given["args"])
        self.args = None if signature is None else tuple(signature.texts)
        if signature is not None and signature.locals and language not in ("opencl", "other"):
            raise ArgumentError(f"args: '{signature.locals[0]}': only an OpenCL kernel takes local memory")
        self.flags = options.texts(get("flags", ()), "flags")
        self.defines = options.defines(get("defines", {}))
        self.include_dirs = tuple(map(paths.folder, options.texts(get("include_dirs", ()), "include_dirs")))
        self.global_size = options.launch_size(get("global_size", ()), "global_size", signature)
        self.local_size = options.launch_size(get("local_size", ()), "local_size", signature)
        self.shared_memory = options.byte_count(get("shared_memory", 0), "shared_memory", signature)
        self.clear = options.cleared(get("clear", ()), signature)
        self.inputs = tuple(map(paths.file, options.texts(get("inputs", ()), "inputs")))
        self.outputs = options.outputs(get("outputs", ()), name)
        self.env = options.texts(get("env", ()), "env")
        self.operator = options.operator(get("op"), get("pattern"), get("formats", {}), get("attrs", {}), signature)
        self.command = None if get("command") is None else _command(given["command"], paths.root)
        self._choose_target(get("compiler"), get("arch", ()), get("output"), paths.start)
        if self.command is None and self.outputs:
            raise ArgumentError("outputs: only a kernel with a 'command' has it")
        if self.command is not None and "output" in placeholders(self.command) and not self.outputs:
            raise ArgumentError("command: uses {output}, which is the first of 'outputs', and there are none")

    def _choose_target(self, compiler: object, arch: object, output: object, start: str) -> None:
        """A manifest's defaults may hold these for its other kernels, so what does not apply is left out."""
        words = None if compiler is None else options.split_command(options.text(compiler, "compiler"), start)
        archs = listed(arch)
        self.compiler, self.arch, self.output = words, archs if self.language == "other" else (), None
        if self.language == "cuda":
            # With no arch it is built for the device that loads it, and any one checks the rest.
            known = tuple(each for each in archs if each != NATIVE)
            checked, self.output = cuda_target(known or ("sm_90",), output, is_nvrtc=words == ("nvrtc",))
            self.arch = checked if known else ()
            if NATIVE in archs:  # which output suits them all is not known yet
                self.arch, self.output = (NATIVE, *self.arch), None if output is None else self.output
        elif self.language == "opencl" or (words == ("nvrtc",) and self.body is not None):
            self.compiler = None
        elif words == ("nvrtc",):
            raise ArgumentError("compiler: NVRTC compiles .cu files only")


def _command(command: Iterable[str], root: str) -> tuple[str, ...]:
    words = options.texts(command, "command")
    if not words:
        raise ArgumentError("command: is empty")
    return options.located(words, root)
