"""Finding out whether a directory makes a good cache, by trying it. Nothing is left behind."""

import fcntl
import grp
import os
import pwd
import re
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from kernel_cache.store.state_folder import STATE_FOLDER
from kernel_cache.temporary import temporary_folder

_NETWORK_FILE_SYSTEMS = {
    *("9p", "afs", "beegfs", "ceph", "cifs", "gcsfuse", "gfs2", "glusterfs", "gpfs", "juicefs", "lustre"),
    *("nfs", "nfs4", "ocfs2", "panfs", "rclone", "s3fs", "smb3", "sshfs", "virtiofs", "wekafs"),
}
_HOST_ONLY_LOCKS = frozenset(("nolock", "local_lock=all", "local_lock=flock", "localflock", "nobrl"))


@dataclass(slots=True)
class Health:
    """What trying a directory showed. None stands for what could not be found out."""

    exists: bool
    writable: bool = False
    lockable: bool | None = None
    hard_links: bool | None = None
    file_system: str | None = None
    network: bool = False
    free_bytes: int | None = None
    other_writers: list[str] = field(default_factory=list)
    # Why it is not writable, or not lockable.
    cause: str | None = None


def examine(directory: str) -> Health:
    """Examine `directory`, or if it is not there yet, the folder that it would be created in."""
    path = Path(os.path.realpath(directory))
    nearest = next(each for each in (path, *path.parents) if os.path.exists(each))
    health = Health(exists=nearest == path)
    try:
        _try_writing(nearest, health)
    except OSError as error:
        health.cause = error.strerror
    with suppress(OSError):
        health.free_bytes = shutil.disk_usage(nearest).free
    with suppress(OSError):
        health.file_system, options = find_mount(nearest, Path("/proc/self/mountinfo").read_bytes())
        health.network = (health.file_system or "").removeprefix("fuse.") in _NETWORK_FILE_SYSTEMS
        if health.lockable and (local := sorted(options & _HOST_ONLY_LOCKS)):
            health.lockable, health.cause = False, f"it is mounted with {local[0]}, so other hosts see no lock"
    with suppress(OSError):
        health.other_writers = list(_other_writers(nearest, health.exists))
    return health


def find_mount(path: Path, mountinfo: bytes) -> tuple[str | None, set[str]]:
    """The type and options of the file system that holds `path`. A later mount hides an earlier one."""
    found: tuple[str | None, set[str]] = (None, set())
    deepest = 0
    for line in mountinfo.splitlines():
        mount, _, source = line.partition(b" - ")
        point = Path(os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), mount.split()[4])))
        if path.is_relative_to(point) and len(point.parts) >= deepest:
            kind, *_, options = os.fsdecode(source).split()
            found, deepest = (kind, set(options.split(","))), len(point.parts)
    return found


def _try_writing(folder: Path, health: Health) -> None:
    # A writer needs kcache's own folders too, which another user may have made with a strict umask.
    for needed in (folder / STATE_FOLDER / "tmp", folder / STATE_FOLDER / "locks"):
        if os.path.isdir(needed):
            tempfile.TemporaryFile(dir=needed).close()
    with temporary_folder(str(folder), ".kcache-probe-") as scratch:
        probe = Path(scratch, "probe")
        probe.write_bytes(b"kcache")
        health.writable = True
        health.hard_links = health.lockable = False
        with suppress(OSError):
            os.link(probe, Path(scratch, "link"))
            health.hard_links = True
        with probe.open("r+b") as first, probe.open("r+b") as second:
            fcntl.flock(first, fcntl.LOCK_EX | fcntl.LOCK_NB)
            try:
                fcntl.flock(second, fcntl.LOCK_EX | fcntl.LOCK_NB)
                health.cause = "flock succeeds for everybody"
            except (BlockingIOError, PermissionError):
                health.lockable = True


def _other_writers(path: Path, exists: bool) -> Iterator[str]:
    """Who besides this user and root can put code here, if only by replacing a folder above."""
    for folder in (path, *path.parents):
        status = folder.stat()
        is_the_cache = exists and folder == path
        through = "" if is_the_cache else f" (through {folder})"
        if status.st_uid not in (0, os.geteuid()):
            yield f"user {_user_name(status.st_uid)}{through}"
        if status.st_mode & stat.S_ISVTX and not is_the_cache:
            continue  # others can add to a sticky folder, but not replace what is in it
        if status.st_mode & stat.S_IWOTH:
            yield f"everybody{through}"
        elif status.st_mode & stat.S_IWGRP:
            # With an access list, the group's bits are the most that the list grants.
            or_list = " or its access list" if _has_access_list(folder) else ""
            yield f"group {_group_name(status.st_gid)}{or_list}{through}"


def _has_access_list(folder: Path) -> bool:
    with suppress(OSError):
        return "system.posix_acl_access" in os.listxattr(folder)
    return False


def _user_name(uid: int) -> str:
    with suppress(KeyError):
        return pwd.getpwuid(uid).pw_name
    return str(uid)


def _group_name(gid: int) -> str:
    with suppress(KeyError):
        return grp.getgrgid(gid).gr_name
    return str(gid)
