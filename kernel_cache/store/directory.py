"""Changing a directory of entries so that a reader, or a crash, never finds half of one.

Publishing:
  1. write every file under `.kcache/tmp`, the JSON last;
  2. link the binary into place: of racing writers, only the first succeeds and goes on;
  3. rename the further files and the `.info` into place;
  4. rename the JSON into place. The entry now exists.

Removing:
  1. rename the JSON into `.kcache/tmp`. The entry is now gone;
  2. delete the other files, the binary last;
  3. delete the renamed JSON.

Either way a writer that dies leaves a JSON under `.kcache/tmp`, which tells `sweep` what else it left.
Every method may raise OSError; the callers decide what that means.
"""

import errno
import os
from collections.abc import Callable, Iterable
from contextlib import suppress

from kernel_cache.errors import NotAKernelError
from kernel_cache.pack.files import read_start
from kernel_cache.pack.names import FILES_SUFFIX, MAX_NAME_BYTES
from kernel_cache.pack.pack import KernelPack
from kernel_cache.store.settings import SETTINGS_FILE
from kernel_cache.store.tally import STATE_FOLDER, share_like

_FOLDER_ATTEMPTS = 4
TAG_FILE = "CACHEDIR.TAG"
# Either will do: `rm -rf DIR/*` takes the first, and `.kcache` may be deleted too.
_TAG_PATHS = (TAG_FILE, f"{STATE_FOLDER}/{TAG_FILE}")
_TAG = (
    b"Signature: 8a477f597d28d172789f06886806bc55\n"
    b"# kcache created this directory. Backup tools may skip it: https://bford.info/cachedir/\n"
)


class Directory:
    def __init__(self, root: str, *, private: bool = False, tagged: bool = True, layers: Iterable[str] = ()) -> None:
        self.root = root
        self.temporary_folder = os.path.join(root, STATE_FOLDER, "tmp")
        self.lock_folder = os.path.join(root, STATE_FOLDER, "locks")
        self._private = private
        self._tagged = tagged
        self._layers = tuple(layers)

    def base(self, name: str) -> str:
        """The path of an entry's files, without a suffix."""
        return f"{self.root}/{name}"

    def is_ours(self) -> bool:
        """Whether kcache created the directory, so that whatever is in it is cache."""
        return self._private or any(_is_our_tag(os.path.join(self.root, path)) for path in _TAG_PATHS)

    def is_another_cache(self, folder: str) -> bool:
        """Whether a subfolder is a layer, or a cache with limits of its own."""
        path = self.base(folder)
        if any(os.path.lexists(os.path.join(path, name)) for name in (TAG_FILE, SETTINGS_FILE)):
            return True
        return any(os.path.realpath(path) == os.path.realpath(layer) for layer in self._layers)

    def create(self) -> None:
        """Make the directory if it is not there. It appears with its tag, or not at all."""
        if os.path.isdir(self.root):
            return
        target = os.path.realpath(self.root)  # a link may lead to scratch space that has been purged
        parent, name = os.path.split(target)
        os.makedirs(parent, exist_ok=True)
        draft = os.path.join(parent, f".{name[:40]}.{_unique()}")
        try:
            os.mkdir(draft, 0o700 if self._private else 0o777)
            if self._tagged:
                os.mkdir(os.path.join(draft, STATE_FOLDER))
                for path in _TAG_PATHS:
                    _write_new(os.path.join(draft, path), _TAG)
            os.rename(draft, target)
        except OSError as error:
            import shutil

            shutil.rmtree(draft, ignore_errors=True)
            if not os.path.isdir(self.root):
                raise OSError(error.errno, error.strerror, self.root) from None

    def make_folder(self, path: str) -> None:
        self.create()
        state = folder = os.path.join(self.root, STATE_FOLDER)
        if not path.startswith(state + "/"):
            return os.makedirs(path, exist_ok=True)
        for part in ("", *path[len(state) + 1 :].split("/")):
            with suppress(FileExistsError):
                os.mkdir(folder := os.path.join(folder, part))
                share_like(self.root, folder)
        return None

    def in_its_folder(self, path: str, make: Callable[[], object]) -> None:
        """Call `make`, creating the folder of `path` if need be. Somebody may be deleting that folder."""
        for _ in range(_FOLDER_ATTEMPTS):
            with suppress(FileNotFoundError):
                make()
                return
            with suppress(FileNotFoundError):
                self.make_folder(os.path.dirname(path))
        make()

    def write_file(self, relative_path: str, data: bytes) -> None:
        """Create or replace one file in one step."""
        with self._drafts(relative_path.removeprefix(STATE_FOLDER + "/").replace("/", "-")[-MAX_NAME_BYTES:]) as drafts:
            self._rename(drafts.write("tmp", data), self.base(relative_path))

    def publish(self, name: str, pack: KernelPack, info: bytes | None, *, replace: bool) -> tuple[int, int] | None:
        """Write a sealed pack, first removing what is in its way if `replace` is set.

        Returns the change in the cache's bytes and entries, or None if another writer's binary is in place.
        """
        base = self.base(name)
        with self._drafts(name) as drafts:
            binary = drafts.write("bin", pack.binary)
            moves = [
                (drafts.write(str(index), data), f"{base}{FILES_SUFFIX}/{label}")
                for index, (label, data) in enumerate(pack.files.items())
            ]
            if info is not None:
                moves.append((drafts.write("info", info), base + ".info"))
            json_draft = drafts.write("json", pack._raw)
            # Only now, so that a full disk does not cost us the old entry.
            freed = self._clear_way(name, pack.suffix) if replace else 0
            if not self._link(binary, base + pack.suffix):
                return None
            try:
                for draft, path in moves:
                    self._rename(draft, path)
                self._rename(json_draft, base + ".json")
            except BaseException:
                if os.path.lexists(json_draft) or not os.path.lexists(base + ".json"):
                    with suppress(OSError):
                        delete_files(base, [*(path for _, path in moves), base + pack.suffix])
                raise
            drafts.forget(json_draft, *(draft for draft, _ in moves))
        return stored_size(pack, info) - freed, 0 if freed else 1

    def remove(self, name: str, *, keep_info: bool = False) -> int:
        """Delete an entry, and return the bytes that it held if kcache wrote it."""
        # Here, since it brings in every dialect, and a warm build removes nothing.
        from kernel_cache.store.entry_files import Author, entry_files, guess_entry_files, size_on_disk

        base = self.base(name)
        try:
            files = entry_files(base)
        except FileNotFoundError:
            if not os.path.islink(base + ".json"):
                raise
            files = guess_entry_files(base, base + ".json")
        except NotAKernelError:
            files = guess_entry_files(base, base + ".json")
        paths = [path for path in files.paths if not (keep_info and path == base + ".info")]
        size = size_on_disk([base + ".json", *paths]) if files.author is Author.KCACHE else 0
        with self._drafts(name) as drafts:
            try:
                self._rename(base + ".json", drafts.reserve("json"))
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                    raise
                os.unlink(base + ".json")  # a full disk is just when deleting must work
            delete_files(base, paths)
        return size

    def tidy(self) -> None:
        """Remove `.kcache` if nothing is in it, from a folder that is not a cache."""
        for folder in (self.lock_folder, self.temporary_folder, os.path.dirname(self.lock_folder)):
            with suppress(OSError):
                os.rmdir(folder)

    def _clear_way(self, name: str, suffix: str) -> int:
        freed = 0
        with suppress(FileNotFoundError):
            freed = self.remove(name, keep_info=True)
        with suppress(FileNotFoundError):
            os.unlink(self.base(name) + suffix)
        return freed

    def _link(self, draft: str, path: str) -> bool:
        try:
            self.in_its_folder(path, lambda: os.link(draft, path))
        except OSError:
            # Either the name is taken, or this file system has no hard links.
            if os.path.lexists(path):
                return os.path.samefile(draft, path)  # NFS can fail a link that it has made
            self._rename(draft, path)
        return True

    def _rename(self, source: str, path: str) -> None:
        try:
            os.rename(source, path)
        except FileNotFoundError:
            os.lstat(source)
            self.in_its_folder(path, lambda: os.rename(source, path))

    def _drafts(self, name: str) -> "_Drafts":
        return _Drafts(self, f"{self.temporary_folder}/{name}.{_unique()}")


class _Drafts:
    """The temporary files of one change, named `NAME.RANDOM.ROLE`."""

    def __init__(self, directory: Directory, prefix: str) -> None:
        self._directory = directory
        self._prefix = prefix
        self._paths: list[str] = []

    def reserve(self, role: str) -> str:
        self._paths.append(f"{self._prefix}.{role}")
        return self._paths[-1]

    def write(self, role: str, data: bytes) -> str:
        path = self.reserve(role)
        try:
            _write_new(path, data)
        except FileNotFoundError:
            self._directory.in_its_folder(path, lambda: _write_new(path, data))
        return path

    def forget(self, *moved: str) -> None:
        self._paths = [path for path in self._paths if path not in moved]

    def __enter__(self) -> "_Drafts":
        return self

    def __exit__(self, *_exception: object) -> None:
        for path in self._paths:
            with suppress(OSError):
                os.unlink(path)


def stored_size(pack: KernelPack, info: bytes | None) -> int:
    return pack._size() + len(info or b"")


def delete_files(base: str, paths: Iterable[str]) -> None:
    """Delete an entry's files in order. Its folder of further files goes too, if that empties it."""
    for path in paths:
        with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
            os.unlink(path)
        if path.startswith(f"{base}{FILES_SUFFIX}/"):
            with suppress(OSError):
                os.rmdir(base + FILES_SUFFIX)


def _is_our_tag(path: str) -> bool:
    with suppress(OSError):
        return b"kcache" in read_start(path, 512)
    return False


def _write_new(path: str, data: bytes) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
    try:
        done = os.write(descriptor, data)
        while done < len(data):
            done += os.write(descriptor, memoryview(data)[done:])
    finally:
        os.close(descriptor)


def _unique() -> str:
    """Random, since hosts and containers that share a directory also share process ids."""
    return os.urandom(8).hex()
