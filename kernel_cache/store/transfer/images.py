"""`export` to an image registry, and `import` from one. The image waits in a temporary folder meanwhile.

An export sends nothing that the registry has, and moves the tag last, so that a failed one changes nothing. An import
checks every digest before it stores anything, resumes a cut download, and also takes an image that another tool built.
"""

import os
from collections.abc import Iterable
from contextlib import closing
from typing import TYPE_CHECKING

from kernel_cache.errors import ArgumentError, KernelCacheError, RemoteError, install_advice
from kernel_cache.pack.files import temporary_parent
from kernel_cache.store.formats.image import LayerWriter, Unpacker, digest_of
from kernel_cache.store.remotes.oci_reference import ImageReference
from kernel_cache.store.transfer.exporter import Exporter
from kernel_cache.store.transfer.importer import Importer
from kernel_cache.store.transfer.result import Progress, Transfer
from kernel_cache.store.trees.tree import Tree
from kernel_cache.temporary import temporary_folder

if TYPE_CHECKING:
    from kernel_cache.store.remotes.oci import Repository


def export_image(exporter: Exporter, address: str, timeout: float, progress: Progress | None) -> Transfer:
    reference = ImageReference.parse(address)
    if reference.digest is not None:
        raise ArgumentError(f"{reference}: a digest follows from the entries, so export to a tag")
    with (
        _repository(reference, timeout, to_push=True) as repository,
        temporary_folder(temporary_parent(), "kcache-image-") as folder,
        open(f"{folder}/layer", "w+b") as file,
        closing(LayerWriter(file)) as layer,
    ):
        exporter.write_to(layer, str(reference), progress)
        image = layer.finish()
        repository.push(image)
    exporter.result.digest = digest_of(image.manifest)
    return exporter.result


def import_image(
    importer: Importer, address: str, timeout: float, names: Iterable[str] | None, progress: Progress | None
) -> None:
    """Nothing is stored until every layer has arrived and matches its digest."""
    reference = ImageReference.parse(address)
    with (
        _repository(reference, timeout, to_push=False) as repository,
        temporary_folder(temporary_parent(), "kcache-image-") as folder,
    ):
        importer.result.digest, layers = repository.layers()
        os.mkdir(files := f"{folder}/files")
        unpacker = Unpacker(files, str(reference))
        for layer in layers:
            with open(f"{folder}/layer", "w+b") as file:
                repository.download(layer, file)
                unpacker.unpack(file)
        try:
            listing = importer.add_tree(Tree(files, is_from_elsewhere=True), names, progress)
        except KernelCacheError as error:
            raise type(error)(str(error).replace(files, str(reference))) from None
    if not listing.names:
        raise KernelCacheError(f"{reference}: holds no kernels")
    problems = importer.result.problems
    problems |= {name: problem.replace(files, str(reference)) for name, problem in problems.items()}


def _repository(reference: ImageReference, timeout: float, *, to_push: bool) -> "Repository":
    try:
        from kernel_cache.store.remotes.oci import Repository  # noqa: PLC0415 (it needs an extra)
    except ModuleNotFoundError as error:
        raise RemoteError(f"{reference}: {install_advice(str(error.name), 'oci')}") from None
    return Repository(reference, 2 * timeout, to_push=to_push)  # as long as `push` and `pull` wait
