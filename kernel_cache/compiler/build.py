"""Getting a kernel's library from the cache, or from the compiler."""

import os
from collections.abc import Callable
from dataclasses import dataclass

from kernel_cache.compiler.cc import Compiler, UnkeyableError, host_target
from kernel_cache.errors import CompileError, explain_os_error, printable
from kernel_cache.pack import elf
from kernel_cache.pack.pack import KernelPack
from kernel_cache.runtime.cpu import describe_missing_function
from kernel_cache.source.kernel import Kernel
from kernel_cache.store.cache import KernelCache
from kernel_cache.store.key import KernelKey
from kernel_cache.store.report import logger

# Raise it when kcache's own flags change in a way that the key's fields do not show.
_RECIPE = 1


@dataclass(frozen=True, slots=True)
class Build:
    """A pack, the key that it is cached under if any, and whether a compiler had to run for it."""

    pack: KernelPack
    key: KernelKey | None
    compiled: bool


class _InputsChangedError(Exception):
    def __init__(self, pack: KernelPack) -> None:
        self.pack = pack


def build_kernel(kernel: Kernel, cache: KernelCache, *, force: bool = False) -> Build:
    """With `force`, compile even if the kernel is cached, and replace the entry."""
    try:
        return _build_kernel(kernel, cache, force)
    except OSError as error:
        raise CompileError(printable(f"{kernel.name}: {explain_os_error(error, kernel.source)}")) from error


def link_object(pack: KernelPack, cache: KernelCache) -> Build:
    """The library made of an object file. The linker is not in the key: any gives the object's own code."""
    key = KernelKey("linked", {"recipe": _RECIPE, "object": pack.sha256, "target": host_target()})

    def link() -> KernelPack:
        try:
            library = Compiler("c").link(pack.name, pack.binary)
        except OSError as error:
            raise CompileError(printable(f"{pack.name}: {explain_os_error(error, 'linking')}")) from error
        return KernelPack.create("linked", library, ".so", {"kernelName": pack.json_info.kernel_name})

    return _through_cache(cache, key, link)


def _build_kernel(kernel: Kernel, cache: KernelCache, force: bool) -> Build:
    source = os.path.join(kernel.root, kernel.source)
    if not os.path.isfile(source):
        cause = "is not a regular file" if os.path.exists(source) else "does not exist"
        raise CompileError(printable(f"{kernel.name}: its source {source} {cause}"))
    compiler = Compiler(kernel.language, kernel.compiler)
    try:
        key = _key(kernel, compiler)
    except UnkeyableError as reason:
        cache._require_compiling(kernel.name)
        _warn(f"{kernel.name}: is compiled every time, because {reason}")
        return Build(_compile(kernel, compiler), None, True)

    def compile_checked() -> KernelPack:
        pack = _compile(kernel, compiler)
        try:
            if _key(kernel, compiler) == key:
                return pack
        except (UnkeyableError, CompileError):
            pass
        raise _InputsChangedError(pack)

    try:
        if force:
            cache._require_compiling(kernel.name)
            return Build(cache.insert(key, compile_checked(), replace=True), key, True)
        return _through_cache(cache, key, compile_checked)
    except _InputsChangedError as changed:
        _warn(f"{kernel.name}: its inputs changed while it was compiled, so it is not cached")
        return Build(changed.pack, None, True)


def _through_cache(cache: KernelCache, key: KernelKey, build: Callable[[], KernelPack]) -> Build:
    compiled = False

    def build_and_note() -> KernelPack:
        nonlocal compiled
        compiled = True
        return build()

    pack = cache.get_or_build(key, build_and_note)
    return Build(pack, key, compiled)


def _key(kernel: Kernel, compiler: Compiler) -> KernelKey:
    fields = {"recipe": _RECIPE, "entry": kernel.entry, "args": kernel.args, "defines": dict(kernel.defines)}
    return KernelKey(kernel.name, fields | compiler.describe(kernel))


def _compile(kernel: Kernel, compiler: Compiler) -> KernelPack:
    library, warnings = compiler.compile(kernel)
    if warnings:
        logger().warning("%s", printable(warnings, keep="\n\t"))
    try:
        functions = elf.read_contents(library).functions
    except ValueError as error:
        raise CompileError(printable(f"{kernel.name}: the compiler wrote a library, but {error}")) from None
    if functions is not None and kernel.entry not in functions:
        raise CompileError(printable(f"{kernel.name}: {describe_missing_function(kernel.entry, functions)}"))
    return KernelPack.create(kernel.name, library, ".so", {"kernelName": kernel.entry}, args=kernel.args)


def _warn(message: str) -> None:
    logger().warning("kcache: %s", printable(message))
