"""Replacing files in a wheel, whose RECORD lists the hash and size of each."""

import csv
import io
import os
import re
import shutil
import zipfile
import zlib
from base64 import urlsafe_b64encode
from collections.abc import Mapping
from contextlib import suppress
from hashlib import sha256

from kernel_cache.errors import DamagedError

_RECORD = re.compile(r"[^/]+\.dist-info/RECORD")


def replace_in_wheel(path: str, files: Mapping[str, bytes]) -> None:
    """Give these members new contents. The wheel changes in one step, or not at all."""
    target = os.path.realpath(path)
    draft = os.path.join(os.path.dirname(target), f".{os.urandom(8).hex()}.tmp")
    try:
        with zipfile.ZipFile(target) as old, open(draft, "xb") as file:
            records = [name for name in old.namelist() if _RECORD.fullmatch(name)]
            if len(records) != 1:
                raise DamagedError(f"{path}: has {len(records)} RECORD files, and a wheel has one")
            (record,) = records
            changed = {**files, record: _updated(old.read(record), files)}
            with zipfile.ZipFile(file, "w") as new:
                new.comment = old.comment
                for member in old.infolist():
                    name = member.filename
                    if name not in (record + ".jws", record + ".p7s"):  # these signed the old RECORD
                        new.writestr(member, changed[name] if name in changed else old.read(member))
            file.flush()
            os.fsync(file.fileno())
        shutil.copymode(target, draft)
        os.rename(draft, target)
    except (zipfile.BadZipFile, zlib.error, csv.Error, UnicodeError, EOFError, RuntimeError) as error:
        raise DamagedError(f"{path}: cannot be rewritten: {error}") from None
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    finally:
        with suppress(OSError):
            os.unlink(draft)


def _updated(record: bytes, files: Mapping[str, bytes]) -> bytes:
    rows = {row[0]: row for row in csv.reader(io.StringIO(record.decode(), newline="")) if row}
    for name, data in files.items():
        rows[name] = [name, "sha256=" + urlsafe_b64encode(sha256(data).digest()).decode().rstrip("="), str(len(data))]
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows.values())
    return text.getvalue().encode()
