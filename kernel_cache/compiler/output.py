"""What a batch leaves for a build system: kernels under their plain names, and a depfile."""

import os
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import suppress

from kernel_cache.compiler.batch import Outcome
from kernel_cache.compiler.build import WARNINGS_LABEL
from kernel_cache.compiler.dependencies.facts import LISTING, MODULES, facts_in
from kernel_cache.compiler.depfile import format_depfile
from kernel_cache.errors import DamagedError, KernelCacheError, NotAKernelError, describe
from kernel_cache.pack.files import MAX_BINARY_BYTES, read_file
from kernel_cache.pack.member import Member
from kernel_cache.pack.names import FILES_SUFFIX, REQUEST_LABEL
from kernel_cache.pack.pack import KernelPack, read_pack
from kernel_cache.store.local.directory import Directory, delete_files
from kernel_cache.store.trees.listing import list_folder


def deliverables(outcomes: Sequence[Outcome]) -> Iterator[tuple[Outcome, KernelPack]]:
    """Yield the builds that are written out. A linked library is one, and the objects in it are not."""
    for outcome in outcomes:
        if outcome.build is not None and not outcome.is_linked:
            yield outcome, outcome.build.pack


def write_outputs(outcomes: Sequence[Outcome], folder: str) -> None:
    """Write a plain `kernel_meta` directory, with no limit and no cache tag. A failure goes in its outcome."""
    directory = Directory(os.path.abspath(folder), tagged=False)
    first_with_binary: dict[str, str] = {}
    for outcome, pack in deliverables(outcomes):
        try:
            is_written = _write_entry(directory, outcome.name, pack)
            if (first := first_with_binary.setdefault(pack.sha256, outcome.name)) != outcome.name and is_written:
                directory.link_binary(first, outcome.name, pack)
        except (OSError, KernelCacheError) as error:
            outcome.error = describe(error, directory.root)
    directory.tidy()


def _write_entry(directory: Directory, name: str, pack: KernelPack) -> bool:
    """Return whether the entry had to be written."""
    info = pack.files.get(REQUEST_LABEL)
    if pack.files:
        pack = pack.with_files({k: v for k, v in pack.files.items() if k not in (WARNINGS_LABEL, REQUEST_LABEL)})
    # Without its build time and its place in the cache, the same binary gives the same files.
    dropped = Member(built=None, build_ms=None, key=None, signed_by=None, info_sha256=None, compiler=None)
    dropped["contents"] = None
    portable = pack.sealed(name, **Member(output=True, origin="built") | dropped)
    base = directory.base(name)
    for is_in_the_way in (False, True, True):  # another build may be writing the same folder
        with suppress(FileNotFoundError):
            try:
                present = read_pack(base + ".json")
                if present.raw == portable.raw:
                    return False  # untouched, so that a build system does not take it for new
                if not present.member:
                    raise KernelCacheError(f"{base}.json: is a kernel that kcache did not write, so it is not replaced")
            except DamagedError:
                pass
            is_in_the_way = True
        _refuse_to_overwrite(base, portable, info)
        if is_in_the_way and os.path.lexists(base + ".json"):
            delete_files(base, [base + ".info"])
        if directory.publish(name, portable, info, replace=is_in_the_way) is not None:
            return True
    raise KernelCacheError(f"{base}.json: another build keeps replacing it")


def _refuse_to_overwrite(base: str, pack: KernelPack, info: bytes | None) -> None:
    """Raise an error if writing the entry would replace a file of the user's."""
    # A warm build writes nothing, and needs neither of these.
    from kernel_cache.store.local.entry_files import Author, entry_files  # noqa: PLC0415
    from kernel_cache.store.local.ownership import first_in_the_way, is_safe_to_overwrite  # noqa: PLC0415

    binary = base + pack.suffix
    files = {base + ".json": pack.raw, binary: pack.binary}
    files |= {f"{base}{FILES_SUFFIX}/{label}": data for label, data in pack.files.items()}
    if info is not None:
        files[base + ".info"] = info
    earlier: tuple[str, ...] = ()
    with suppress(FileNotFoundError, NotAKernelError):
        author, paths = entry_files(base)
        # A JSON that is too damaged to name its writer is judged by the binary beside it.
        has_our_binary = os.path.exists(binary) and is_safe_to_overwrite(binary, pack.binary)
        if author is Author.KCACHE or (author is Author.UNKNOWN and has_our_binary):
            earlier = (base + ".json", *paths)
    if path := first_in_the_way(files, earlier):
        raise KernelCacheError(f"{path}: is a file that kcache did not write, so it is not replaced")


def remove_stale(outcomes: Sequence[Outcome], folder: str, spared: Container[str] = ()) -> None:
    """Delete what an earlier build wrote and this one does not have. Entries of a cache are no outputs."""
    current = {outcome.name for outcome in outcomes if not outcome.is_linked}
    directory = Directory(os.path.abspath(folder), tagged=False)
    for file in list_folder(directory.root)[0] if os.path.isdir(directory.root) else ():
        name = file.removesuffix(".json")
        if name != file and name not in current and name not in spared:
            with suppress(FileNotFoundError, KernelCacheError):
                member = read_pack(directory.base(file)).member
                if member.get("output") and member.get("origin") == "built" and not member.keys() & {"key", "build_ms"}:
                    directory.remove(name)
    directory.tidy()


def write_depfile(path: str, targets: Sequence[str], manifest: str, outcomes: Sequence[Outcome]) -> None:
    """List all that the batch read. A folder stands for the headers that must not appear in it."""
    written = {os.path.dirname(os.path.abspath(each)) for each in (path, *targets)}
    prerequisites = {os.path.abspath(manifest)}
    seen = set()
    for outcome in outcomes:
        invocation, build = outcome.invocation, outcome.build
        if invocation is None or build is None or build.uncached:
            prerequisites.add(os.path.abspath(path) + ".always")  # never there, so the build always runs
            continue
        prerequisites.update(filter(None, (invocation.program.command[0], invocation.program.forwarder)))
        for group_id, group in build.groups.items():
            if (group_id, invocation.movable.identity) not in seen:  # one name may be another file for another kernel
                seen.add((group_id, invocation.movable.identity))
                prerequisites.update(map(invocation.movable.path_of, group["files"]))
                listed = (fact.subject for fact in facts_in([group], (f"${LISTING} ", f"${MODULES} ")))
                folders = (os.path.realpath(invocation.movable.path_of(name)) for name in (*group["absent"], *listed))
                prerequisites.update(folder for folder in folders if folder not in written)
    write_if_changed({path: os.fsencode(format_depfile(targets, sorted(prerequisites)))})


def write_if_changed(files: Mapping[str, bytes]) -> None:
    """Replace each file in one step, unless it already has these bytes."""
    for path, data in files.items():
        with suppress(FileNotFoundError, DamagedError):
            if read_file(path, MAX_BINARY_BYTES) == data:
                continue
        folder, name = os.path.split(os.path.abspath(path))
        directory = Directory(folder, tagged=False)
        try:
            directory.write_file(name, data)
        finally:
            directory.tidy()
