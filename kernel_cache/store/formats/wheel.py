"""Replacing files in a wheel, whose RECORD lists the hash and size of each."""

import csv
import io
import re
import shutil
import zipfile
import zlib
from base64 import urlsafe_b64encode
from collections.abc import Mapping
from hashlib import sha256

from kernel_cache.errors import DamagedError
from kernel_cache.store.formats.replacing import replacing

_RECORD = re.compile(r"[^/]+\.dist-info/RECORD")


def replace_in_wheel(path: str, files: Mapping[str, bytes]) -> None:
    """Give these members new contents. The wheel changes in one step, or not at all."""
    try:
        with replacing(path) as file, zipfile.ZipFile(path) as old:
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
            shutil.copymode(path, file.name)
    except (zipfile.BadZipFile, zlib.error, csv.Error, UnicodeError, EOFError, RuntimeError) as error:
        raise DamagedError(f"{path}: cannot be rewritten: {error}") from None


def _updated(record: bytes, files: Mapping[str, bytes]) -> bytes:
    rows = {row[0]: row for row in csv.reader(io.StringIO(record.decode(), newline="")) if row}
    for name, data in files.items():
        rows[name] = [name, "sha256=" + urlsafe_b64encode(sha256(data).digest()).decode().rstrip("="), str(len(data))]
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows.values())
    return text.getvalue().encode()
