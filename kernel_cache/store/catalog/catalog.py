"""A catalog lists entries. That of a directory or a ZIP file is here, and that of a remote in `remote_catalog.py`."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Protocol

from kernel_cache.forks import cached_property
from kernel_cache.store.catalog.summary import Summary, summarise
from kernel_cache.store.settings import Settings
from kernel_cache.store.trees.listing import Listing, list_tree
from kernel_cache.store.trees.open import open_tree, path_on_disk
from kernel_cache.store.trees.tree import Tree


class Catalog(Protocol):
    """Entries that can be listed. `label` is its path or URL."""

    label: str

    def names(self) -> list[str]:
        """Return the names in order. Some may turn out to be no kernel's."""

    def summaries(self, names: Iterable[str], *, with_requests: bool) -> Iterator[Summary]:
        """Yield one for each name that is a kernel's. `with_requests` also reads what says which operator it is."""


class TreeCatalog:
    """The entries of a tree: all of them, or those that a `listing` has."""

    def __init__(self, tree: Tree, listing: Listing | None = None) -> None:
        self.tree = tree
        self.label = os.path.normpath(tree.prefix)
        self._given = listing

    @cached_property
    def listing(self) -> Listing:
        return self._given or self.tree.listing()

    def names(self) -> list[str]:
        return self.listing.names

    def summaries(self, names: Iterable[str], *, with_requests: bool) -> Iterator[Summary]:
        for name in names:
            path = f"{self.tree.prefix}{name}.json"
            if summary := summarise(name, path, self.tree, with_requests=with_requests):
                with suppress(OSError):  # a bundle has no times of last use
                    summary.used_at = os.stat(path).st_mtime
                yield summary


def layers_of(settings: Settings) -> list[TreeCatalog]:
    """Return the layers that this host has."""
    present = (layer for layer in settings.layers if os.path.exists(path_on_disk(layer)))
    return [TreeCatalog(open_tree(layer, is_from_elsewhere=True)) for layer in present]


def catalogs_of(settings: Settings) -> list[TreeCatalog]:
    """Return the directory, if it is there yet, and then the layers. One inside the directory is not listed twice."""
    root = settings.require_directory()
    own = list_tree(root, lambda folder: settings.is_in_layer(f"{root}/{folder}"))
    return [TreeCatalog(Tree(root), own if os.path.lexists(root) else Listing([], [], [], {})), *layers_of(settings)]
