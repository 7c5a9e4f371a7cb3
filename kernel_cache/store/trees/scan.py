"""Verifying a tree, and giving each file in it a verdict."""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from enum import StrEnum
from hashlib import sha256
from typing import TYPE_CHECKING

from kernel_cache.errors import DamagedError, NewerFormatError, NotAKernelError, UntrustedError, describe, printable
from kernel_cache.pack.files import MAX_BINARY_BYTES, READ_FLAGS, read_start
from kernel_cache.pack.json_info import KernelJsonInfo
from kernel_cache.pack.member import MEMBER, check_seal, parse_untouched
from kernel_cache.pack.read import binary_names
from kernel_cache.store.formats.portable import check_info
from kernel_cache.store.trees.listing import Listing
from kernel_cache.store.trees.tree import Tree

if TYPE_CHECKING:
    from kernel_cache.store.formats.signing import Trust

_SMALL_JSON_BYTES = 8192
_CHUNK_BYTES = 1 << 18


class Status(StrEnum):
    """What a scan makes of a file."""

    OK = "ok"
    DAMAGED = "damaged"
    NEWER = "newer"  # needs a later kcache, so it could not be checked
    UNTRUSTED = "untrusted"  # whole, but from elsewhere and signed by no trusted key
    SKIPPED = "skipped"  # JSON that is no kernel
    LITTER = "litter"  # any other file that belongs to no entry


@dataclass(frozen=True, slots=True)
class Verdict:
    """What a scan found. `name` is an entry's name, or for litter the file's relative path."""

    name: str
    status: Status
    reason: str | None = None
    size: int = 0
    # The paths that a good entry's binary and `.info` may have, which are therefore not litter.
    files: tuple[str, ...] = field(default=(), repr=False)

    @property
    def ok(self) -> bool:
        return self.status is Status.OK


def judge(tree: Tree, name: str, trust: "Trust | None" = None) -> Verdict | None:
    """Verify one JSON file and whatever it describes. None if it has gone since it was listed."""
    path = f"{tree.prefix}{name}.json"
    if trust is None and tree.is_on_disk and (verdict := _verify_in_chunks(name, path)):
        return verdict
    try:
        pack = tree.pack(name)
        if not tree.is_on_disk:
            check_info(pack)
        files = files_of(name, pack.json_info)
        if trust is not None:
            trust.check(name, pack)
    except UntrustedError as error:
        return Verdict(name, Status.UNTRUSTED, str(error))
    except NotAKernelError as error:
        return Verdict(name, Status.SKIPPED, str(error))
    except NewerFormatError as error:
        return Verdict(name, Status.NEWER, str(error))
    except DamagedError as error:
        return Verdict(name, Status.DAMAGED, str(error))
    except FileNotFoundError:
        if tree.is_link(path):
            return Verdict(name, Status.DAMAGED, printable(f"{path}: is a broken symbolic link"))
        return None
    except OSError as error:
        return Verdict(name, Status.DAMAGED, describe(error, path))
    return Verdict(name, Status.OK, None, len(pack.binary) + sum(map(len, pack.files.values())), files)


def files_of(name: str, info: KernelJsonInfo) -> tuple[str, ...]:
    """Return the paths that an entry's `.info` and binary may have. If only its JSON was renamed, the stems differ."""
    folder, slash, stem = name.rpartition("/")
    return name + ".info", *(folder + slash + file for file in binary_names(stem, info))


def with_other_files(listing: Listing, judged: Iterable[Verdict | None]) -> list[Verdict]:
    """Return the verdicts on the JSON files in order of their names, followed by those on everything else."""
    verdicts = sorted(filter(None, judged), key=lambda verdict: verdict.name)
    known = {each.name: each.files for each in verdicts if each.status in (Status.OK, Status.SKIPPED)}
    verdicts += (Verdict(name, Status.DAMAGED, reason) for name, reason in listing.unlisted.items())
    return verdicts + [Verdict(path, Status.LITTER) for path in listing.litter(known)]


def _verify_in_chunks(name: str, path: str) -> Verdict | None:
    """Return a verdict only if the entry is good, is as kcache wrote it and has no extra files.

    The binary goes through one small buffer, which stays in the processor's cache, and is not kept.
    """
    with suppress(OSError, LookupError, TypeError, DamagedError):
        raw = read_start(path, _SMALL_JSON_BYTES)
        document = parse_untouched(raw) if len(raw) < _SMALL_JSON_BYTES else None
        if document is None or "files" in document[MEMBER] or (size := document[MEMBER]["size"]) > MAX_BINARY_BYTES:
            return None
        check_seal(raw, document, path)  # a checksum says nothing of what another writer put under it
        info = KernelJsonInfo.parse(document, path)
        with open(path[:-5] + info.bin_file_suffix, "rb", 0, opener=lambda each, _: os.open(each, READ_FLAGS)) as file:
            digest, buffer, done = sha256(), memoryview(bytearray(min(size + 1, _CHUNK_BYTES))), 0
            while done <= size and (count := os.preadv(file.fileno(), [buffer], done)):
                digest.update(buffer[:count])
                done += count
        if (done, digest.hexdigest()) == (size, info.sha256):
            return Verdict(name, Status.OK, None, size, files_of(name, info))
    return None
