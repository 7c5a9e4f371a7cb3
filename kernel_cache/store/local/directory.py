"""Changing a directory of entries so that a reader, or a crash, never finds half of one.

Publishing:
  1. write every file under `.kcache/tmp`, the JSON last. A large binary that is here already is linked instead;
  2. link the binary into place: of racing writers, only the first succeeds and goes on;
  3. rename the extra files and the `.info` into place;
  4. rename the JSON into place. The entry now exists.

Removing:
  1. rename the JSON into `.kcache/tmp`. The entry is now gone;
  2. delete the other files, the binary last;
  3. delete the renamed JSON.

Either way a writer that dies leaves a JSON under `.kcache/tmp`, which tells `sweep` what else it left.
Every method may raise OSError, and `publish` a TooLargeError; the callers decide what that means.
"""

import errno
import os
import stat
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from kernel_cache.closing import Closing
from kernel_cache.errors import NotAKernelError
from kernel_cache.forks import cached_property
from kernel_cache.pack.files import read_start
from kernel_cache.pack.fresh import is_surely_there, link_unless_taken, refresh
from kernel_cache.pack.names import FILES_SUFFIX, MAX_NAME_BYTES
from kernel_cache.pack.pack import KernelPack, why_past_limit
from kernel_cache.store.clock import Clock
from kernel_cache.store.local.binary_hints import hint_path, hinted_path, is_own_copy, write_hint
from kernel_cache.store.local.ownership import stamp
from kernel_cache.store.put import TooLargeError, key_of
from kernel_cache.store.settings import SETTINGS_FILE, Settings
from kernel_cache.store.sharing import LEAST_SHARED_BYTES
from kernel_cache.store.state_folder import STATE_FOLDER, share_like

_Value = TypeVar("_Value")

_FOLDER_ATTEMPTS = 4
_LEAST_SKEW_SECONDS = 0.1  # less than this is only a coarse clock, or a slow call
TAG_FILE = "CACHEDIR.TAG"
# Starts the name of a folder of extra files that only its owner can empty.
SET_ASIDE_PREFIX = ".kcache-removed-"
# Either will do: `rm -rf DIR/*` takes the first, and `.kcache` may be deleted too.
_TAG_PATHS = (TAG_FILE, f"{STATE_FOLDER}/{TAG_FILE}")
_TAG = (
    b"Signature: 8a477f597d28d172789f06886806bc55\n"
    b"# kcache created this directory. Backup tools may skip it: https://bford.info/cachedir/\n"
)


class Directory:
    """The folder of a cache or of a build's outputs, and the steps that change it. It takes no lock."""

    def __init__(
        self, root: str, *, private: bool = False, tagged: bool = True, layers: Iterable[str] = (), clock: Clock = time
    ) -> None:
        self.root = root
        self.clock = clock
        self.temporary_folder = os.path.join(root, STATE_FOLDER, "tmp")
        self.lock_folder = os.path.join(root, STATE_FOLDER, "locks")
        self._private = private
        self._tagged = tagged
        self._layers = tuple(layers)

    @classmethod
    def of(cls, settings: Settings, clock: Clock = time) -> "Directory":
        return cls(settings.require_directory(), private=settings.is_per_user, layers=settings.layers, clock=clock)

    def base(self, name: str) -> str:
        """The path of an entry's files, without a suffix."""
        return f"{self.root}/{name}"

    def is_ours(self) -> bool:
        """Whether kcache created the directory, so that whatever is in it is cache."""
        # Only kcache writes the inner tag, so that counts even if a power cut has emptied it.
        outer, inner = map(self.base, _TAG_PATHS)
        return self._private or os.path.lexists(inner) or _is_our_tag(outer)

    def is_another_cache(self, folder: str) -> bool:
        """Whether a subfolder is a layer, or a cache with limits of its own."""
        path = self.base(folder)
        if any(os.path.lexists(os.path.join(path, name)) for name in (TAG_FILE, SETTINGS_FILE)):
            return True
        return any(os.path.realpath(path) == os.path.realpath(layer) for layer in self._layers)

    def now(self) -> float:
        """Return the time by the clock that stamps the files. On a network file system that is the server's."""
        skew = 0.0
        with suppress(OSError):
            os.utime(self.temporary_folder)
            skew = os.stat(self.temporary_folder).st_mtime - time.time()
        return self.clock.time() + (skew if abs(skew) > _LEAST_SKEW_SECONDS else 0)

    def share(self, file: str) -> None:
        """Let the group that may replace a file also write it, which marking it as used and locking it need."""
        with suppress(OSError):
            if self._is_for_a_group and (mode := os.stat(file).st_mode) & stat.S_IRGRP:
                os.chmod(file, stat.S_IMODE(mode) | stat.S_IWGRP)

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
            import shutil  # noqa: PLC0415 (it is slow to import, and a warm build needs none of it)

            shutil.rmtree(draft, ignore_errors=True)
            if error.errno in (errno.ENOTEMPTY, errno.EEXIST):
                is_surely_there(target)  # another host was first, and a client of NFS 3 may still hold that nobody was
            else:
                refresh(target)
            if not os.path.isdir(self.root):
                raise OSError(error.errno, error.strerror, self.root) from None

    def make_folder(self, path: str) -> None:
        self.create()
        folder, parts = self.root, path[len(self.root) + 1 :].split("/")
        for part in filter(None, parts):
            with suppress(FileExistsError):
                os.mkdir(folder := os.path.join(folder, part))
                if self._tagged or parts[0] == STATE_FOLDER:
                    share_like(self.root, folder)
        refresh(folder)

    def in_its_folder(self, path: str, make: Callable[[], _Value]) -> _Value:
        """Call `make`, creating the folder of `path` if need be. Somebody may be deleting that folder."""
        for _ in range(_FOLDER_ATTEMPTS):
            with suppress(FileNotFoundError):
                return make()
            with suppress(FileNotFoundError):
                self.make_folder(os.path.dirname(path))
        return make()

    def write_file(self, relative_path: str, data: bytes, *, is_stamped: bool = False, mode: int = 0o666) -> None:
        """Create or replace one file in one step."""
        name = relative_path.removeprefix(STATE_FOLDER + "/").replace("/", "-")[-MAX_NAME_BYTES:]
        with self._drafts(name, is_stamped) as drafts:
            self._rename(drafts.write("tmp", data, mode), self.base(relative_path))

    def publish(self, name: str, pack: KernelPack, info: bytes | None, *, replace: bool) -> tuple[int, int] | None:
        """Write a sealed pack, first removing what is in its way if `replace` is set.

        Returns the change in the cache's bytes and entries, or None if another writer's binary is in place.
        """
        if reason := why_past_limit(pack):
            raise TooLargeError(reason)
        base = self.base(name)
        is_keyed = key_of(name, pack) is not None
        # In a user's own folder, a compiler may overwrite a plain name's file, which must not change other kernels.
        may_share = len(pack.binary) >= LEAST_SHARED_BYTES and self._tagged and (is_keyed or self.is_ours())
        with self._drafts(name, is_stamped=not is_keyed) as drafts:
            source = hinted_path(self.root, pack.sha256) if may_share else None
            linked = drafts.link("link", source, pack) if source else None
            binary = linked or drafts.write("bin", pack.binary)
            moves = [
                (drafts.write(str(index), data), f"{base}{FILES_SUFFIX}/{label}")
                for index, (label, data) in enumerate(pack.files.items())
            ]
            if info is not None:
                moves.append((drafts.write("info", info), base + ".info"))
            self.share(json_draft := drafts.write("json", pack.raw))
            # Only now, so that a full disk does not cost us the old entry.
            freed = self._clear_way(name, pack.suffix) if replace else 0
            if not self.in_its_folder(base, lambda: link_unless_taken(binary, base + pack.suffix)):
                return None
            try:
                if pack.files:
                    with suppress(OSError):  # the first move would make it too, after failing twice
                        self.make_folder(base + FILES_SUFFIX)
                for draft, path in moves:
                    self._move_into_entry(base, draft, path)
                self._rename(json_draft, base + ".json")
            except BaseException:
                if os.path.lexists(json_draft) or not os.path.lexists(base + ".json"):
                    with suppress(OSError):
                        delete_files(base, [*(path for _, path in moves), base + pack.suffix])
                raise
            drafts.forget(json_draft, *(draft for draft, _ in moves))
        if may_share:
            note = partial(write_hint, self.root, pack.sha256, name + pack.suffix)
            with suppress(OSError):  # the next kernel with this binary then keeps a copy
                self.in_its_folder(hint_path(self.root, pack.sha256), note)
        added = stored_size(pack, info)
        if linked:
            added -= len(pack.binary)
        return added - freed, 0 if freed else 1

    def link_binary(self, donor: str, name: str, pack: KernelPack) -> int:
        """Make the binary of the entry `name` one file with the donor's, if they are equal. Return the bytes freed."""
        source, target = self.base(donor) + pack.suffix, self.base(name) + pack.suffix
        with suppress(OSError), self._drafts(name) as drafts:  # or they keep a copy each
            if os.lstat(target).st_nlink == 1 and (draft := drafts.link("tmp", source, pack)):
                os.rename(draft, target)
                return len(pack.binary)
        return 0

    def remove(self, name: str, *, keep_info: bool = False) -> int:
        """Delete an entry, and return the bytes that this frees if kcache wrote it."""
        from kernel_cache.store.local import entry_files as listed  # noqa: PLC0415 (a warm build deletes nothing)

        base = self.base(name)
        try:
            files = listed.entry_files(base)
        except FileNotFoundError:
            if not os.path.islink(base + ".json"):
                raise
            files = listed.guess_entry_files(base, base + ".json")
        except NotAKernelError:
            files = listed.guess_entry_files(base, base + ".json")
        paths = [path for path in files.paths if not (keep_info and path == base + ".info")]
        size = listed.measure([base + ".json", *paths]).own if files.author is listed.Author.KCACHE else 0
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

    @cached_property
    def _is_for_a_group(self) -> bool:
        return self._tagged and os.stat(self.root).st_mode & (stat.S_IWGRP | stat.S_ISVTX) == stat.S_IWGRP

    def _clear_way(self, name: str, suffix: str) -> int:
        freed = 0
        with suppress(FileNotFoundError):
            freed = self.remove(name, keep_info=True)
        with suppress(FileNotFoundError):
            os.unlink(self.base(name) + suffix)
        return freed

    def _move_into_entry(self, base: str, draft: str, path: str) -> None:
        try:
            self._rename(draft, path)
        except PermissionError:
            if not _set_aside_if_closed(base + FILES_SUFFIX):
                raise
            self._rename(draft, path)

    def _rename(self, source: str, path: str) -> None:
        try:
            os.rename(source, path)
        except FileNotFoundError:
            os.lstat(source)
            self.in_its_folder(path, lambda: os.rename(source, path))

    def _drafts(self, name: str, is_stamped: bool = False) -> "_Drafts":
        return _Drafts(self, f"{self.temporary_folder}/{name}.{_unique()}", is_stamped)


class _Drafts(Closing):
    """The temporary files of one change, named `NAME.RANDOM.ROLE`."""

    def __init__(self, directory: Directory, prefix: str, is_stamped: bool) -> None:
        self._is_stamped = is_stamped
        self._directory = directory
        self._prefix = prefix
        self._paths: list[str] = []

    def reserve(self, role: str) -> str:
        self._paths.append(f"{self._prefix}.{role}")
        return self._paths[-1]

    def write(self, role: str, data: bytes, mode: int = 0o666) -> str:
        path = self.reserve(role)
        try:
            _write_new(path, data, mode)
        except FileNotFoundError:
            self._directory.in_its_folder(path, lambda: _write_new(path, data, mode))
        if self._is_stamped:
            stamp(path, data)
        return path

    def link(self, role: str, source: str, pack: KernelPack) -> str | None:
        """Make a draft that is one file with `source`, if that holds the pack's binary."""
        path = self.reserve(role)
        with suppress(OSError):
            os.lstat(source)
            self._directory.in_its_folder(path, lambda: os.link(source, path, follow_symlinks=False))
            if is_own_copy(path, pack.sha256, len(pack.binary)):
                if self._is_stamped:
                    stamp(path, pack.binary)
                return path
        return None

    def forget(self, *moved: str) -> None:
        self._paths = [path for path in self._paths if path not in moved]

    def close(self) -> None:
        for path in self._paths:
            with suppress(OSError):
                os.unlink(path)


def stored_size(pack: KernelPack, info: bytes | None) -> int:
    return pack.total_size + len(info or b"")


def delete_files(base: str, paths: Iterable[str]) -> None:
    """Delete an entry's files in order. Its folder of extra files goes too, if that empties it."""
    for path in paths:
        is_extra = path.startswith(f"{base}{FILES_SUFFIX}/")
        try:
            os.unlink(path)
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            pass
        except PermissionError:
            if not (is_extra and _set_aside_if_closed(base + FILES_SUFFIX)):
                raise
        if is_extra:
            with suppress(OSError):
                os.rmdir(base + FILES_SUFFIX)


def _set_aside_if_closed(folder: str) -> bool:
    """Free the name of a folder that another user made for themselves. It can be renamed, though only in place.

    Call this only after a refusal. Otherwise a folder that a rival makes between the two checks would seem closed.
    """
    is_closed = not os.access(folder, os.W_OK | os.X_OK, effective_ids=True) and os.path.isdir(folder)
    if is_closed:
        os.rename(folder, os.path.join(os.path.dirname(folder), SET_ASIDE_PREFIX + _unique()))
    return is_closed


def _is_our_tag(path: str) -> bool:
    with suppress(OSError):
        return b"kcache" in read_start(path, 512)
    return False


def _write_new(path: str, data: bytes, mode: int = 0o666) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    try:
        done = os.write(descriptor, data)
        while done < len(data):
            done += os.write(descriptor, memoryview(data)[done:])
    finally:
        os.close(descriptor)


def _unique() -> str:
    """Random, since hosts and containers that share a directory also share process ids."""
    return os.urandom(8).hex()
