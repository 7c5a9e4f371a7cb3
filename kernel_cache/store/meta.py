"""KernelMeta: a read-only view of the kernels in a directory tree, a bundle or a wheel."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from errno import ENAMETOOLONG, ENOENT, ENOTDIR
from typing import TYPE_CHECKING, Any

from kernel_cache.errors import ArgumentError, DamagedError, KernelCacheError, NotAKernelError, explain_os_error
from kernel_cache.pack.careful import read_document
from kernel_cache.pack.enums import FusionType, OpPattern, Processor
from kernel_cache.pack.names import check_name
from kernel_cache.pack.pack import KernelPack
from kernel_cache.store.scan import Verdict, scan
from kernel_cache.store.settings import Settings, trust_of
from kernel_cache.store.tree import open_tree

if TYPE_CHECKING:
    from kernel_cache.store.selection import Index, Query

_ABSENT = (ENOENT, ENOTDIR, ENAMETOOLONG)


class KernelMeta:
    """The kernels under a directory or in a ZIP file, by their relative path without `.json`.

    Opening reads no kernel, and no pack is kept: each lookup reads and verifies its files.
    With `trusted_keys`, every entry must be signed by one of them. The environment's apply only to what is
    imported, in a ZIP file or in a layer.
    """

    def __init__(
        self, path: str | os.PathLike[str], *, trusted_keys: Iterable[str | os.PathLike[str]] | str | None = None
    ) -> None:
        self._trust = trust_of(trusted_keys)
        is_wary = self._trust is not None and (trusted_keys is not None or Settings(None, {}).is_in_layer(str(path)))
        self._tree = open_tree(os.path.abspath(path), is_brought_in=is_wary)
        self._operators: Index | None = None

    @property
    def path(self) -> str:
        return os.path.normpath(self._tree.prefix)

    def get(self, name: str) -> KernelPack | None:
        """The verified pack, or None. A bare name also finds an entry in a subfolder, if only one has it."""
        pack = self._read(check_name(name))
        if pack is None and (found := self.resolve(name)) is not None:
            return self._read(found)
        return pack

    def resolve(self, name: str) -> str | None:
        """The full name of the entry that `get(name)` would read, or None. Its binary is not read."""
        if self._is_entry(check_name(name)):
            return name
        if "/" in name:
            return None
        try:
            found = sorted(folder + name for folder in self._tree.folders() if self._is_entry(folder + name))
        except OSError as error:
            raise KernelCacheError(explain_os_error(error, self.path)) from error
        if len(found) > 1:
            raise KernelCacheError(
                f"{name!r} is in {len(found)} folders of {self.path}; name one of: {', '.join(found)}"
            )
        return found[0] if found else None

    def select(
        self,
        op: str,
        inputs: Iterable[Any] | None = None,
        outputs: Iterable[Any] | None = None,
        soc: str | None = None,
        *,
        attrs: Mapping[str, Any] | None = None,
        impl_mode: str | None = None,
        processor: Processor | str | None = None,
        fusion_type: FusionType | str | None = None,
        pattern: OpPattern | str | None = None,
        relocatable: bool = False,
    ) -> KernelPack:
        """The verified kernel of `op` that fits, or a SelectionError that says what there is.

        A tensor is `(dtype, format)`, `(dtype, format, shape)`, an array, or None for an optional one that is left
        out. Only the first selection scans; `close` forgets what it found.
        """
        from kernel_cache.store.selection import Query, parse_wanted

        if not isinstance(attrs, Mapping | None):
            raise ArgumentError(f"attrs: expected names with values, not {type(attrs).__name__}")
        query = Query(
            str(op),
            parse_wanted(inputs, "inputs"),
            parse_wanted(outputs, "outputs"),
            None if soc is None else str(soc),
            dict(attrs or {}),
            impl_mode,
            None if processor is None else Processor.parse(processor),
            None if fusion_type is None else FusionType.parse(fusion_type),
            None if pattern is None else OpPattern.parse(pattern),
            bool(relocatable),
        )
        return self._select(query)

    def scan(self) -> list[Verdict]:
        """Verify everything: one verdict per entry, and per file that belongs to none. It never raises."""
        return scan(self._tree, self._trust)

    def close(self) -> None:
        self._tree.close()
        self._operators = None

    def __getitem__(self, name: str) -> KernelPack:
        pack = self.get(name)
        if pack is None:
            raise KeyError(name)
        return pack

    def __contains__(self, name: str) -> bool:
        return self.resolve(name) is not None

    def __iter__(self) -> Iterator[str]:
        """The names of all entries, damaged ones included, in order."""
        return (name for name in self._tree.listing().whole().names if self._is_entry(name))

    def __enter__(self) -> "KernelMeta":
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"KernelMeta({self.path!r})"

    def _index(self) -> "Index":
        from kernel_cache.store.selection import Index

        if self._operators is None:
            self._operators = Index.of_tree(self._tree)
        return self._operators

    def _select(self, query: "Query") -> KernelPack:
        """The index is only a guide: the answer must fit as it is now, and as it is signed."""
        for _ in range(2):
            chosen = self._index().select(query)
            pack = self._read(chosen.name)
            if pack is not None and any(
                each.entry == chosen.operator.entry and query.cost(each) for each in pack.operators
            ):
                if chosen.operator.entry is not None:
                    pack._json_info = replace(pack.json_info, entries=(pack.json_info.entry(chosen.operator.entry),))
                return pack
            self._operators = None
        raise DamagedError(f"{self._tree.prefix}{chosen.name}.info: does not describe the kernel beside it")

    def _read(self, name: str) -> KernelPack | None:
        try:
            pack = self._tree.pack(name)
        except NotAKernelError:
            return None
        except OSError as error:
            path = f"{self._tree.prefix}{name}.json"
            if error.errno not in _ABSENT:
                raise KernelCacheError(explain_os_error(error, path)) from error
            if self._tree.is_link(path):
                raise DamagedError(f"{path}: is a broken symbolic link") from None
            return None
        if self._trust is not None:
            self._trust.check(name, pack)
        return pack

    def _is_entry(self, name: str) -> bool:
        path = f"{self._tree.prefix}{name}.json"
        try:
            read_document(path, self._tree)
        except NotAKernelError:
            return False
        except DamagedError:
            return True
        except OSError:
            return self._tree.exists(path)
        return True
