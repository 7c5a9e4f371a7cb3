"""Getting an invocation's result from the cache without starting a process, or else from its compiler.

What a compiler reads is known only afterwards, so there are two keys:
  1. the base key, of the source, flags, compiler and target, names a dependency record;
  2. each result in the record says what one build depended on; one that still holds gives the entry's key.
"""

from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple

from kernel_cache.closing import Closing
from kernel_cache.compiler import sharing
from kernel_cache.compiler.changes import change_of_invocation, changes_since
from kernel_cache.compiler.dependencies import check
from kernel_cache.compiler.dependencies.reads import InputChangedError
from kernel_cache.compiler.hashes import FileHashes
from kernel_cache.compiler.host import Host
from kernel_cache.compiler.invocation import RECIPE, Invocation, Output
from kernel_cache.compiler.recording import plan
from kernel_cache.compiler.scratch import open_scratch
from kernel_cache.errors import UncacheableError
from kernel_cache.hardware.cpu import host_target
from kernel_cache.pack.pack import KernelPack
from kernel_cache.store.cache import KernelCache
from kernel_cache.store.formats.deps import Groups
from kernel_cache.store.key import KernelKey
from kernel_cache.store.local.directory import Directory
from kernel_cache.store.outcomes import Hit
from kernel_cache.store.source_builds import SourceQuery

if TYPE_CHECKING:
    from kernel_cache.loader.context import DeviceContext
    from kernel_cache.source.kernel import Kernel
    from kernel_cache.store.explain import Explainer, Explanation

WARNINGS_LABEL = "warnings.txt"
_MESSAGE_LABELS = (WARNINGS_LABEL, "stdout", "stderr")
_MAX_WARNING_BYTES = 1 << 16


class Build(NamedTuple):
    """A pack, and how it was got. `uncached` says why it is built every time, if it is."""

    pack: KernelPack
    compiled: bool
    groups: Groups
    uncached: str | None = None
    donor: KernelPack | None = None  # the kernel whose binary it took
    count_hit: Callable[[], object] = object  # for one that `find_uncounted` gave

    @property
    def warnings(self) -> str:
        return self.pack.files.get(WARNINGS_LABEL, b"").decode(errors="replace")


class Builder(Closing):
    """One batch of builds. It looks at each file once, so a later batch needs a new Builder."""

    def __init__(self, cache: KernelCache, device: "DeviceContext | None" = None) -> None:
        self.tiers = tiers = cache.tiers
        directory = Directory.of(tiers.settings, tiers.clock) if tiers.is_writable else None
        self.host = Host(FileHashes(directory, tiers.clock), device)
        self._donors: dict[str, Build] = {}  # by their settings

    def close(self) -> None:
        self.host.hashes.save()

    def find(self, invocation: Invocation, base: KernelKey, *, only_look: bool = False) -> Build | None:
        """Return this host's build. With `only_look`, the remote's will do too, and a hit leaves no trace."""
        query = self._query(invocation, base)
        pack = self.tiers.peek(query) if only_look else self.tiers.find(query)
        if pack is None:
            return None
        return Build(pack, False, query.groups)

    def find_uncounted(self, invocation: Invocation, base: KernelKey) -> Build | None:
        """Return this host's build, and leave it to the caller to count the hit."""
        query = self._query(invocation, base)
        found = query.find_local(self.tiers.lookup)
        if not isinstance(found, Hit):
            return None
        return Build(found.pack, False, query.groups, count_hit=partial(self.tiers.count_hit, query, found))

    def get_or_compile(self, invocation: Invocation, base: KernelKey, *, force: bool = False) -> Build:
        """Compile, unless another process or host has done so. With `force`, replace what is cached."""
        query = self._query(invocation, base)
        with self.tiers.reserve(query, replace=force) as reservation:
            if reservation.pack:
                return Build(reservation.pack, False, query.groups)
            if shared := self._share(invocation, base, query, force):
                if shared.uncached or shared.donor is None:
                    return shared
                return shared._replace(pack=reservation.store_shared(shared.pack, shared.donor))
            try:
                build = self._compile(invocation, base, query, invocation.may_run_again)
            except UncacheableError:  # from an invocation whose compiler has written its outputs where they belong
                reservation.skip()
                raise
            if build.uncached:
                reservation.skip()
            else:
                build = Build(reservation.store(build.pack), True, build.groups)
                sharing.remember_donor(invocation, base)
        if settings := sharing.settings_of(invocation, base):
            self._donors[settings] = build
        return build

    def _share(self, invocation: Invocation, base: KernelKey, query: SourceQuery, force: bool) -> Build | None:
        """Return the pack, made of a donor's binary. With `force`, only one that was just compiled will do."""
        if (settings := sharing.settings_of(invocation, base)) is None:
            return None
        recent = [self._donors[settings]] if settings in self._donors else []
        cached = () if force else (self.find_uncounted(invocation, key) for key in sharing.donor_keys(invocation, base))
        tried = set()
        for donor in filter(None, chain(recent, cached)):
            if donor.pack.sha256 in tried or self.tiers.lookup.is_binary_refused(donor.pack.sha256):
                continue
            tried.add(donor.pack.sha256)
            with open_scratch(invocation.name, invocation.root) as scratch:
                pack = invocation.adopt(scratch, donor.pack)
            if pack is not None:
                pack = _with_warnings(pack, donor.warnings).sealed(compiler=donor.pack.member.get("compiler"))
                query.set_built(base, _entry_key(base, pack, donor.groups), donor.groups)
                self._donors[settings] = donor
                return donor._replace(pack=pack, compiled=True, donor=donor.pack)
        return None

    def _query(self, invocation: Invocation, base: KernelKey) -> SourceQuery:
        def holds(groups: Groups) -> bool:
            if self.tiers.lookup.trust:  # then a group's id is not believed, since a forger could give two groups one
                return next(changes_since(invocation, groups), None) is None
            has_same_files = all(check.holds(invocation.host, invocation.movable, *each) for each in groups.items())
            return has_same_files and change_of_invocation(invocation, groups) is None

        def explain(explainer: "Explainer") -> "Explanation":
            from kernel_cache.compiler.miss_reasons import explain_miss  # noqa: PLC0415 (only a refusal is explained)

            return explain_miss(explainer, invocation, base, base.label)

        return SourceQuery(base, holds, partial(_entry_key, base), explain)

    def _compile(self, invocation: Invocation, base: KernelKey, query: SourceQuery, may_retry: bool) -> Build:
        from kernel_cache.compiler.recording.collect import record_of  # noqa: PLC0415 (a warm build needs none of it)

        with open_scratch(invocation.name, invocation.root, runs_in_root=invocation.runs_in_root) as scratch:
            invocation.prepare(scratch)
            version = invocation.version(scratch)
            started_ns = self.host.hashes.start_of_compile()
            output = invocation.compile(scratch)
            pack = _with_warnings(output.pack, scratch.tidy(output.warnings))
            try:
                groups = record_of(invocation, scratch, output, started_ns)
                pack = _storable(invocation, output, scratch.tidy(output.warnings), groups)
                if base_key(invocation) != base:
                    raise InputChangedError("its source changed while it was compiled")
            except UncacheableError as reason:
                if not (isinstance(reason, InputChangedError) and may_retry):
                    return Build(pack, True, {}, uncached=str(reason))
                # Everything is hashed beforehand now, so only a file that keeps changing fails again.
                self.host.hashes.begin_again()
                return self._compile(invocation, base_key(invocation), query, may_retry=False)
        plan.remember_plan(invocation, groups)
        pack = pack.sealed(compiler=version)
        query.set_built(base, _entry_key(base, pack, groups), groups)
        query.compile_seconds = output.seconds
        return Build(pack, True, groups)


def base_key(invocation: Invocation) -> KernelKey:
    return KernelKey(invocation.name, invocation.fields(invocation.movable), runtime=invocation.runtime)


def build_kernel(kernel: "Kernel", cache: KernelCache, device: "DeviceContext | None" = None) -> Build:
    from kernel_cache.compiler.toolchains import toolchain_for  # noqa: PLC0415 (kcache-cc needs no toolchain)

    with Builder(cache, device) as builder:
        invocation = toolchain_for(kernel, builder.host)
        return builder.get_or_compile(invocation, base_key(invocation))


def link_object(pack: KernelPack, cache: KernelCache) -> Build:
    """Return the library made of an object file. The linker is not in the key: any gives the object's own code."""
    from kernel_cache.compiler.toolchains.cc import LIBRARY_FLAGS, find_compiler  # noqa: PLC0415 (as for a toolchain)

    key = KernelKey("linked", {"recipe": RECIPE, "object": pack.sha256, "target": host_target()})
    with cache.reserve(key) as reservation:
        if reservation.pack:
            return Build(reservation.pack, False, {})
        command = find_compiler(Host(FileHashes(None)), "c", None).command
        with open_scratch(pack.name, None) as scratch:
            scratch.write("kernel.o", pack.binary)
            # An object with no note about its stack would make it executable, which newer loaders refuse.
            scratch.run([*command, *LIBRARY_FLAGS, "-Wl,-z,noexecstack", "kernel.o", "-lm", "-o", "out"])
            linked = KernelPack.create("linked", scratch.read("out"), ".so", {"kernelName": pack.json_info.kernel_name})
        return Build(reservation.store(linked), True, {})


def _entry_key(base: KernelKey, pack: KernelPack, groups: Groups) -> KernelKey:
    from kernel_cache.compiler.recording.secrets import KeyWithoutSecrets  # noqa: PLC0415 (a warm build makes none)

    fields = {**base.fields, "version": pack.member.get("compiler"), **check.key_fields(groups.values())}
    return KeyWithoutSecrets(base.label, fields, runtime=base.runtime)


def _storable(invocation: Invocation, output: Output, warnings: str, groups: Groups) -> KernelPack:
    """Return the pack with its warnings, and with no secret. They are masked whole, as a cut could split a value."""
    from kernel_cache.compiler.recording.secrets import without_secrets  # noqa: PLC0415 (a warm build stores nothing)

    pack = output.pack
    if warnings:
        pack = pack.with_files({**pack.files, WARNINGS_LABEL: warnings.encode(errors="replace")})
    messages = [label for label in _MESSAGE_LABELS if label in pack.files and pack.files[label] not in output.binaries]
    pack = without_secrets(invocation, pack, messages, groups)
    return _with_warnings(pack, pack.files[WARNINGS_LABEL].decode(errors="replace")) if warnings else pack


def _with_warnings(pack: KernelPack, warnings: str) -> KernelPack:
    text = warnings.encode(errors="replace")[:_MAX_WARNING_BYTES]
    return pack.with_files({**pack.files, WARNINGS_LABEL: text}) if text else pack
