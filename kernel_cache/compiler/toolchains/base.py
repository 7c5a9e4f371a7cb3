"""What the toolchains have in common."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from kernel_cache.compiler.dependencies import Dependencies
from kernel_cache.compiler.depfile import parse_depfile
from kernel_cache.compiler.flags import anchor, with_previous
from kernel_cache.compiler.host import Host
from kernel_cache.compiler.includes import Reads, reachable, why_unkeyable
from kernel_cache.compiler.program import Program, fingerprint
from kernel_cache.compiler.scratch import Scratch, in_project, search_paths
from kernel_cache.errors import CompileError, printable
from kernel_cache.pack.enums import Processor
from kernel_cache.pack.pack import KernelPack
from kernel_cache.pack.signature import parse_signature
from kernel_cache.pack.symbols import describe_missing_function, functions_of
from kernel_cache.runtime.host_cpu import describe_cpu
from kernel_cache.source.kernel import LANGUAGES, Kernel

# Raise it when kcache's own flags change, since they are in no field of a key.
RECIPE = 1
DEPFILE = "reads.d"

_UNKEYABLE_FLAG = re.compile(
    r"(?:-W[alp],(?:.*,)?)?@|-f(?:profile-(?:\w+-)?use|auto-profile|branch-prob|modules)"
    r"|-include-pch|--options-file|-optf"
)
_DEPFILE_FLAG = re.compile(r"(?:-Wp,)?-M")


class Output(NamedTuple):
    pack: KernelPack
    warnings: str
    reads: Reads


class Job(ABC):
    """One run of a compiler or linker, whose result can be cached."""

    def __init__(self, name: str, root: str, host: Host, program: Program) -> None:
        self.name = name
        self.root = root
        self.host = host
        self.program = program
        self.dependencies = Dependencies(host, root, program.prefix)

    @abstractmethod
    def fields(self) -> dict[str, Any]:
        """All that shapes the output and is known beforehand. This must start no process."""

    @abstractmethod
    def version(self, scratch: Scratch) -> str:
        """The compiler's name and version, for people."""

    def prepare(self, scratch: Scratch) -> None:  # noqa: B027
        """Write what the compiler reads from the scratch directory."""

    @abstractmethod
    def compile(self, scratch: Scratch) -> Output: ...


class Toolchain(Job):
    """A job that compiles one Kernel."""

    # Besides the search paths: the variables that change what this compiler does.
    variables: tuple[str, ...] = ()

    def __init__(self, kernel: Kernel, host: Host, program: Program) -> None:
        super().__init__(kernel.name, kernel.root, host, program)
        self.kernel = kernel
        # As the compiler is given it. The code around a body is in the scratch directory.
        self.source = in_project(kernel.source)
        if kernel.text is not None:
            self.source = "generated" + next(suffix for suffix, name in LANGUAGES.items() if name == kernel.language)
            self.dependencies.generated[self.source] = os.fsencode(kernel.text)

    def prepare(self, scratch: Scratch) -> None:
        for name, text in self.dependencies.generated.items():
            scratch.write(name, text)

    def fields(self) -> dict[str, Any]:
        kernel = self.kernel
        source = os.path.join(kernel.root, kernel.source)
        digest = self.host.hashes.digest(source) if kernel.text is None else fingerprint(kernel.text)
        if digest is None:
            cause = "is not a file that can be read" if os.path.exists(source) else "does not exist"
            raise CompileError(printable(f"{kernel.name}: its source {source} {cause}"))
        flags = [*self.program.command[1:], *kernel.flags]
        fields = {
            "recipe": RECIPE,
            "toolchain": type(self).__name__.removesuffix("Toolchain").lower(),
            "compiler": self.program.identity,
            "source": {kernel.source or "body": digest},
            "entry": kernel.entry,
            "args": kernel.args,
            "flags": flags,
            "defines": dict(kernel.defines),
            "include_dirs": kernel.include_dirs,
            "environment": keyed_environment(self.host, self.variables),
            "inputs": kernel.inputs,
            "env": {name: fingerprint(os.environ[name]) for name in kernel.env if name in os.environ},
            "arch": kernel.arch,
            "global_size": kernel.global_size,
            "local_size": kernel.local_size,
            "shared_memory": kernel.shared_memory or None,
            "clear": kernel.clear,
            "operator": kernel._describe_operator(),
        }
        if any("=native" in flag for flag in flags):
            fields["cpu"] = describe_cpu()
        return {name: value for name, value in fields.items() if value not in ((), [], {}, None)}

    def command(self) -> tuple[list[str], list[str]]:
        """The program with the arguments that came with its name, and the files that those name."""
        arguments, files = anchor(self.program.command[1:], self.root)
        return [self.program.command[0], *arguments], files

    def given_flags(self) -> list[str]:
        """The kernel's flags, less those that ask for a depfile of their own."""
        return [
            flag
            for flag, previous in with_previous(self.kernel.flags)
            if self.kernel.command or not (re.match(r"-M(M?D$|P$|[FTQ])", flag) or previous in ("-MF", "-MT", "-MQ"))
        ]

    def flags(self) -> tuple[list[str], list[str]]:
        """The flags as the compiler gets them, and the files that they name."""
        return anchor(self.given_flags(), self.root)

    def defines(self) -> list[str]:
        return [f"-D{name}={value}" for name, value in self.kernel.defines]

    def cuda_defines(self, scratch: Scratch) -> list[str]:
        """The flags for nvcc or NVRTC. Only plain values go on the command line: nvcc splits an option at commas
        and hands it to a shell, and a name such as `T` must come after CUDA's own templates."""
        plain = [define for define in self.defines() if re.fullmatch(r"-D\w{3,}=[\w=.+-]*", define)]
        others = [define[2:].replace("=", " ", 1) for define in self.defines() if define not in plain]
        scratch.write("defines.h", os.fsencode("".join(f"#define {define}\n\n" for define in others)))
        return plain + ["--pre-include", "defines.h"] * bool(others)

    def include_flags(self) -> list[str]:
        return [f"-I{in_project(folder)}" for folder in self.kernel.include_dirs]

    def reads(self, scratch: Scratch, folders: list[str], named_files: Iterable[str], *, depfile: bool = True) -> Reads:
        """What the depfile lists, with the source and the files that flags name."""
        reads = Reads([self.source], folders, optional=list(named_files))
        if self.kernel.text is not None and (reason := why_unkeyable(os.fsencode(self.kernel.text))):
            reads.unkeyable = f"its body {reason}"
        for path in self.kernel.inputs:
            if not os.path.isfile(os.path.join(self.root, path)):
                raise scratch.failure(f"its input {path} is not a file")
            reads.others.append(in_project(path))
        for flag in [*self.program.command[1:], *self.flags()[0], *self.defines()]:
            if _UNKEYABLE_FLAG.match(flag) or (self.kernel.command is None and _DEPFILE_FLAG.match(flag)):
                reads.unkeyable = f"the flag {scratch.tidy(flag)} reads or hides files that kcache does not track"
            elif reason := why_unkeyable(os.fsencode(flag)):
                reads.unkeyable = f"the flag {flag} {reason}"
        if depfile and not reads.unkeyable:
            listed = parse_depfile(os.fsdecode(scratch.read(DEPFILE)))
            # Some compilers make every path absolute.
            relative = [path.removeprefix(scratch.path + "/").removeprefix("./") for path in listed]
            reads.headers = list(dict.fromkeys(reads.headers + relative))
        return reads

    def reads_by_scanning(
        self,
        scratch: Scratch,
        folders: list[str],
        named_files: list[str],
        compiler: str,
        more_flags: Sequence[str] = (),
    ) -> Reads:
        """For a compiler that writes no depfile: whatever `#include` lines can reach."""
        reads = self.reads(scratch, folders, named_files, depfile=False)
        reads.headers, missing = reachable(reads.headers[0], folders, self.dependencies.scanned)
        reads.optional += missing
        for header in reads.headers:
            found = self.dependencies.scanned(header)
            if found and found.includes_by_macro and not header.startswith(self.program.prefix):
                reads.unkeyable = (
                    f"{scratch.tidy(header)} includes a file through a macro, and {compiler} does not say which"
                )
        if any(
            flag.startswith(("-include", "--pre-include", "-pch", "--pch", "--use-pch"))
            for flag in [*self.given_flags(), *more_flags]
        ):
            reads.unkeyable = f"{compiler} does not say what a forced or precompiled header reads"
        return reads

    def pack(
        self,
        scratch: Scratch,
        binary: bytes,
        suffix: str,
        needs: Mapping[str, Any],
        *,
        entry: str | None = None,
        files: Mapping[str, bytes] | None = None,
    ) -> KernelPack:
        entry = entry or self.kernel.entry
        is_opencl = self.kernel.language == "opencl"  # each driver has a format of its own
        functions = None if is_opencl else functions_of(binary, suffix)
        if functions is not None and entry not in functions:
            raise scratch.failure(describe_missing_function(self.kernel.entry, functions))
        metadata, processor = {"kernelName": entry, **self.clearing()}, Processor.OPENCL if is_opencl else None
        pack = KernelPack.create(self.name, binary, suffix, metadata, files, args=self.kernel.args, processor=processor)
        return self.with_launch_sizes(pack, needs)

    def clearing(self) -> dict[str, list[int]]:
        """The kernel's `clear`, as the flags that a JSON has for it."""
        if not self.kernel.clear:
            return {}
        signature = parse_signature(self.kernel.args or ())
        tensors = signature.inputs + signature.outputs + signature.workspaces
        return {"parameters": [int(tensor.name in self.kernel.clear) for tensor in tensors]}

    def with_launch_sizes(self, pack: KernelPack, needs: Mapping[str, Any]) -> KernelPack:
        sizes: dict[str, Any] = {
            name: list(getattr(self.kernel, name)) or None for name in ("global_size", "local_size")
        }
        sizes |= {
            "shared_memory": self.kernel.shared_memory or None,
            "operator": self.kernel._describe_operator() or None,
        }
        return pack._sealed(
            self.name, None, needs={name: value for name, value in needs.items() if value} or None, **sizes
        )


def keyed_environment(host: Host, variables: Sequence[str]) -> dict[str, str]:
    def read() -> dict[str, str]:
        return search_paths() | {name: os.environ[name] for name in variables if name in os.environ}

    return host.once(("environment", *variables), read)


class HostPreprocessor(NamedTuple):
    """What gcc or clang prints with `-E -v`, in the C locale."""

    folders: list[str]
    missing_folders: list[str]
    programs: list[str]
    version: str | None

    @classmethod
    def parse(cls, text: str) -> "HostPreprocessor":
        listing = re.search(r'(?ms)^#include "\.\.\." search starts here:$(.*?)^End of search list', text)
        version = re.search(r"(?m)^.*?\b(gcc|clang) version (\S+)", text)
        return cls(
            folders=re.findall(r"(?m)^ (.+)$", listing[1]) if listing else [],
            missing_folders=re.findall(r'(?m)^ignoring nonexistent directory "(.*)"$', text),
            programs=re.findall(r"(?m)^COLLECT_GCC=(.+)$", text)
            + re.findall(r'(?m)^ "?(/[^"]*?)"? (?:-E -quiet|-cc1) ', text),
            version=version and f"{version[1]} {version[2]}",
        )

    @property
    def flags(self) -> list[str]:
        """gcc otherwise reports a system header by its real path, which hides a link or `..` on the way."""
        return ["-fno-canonical-system-headers"] * (self.version or "").startswith("gcc")

    def add_to(self, reads: Reads, job: Job) -> None:
        dependencies = job.dependencies
        reads.optional += self.missing_folders
        # The driver is in the key already, and this may be only a link to it.
        driver = os.path.realpath(job.program.command[0])
        add_programs(
            reads, (each for each in self.programs if os.path.realpath(job.host.which(each) or each) != driver)
        )
        if not self.folders:
            reads.unkeyable = "its compiler does not print its include path, as gcc and clang do"
        # gcc takes a precompiled header in place of the header, and leaves both out of the depfile.
        for header in reads.headers:
            found = dependencies.scanned(header) if not header.startswith("/") else None
            for name, _ in found.included if found else ():
                for folder in (os.path.dirname(header), *self.folders):
                    if os.path.exists(dependencies.locate(os.path.join(folder, name + ".gch"))):
                        reads.unkeyable = f"{name} has a precompiled header"


def add_programs(reads: Reads, programs: Iterable[str]) -> None:
    for program in programs:
        (reads.others if "/" in program else reads.programs).append(program)
