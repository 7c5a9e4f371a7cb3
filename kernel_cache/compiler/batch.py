"""Building a manifest's kernels in one process: hits one after another, then the misses in parallel."""

import os
import threading
from collections.abc import Callable, Generator, Hashable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from kernel_cache.compiler.build import Build, Builder, base_key
from kernel_cache.compiler.invocation import Invocation
from kernel_cache.compiler.toolchains import toolchain_for
from kernel_cache.errors import ArgumentError, CompileError, KernelCacheError
from kernel_cache.interrupts import cancel_with
from kernel_cache.pack.enums import Processor
from kernel_cache.pack.names import check_stem
from kernel_cache.source.kernel import Kernel
from kernel_cache.source.options import IDENTIFIER
from kernel_cache.store.cache import KernelCache
from kernel_cache.store.key import KernelKey

# Wraps the compiles, given how many there are, to show progress.
Progress = Callable[[Iterable["Outcome"], int], Iterable["Outcome"]]


@dataclass(slots=True)
class Outcome:
    """What became of one kernel, or with `kernel` None, of the link."""

    name: str
    kernel: Kernel | None
    is_linked: bool = False
    invocation: Invocation | None = field(default=None, repr=False)
    base: KernelKey | None = None
    build: Build | None = None
    error: str | None = None

    @property
    def status(self) -> str:
        if self.error is not None:
            return "failed"
        return "missing" if self.build is None else "built" if self.build.compiled else "cached"


class Options(NamedTuple):
    """How a batch is built, as the flags of `kcache build` say."""

    link: str | None = None
    force: bool = False
    check: bool = False  # only look: compile nothing, and count nothing
    jobs: int | None = None
    device: str | None = None  # what to compile for, where a kernel does not say

    def builder(self, cache: KernelCache) -> Builder:
        if self.device is None:
            return Builder(cache)
        from kernel_cache.loader.devices.registry import get_device  # noqa: PLC0415 (most builds need no device)

        return Builder(cache, get_device(self.device))


def build_batch(
    kernels: Sequence[Kernel], cache: KernelCache, options: Options, progress: Progress | None = None
) -> list[Outcome]:
    """One outcome per kernel, in order, then the link's. One failure does not stop the others."""
    with options.builder(cache) as builder:
        if options.link is not None:
            _check_linkable(options.link, [builder.host.prepared(kernel) for kernel in kernels])
        outcomes = look_up(builder, kernels, options, options.link is not None)
        if not options.check:
            missing = [outcome for outcome in outcomes if outcome.status == "missing"]
            with closing(_compile_all(builder, missing, options)) as compiled:
                for _ in progress(compiled, len(missing)) if progress else compiled:
                    pass
        if options.link is not None:
            outcomes.append(_link(builder, options.link, outcomes, options))
    return outcomes


def look_up(builder: Builder, kernels: Sequence[Kernel], options: Options, as_objects: bool) -> list[Outcome]:
    outcomes = []
    for kernel in map(builder.host.prepared, kernels):
        outcomes.append(outcome := Outcome(kernel.name, kernel, as_objects and kernel.processor is Processor.CPU))
        _plan(builder, outcome, partial(_invocation, builder, kernel, outcome.is_linked), options)
    return outcomes


def _invocation(builder: Builder, kernel: Kernel, as_object: bool) -> Invocation:
    if not as_object:
        return toolchain_for(kernel, builder.host)
    from kernel_cache.compiler.toolchains.cc import CcToolchain  # noqa: PLC0415 (a build imports only its toolchains)

    return CcToolchain(kernel, builder.host, as_object=True)


def _plan(builder: Builder, outcome: Outcome, make_job: Callable[[], Invocation], options: Options) -> None:
    try:
        outcome.invocation = invocation = make_job()
        outcome.base = base_key(invocation)
        if not options.force:  # a build asks the remote later, and in parallel
            outcome.build = builder.find(invocation, outcome.base, only_look=options.check)
    except KernelCacheError as error:
        outcome.error = str(error)


def _compile(builder: Builder, companions: list[Outcome], options: Options) -> list[Outcome]:
    """Build kernels that share a source and options, one after another, so that the first compiles for them all."""
    error_in_source = None
    for outcome in companions:
        assert outcome.invocation is not None and outcome.base is not None
        try:
            if error_in_source is not None:
                raise error_in_source
            outcome.build = builder.get_or_compile(outcome.invocation, outcome.base, force=options.force)
        except KernelCacheError as error:
            outcome.error = str(error)
            error_in_source = error if type(error) is CompileError else None
    return companions


def _compile_all(builder: Builder, missing: list[Outcome], options: Options) -> Generator[Outcome, None, None]:
    if not missing:
        return
    from concurrent.futures import as_completed  # noqa: PLC0415 (a warm build needs none)

    from kernel_cache.threads import Threads  # noqa: PLC0415

    groups: dict[Hashable, list[Outcome]] = {}
    for outcome in missing:
        groups.setdefault(outcome.kernel and outcome.kernel.compile_settings(), []).append(outcome)
    cancelled, jobs = threading.Event(), options.jobs or len(os.sched_getaffinity(0))
    workers = Threads(jobs, initializer=cancel_with, initargs=(cancelled,))
    try:
        for future in as_completed([workers.submit(_compile, builder, group, options) for group in groups.values()]):
            yield from future.result()
    finally:
        cancelled.set()
        workers.shutdown(cancel_futures=True)


def _link(builder: Builder, name: str, outcomes: list[Outcome], options: Options) -> Outcome:
    from kernel_cache.compiler.toolchains.linker import LinkInvocation  # noqa: PLC0415 (most builds link nothing)

    outcome = Outcome(name, None)
    linked = [each for each in outcomes if each.is_linked]
    parts = [(each.kernel, each.build.pack) for each in linked if each.kernel and each.build]
    if len(parts) == len(linked):
        _plan(builder, outcome, lambda: LinkInvocation(name, parts, builder.host), options)
        if outcome.status == "missing" and not options.check:
            _compile(builder, [outcome], options)
    elif any(each.error for each in linked):
        outcome.error = f"{name}: is not linked, because a kernel of it failed"
    return outcome


def _check_linkable(name: str, kernels: Sequence[Kernel]) -> None:
    check_stem(name)
    if not any(kernel.processor is Processor.CPU for kernel in kernels):
        raise ArgumentError(f"there is no C or C++ kernel to link into {name}")
    for kernel in kernels:
        if kernel.processor is Processor.CPU and not IDENTIFIER.fullmatch(kernel.name):
            raise ArgumentError(f"{kernel.name}: a linked kernel is exported under its name, so that must be a C name")
        if kernel.processor is not Processor.CPU and kernel.name == name:
            raise ArgumentError(f"{name}: is already the name of a kernel that is not linked")
