"""Kernels as an OCI image: one layer, which is a gzipped tar of a `kernel_meta` directory, and no program.

Nothing in it says when or by whom it was made, so the same entries give the same digest.

It is an OCI manifest, a configuration with only the exporter's architecture, and one `tar+gzip` layer. The layer has a
bundle's files in a bundle's order, owned by root and dated 1970. It has no index, and a shared binary is a hard link to
its first copy. The same digest needs the same zlib and architecture.
"""

import gzip
import io
import os
import posixpath
import shutil
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from hashlib import file_digest, sha256
from typing import IO, Any, NamedTuple

import orjson
from zstandard import ZstdDecompressor, ZstdError

from kernel_cache.errors import DamagedError, brief
from kernel_cache.pack.files import MAX_BINARY_BYTES
from kernel_cache.pack.names import MOST_LEVELS
from kernel_cache.store.formats.portable import NamedFiles

MANIFEST_TYPE = "application/vnd.oci.image.manifest.v1+json"
MOST_IMAGE_BYTES, _MOST_IMAGE_FILES = 64 << 30, 1_000_000
_CONFIG_TYPE = "application/vnd.oci.image.config.v1+json"
_LAYER_TYPE = "application/vnd.oci.image.layer.v1.tar+gzip"
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_GZIP_LEVEL = 6
_DELETED, _EMPTIED = ".wh.", ".wh..wh..opq"  # how a layer takes away what the layers below it have


class Blob(NamedTuple):
    """A part of an image, as a manifest names it."""

    media_type: str
    digest: str
    size: int

    @classmethod
    def of(cls, media_type: str, file: IO[bytes]) -> "Blob":
        file.seek(0)
        digest = file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]
        return cls(media_type, f"sha256:{digest}", file.seek(0, os.SEEK_END))

    def as_json(self) -> dict[str, Any]:
        return {"mediaType": self.media_type, "digest": self.digest, "size": self.size}


class Image(NamedTuple):
    """A manifest's text, and the file of each blob that it names."""

    manifest: bytes
    blobs: dict[Blob, IO[bytes]]


def digest_of(data: bytes) -> str:
    return f"sha256:{sha256(data).hexdigest()}"


def architecture() -> str:
    """Return this host's, as images name it."""
    return _ARCHITECTURES.get(os.uname().machine, os.uname().machine)


class LayerWriter:
    """Writes a layer to a file. `finish` makes an image of it."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._compressed = gzip.GzipFile("", "wb", _GZIP_LEVEL, file, mtime=0)
        self._plain_hash = sha256()
        self._folders = {""}
        self._first_with_binary: dict[str, str] = {}

    def add_entry(self, files: NamedFiles, shared_as: str | None) -> None:
        """A binary that an earlier entry has becomes a hard link to that."""
        for number, (name, data) in enumerate(files):
            if number == 1 and shared_as and (first := self._first_with_binary.setdefault(shared_as, name)) != name:
                self._add(name, tarfile.LNKTYPE, link=first)
            else:
                self.add_file(name, data)

    def add_file(self, name: str, data: bytes) -> None:
        self._add(name, tarfile.REGTYPE, data)

    def finish(self) -> Image:
        self._write(bytes(2 * tarfile.BLOCKSIZE))
        self._compressed.close()
        layers = {"type": "layers", "diff_ids": [f"sha256:{self._plain_hash.hexdigest()}"]}
        text = io.BytesIO(orjson.dumps({"architecture": architecture(), "os": "linux", "config": {}, "rootfs": layers}))
        config, layer = Blob.of(_CONFIG_TYPE, text), Blob.of(_LAYER_TYPE, self._file)
        manifest = {
            "schemaVersion": 2,
            "mediaType": MANIFEST_TYPE,
            "config": config.as_json(),
            "layers": [layer.as_json()],
        }
        return Image(orjson.dumps(manifest), {layer: self._file, config: text})

    def close(self) -> None:
        self._compressed.close()

    def _add(self, name: str, kind: bytes, data: bytes = b"", link: str = "") -> None:
        folder, leaf = posixpath.split(name)
        if leaf.startswith(_DELETED):
            raise DamagedError(f"{name}: an image cannot hold a file whose name starts with {_DELETED}")
        if folder not in self._folders:
            self._folders.add(folder)
            self._add(folder, tarfile.DIRTYPE)
        member = tarfile.TarInfo(name)  # owned by root, and dated 1970
        member.type, member.size, member.linkname = kind, len(data), link
        member.mode = 0o755 if kind == tarfile.DIRTYPE else 0o644
        for part in (member.tobuf(tarfile.PAX_FORMAT, "utf-8"), data, bytes(-len(data) % tarfile.BLOCKSIZE)):
            self._write(part)

    def _write(self, data: bytes) -> None:
        self._plain_hash.update(data)
        self._compressed.write(data)


class Unpacker:
    """Unpacks an image's layers, lowest first, into one folder.

    It makes only folders, regular files and hard links, so no path in the folder can lead out of it.
    """

    def __init__(self, folder: str, shown: str) -> None:
        self._folder = folder
        self._shown = shown
        self._bytes = self._files = 0

    def unpack(self, file: IO[bytes]) -> None:
        # What a layer deletes is of the layers below, wherever in it that is said, so its own files come second.
        if self._files:
            with self._opened(file) as archive:
                for member in archive:
                    self._delete_if_marked(self._path(member.name))
        links = []
        with self._opened(file) as archive:
            for member in archive:
                self._count(member)
                path = self._path(member.name)
                if member.isdir():
                    if not os.path.isdir(path):
                        _delete(path)
                elif member.size > MAX_BINARY_BYTES:  # no kernel's file is as large
                    _delete(path)
                elif member.isreg() and not os.path.basename(path).startswith(_DELETED):
                    with open(_made_room(path), "xb") as written:
                        shutil.copyfileobj(archive.extractfile(member), written)  # type: ignore[arg-type]
                elif member.islnk():
                    links.append((member.linkname, path))
                elif member.issym():
                    links.append((posixpath.join(posixpath.dirname(member.name), member.linkname), path))
        for target, path in links:
            with suppress(OSError, DamagedError):  # an entry that needed it is then found to be damaged
                os.link(self._path(target), _made_room(path))

    @contextmanager
    def _opened(self, file: IO[bytes]) -> Iterator[tarfile.TarFile]:
        file.seek(0)
        is_zstd = file.read(4) == b"\x28\xb5\x2f\xfd"
        file.seek(0)
        stream = ZstdDecompressor().stream_reader(file, read_across_frames=True, closefd=False) if is_zstd else file
        try:
            with tarfile.open(fileobj=stream, mode="r|*", encoding="utf-8") as archive:
                yield archive
        except (tarfile.TarError, ZstdError, zlib.error, EOFError) as error:
            raise DamagedError(f"{self._shown}: has a layer that is not a whole tar file: {error}") from None

    def _count(self, member: tarfile.TarInfo) -> None:
        self._bytes += member.size
        self._files += 1
        if self._bytes > MOST_IMAGE_BYTES or self._files > _MOST_IMAGE_FILES:
            limit = f"{MOST_IMAGE_BYTES >> 30} GiB or {_MOST_IMAGE_FILES:,} files"
            raise DamagedError(f"{self._shown}: unpacks to more than the limit of {limit}")

    def _path(self, name: str) -> str:
        relative = posixpath.normpath(name.lstrip("/"))
        if relative.partition("/")[0] == ".." or relative.count("/") >= MOST_LEVELS or "\0" in relative:
            raise DamagedError(
                f"{self._shown}: its file {brief(name)} points outside it, or is past {MOST_LEVELS} levels"
            )
        return f"{self._folder}/{relative}"

    def _delete_if_marked(self, path: str) -> None:
        folder, leaf = os.path.split(path)
        if leaf == _EMPTIED and os.path.isdir(folder):
            for name in os.listdir(folder):
                _delete(f"{folder}/{name}")
        elif leaf.startswith(_DELETED) and leaf.removeprefix(_DELETED).strip("."):
            _delete(f"{folder}/{leaf.removeprefix(_DELETED)}")


def _made_room(path: str) -> str:
    """A file is never written in place, since it may be linked."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    _delete(path)
    return path


def _delete(path: str) -> None:
    if os.path.isdir(path):
        shutil.rmtree(path)
    elif os.path.lexists(path):
        os.unlink(path)
