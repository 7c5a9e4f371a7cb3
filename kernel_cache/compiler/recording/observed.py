"""From a watcher's events to what shaped the build."""

import os
import re
import stat
from collections.abc import Iterable, Iterator
from functools import cache

from kernel_cache.compiler.dependencies import facts
from kernel_cache.compiler.dependencies.movable_folders import is_system
from kernel_cache.compiler.dependencies.reads import InputChangedError, Reads
from kernel_cache.compiler.scratch import Scratch
from kernel_cache.compiler.watch import events
from kernel_cache.compiler.watch.trace import Event
from kernel_cache.errors import UncacheableError
from kernel_cache.pack.files import read_start

# What differs between two hosts of one image and does not shape an output. A library that `ld.so.cache` leads to is
# read by its own path, and Python looks at a module's source even when it loads the bytecode.
_NOISE = re.compile(
    r"/(proc|sys|dev(?!/shm/)|(var/)?run/(nscd|systemd))(/.*)?"
    r"|/etc/(ld\.so\.c.*|passwd|group|nsswitch\.conf|localtime|locale\.alias)"
    r"|.*/locale(-langpack)?/([^/]+/LC_[A-Z]+(/.*)?|locale-archive|locale\.alias)|.*/gconv/gconv-modules.*"
    r"|(/usr)?/(share|lib)/(zoneinfo|terminfo)(/.*)?"
    r"|.*/__pycache__(/.*)?"
    r"|.*/(libcuda|libnvidia-[\w-]+)\.so\.[\d.]+|.*/\.nv(/.*)?|/(etc|usr/share)/nvidia(/.*)?"  # the GPU's driver
)
_DESCRIPTOR = re.compile(r"/dev/(stdin|fd/\d+)|/proc/\w+/fd/\d+")
_HARMLESS_SOCKET = re.compile(r"/dev/log|/(var/)?run/(nscd|systemd)/.*|.*(nvidia-|cuda-uvm).*")
_LIBRARY = re.compile(r"lib[^/]*\.so(\.\d+)*")
# Below each folder on its path, the loader tries some that depend on the processor.
_LOADER_PROBE = re.compile(
    r"(/(glibc-hwcaps/[\w-]+|tls|haswell|xeon_phi|avx512_1|x86_64|aarch64|atomics))*(/lib[^/]*\.so(\.\d+)+)?"
)
_CHANGES = (events.WRITE, events.APPEND, events.REMOVE)
# A folder that is opened like a file can be listed through its descriptor.
_FACTS = {events.LIST: facts.LISTING, events.READ: facts.LISTING, events.IMPORT: facts.MODULES}


def observed_reads(scratch: Scratch, program: str, output: str | None = None) -> Reads:
    """Return what the scratch directory's watched commands read, or raise UncacheableError.

    The `program` is in the key already. A compiler may open its old `output`, but only to delete it.
    """
    seen = list(_on_files(scratch, (event for trace in scratch.traces for event in trace.events)))
    reads = Reads()
    inputs = _without_own_files(scratch, seen, reads, output)
    inputs += _interpreters(inputs)
    inputs = _without_searches_of_path([event for event in inputs if event.path != program], reads)
    loader_folders = [os.path.normpath(each) for each in os.environ.get("LD_LIBRARY_PATH", "").split(":") if each]
    for event in inputs:
        name = event.path.rpartition("/")[2]
        is_library = event.action == events.READ and event.mode and _LIBRARY.fullmatch(name)
        flat = os.path.normpath(event.path) if loader_folders else ""
        is_probe = any(flat.startswith(each) and _LOADER_PROBE.fullmatch(flat, len(each)) for each in loader_folders)
        if is_probe and not (event.mode and (is_system(flat) or events.FROM_FOLDER in event.path)):
            if is_library:
                reads.libraries.append(name)
            continue
        if is_library:
            reads.libraries.append(event.path)
        _add(reads, event)
    return reads


def _on_files(scratch: Scratch, seen: Iterable[Event]) -> Iterator[Event]:
    """Yield the events that concern files outside the scratch directory, and refuse what hides a part of the work."""
    for action, spelt, mode in seen:
        if action == events.DOUBT:
            raise UncacheableError(spelt)
        if action == events.CONNECT:
            if (mode or not spelt.startswith("/")) and not _HARMLESS_SOCKET.fullmatch(spelt):
                raise UncacheableError("it talks to a server, whose work cannot be watched")
        elif action == events.ALIAS:
            scratch.note_link(*spelt.split("\0"))
        elif action not in (events.VARIABLE, events.DESCRIPTOR):
            path = scratch.locate(spelt)
            if scratch.contains(path):
                continue
            is_descriptor = path.startswith(("/dev/", "/proc/")) and _DESCRIPTOR.fullmatch(path)
            if action == events.READ and (stat.S_ISFIFO(mode) or is_descriptor):
                raise UncacheableError(f"it reads {scratch.shown(path)}, which is a stream and not a file")
            if action in _CHANGES and is_descriptor and not path.endswith(("/1", "/2")):
                raise UncacheableError(f"it writes {path}, which is a stream and not a file")
            if (events.FROM_FOLDER in path and "__pycache__" not in path) or not _NOISE.fullmatch(path):
                yield Event(action, path, mode)


def _without_own_files(scratch: Scratch, seen: list[Event], reads: Reads, output: str | None) -> list[Event]:
    """Return the events on what the build did not make itself, and put what it made in `reads.written`."""
    names = {os.path.basename(event.path.rstrip("/")) for event in seen if event.action in _CHANGES}

    @cache
    def identity(path: str) -> str:
        if path.rpartition("/")[2] not in names and not path.endswith("/"):
            return os.path.normpath(path)
        folder, name = os.path.split(os.path.normpath(path) if path.endswith("/") else path)
        return os.path.join(os.path.realpath(folder), name) if name in names else os.path.normpath(path)

    read: set[str] = set()
    own: dict[str, str] = {}
    logs: set[str] = set()
    for action, path, mode in seen:
        file = identity(path)
        if action in (events.READ, events.RUN) and stat.S_ISREG(mode) and file not in own:
            read.add(file)
        elif action in _CHANGES and not stat.S_ISDIR(mode):
            if file in read and not (output and file == identity(output)):
                raise InputChangedError(f"{scratch.shown(path)} changed while it was compiled")
            if action == events.APPEND:
                logs.add(file)
            else:
                own.setdefault(file, path)
    reads.written = [path for file, path in own.items() if os.path.lexists(file)]
    reads.appended = sorted(logs - own.keys())
    made = {*own, *(logs - read)}
    made_folders = tuple(file + "/" for file in own)
    kept = (event for event in seen if event.action not in _CHANGES)
    return [event for event in kept if (file := identity(event.path)) not in made and not file.startswith(made_folders)]


def _interpreters(inputs: list[Event]) -> list[Event]:
    """Linux itself opens the program that a script's first line names."""
    scripts = (event.path for event in inputs if event.action == events.RUN and os.path.isfile(event.path))
    lines = (re.match(rb"#! *(/\S+)", read_start(path, 256)) for path in scripts)
    return [Event(events.READ, os.fsdecode(line[1]), stat.S_IFREG) for line in lines if line]


def _without_searches_of_path(inputs: list[Event], reads: Reads) -> list[Event]:
    """A name that was tried in each folder of PATH, up to one that has it, is recorded as a name and not as paths."""
    folders = list(dict.fromkeys(os.path.normpath(folder) for folder in os.get_exec_path() if folder.startswith("/")))
    tried: dict[str, dict[str, int]] = {}
    for event in inputs:
        if event.action not in (events.RUN, events.LOOK):
            continue
        folder, name = os.path.split(os.path.normpath(event.path))
        if folder in folders:
            tried.setdefault(name, {})[folder] = event.mode
    run = {os.path.basename(event.path) for event in inputs if event.action == events.RUN and event.mode}
    probes: set[str] = set()
    for name, modes in tried.items():
        first = next((each for each in folders if each not in modes or modes[each] & stat.S_IXUSR), None)
        if first is not None and first not in modes:
            continue
        if name in run and first is not None:
            reads.programs.append(name)
        else:
            reads.probed_programs.append(name)
        # With no failed try before it, the program may as well have been named by its path.
        is_kept = first is not None and (first == folders[0] or (is_system(first) and name in run))
        probes.update(
            os.path.join(folder, name) for folder in modes if not modes[folder] or (folder == first and not is_kept)
        )
    return [event for event in inputs if os.path.normpath(event.path) not in probes]


def _add(reads: Reads, event: Event) -> None:
    action, path, mode = event
    if not mode:
        reads.absent.append(path)
    elif stat.S_ISLNK(mode):
        reads.path_facts.append((facts.LINK, path))
    elif action == events.FOLLOW:
        return  # a step in resolving a path, which is recorded if it is then used
    elif stat.S_ISDIR(mode):
        reads.path_facts.append((_FACTS.get(action, facts.FOLDER), path))
    elif path.endswith("/pyvenv.cfg"):
        reads.path_facts.append((facts.VENV, path))
    elif stat.S_ISREG(mode):
        reads.files.append(path)
