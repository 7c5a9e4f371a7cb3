"""Making a receipt of a look that has hit, and keeping the receipts within their share of the cache."""

import marshal
import os
import time
from contextlib import suppress
from hashlib import sha256
from typing import Any

from kernel_cache.cc import answers, receipt
from kernel_cache.cc.look import Look
from kernel_cache.cc.outputs import Restoration
from kernel_cache.compiler.dependencies import loader_cache
from kernel_cache.compiler.hashes import COARSEST_TICK_NS
from kernel_cache.pack.pack import KernelPack
from kernel_cache.runtime_names import RUN_VARIABLE
from kernel_cache.store.local.directory import Directory
from kernel_cache.store.outcomes import DIRECTORY, LAYER
from kernel_cache.store.settings import DEFAULT_MAX_SIZE
from kernel_cache.store.state_folder import STATE_FOLDER

# Each of the 16 folders of receipts may hold this share of `max_size`, which makes a 64th in all.
_SHARE_OF_A_FOLDER = 1 / 1024
_LEAST_BYTES_OF_A_FOLDER = 1 << 18
_TRIMS_ONCE_IN = 16
_LARGEST_HASHED_FOR_A_RECEIPT = 4 << 20


class _NoReceiptError(Exception):
    """The look cannot be repeated from a receipt."""


def issue_receipt(look: Look, command_line: list[str], environment: dict[bytes, bytes]) -> None:
    """Write the receipt of a look, if that has hit and can be repeated from one."""
    if look.build is None or look.restoration is None or not look.build.pack.source.is_on_disk:
        return
    if not look.notes.is_repeatable or os.path.abspath(receipt.directory_of(environment)) != look.cache.path:
        return
    with suppress(_NoReceiptError):
        issuer = _Issuer(look, environment)
        issuer.write(receipt.name_of(command_line), issuer.contents(look.build.pack, look.restoration))


class _Issuer:
    """Works out the receipt of one look."""

    def __init__(self, look: Look, environment: dict[bytes, bytes]) -> None:
        self._look = look
        self._environment = environment
        self._settings = look.cache.settings
        self._directory = Directory.of(self._settings)

    def write(self, name: str, contents: tuple[Any, ...]) -> None:
        text = marshal.dumps(contents)
        if len(text) < receipt.MAX_RECEIPT_BYTES // 2:
            self._directory.write_file(name, sha256(text).hexdigest().encode() + text, mode=0o600)
            self._trim(os.path.dirname(self._directory.base(name)), len(text))

    def contents(self, pack: KernelPack, restoration: Restoration) -> tuple[Any, ...]:
        notes = self._look.notes
        outputs = [(each.path, each.source(), each.is_executable) for each in restoration.files]
        # A stored file is verified as it is read, and writing an output looks at what is in its way.
        stamped, hashed = self._files({each.stored_at for each in restoration.files if each.stored_at})
        written = {each.path for each in restoration.files}
        questions = [
            (kind, subject, more, answer)
            for (kind, subject, more), answer in notes.questions.items()
            if self._counts(subject, written) and not (kind == answers.STAT and subject in notes.opened)
        ]
        # The job's folder says only where to count, and is another in each job.
        names = sorted(set(map(os.fsencode, notes.variables - {RUN_VARIABLE})))
        digest = answers.digest_of_variables(names, notes.has_listed_variables, self._environment)
        is_in_directory = not pack.source.is_from_elsewhere
        counted = {
            "name": pack.name,
            "runtime": self._look.invocation.runtime,
            "use": self._look.cache.use_of(self._look.base, pack),
            "tier": DIRECTORY if is_in_directory else LAYER,
            "build_ms": pack.build_ms,
            "json_to_touch": pack.path if is_in_directory else None,
        }
        variables = (names, notes.has_listed_variables, digest)
        return variables, questions, stamped, hashed, outputs, restoration.messages, counted

    def _files(self, settled: set[str]) -> tuple[list[object], list[object]]:
        """Return the files that were read: those that the next look would know by their identity, and the others."""
        hashes = self._look.builder.host.hashes
        stamped: list[object] = []
        hashed: list[object] = []
        for path, stamp in self._look.notes.opened.items():
            if not self._counts(path, settled):
                continue
            size, changed_ns = stamp[2], stamp[4]
            if size > _LARGEST_HASHED_FOR_A_RECEIPT and hashes.remembered_stamp(path) != stamp:
                # Hashing a bundle of which the look has read only the index would take longer than any hit saves.
                if time.time_ns() - changed_ns <= COARSEST_TICK_NS:
                    raise _NoReceiptError
                stamped.append((path, stamp))
                continue
            digest = hashes.digest(path, remember=path == loader_cache.PATH)
            if hashes.remembered_stamp(path) == stamp:
                stamped.append((path, stamp))
            elif answers.has_stamp(path, stamp):
                hashed.append((path, size, digest))
            else:
                raise _NoReceiptError
        return stamped, hashed

    def _counts(self, subject: str | int, settled: set[str]) -> bool:
        """What this host remembers only saves a look time, and its processor stays until the machine starts again."""
        if isinstance(subject, int):
            return True
        is_aside = subject.startswith((f"{self._directory.root}/{STATE_FOLDER}/", "/proc/cpuinfo"))
        return not is_aside and (subject if subject.startswith("/") else f"{os.getcwd()}/{subject}") not in settled

    def _trim(self, folder: str, size: int) -> None:
        """Delete the oldest receipts of a full folder. Listing it takes time, so a small receipt seldom does this."""
        most = max((self._settings.max_size or DEFAULT_MAX_SIZE) * _SHARE_OF_A_FOLDER, _LEAST_BYTES_OF_A_FOLDER)
        if size * _TRIMS_ONCE_IN * 8 < most and os.urandom(1)[0] % _TRIMS_ONCE_IN:
            return
        with os.scandir(folder) as listed:
            receipts = sorted(listed, key=lambda each: -each.stat().st_mtime)
        for each in receipts:
            most -= each.stat().st_size
            if most < 0:
                os.unlink(each.path)
