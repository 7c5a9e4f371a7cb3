"""What the toolchains have in common."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from kernel_cache.compiler.dependencies import variables
from kernel_cache.compiler.dependencies.movable_folders import MovableFolders
from kernel_cache.compiler.flags import anchor, without_depfile_flags
from kernel_cache.compiler.host import Host
from kernel_cache.compiler.invocation import FUNCTION_FIELDS, Invocation, Output
from kernel_cache.compiler.program import Program, fingerprint
from kernel_cache.compiler.scratch import Scratch, in_project
from kernel_cache.errors import CompileError, printable
from kernel_cache.pack.enums import Processor
from kernel_cache.pack.pack import KernelPack
from kernel_cache.pack.signature import parse_signature
from kernel_cache.source.kernel import Kernel
from kernel_cache.source.languages import BY_SUFFIX, language_of


class Toolchain(Invocation):
    """An invocation that compiles one Kernel."""

    # Every key holds it, so changing it empties every cache.
    name_in_keys: str

    def __init__(self, kernel: Kernel, host: Host, program: Program) -> None:
        super().__init__(kernel.name, kernel.root, host, program)
        self.kernel = kernel
        self.named_variables = kernel.env

    def words(self) -> list[str]:
        return [*self.program.command[1:], *self.kernel.flags]

    def sources(self) -> list[str]:
        return list(self.kernel.sources)

    def paths(self) -> list[str]:
        kernel = self.kernel
        values = [os.environ.get(name, "") for name in kernel.env]
        return [kernel.source, *kernel.more_sources, *kernel.include_dirs, *kernel.inputs, *values]

    def given_texts(self) -> Iterator[tuple[str, str]]:
        yield from super().given_texts()
        yield from ((f"the flag {define}", define) for define in self.defines())
        yield "its body", self.kernel.text or ""
        yield from ((f"the variable {name}", value) for name, value in self._declared_variables(self.movable).items())

    def fields(self, movable: MovableFolders) -> dict[str, Any]:
        kernel = self.kernel
        names = movable.for_key(kernel.sources)
        digests = dict(zip(names, map(self._digest, kernel.sources), strict=True))
        is_overridden = kernel.is_language_stated and set(map(language_of, kernel.sources)) != {kernel.language}
        fields = self.common_fields(movable, self.words()) | {
            "toolchain": self.name_in_keys,
            "source": digests if kernel.text is None else {"body": fingerprint(kernel.text)},
            "source_order": names if kernel.more_sources else None,
            "language": kernel.language if is_overridden else None,
            "defines": dict(kernel.defines),
            "include_dirs": movable.for_key(kernel.include_dirs),
            "inputs": movable.for_key(kernel.inputs),
            "env": {name: fingerprint(value) for name, value in self._declared_variables(movable).items()},
            "arch": kernel.arch,
        }
        return {name: value for name, value in fields.items() if value not in ((), [], {}, None)} | function_fields(
            kernel
        )

    def prepare(self, scratch: Scratch) -> None:
        for path in self.kernel.inputs:
            if not os.path.isfile(os.path.join(self.root, path)):
                raise scratch.failure(f"its input {path} is not a file")
        if self.kernel.text is not None:
            scratch.write(os.path.basename(self.source(scratch)), os.fsencode(self.kernel.text))

    def named_files(self, scratch: Scratch) -> list[str]:
        # Whether a flag names a file of the project decides how the compiler is given it.
        named = [*map(in_project, (*self.sources(), *self.kernel.inputs)), *anchor(self.given_flags(), self.root)[1]]
        return [scratch.locate(os.path.join(scratch.path, path)) for path in named]

    def reach(self, path: str) -> str:
        """Return a path from the project's root as the compiler must be given it."""
        return os.path.join(".", path) if self.runs_in_root else in_project(path)

    def own_file(self, scratch: Scratch, name: str) -> str:
        """Return the same for a file in the scratch directory."""
        return f"{scratch.path}/{name}" if self.runs_in_root else name

    def source(self, scratch: Scratch) -> str:
        """Return the source as the compiler is given it. The code around a body is in the scratch directory."""
        if self.kernel.text is None:
            return self.reach(self.kernel.source)
        suffix = next(suffix for suffix, name in BY_SUFFIX.items() if name == self.kernel.language)
        return self.own_file(scratch, "generated" + suffix)

    def command(self) -> list[str]:
        """Return the program with the arguments that came with its name."""
        return [self.program.command[0], *self._anchored(self.program.command[1:])]

    def given_flags(self) -> list[str]:
        """Return the kernel's flags. A depfile would be thrown away, so none is asked for."""
        return without_depfile_flags(self.kernel.flags) if self.kernel.flags else []

    def flags(self) -> list[str]:
        """Return the flags as the compiler gets them."""
        return self._anchored(self.given_flags())

    def defines(self) -> list[str]:
        return [f"-D{name}={value}" for name, value in self.kernel.defines]

    def plain_cuda_defines(self) -> list[str]:
        return [define for define in self.defines() if re.fullmatch(r"-D\w{3,}=[\w=.+-]*", define)]

    def cuda_defines(self, scratch: Scratch) -> list[str]:
        """The flags for nvcc or NVRTC. Only plain values go on the command line: nvcc splits an option at commas
        and hands it to a shell, and a name such as `T` must come after CUDA's own templates."""
        plain = self.plain_cuda_defines()
        others = [define[2:].replace("=", " ", 1) for define in self.defines() if define not in plain]
        scratch.write("defines.h", os.fsencode("".join(f"#define {define}\n\n" for define in others)))
        return [*plain, "--pre-include", self.own_file(scratch, "defines.h")] if others else plain

    def include_flags(self) -> list[str]:
        return [f"-I{self.reach(folder)}" for folder in self.kernel.include_dirs]

    def output(self, pack: KernelPack, warnings: str) -> Output:
        return Output(pack, warnings, [pack.binary, *pack.files.values()])

    def pack(
        self,
        binary: bytes,
        suffix: str,
        symbol: str,
        needs: Mapping[str, Any],
        files: Mapping[str, bytes] | None = None,
    ) -> KernelPack:
        processor = Processor.OPENCL if self.kernel.language == "opencl" else None  # each driver has its own format
        metadata = {"kernelName": symbol, **self.clearing()}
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
        return pack.sealed(
            self.name,
            needs={name: value for name, value in needs.items() if value} or None,
            global_size=list(self.kernel.global_size) or None,
            local_size=list(self.kernel.local_size) or None,
            shared_memory=self.kernel.shared_memory or None,
            operator=self.kernel.describe_operator() or None,
        )

    def _digest(self, source: str) -> str:
        path = os.path.join(self.root, source)
        if (digest := self.host.hashes.digest(path)) is None:
            cause = "is not a file that can be read" if os.path.exists(path) else "does not exist"
            raise CompileError(printable(f"{self.name}: its source {path} {cause}"))
        return digest

    def _anchored(self, flags: Sequence[str]) -> list[str]:
        return list(flags) if self.runs_in_root or not flags else anchor(flags, self.root)[0]

    def _declared_variables(self, movable: MovableFolders) -> dict[str, str]:
        return {name: variables.for_key(os.environ[name], movable) for name in self.kernel.env if name in os.environ}


def function_fields(kernel: Kernel) -> dict[str, Any]:
    """Return the fields of a key that describe one function, and not how its source is compiled."""
    call = (kernel.entry, kernel.args, kernel.global_size, kernel.local_size, kernel.shared_memory, kernel.clear)
    values = (*call, kernel.describe_operator())
    return {name: value for name, value in zip(FUNCTION_FIELDS, values, strict=True) if value}


def wants_line_tables(flags: Sequence[str]) -> bool:
    """Whether CUDA's output will name its source by a whole path, which a profiler must be able to open."""
    return any(re.fullmatch(r"--?(lineinfo|generate-line-info|G|device-debug)", flag) for flag in flags)
