"""KernelPack: a kernel's metadata and binary, verified and held in memory."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Iterable, Mapping
from types import MappingProxyType

from kernel_cache.errors import ArgumentError, DamagedError, KernelCacheError, brief, explain_os_error
from kernel_cache.pack.canonical import encode
from kernel_cache.pack.files import DISK, MAX_BINARY_BYTES
from kernel_cache.pack.jsonio import freeze, parse_json
from kernel_cache.pack.names import REQUEST_LABEL, check_stem, is_file_name, is_suffix
from kernel_cache.pack.seal import MEMBER, check_seal, covered, seal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from kernel_cache.pack.enums import Processor
    from kernel_cache.pack.json_info import KernelJsonInfo
    from kernel_cache.pack.operator import Operator

NO_FILES: Mapping[str, bytes] = MappingProxyType({})


class KernelPack:
    """An immutable kernel whose bytes were checked against its metadata.

    Get one from `load`, `create` or `deserialize`; the constructor trusts its arguments.
    """

    __slots__ = (
        "_beside",
        "_binary",
        "_document",
        "_files",
        "_is_brought_in",
        "_json_info",
        "_metadata",
        "_name",
        "_path",
        "_raw",
        "_sha256",
        "_suffix",
        "_used_at",
    )

    def __init__(
        self,
        name: str,
        path: str | None,
        raw: bytes,
        document: dict[str, Any],
        binary: bytes,
        sha256: str,
        suffix: str,
        files: Mapping[str, bytes] = NO_FILES,
        json_info: KernelJsonInfo | None = None,
    ) -> None:
        self._name = name
        self._path = path
        self._raw = raw
        self._document = document
        self._binary = binary
        self._sha256 = sha256
        self._suffix = suffix
        self._files = files
        self._json_info = json_info
        self._beside = DISK  # where `path` leads
        self._is_brought_in = False  # it was read from a bundle, a layer or a remote
        self._used_at = 0.0  # the modification time of its JSON, which eviction goes by
        self._metadata: Mapping[str, Any] | None = None

    @classmethod
    def load(cls, path: str | os.PathLike[str], processor: Processor | str | None = None) -> KernelPack:
        """Read and verify the entry whose JSON is at `path`. With `processor`, refuse one for another."""
        from kernel_cache.pack.enums import Processor
        from kernel_cache.pack.reader import read_pack

        path = os.fsdecode(path)
        try:
            pack = read_pack(path)
        except OSError as error:
            raise KernelCacheError(explain_os_error(error, path)) from error
        if processor is not None and not Processor.parse(processor).admits(pack.json_info.processor):
            raise KernelCacheError(f"{path}: is a kernel for {pack.json_info.processor}, not {processor}")
        return pack

    @classmethod
    def create(
        cls,
        name: str,
        binary: bytes,
        suffix: str = ".o",
        metadata: Mapping[str, Any] | None = None,
        files: Mapping[str, bytes] | None = None,
        *,
        args: Iterable[str] | None = None,
        processor: Processor | str | None = None,
    ) -> KernelPack:
        """Make a pack from a compiler's output, filling in its file names and hashes."""
        from kernel_cache.pack.enums import Processor
        from kernel_cache.pack.signature import Signature

        check_stem(name)
        if not is_suffix(suffix):
            raise ArgumentError(f"{name}: {brief(suffix)} is not a binary's suffix such as '.o' or '.cubin'")
        binary = _checked_bytes(binary, f"{name}: the binary")
        for what, given in (("metadata", metadata), ("files", files)):
            if given is not None and not isinstance(given, Mapping):
                raise ArgumentError(f"{name}: {what} must be a mapping, not {type(given).__name__}")
        further = {}
        for label, data in (files or {}).items():
            if not is_file_name(label):
                raise ArgumentError(f"{name}: the label {brief(label)} is not a plain file name")
            further[label] = _checked_bytes(data, f"{name}: the file {label!r}")
        digest = hashlib.sha256(binary).hexdigest()
        document = {"kernelName": name, **(metadata or {}), "binFileName": name, "binFileSuffix": suffix}
        document["sha256"] = digest
        if suffix == ".o" and "objSha256" in document:
            document["objSha256"] = digest
        document.pop(MEMBER, None)
        fields = {
            "origin": "built",
            "suffix": suffix,
            "size": len(binary),
            "processor": _processor_of(binary) if processor is None else Processor.parse(processor),
            "args": None if args is None else Signature(args).texts,
            "files": _listed(further),
        }
        try:
            raw, _ = seal(document, fields)
            # Parsing our own text unshares the caller's lists, and shows what a later read will see.
            pack = cls(name, None, raw, parse_json(raw, name), binary, digest, suffix, MappingProxyType(further))
            pack.json_info  # noqa: B018
        except DamagedError as error:
            raise ArgumentError(str(error)) from None
        except ArgumentError as error:
            raise ArgumentError(f"{name}: {error}") from None
        return pack

    def serialize(self) -> bytes:
        """The JSON, the binary, then each further file, each behind its length as a native `size_t`."""
        from kernel_cache.pack.wire import serialize

        return serialize(self)

    @classmethod
    def deserialize(cls, data: bytes) -> KernelPack:
        """The inverse of `serialize`, verified as `load` verifies."""
        from kernel_cache.pack.wire import deserialize

        if not isinstance(data, (bytes, bytearray, memoryview)):
            raise ArgumentError(f"a serialized pack is bytes, not {type(data).__name__}")
        return deserialize(data)

    @property
    def name(self) -> str:
        """The stem of the entry's files."""
        return self._name

    @property
    def path(self) -> str | None:
        """The JSON file that this pack was read from or stored as, if any."""
        return self._path

    @property
    def binary(self) -> bytes:
        return self._binary

    @property
    def sha256(self) -> str:
        """The hash of `binary`, in lower-case hex."""
        return self._sha256

    @property
    def suffix(self) -> str:
        return self._suffix

    @property
    def files(self) -> Mapping[str, bytes]:
        """The entry's further files, by label."""
        return self._files

    @property
    def metadata(self) -> Mapping[str, Any]:
        """The whole JSON, read-only."""
        if self._metadata is None:
            self._metadata = freeze(self._document)
        return self._metadata

    @property
    def json_info(self) -> KernelJsonInfo:
        if self._json_info is None:
            from kernel_cache.pack.json_info import KernelJsonInfo

            check_seal(self._raw, self._document, self._path or self._name)  # a hit went by the file's checksum alone
            self._json_info = KernelJsonInfo.parse(self._document, self._path or self._name)
        return self._json_info

    @property
    def operators(self) -> list[Operator]:
        """What it implements: one operator, or in a linked library several, or none if nothing says."""
        from kernel_cache.pack.operator import operators_of
        from kernel_cache.pack.request import info_of, parse_info

        request = parse_info(self._files.get(REQUEST_LABEL) or info_of(self))
        return operators_of(self._path or self._name, self._document, self.json_info, request)

    def __eq__(self, other: object) -> bool:
        """Equal packs hold the same kernel, wherever and under whichever name they are stored."""
        if not isinstance(other, KernelPack):
            return NotImplemented
        return self._sha256 == other._sha256 and self._content() == other._content()

    def __hash__(self) -> int:
        return hash(self._sha256)

    def __repr__(self) -> str:
        return f"<KernelPack {self._name!r}: {len(self._binary)} bytes, sha256 {self._sha256[:8]}…>"

    def __reduce__(self) -> tuple[Any, ...]:
        from kernel_cache.pack.wire import restore

        # Whoever can hand us a pickle is trusted already, so a worker process's build is one of ours.
        return restore, (self.serialize(), self._is_brought_in)

    def _content(self) -> bytes:
        ignored = (MEMBER, "binFileName", "sha256")
        metadata = {key: value for key, value in covered(self._document).items() if key not in ignored}
        info, member = self.json_info, self._member()
        launch: list[object] = [info.args, info.global_size, info.local_size, info.shared_memory]
        launch += [info.needs.cpu_features, info.needs.gpu_archs, info.needs.device]
        content = [
            _as_meant(metadata),
            self._suffix,
            launch,
            *map(member.get, ("signatures", "files", "operator", "operators")),
        ]
        return encode(content, whole_floats_as_integers=True)

    def _member(self) -> Mapping[str, Any]:
        member: Mapping[str, Any] = self._document.get(MEMBER, {})
        return member

    def _is_imported(self) -> bool:
        """Whether it came from elsewhere, now or before it was stored."""
        return self._is_brought_in or self._member().get("origin", "built") not in ("built", "added")

    def _size(self) -> int:
        """The bytes of its JSON, binary and further files."""
        return len(self._raw) + len(self._binary) + sum(map(len, self._files.values()))

    def _with_files(self, files: Mapping[str, bytes]) -> KernelPack:
        pack = self._sealed(self._name, None, files=_listed(files))
        pack._files = MappingProxyType(dict(files))
        return pack

    def _sealed(self, name: str, path: str | None, /, *, rename: bool = True, **fields: Any) -> KernelPack:
        """This kernel as kcache writes it, under the stem `name`, with `fields` set in our member."""
        document = dict(self._document)
        if rename and "binFileName" in document:
            document["binFileName"] = name  # CANN finds the binary by this key
        if MEMBER not in document:
            # An AKG kernel has these from its `.info`, which is not covered and may not travel.
            args, features = self.json_info.args, list(self.json_info.needs.cpu_features)
            fields |= {"suffix": self._suffix, "size": len(self._binary), "args": None if args is None else list(args)}
            fields |= {"needs": {"cpu_features": features}} if features else {}
        raw, document = seal(document, fields)
        return KernelPack(name, path, raw, document, self._binary, self._sha256, self._suffix, self._files)


def _listed(files: Mapping[str, bytes]) -> dict[str, Any] | None:
    described = {
        label: {"sha256": hashlib.sha256(data).hexdigest(), "size": len(data)} for label, data in files.items()
    }
    return dict(sorted(described.items())) or None


def _as_meant(value: Any) -> Any:
    """A JSON value with numbers that were written as text, and hashes in capitals, spelt as usual."""
    if isinstance(value, dict):
        return {key: _as_meant(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_as_meant(item) for item in value]
    if isinstance(value, str) and re.fullmatch(r"0|-?[1-9][0-9]{0,19}", value):
        return int(value)
    return value.lower() if isinstance(value, str) and re.fullmatch(r"[0-9A-F]{64}", value) else value


def _checked_bytes(data: object, what: str) -> bytes:
    if not isinstance(data, (bytes, bytearray, memoryview)):
        raise ArgumentError(f"{what} must be bytes, not {type(data).__name__}")
    if memoryview(data).nbytes > MAX_BINARY_BYTES:
        raise ArgumentError(f"{what} is past the limit of {MAX_BINARY_BYTES >> 20:,} MiB")
    return bytes(data)


def _processor_of(binary: bytes) -> Processor | None:
    from kernel_cache.pack import elf
    from kernel_cache.pack.enums import Processor

    header = elf.read_header(binary)
    if header is None:
        return None
    devices = {
        elf.MACHINE_ASCEND: Processor.AICORE,
        elf.MACHINE_CUDA: Processor.CUDA,
        elf.MACHINE_AMDGPU: Processor.ROCM,
    }
    return devices.get(header.machine, Processor.CPU)
