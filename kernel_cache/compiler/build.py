"""Getting a job's result from the cache without starting a process, or else from its compiler.

What a compiler reads is known only afterwards, so there are two keys:
  1. the base key, of the source, flags, compiler and target, names a dependency record;
  2. each result in the record lists files; one whose files are unchanged gives the entry's key.
"""

import time
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from kernel_cache.compiler.dependencies import InputChangedError, UnkeyableError, key_fields
from kernel_cache.compiler.hashes import FileHashes
from kernel_cache.compiler.host import Host, host_target
from kernel_cache.compiler.scratch import open_scratch
from kernel_cache.compiler.toolchains import toolchain_for
from kernel_cache.compiler.toolchains.base import RECIPE, Job
from kernel_cache.pack.pack import KernelPack
from kernel_cache.source.kernel import Kernel
from kernel_cache.store.cache import KernelCache
from kernel_cache.store.key import KernelKey
from kernel_cache.store.recorded_builds import RecordedBuilds
from kernel_cache.store.records import Group

if TYPE_CHECKING:
    from kernel_cache.runtime.context import DeviceContext

WARNINGS_LABEL = "warnings.txt"
_MAX_WARNING_BYTES = 1 << 16


@dataclass(frozen=True, slots=True)
class Build:
    """A pack, and how it was got. `uncached` says why it is built every time, if it is."""

    pack: KernelPack
    compiled: bool
    groups: dict[str, Group] = field(default_factory=dict)
    uncached: str | None = None

    @property
    def warnings(self) -> str:
        return self.pack.files.get(WARNINGS_LABEL, b"").decode(errors="replace")


class Builder:
    """One batch of builds. It looks at each file once, so a later batch needs a new Builder."""

    def __init__(self, cache: KernelCache, device: "DeviceContext | None" = None) -> None:
        self.cache = cache
        self.recorded = RecordedBuilds(cache)
        self.host = Host(FileHashes(cache._directory if cache._writable else None), device)

    def __enter__(self) -> "Builder":
        return self

    def __exit__(self, *_exception: object) -> None:
        self.host.hashes.save()

    def find(self, job: Job, base: KernelKey, *, counted: bool = True, is_remote: bool = False) -> Build | None:
        """Through the local records, or the remote's. Unless it is `counted`, a hit leaves no trace."""
        recorded = self.recorded
        for result in recorded.remote_results(base) if is_remote else recorded.results(base):
            digest, groups = result
            if not all(job.dependencies.holds(*item, afresh=recorded.is_wary) for item in groups.items()):
                continue
            tier, pack, miss = recorded.entry(base, digest, is_remote=is_remote)
            if pack is None:
                recorded.note_miss(base, miss if counted else None)
            elif not recorded.is_wary or _entry_key(base, pack._member().get("compiler"), groups).digest == digest:
                pack = recorded.take(base, result, (tier, pack, miss), is_remote=is_remote) if counted else pack
                return Build(pack, False, groups)
        return None

    def compile_once(self, job: Job, base: KernelKey, *, force: bool = False) -> Build:
        """Compile, unless another process or host has done so. With `force`, replace what is cached."""
        fetched: list[Build] = []

        def is_here() -> bool:
            return not force and self.find(job, base, counted=False) is not None

        def is_shared() -> bool:
            if not force and not fetched and (found := self.find(job, base, is_remote=True)):
                fetched.append(found)
            return bool(fetched)

        with self.recorded.turn(base, is_here):
            if not force and (build := self.find(job, base)):
                return build
            with nullcontext() if is_shared() else self.recorded.fleet_turn(base, is_shared):
                build = fetched[0] if fetched else self._compile(job, base, force, may_retry=True)
        self.recorded.settle(build.pack)
        return build

    def _compile(self, job: Job, base: KernelKey, force: bool, may_retry: bool) -> Build:
        with open_scratch(job.name, job.root) as scratch:
            job.prepare(scratch)
            version = job.version(scratch)
            started_ns, started = self.host.hashes.start_of_compile(), time.monotonic()
            output = job.compile(scratch)
            seconds = time.monotonic() - started
            pack = _with_warnings(output.pack, scratch.tidy(output.warnings))
        try:
            groups = job.dependencies.collect(output.reads, started_ns)
            if KernelKey(job.name, job.fields()) != base:
                raise InputChangedError("its source changed while it was compiled")
        except UnkeyableError as reason:
            if isinstance(reason, InputChangedError) and may_retry:
                # Everything is hashed beforehand now, so only a file that keeps changing fails again.
                self.host.hashes.begin_again()
                return self._compile(job, KernelKey(job.name, job.fields()), force, may_retry=False)
            self.recorded.count_uncacheable(seconds)
            return Build(pack, True, uncached=str(reason))
        key, pack = _entry_key(base, version, groups), pack._sealed(pack.name, None, compiler=version)
        return Build(self.recorded.store(base, groups, key, pack, seconds, force), True, groups)


def build_kernel(kernel: Kernel, cache: KernelCache, device: "DeviceContext | None" = None) -> Build:
    with Builder(cache, device) as builder:
        job = toolchain_for(kernel, builder.host)
        base = KernelKey(job.name, job.fields())
        return builder.find(job, base) or builder.compile_once(job, base)


def link_object(pack: KernelPack, cache: KernelCache) -> Build:
    """The library made of an object file. The linker is not in the key: any gives the object's own code."""
    compiled = False

    def link() -> KernelPack:
        from kernel_cache.compiler.toolchains.cc import LIBRARY_FLAGS, find_compiler

        nonlocal compiled
        compiled = True
        command = find_compiler(Host(FileHashes(None)), "c", None).command
        with open_scratch(pack.name, None) as scratch:
            scratch.write("kernel.o", pack.binary)
            # An object with no note about its stack would make it executable, which newer loaders refuse.
            scratch.run([*command, *LIBRARY_FLAGS, "-Wl,-z,noexecstack", "kernel.o", "-lm", "-o", "out"])
            return KernelPack.create("linked", scratch.read("out"), ".so", {"kernelName": pack.json_info.kernel_name})

    key = KernelKey("linked", {"recipe": RECIPE, "object": pack.sha256, "target": host_target()})
    return Build(cache.get_or_build(key, link), compiled)


def _entry_key(base: KernelKey, version: object, groups: dict[str, Group]) -> KernelKey:
    return KernelKey(base.label, {**base.fields, "version": version, **key_fields(groups.values())})


def _with_warnings(pack: KernelPack, warnings: str) -> KernelPack:
    text = warnings.encode(errors="replace")[:_MAX_WARNING_BYTES]
    return pack._with_files({**pack.files, WARNINGS_LABEL: text}) if text else pack
