"""KernelPack: a kernel's metadata and binary, verified and held in memory.

A hit needs none of the code that knows the dialects of kernel JSON, and importing that takes as long as a thousand
hits. So this file is the boundary at which that code is imported on first use.
"""

# ruff: noqa: PLC0415

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NoReturn, Unpack

from kernel_cache.errors import ArgumentError, KernelCacheError, explain_os_error
from kernel_cache.pack.canonical import encode
from kernel_cache.pack.contents import Contents
from kernel_cache.pack.files import DISK, DISK_ELSEWHERE, MAX_BINARY_BYTES, MAX_JSON_BYTES, Source, absent
from kernel_cache.pack.info import parse_info, read_info_bytes
from kernel_cache.pack.jsonio import freeze
from kernel_cache.pack.member import MEMBER, Member, check_seal, covered, describe_files, is_untouched, member_of, seal
from kernel_cache.pack.names import REQUEST_LABEL
from kernel_cache.pack.read_fast import read_json, read_untouched

if TYPE_CHECKING:
    from kernel_cache.pack.enums import Processor
    from kernel_cache.pack.json_info import KernelJsonInfo, Needs
    from kernel_cache.pack.operator import Operator

_set_once = object.__setattr__


class KernelPack:
    """An immutable kernel whose bytes were checked against its metadata.

    Get one from `load`, `create` or `deserialize`.
    """

    __slots__ = ("_contents", "_json_info", "_metadata")
    _contents: Contents
    # These two are worked out from the contents when they are first asked for.
    _json_info: KernelJsonInfo
    _metadata: Mapping[str, Any]

    @classmethod
    def load(cls, path: str | os.PathLike[str], processor: Processor | str | None = None) -> KernelPack:
        """Read and verify the entry whose JSON is at `path`. With `processor`, refuse one for another."""
        path = os.fsdecode(path)
        try:
            pack = read_pack(path)
        except OSError as error:
            raise KernelCacheError(explain_os_error(error, path)) from error
        if processor is not None:
            from kernel_cache.pack.enums import Processor

            if not Processor.parse(processor).admits(pack.json_info.processor):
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
        needs: Needs | Mapping[str, Any] | None = None,
    ) -> KernelPack:
        """Make a pack from a compiler's output. `needs` has its `machine`, `cpu_features`, `gpu_archs` or `device`."""
        from kernel_cache.pack.create import create_contents

        return pack_of(create_contents(name, binary, suffix, metadata, files, args, processor, needs), cls)

    def serialize(self) -> bytes:
        """Return the JSON, the binary, then each extra file, each behind its length as a native `size_t`."""
        from kernel_cache.pack.serialize import serialize

        if reason := why_past_limit(self):
            raise ArgumentError(reason)
        if (self.json_info.args is not None or self.json_info.needs.cpu_features) and not self.is_sealed:
            return self.sealed().serialize()  # these came from a `.info`, which does not travel
        return serialize(self._contents)

    @classmethod
    def deserialize(cls, data: bytes) -> KernelPack:
        """Undo `serialize`, and verify the pack as `load` does."""
        if not isinstance(data, (bytes, bytearray, memoryview)):
            raise ArgumentError(f"a serialized pack is bytes, not {type(data).__name__}")
        pack = restore(data, True)
        return pack.sealed(origin="imported") if pack.member.get("origin") in ("built", "added") else pack

    @property
    def name(self) -> str:
        """The stem of the entry's files."""
        return self._contents.name

    @property
    def path(self) -> str | None:
        """The JSON file that this pack was read from or stored as, if any."""
        return self._contents.path

    @property
    def binary(self) -> bytes:
        return self._contents.binary

    @property
    def sha256(self) -> str:
        """The hash of `binary`, in lower-case hex."""
        return self._contents.sha256

    @property
    def suffix(self) -> str:
        return self._contents.suffix

    @property
    def files(self) -> Mapping[str, bytes]:
        """The entry's extra files, by label."""
        return self._contents.files

    @property
    def metadata(self) -> Mapping[str, Any]:
        """The whole JSON, read-only."""
        if not hasattr(self, "_metadata"):
            _set_once(self, "_metadata", freeze(self._contents.document))
        return self._metadata

    @property
    def json_info(self) -> KernelJsonInfo:
        if not hasattr(self, "_json_info"):
            from kernel_cache.pack.json_info import KernelJsonInfo

            contents, shown = self._contents, self.path or self.name
            if contents.json_info is None:
                check_seal(contents.raw, contents.document, shown)  # a hit went by the file's checksum alone
            _set_once(self, "_json_info", contents.json_info or KernelJsonInfo.parse(contents.document, shown))
        return self._json_info

    @property
    def operators(self) -> list[Operator]:
        """What it implements: one operator, or in a linked library several, or none if nothing says."""
        from kernel_cache.pack.operator import operators_of

        request = parse_info(self.files.get(REQUEST_LABEL) or self.read_info())
        return operators_of(self.path or self.name, self.metadata, self.json_info, request)

    def __eq__(self, other: object) -> bool:
        """Equal packs hold the same kernel, wherever and under whichever name they are stored."""
        if not isinstance(other, KernelPack):
            return NotImplemented
        return self.sha256 == other.sha256 and _meaning(self) == _meaning(other)

    def __hash__(self) -> int:
        return hash(self.sha256)

    def __repr__(self) -> str:
        return f"<KernelPack {self.name!r}: {len(self.binary)} bytes, sha256 {self.sha256[:8]}…>"

    def __reduce__(self) -> tuple[Any, ...]:
        # Whoever can hand us a pickle is trusted already, so a worker process's build is one of ours.
        return restore, (self.serialize(), self.source.is_from_elsewhere)

    def __setattr__(self, name: str, value: object = None) -> NoReturn:
        raise AttributeError(f"a KernelPack is immutable, so {name!r} cannot be changed")

    __delattr__ = __setattr__

    # The members below serve the rest of kcache. They are not in the manual, and so not promised.

    @property
    def raw(self) -> bytes:
        """The bytes of the JSON."""
        return self._contents.raw

    @property
    def source(self) -> Source:
        return self._contents.source

    @property
    def used_at(self) -> float:
        """The modification time of the JSON when it was read."""
        return self._contents.used_at

    @property
    def member(self) -> Member:
        """The JSON's `kcache` member, read-only. It is empty if kcache did not write the JSON."""
        return member_of(self.metadata)

    @property
    def is_sealed(self) -> bool:
        """Whether kcache wrote the JSON, which then has the member."""
        return MEMBER in self._contents.document

    @property
    def key_digest(self) -> str | None:
        """The digest of the key that it was built for. Every hit asks, so this makes no read-only copy."""
        digest: str | None = self._contents.document.get(MEMBER, {}).get("key")
        return digest

    @property
    def build_ms(self) -> int:
        milliseconds = self._contents.document.get(MEMBER, {}).get("build_ms")
        return milliseconds if type(milliseconds) is int else 0

    @property
    def is_imported(self) -> bool:
        """Whether it came from elsewhere, now or before it was stored. Only such a pack needs a signature."""
        origin = member_of(self._contents.document).get("origin", "built")
        return self.source.is_from_elsewhere or origin not in ("built", "added")

    @property
    def total_size(self) -> int:
        """The bytes of its JSON, binary and extra files."""
        return len(self.raw) + len(self.binary) + sum(map(len, self.files.values()))

    def read_info(self) -> bytes | None:
        """Read the `.info` beside the JSON. One that has travelled has a sha256, and must still match it."""
        info = read_info_bytes(self.path, self.source)
        expected = member_of(self._contents.document).get("info_sha256")
        return info if expected is None or hashlib.sha256(info or b"").hexdigest() == expected else None

    def sealed(
        self, name: str | None = None, path: str | None = None, *, rename: bool = True, **fields: Unpack[Member]
    ) -> KernelPack:
        """Return this kernel as kcache writes it, under the stem `name`, with `fields` set in the member."""
        name, raw, document = name or self.name, self.raw, dict(self._contents.document)
        member = member_of(document)
        if rename and "binFileName" in document:
            document["binFileName"] = name  # CANN finds the binary by this key
        if not member:
            # An AKG kernel has these from its `.info`, which is not covered and may not travel.
            args, features = self.json_info.args, list(self.json_info.needs.cpu_features)
            fields |= Member(suffix=self.suffix, size=len(self.binary), args=None if args is None else list(args))
            if features:
                fields["needs"] = {"cpu_features": features}
        is_same = document == self._contents.document and all(member.get(key) == new for key, new in fields.items())
        if not (is_same and is_untouched(raw)):
            raw, document = seal(document, fields)
        source = DISK_ELSEWHERE if self.source.is_from_elsewhere else DISK
        contents = Contents(name, path, raw, document, self.binary, self.sha256, self.suffix, self.files, None, source)
        return pack_of(contents)

    def with_files(self, files: Mapping[str, bytes]) -> KernelPack:
        """Return this kernel with other extra files."""
        changed = pack_of(self._contents._replace(files=MappingProxyType(dict(files))))
        return changed.sealed(files=describe_files(files))

    def with_only(self, function: str) -> KernelPack:
        """Return this library with a JSON that lists only one of its functions.

        The choice is in the JSON, so it counts for `==` and survives copying, serializing and storing. It has
        no key, or it could answer for the whole library.
        """
        listed = self.metadata.get("kernelList") or ()
        chosen = [each for each in listed if each["kernelName"] == function]
        if len(chosen) in (0, len(listed)):
            return self
        raw, document = seal({**self._contents.document, "kernelList": chosen}, Member(key=None, signed_by=None))
        return pack_of(self._contents._replace(raw=raw, document=document, json_info=None))


def pack_of(contents: Contents, kind: type[KernelPack] = KernelPack) -> KernelPack:
    pack = object.__new__(kind)
    _set_once(pack, "_contents", contents)
    return pack


def why_past_limit(pack: KernelPack) -> str | None:
    """Return why no reader would take this pack, if it is too large. It can still be used in memory."""
    parts = [("its binary", pack.binary, MAX_BINARY_BYTES)]
    parts += [(f"its file {label!r}", data, MAX_BINARY_BYTES) for label, data in pack.files.items()]
    parts.append(("its JSON, with the list of its files,", pack.raw, MAX_JSON_BYTES))
    for what, data, limit in parts:
        if len(data) > limit:
            return f"{pack.name}: {what} is {len(data):,} bytes, past the limit of {limit >> 20:,} MiB"
    return None


def read_pack(path: str, source: Source = DISK) -> KernelPack:
    """Read and verify the entry whose JSON is at `path`. Only an absent JSON is a FileNotFoundError."""
    if (pack := read_if_present(path, source)) is None:
        raise absent(path)
    return pack


def read_if_present(path: str, source: Source) -> KernelPack | None:
    if (found := read_json(path, source)) is None:
        return None
    raw, used_at = found
    contents = read_untouched(path, raw, source, used_at) if path[-5:] == ".json" else None
    if contents is None:
        from kernel_cache.pack.read import read_carefully

        contents = read_carefully(path, source)._replace(used_at=used_at)
    return pack_of(contents)


def restore(data: bytes, is_from_elsewhere: bool) -> KernelPack:
    """Unpickle a pack."""
    from kernel_cache.pack.serialize import deserialize

    return pack_of(deserialize(data, DISK_ELSEWHERE if is_from_elsewhere else DISK))


restore.__module__ = "kernel_cache.pack.wire"


def meaning_of(pack: KernelPack, *, with_added_keys: bool = False) -> dict[str, Any]:
    """Return all that makes a kernel what it is, besides its binary. Keys that were added after sealing do not."""
    document = pack.metadata if with_added_keys else covered(pack.metadata)
    metadata = {key: _as_meant(document[key]) for key in document if key not in (MEMBER, "binFileName", "sha256")}
    info = pack.json_info
    own = {name: getattr(info, name) for name in ("args", "global_size", "local_size", "shared_memory")}
    own["needs"] = {name: getattr(info.needs, name) for name in ("cpu_features", "gpu_archs", "device")}
    own |= {name: pack.member.get(name) for name in ("signatures", "files", "operator", "operators")}
    return metadata | {MEMBER: own | {"suffix": pack.suffix}}


def _meaning(pack: KernelPack) -> bytes:
    return encode(meaning_of(pack), whole_floats_as_integers=True)


def _as_meant(value: Any) -> Any:
    """A JSON value with numbers that were written as text, and hashes in capitals, spelt as usual."""
    if isinstance(value, dict):
        return {key: _as_meant(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_as_meant(item) for item in value]
    if isinstance(value, str) and re.fullmatch(r"0|-?[1-9][0-9]{0,19}", value):
        return int(value)
    return value.lower() if isinstance(value, str) and re.fullmatch(r"[0-9A-F]{64}", value) else value
