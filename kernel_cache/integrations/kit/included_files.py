"""The headers that belong in a key, for a runtime that compiles C-like source and does not say what it read."""

import functools
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from hashlib import sha256

from kernel_cache.compiler.header_options import HeaderOptions, header_options
from kernel_cache.compiler.includes import Scanned, code_of, joined_lines, reachable, scan, why_unkeyable
from kernel_cache.errors import DamagedError, UncacheableError
from kernel_cache.forks import cached_property
from kernel_cache.hardware.opencl import SPIRV
from kernel_cache.integrations.kit.installed_headers import InstalledHeaders, installed_headers
from kernel_cache.pack.files import MAX_BINARY_BYTES, read_file

_SOURCE = "<source>"
_EMBED = rb"(?:#|%:)[ \t]*embed\b"
_OWN_PATH = rb"__FILE__|__builtin_FILE|source_location"
_DEFINITION = rb"define\b[^\n]*"
_NAME_IN_A_MACRO = rb'[<"]([^\s<>"\0]+)[>"]'


def included_files(
    source: bytes,
    folders: Sequence[str] = (),
    flags: Sequence[str] = (),
    *,
    beside: str | None = ".",
    installed: Sequence[str] = (),
    look_again: bool = False,
) -> dict[str, str]:
    """Return the sha256 of the source and of every header that it could include, or raise UncacheableError.

    The include path is `folders`, then those that `flags` name. A header is named by its folder's place on that path.
    `beside` is the folder that the compiler takes the source to be in, if it has one.

    The `installed` folders, such as a toolkit's, are not scanned: if the source reaches one, they count with all their
    files. A process looks at those once, and then only with `look_again`, as it should before it stores a build.
    """
    options = header_options(flags)
    options.folders[:0] = folders
    return _Search(source, options, beside, installed, look_again).hashes()


class _Search:
    """Follows every `#include` of a source into every folder, whatever the macros say."""

    def __init__(
        self, source: bytes, options: HeaderOptions, beside: str | None, installed: Sequence[str], look_again: bool
    ) -> None:
        self._source = source
        self._options = options
        # No header is found beside a source that has no folder.
        self._source_path = os.path.join(os.devnull if beside is None else beside, _SOURCE)
        self._installed = _outermost(tuple(installed))
        self._look_again = look_again
        self._hashes: dict[str, str] = {}
        self._scans: dict[str, Scanned | None] = {}
        self._trees: dict[str, InstalledHeaders] = {}  # the installed folders that count
        self._do_paths_matter = False

    def hashes(self) -> dict[str, str]:
        for header in reachable(self._source_path, self._options.folders, self._scanned)[0]:
            found = self._scanned(header)
            for name, _ in found.tested if found else ():
                for folder in (os.path.dirname(header), *self._options.folders):
                    self._scanned(os.path.join(folder, name))
        named = {self._name_of(path): digest for path, digest in self._hashes.items()}
        return named | {f"installed {number}": tree.digest for number, tree in enumerate(self._trees.values())}

    def _scanned(self, path: str) -> Scanned | None:
        if path not in self._scans:
            self._scans[path] = self._look_at(path)
        return self._scans[path]

    def _look_at(self, path: str) -> Scanned | None:
        if path == self._source_path:
            return self._scan_source()
        if not os.path.exists(path) or os.path.isdir(path):
            return None
        if root := self._installed_root(path):
            self._hashes[path] = "installed"
            self._count_tree(root)
            return self._reached_from_installed
        try:
            data = read_file(path, MAX_BINARY_BYTES)
        except (OSError, DamagedError) as error:
            raise UncacheableError(f"a header cannot be read: {error}") from None
        self._hashes[path] = sha256(data).hexdigest()
        return self._scan(path, data)

    def _scan_source(self) -> Scanned:
        """The options act as lines before the source. A forced header is looked for in the working folder too."""
        self._hashes[self._source_path] = sha256(self._source).hexdigest()
        defined = b"".join(b"#define " + os.fsencode(macro) + b"\n" for macro in self._options.macros)
        found = self._scan(_SOURCE, defined + (b"" if self._source.startswith(SPIRV) else self._source))
        for name in self._options.forced:
            found = found._replace(included=found.included | {(name, True)})
        in_working_folder = {(os.path.abspath(name), False) for name in self._options.forced if os.path.exists(name)}
        return found._replace(included=found.included | in_working_folder)

    def _scan(self, path: str, data: bytes) -> Scanned:
        found, text = scan(data), joined_lines(data)
        reason = why_unkeyable(text) or found.hidden_read
        if found.includes_by_macro:
            reason = reason or "includes a file through a macro"
        if b"embed" in text and re.search(_EMBED, code_of(text)):
            reason = reason or "reads a file with #embed"
        if reason:
            raise UncacheableError(f"{path.removeprefix('./')} {reason}")
        if re.search(_OWN_PATH, text):
            self._do_paths_matter = True
        if not self._installed:
            return found
        # An installed header may include a file through a macro that this one defines.
        names = re.findall(_NAME_IN_A_MACRO, b"\n".join(re.findall(_DEFINITION, text)))
        return found._replace(included=found.included | {(os.fsdecode(name), False) for name in names})

    @cached_property
    def _reached_from_installed(self) -> Scanned:
        """What any installed header may include of the program's own, as where one has the name of a standard one."""
        own_folders = []
        for folder in self._options.folders:
            if root := self._installed_root(os.path.join(folder, "")):
                self._count_tree(root)
            else:
                own_folders.append(folder)
        names: set[str] = set()
        for folder in own_folders:
            first_parts = [".", ".."]
            with suppress(OSError):
                first_parts += os.listdir(folder)
            for tree in self._trees.values():
                named = (name for part in first_parts for name in tree.named_headers.get(part, ()))
                names.update(name for name in named if os.path.isfile(os.path.join(folder, name)))
        return Scanned(frozenset((name, False) for name in names), frozenset(), False, None)

    def _count_tree(self, root: str) -> None:
        if root not in self._trees:
            self._trees[root] = installed_headers(root, look_again=self._look_again)

    def _installed_root(self, path: str) -> str | None:
        # The file itself may be a link to elsewhere, as some package managers install it.
        folder = os.path.join(os.path.realpath(os.path.dirname(path)), "") if self._installed else ""
        return next((root for root in self._installed if folder.startswith(root)), None)

    def _name_of(self, path: str) -> str:
        if path == self._source_path:
            return _SOURCE
        starts = [(number, os.path.join(folder, "")) for number, folder in enumerate(self._options.folders)]
        names = [f"{number}/{path.removeprefix(start)}" for number, start in starts if path.startswith(start)]
        if self._do_paths_matter or not names:
            names.append(path)
        return " ".join(names)


@functools.lru_cache(maxsize=8)
def _outermost(folders: tuple[str, ...]) -> list[str]:
    """Return the folders' real paths, less those that lie within another."""
    real = dict.fromkeys(os.path.join(os.path.realpath(folder), "") for folder in folders)
    return [each for each in real if not any(each != other and each.startswith(other) for other in real)]
