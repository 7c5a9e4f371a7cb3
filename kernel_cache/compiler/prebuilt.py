"""Kernels that were built already, in a tree, a bundle or a wheel, as the input of `kcache build`.

A pack that lists several functions, as a linked library does, gives one stub for each, as `FOLDER/FUNCTION`. If another
pack has that name too, it is `FOLDER/PACK/FUNCTION`. `--out` also copies the kernels, without their keys and
signatures.
"""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from kernel_cache.compiler import output
from kernel_cache.compiler.batch import Outcome
from kernel_cache.compiler.build import Build
from kernel_cache.compiler.depfile import format_depfile
from kernel_cache.compiler.manifest import DEFAULT_MANIFEST
from kernel_cache.errors import ArgumentError
from kernel_cache.pack.names import REQUEST_LABEL
from kernel_cache.pack.pack import KernelPack
from kernel_cache.store.meta import KernelMeta
from kernel_cache.store.resolve import require_path
from kernel_cache.store.trees.open import split_archive
from kernel_cache.store.trees.scan import Status


def read_prebuilt(path: str) -> tuple[dict[str, KernelPack], dict[str, str]]:
    """Verify everything. Return the kernels that are good, and the fault of each that is not, by name."""
    require_path(path)
    with KernelMeta(path) as meta:
        verdicts = [each for each in meta.scan() if each.status not in (Status.SKIPPED, Status.LITTER)]
        if not verdicts:
            raise ArgumentError(f"{path}: has no {DEFAULT_MANIFEST} to build, and no kernels")
        packs = {each.name: meta[each.name] for each in verdicts if each.ok}
    return packs, {each.name: str(each.reason) for each in verdicts if not each.ok}


def check_apart(path: str, out: str) -> None:
    """Refuse an output folder that would change the kernels that are being read."""
    source, target = os.path.realpath(path), os.path.realpath(out)
    if os.path.isdir(path) and os.path.commonpath([source, target]) in (source, target):
        raise ArgumentError(f"{out}: overlaps {path}, which the kernels are read from; choose another folder")


def copy_prebuilt(packs: Mapping[str, KernelPack], out: str, remove_stale: bool) -> dict[str, str]:
    """Write the kernels as a build's outputs, each in its own subfolder. Return the failures by name."""
    folders: dict[str, dict[str, Outcome]] = defaultdict(dict, {"": {}})
    for name, pack in packs.items():
        if (request := pack.read_info()) is not None and REQUEST_LABEL not in pack.files:
            pack = pack.with_files({**pack.files, REQUEST_LABEL: request})  # which is written as its `.info`
        folder, stem = os.path.split(name)
        folders[folder][name] = Outcome(stem, None, build=Build(pack, compiled=False, groups={}))
    for folder, outcomes in folders.items():
        output.write_outputs(list(outcomes.values()), os.path.join(out, folder))
        if remove_stale:
            output.remove_stale(list(outcomes.values()), os.path.join(out, folder))
    return {name: each.error for outcomes in folders.values() for name, each in outcomes.items() if each.error}


def write_depfile(depfile: str, targets: Sequence[str], path: str, written: Sequence[str]) -> None:
    """List the archive, or the tree's files. A folder stands for the kernels that may appear in it."""
    archive = split_archive(path)
    read = {os.path.abspath(archive[0])} if archive else set(_walk(os.path.abspath(path)))
    ours = {os.path.abspath(each) for each in (depfile, *targets, *written)}
    prerequisites = read - ours - set(map(os.path.dirname, ours))
    output.write_if_changed({depfile: os.fsencode(format_depfile(targets, sorted(prerequisites)))})


def _walk(root: str) -> Iterator[str]:
    for parent, folders, files in os.walk(root):
        folders[:] = [name for name in folders if not name.startswith(".")]
        yield parent
        yield from filter(os.path.exists, (os.path.join(parent, name) for name in files if not name.startswith(".")))
