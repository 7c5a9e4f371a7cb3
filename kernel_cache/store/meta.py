"""KernelMeta: a read-only view of the kernels in a directory tree, a bundle or a wheel."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from kernel_cache.closing import Closing
from kernel_cache.errors import ArgumentError, DamagedError, KernelCacheError, NotAKernelError, explain_os_error
from kernel_cache.pack.enums import FusionType, OpPattern, Processor
from kernel_cache.pack.names import check_name
from kernel_cache.pack.pack import KernelPack
from kernel_cache.pack.read import read_document
from kernel_cache.store.settings import Settings, trust_of
from kernel_cache.store.trees.open import open_tree
from kernel_cache.store.trees.scan import Verdict, judge, with_other_files
from kernel_cache.store.trees.selection import Criteria, Index, parse_wanted


class KernelMeta(Closing):
    """The kernels under a directory or in a ZIP file, by their relative path without `.json`.

    Opening reads no kernel, and no pack is kept: each lookup reads and verifies its files.
    With `trusted_keys`, every entry must be signed by one of them. The environment's apply only to what is
    imported, in a ZIP file or in a layer.
    """

    def __init__(
        self, path: str | os.PathLike[str], *, trusted_keys: Iterable[str | os.PathLike[str]] | str | None = None
    ) -> None:
        self._trust = trust_of(trusted_keys)
        is_from_elsewhere = self._trust is not None and (
            trusted_keys is not None or Settings(None, {}).is_in_layer(str(path))
        )
        self._tree = open_tree(os.path.abspath(path), is_from_elsewhere=is_from_elsewhere)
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
        found = self._in_subfolders(name)
        if not found:
            self._tree.refresh(name)
            found = [name] if self._is_entry(name) else self._in_subfolders(name)
        if len(found) > 1:
            choices = ", ".join(found)
            raise KernelCacheError(f"{name!r} is in {len(found)} folders of {self.path}; name one of: {choices}")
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
        if not isinstance(attrs, Mapping | None):
            raise ArgumentError(f"attrs: expected names with values, not {type(attrs).__name__}")
        criteria = Criteria(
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
        return self.select_by(criteria)

    def scan(self) -> list[Verdict]:
        """Verify everything: one verdict per entry, and per file that belongs to none. It never raises."""
        listing = self._tree.listing()
        return with_other_files(listing, (judge(self._tree, name, self._trust) for name in listing.names))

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

    def __repr__(self) -> str:
        return f"KernelMeta({self.path!r})"

    def index(self) -> Index:
        """Return the operators of all kernels, which are scanned on first use."""
        if self._operators is None:
            self._operators = Index.of_tree(self._tree)
        return self._operators

    def select_by(self, criteria: Criteria) -> KernelPack:
        """Like `select`. The index is only a guide: the answer must fit as it is now, and as it is signed."""
        for _ in range(2):
            chosen = self.index().select(criteria)
            pack, function = self._read(chosen.name), chosen.operator.entry
            if pack is not None and any(each.entry == function and criteria.cost(each) for each in pack.operators):
                return pack if function is None else pack.with_only(function)
            self._operators = None
        raise DamagedError(f"{self._tree.prefix}{chosen.name}.info: does not describe the kernel beside it")

    def _read(self, name: str) -> KernelPack | None:
        pack = self._tree.get(name)
        if pack is not None and self._trust is not None:
            self._trust.check(name, pack)
        return pack

    def _in_subfolders(self, name: str) -> list[str]:
        try:
            folders = () if "/" in name else self._tree.folders()
            return sorted(folder + name for folder in folders if self._is_entry(folder + name))
        except OSError as error:
            raise KernelCacheError(explain_os_error(error, self.path)) from error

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
