"""Making the dependency record of a build that has just finished.

It has four groups: the project's files, the project's empty places, all that is outside the project, and what is
known of the invocation. Kernels mostly share the last three.
"""

import os

from xxhash import xxh3_128_hexdigest

from kernel_cache.compiler.dependencies import facts, loader_cache, variables
from kernel_cache.compiler.dependencies.facts import Fact, Surveyor
from kernel_cache.compiler.dependencies.movable_folders import folder_and_above, is_outside_project, is_system
from kernel_cache.compiler.dependencies.reads import InputChangedError, Reads
from kernel_cache.compiler.invocation import Invocation, Output
from kernel_cache.compiler.recording.contents import Contents
from kernel_cache.compiler.recording.expansions import places_expanded
from kernel_cache.compiler.recording.observed import observed_reads
from kernel_cache.compiler.recording.plan import learn_plan
from kernel_cache.compiler.recording.swaps import refuse_swaps
from kernel_cache.compiler.scratch import Scratch
from kernel_cache.errors import UncacheableError, describe
from kernel_cache.pack.canonical import encode
from kernel_cache.store.formats.deps import Group, Groups


def record_of(invocation: Invocation, scratch: Scratch, output: Output, started_ns: int) -> Groups:
    """Return the groups by id, or raise UncacheableError. `started_ns` is when the compiler started."""
    try:
        return _Collector(invocation, scratch, output.reads or reads_of(invocation, scratch), started_ns).groups(output)
    except OSError as error:
        raise UncacheableError(describe(error, "one of its inputs")) from error


def reads_of(invocation: Invocation, scratch: Scratch) -> Reads:
    """Return what an invocation read: as it was watched, or else as its compiler lists it."""
    if scratch.refusal is None:
        return observed_reads(scratch, invocation.program.command[0], invocation.output_path)
    try:
        if reason := invocation.why_doubtful():
            raise UncacheableError(reason)
        return invocation.list_reads(scratch)
    except UncacheableError as reason:
        raise type(reason)(f"{reason}, and it cannot be watched here ({scratch.refusal})") from None


class _Collector:
    """Names and measures what one invocation read."""

    def __init__(self, invocation: Invocation, scratch: Scratch, reads: Reads, started_ns: int) -> None:
        self._invocation, self._scratch, self._reads, self._started_ns = invocation, scratch, reads, started_ns
        self._hashes = invocation.host.hashes
        self.movable = invocation.movable_after(reads)
        self._folders: dict[str, bool] = {}  # whether each is there
        self._surveyor = Surveyor(invocation.host, self.movable)
        self._own_files, self._own_places, self._others, self._of_job = (_empty_group() for _ in range(4))

    def groups(self, output: Output) -> Groups:
        invocation, reads = self._invocation, self._reads
        optional = [
            path
            for path in [*reads.optional, *invocation.named_files(self._scratch)]
            if not self._scratch.contains(path)
        ]
        files = list(dict.fromkeys([*reads.files, *filter(os.path.isfile, optional)]))
        files = [path for path in files if os.path.normpath(path) not in invocation.keyed_files]
        absent = [*reads.absent, *(path for path in optional if not os.path.exists(path))]
        self._add_files(files)
        self._add_absent(absent)
        self._add_path_facts([*files, *absent, *reads.written])
        for program in sorted(set(reads.programs)):
            if path := invocation.host.which(program):
                self._others["programs"][program] = self._hashes.digest(path, remember=True)
                self._add_fact(facts.HOME, program)
        for library in sorted(set(reads.libraries)):
            self._add_fact(facts.LIBRARY, self.movable.names_of(library)[0] if "/" in library else library)
            # The loader passes over its index only for a library that it has found by a search path.
            if "/" in library and (is_system(library) or library in self._indexed_paths()):
                self._add_fact(facts.INDEXED, os.path.basename(library))
        for name in sorted(reads.probed_programs):
            # A compiler takes nothing from a program that it finds and does not run. A script may.
            if invocation.may_read_any_variable or not invocation.host.which(name):
                self._add_fact(facts.FOUND, name)
        refuse_swaps(self._scratch, files, reads, self._started_ns)
        self._refuse_another_program()
        self._add_what_is_not_watched(files, output)
        return self._by_id()

    def _by_id(self) -> Groups:
        groups = (self._own_files, self._own_places, self._others, self._of_job)
        return {xxh3_128_hexdigest(encode(group)): group for group in groups}

    def _indexed_paths(self) -> set[str]:
        host = self._invocation.host
        index = host.once("loader cache", loader_cache.read_index)
        return host.once("indexed paths", lambda: {path for paths in index.values() for path in paths})

    def _add_files(self, paths: list[str]) -> None:
        changed = []
        names = {name for path in paths for name in self.movable.names_of(path)}
        for name in sorted(names):
            is_outside = is_outside_project(name)
            digest = self._hashes.unchanged_since(self.movable.path_of(name), self._started_ns, remember=is_outside)
            if digest is None:
                changed.append(name)
            else:
                (self._others if is_outside else self._own_files)["files"][name] = digest
        if changed:
            raise InputChangedError(f"{self.movable.shown(changed[0])} changed while it was compiled")

    def _refuse_another_program(self) -> None:
        program = self._invocation.program
        path = program.command[0]
        if program.digest and self._hashes.unchanged_since(path, self._started_ns, remember=True) != program.digest:
            raise UncacheableError(f"{path} changed while it ran")

    def _add_absent(self, paths: list[str]) -> None:
        # Remembered, since each CUDA kernel has the same thousand. A stale answer can only cause a miss.
        known: dict[str, list[str]] = self._invocation.host.once(("absent", self.movable.identity), dict)
        for path in paths:
            if path not in known:
                known[path] = list(map(self._first_missing, self.movable.names_of(path)))
        for name in sorted({name for path in paths for name in known[path]}):
            folder, leaf = os.path.split(name)
            group = self._others if is_outside_project(name) else self._own_places
            group["absent"].setdefault(folder, []).append(leaf)

    def _first_missing(self, name: str) -> str:
        """One missing folder stands for every file that was looked for in it."""
        if os.access(self.movable.path_of(name), os.F_OK):
            raise InputChangedError(f"{self.movable.shown(name)} appeared while it was compiled")
        while "/" in name[1:] and not self._has_folder(folder := name.rpartition("/")[0]):
            name = folder
        return name

    def _has_folder(self, name: str) -> bool:
        if name not in self._folders:
            self._folders[name] = os.access(self.movable.path_of(name), os.F_OK)
        return self._folders[name]

    def _add_path_facts(self, used: list[str]) -> None:
        folders = {os.path.normpath(path).rpartition("/")[0] for path in used}
        used_folders = {above for folder in folders for above in folder_and_above(folder)}
        for kind, path in sorted(set(self._reads.path_facts)):
            # That a folder exists says nothing more once the files that were looked for in it are recorded.
            if kind == facts.FOLDER and os.path.normpath(path).rstrip("/") in used_folders:
                continue
            if kind in (facts.FOLDER, facts.LINK) and self.movable.leads_to_a_place(path):
                continue
            for name in self.movable.names_of(path):
                self._add_fact(kind, name, self._others if is_outside_project(name) else self._own_places)

    def _add_what_is_not_watched(self, files: list[str], output: Output) -> None:
        invocation = self._invocation
        contents = Contents(invocation, self.movable, files, output.binaries, self._scratch.traces)
        contents.refuse_what_no_key_can_hold()
        plan = learn_plan(invocation, self._scratch)
        is_watched = [Fact(facts.WATCHED, "-", "-")] if self._scratch.refusal is None else []
        self._of_job["programs"] |= dict.fromkeys(map(str, [*is_watched, *plan]))
        keyed = set(invocation.lesser_variables)
        if invocation.may_read_any_variable and not plan:
            from kernel_cache.compiler.recording.mentions import mentioned_now  # noqa: PLC0415 (few builds need it)

            for path, script in contents.scripts():
                keyed |= variables.mentioned_in(path, script)
                if b"=native" in script:
                    self._add_fact(facts.CPU, "-")
            if any(event.path == "/proc/cpuinfo" for trace in self._scratch.traces for event in trace.events):
                self._add_fact(facts.CPU, "-")
            keyed |= mentioned_now(invocation, self._by_id())
            self._of_job["programs"][str(Fact(facts.SEARCHED, "-", "-"))] = None
        for name in sorted(keyed):
            self._add_fact(facts.VARIABLE, name)
        values = (variables.values_of(list(keyed)) | invocation.environment).values()
        pinned = contents.places_spelt(values) | output.pinned
        pinned |= places_expanded(invocation, self._scratch, self.movable, files, pinned)
        for place in sorted(pinned):
            self._add_fact(facts.PIN, place, self._of_job)
        if facts.has_numbered_files([self._others]):
            self._of_job["programs"][str(Fact(facts.EXPANDED, "-", "-"))] = None
        for subject in output.circumstances:
            fact = Fact(facts.CIRCUMSTANCE, facts.short_hash(invocation.circumstance(subject)), subject)
            self._of_job["programs"][str(fact)] = None

    def _add_fact(self, kind: str, subject: str, group: Group | None = None) -> None:
        (group or self._others)["programs"][str(self._surveyor.measure(kind, subject))] = None


def _empty_group() -> Group:
    return {"files": {}, "programs": {}, "absent": {}}
