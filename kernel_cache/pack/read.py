"""Reading an entry of any dialect with every check, and naming the cause when one fails.

A binary that is not under the JSON's stem is looked for under `binFileName`, then beside the file that a linked JSON
points to. `filePath` is never followed. Removing an entry leaves a binary that it found in either of these ways, since
other entries may share it. If an AKG kernel has both its `.so` and its `.o`, both are checked, and the `.so` is what is
loaded or copied.

Of a repeated key, the last counts. Whether a JSON is a kernel's is judged by its keys. JSON that cannot be parsed is
damage if it starts like a kernel's, or if a binary shares its stem and it does not show itself to be something else;
otherwise it is skipped. A file that is over 1 MiB larger than its JSON states is refused unread. A mismatch counts as
damage only if the JSON was the same file before and after.
"""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from hashlib import sha256
from types import MappingProxyType
from typing import Any

from kernel_cache.errors import DamagedError, NotAKernelError, brief
from kernel_cache.pack.contents import Contents
from kernel_cache.pack.diagnose import describe_mismatch
from kernel_cache.pack.enums import Dialect
from kernel_cache.pack.files import DISK, MAX_BINARY_BYTES, MAX_JSON_BYTES, PastLimitError, Source
from kernel_cache.pack.info import has_our_info, read_info
from kernel_cache.pack.json_info import KernelJsonInfo, Needs
from kernel_cache.pack.jsonio import CUT_SHORT, parse_json
from kernel_cache.pack.member import MEMBER, check_seal, listed_files, member_of
from kernel_cache.pack.names import BINARY_SUFFIXES, FILES_SUFFIX, is_file_name
from kernel_cache.pack.tensors import akg_args, akg_cpu_features

_KERNEL_KEYS = frozenset(
    ("binFileName", "binFileSuffix", "blockDim", "blockIdx.x", "kernelList", "kernelName", "magic", "objSha256")
)
_ATTEMPTS = 4
# A file that has grown by this much is still read, since its bytes may show why, as converted line ends do.
_MOST_GROWTH_BYTES = 1 << 20


def read_carefully(path: str, source: Source) -> Contents:
    """Read and verify the entry whose JSON is at `path`. Only an absent JSON is a FileNotFoundError.

    A reader holds no lock, so it can meet this:
      1. it reads the JSON;
      2. a writer removes the entry, and may publish another;
      3. it finds no binary, or the new one.
    A mismatch is therefore damage only if the JSON was the same file before and after.
    """
    before = None
    for _ in range(_ATTEMPTS):
        try:
            return _read(path, source)
        except DamagedError:
            after = source.stamp(path)
            if after == before:
                raise
            before = after
    return _read(path, source)


def read_document(path: str, source: Source = DISK) -> tuple[bytes, dict[str, Any]]:
    """A kernel's JSON as bytes and as a value, judged by content to be one; its binary is not read."""
    try:
        raw = source.read(path, MAX_JSON_BYTES)
        document = parse_json(raw, path)
    except DamagedError as error:
        if _was_a_kernels(path, source, is_cut_short=CUT_SHORT in str(error)):
            raise
        source.stamp(path)  # if a writer has just removed the entry, it is absent
        raise NotAKernelError(str(error)) from None
    if isinstance(document, dict):
        signs = len(_KERNEL_KEYS.intersection(document))
        if isinstance(document.get(MEMBER), dict):
            signs += 1
        # Plenty of other JSON has a sha256, so that alone is no sign.
        if signs > 1 or (signs == 1 and ("sha256" in document or _has_binary(path, source))):
            return raw, document
    raise NotAKernelError(f"{path}: is JSON, but not a kernel's: it does not name a kernel and its binary")


def read_checked(path: str, source: Source = DISK) -> tuple[bytes, dict[str, Any], KernelJsonInfo]:
    """Like `read_document`, and check the metadata too."""
    raw, document = read_document(path, source)
    check_seal(raw, document, path)
    return raw, document, KernelJsonInfo.parse(document, path)


def stated_binary(path: str, info: KernelJsonInfo, source: Source) -> tuple[int, str]:
    """Return the size and the stated sha256 of an entry's binary, which is not read."""
    for base in _bases(path, source):
        folder, stem = os.path.split(base)
        for name in binary_names(stem, info):
            with suppress(FileNotFoundError):
                size = source.size(os.path.join(folder, name))
                return size, expected_sha256(info, os.path.splitext(name)[1])
    raise DamagedError(_no_binary(path, info, source))


def binary_names(stem: str, info: KernelJsonInfo) -> list[str]:
    """Where a binary may be: MindSpore goes by the JSON's stem, CANN by `binFileName`."""
    suffix = info.bin_file_suffix
    stems = [stem]
    if suffix == ".so" and info.magic:
        stems.append("lib" + stem)
    if info.bin_file_name:
        stems.append(info.bin_file_name)
    elif info.dialect in (Dialect.AKG_CPU, Dialect.AKG_CUDA):
        stems.append(info.kernel_name.rpartition("_kernel")[0] or stem)
    suffixes = dict.fromkeys([suffix, ".o"] if info.obj_sha256 else [suffix])
    names = [each + ending for each in dict.fromkeys(stems) for ending in suffixes]
    return [name for name in names if is_file_name(name)]


def expected_sha256(info: KernelJsonInfo, suffix: str) -> str:
    return info.obj_sha256 if suffix == ".o" and info.obj_sha256 else info.sha256


def verified_files(
    document: Mapping[str, Any], path: str, folder: str, read: Callable[[str, object], bytes]
) -> Mapping[str, bytes]:
    """Each extra file, fetched with `read(folder + label, its stated size)` and checked against its sha256."""
    files = {}
    for label, record in listed_files(document, path).items():
        try:
            files[label] = data = read(folder + label, record.get("size"))
        except (FileNotFoundError, NotADirectoryError):
            raise DamagedError(f"{path}: its extra file {folder}{label} is missing") from None
        if sha256(data).hexdigest() != record["sha256"]:
            raise DamagedError(_mismatch(folder + label, data, record["sha256"], path, record))
    return MappingProxyType(files)


def _read(path: str, source: Source) -> Contents:
    raw, document, info = read_checked(path, source)
    for base in _bases(path, source):
        if found := _find_binary(path, base, info, document, source):
            break
    else:
        raise DamagedError(_no_binary(path, info, source))
    binary, suffix = found
    extra = verified_files(document, path, f"{base}{FILES_SUFFIX}/", partial(_read_stated, source, path))
    if info.dialect in (Dialect.AKG_CPU, Dialect.AKG_CUDA) and MEMBER not in document:
        request = read_info(base + ".json", source)
        needs = Needs(cpu_features=akg_cpu_features(request) if info.dialect is Dialect.AKG_CPU else ())
        args = akg_args(request, info.kernel_name, info.workspaces)
        info = replace(info, bin_file_suffix=suffix, args=args, needs=needs)
    digest = expected_sha256(info, suffix)
    return Contents(_stem(path), path, raw, document, binary, digest, suffix, extra, info, source)


def _bases(path: str, source: Source) -> Iterator[str]:
    """Where an entry's other files are: beside its JSON, else beside the file that this links to."""
    yield os.path.splitext(path)[0]
    if source.is_link(path):
        yield os.path.splitext(os.path.realpath(path))[0]


def _stem(path: str) -> str:
    return os.path.splitext(os.path.basename(path))[0]


def _find_binary(
    path: str, base: str, info: KernelJsonInfo, document: Mapping[str, Any], source: Source
) -> tuple[bytes, str] | None:
    """The binary and its suffix, or None if there is no such file at all."""
    folder, stem = os.path.split(base)
    member = member_of(document)
    names = binary_names(stem, info)
    mismatch = None
    for name in names:
        file = os.path.join(folder, name)
        file_stem, suffix = os.path.splitext(name)
        if member and suffix != info.bin_file_suffix:
            continue
        try:
            data = _read_stated(source, path, file, member.get("size"))
        except FileNotFoundError:
            continue
        expected = expected_sha256(info, suffix)
        if sha256(data).hexdigest() == expected:
            if suffix != ".o" and info.obj_sha256 and not member:
                _check_akg_object(os.path.join(folder, file_stem + ".o"), info.obj_sha256, path, source)
            return data, suffix
        mismatch = mismatch or _mismatch(file, data, expected, path, member)
        # Beside a renamed foreign JSON, the file with its stem may be another kernel's. Otherwise it is
        # the entry's own, and a good copy under another name must not hide the damage.
        if member or not info.bin_file_name:
            break
    if mismatch:
        raise DamagedError(mismatch)
    return None


def _read_stated(source: Source, json_path: str, file: str, size: object) -> bytes:
    """Read a file, unless it is far larger than the `size` that its JSON states."""
    if not isinstance(size, int) or size + _MOST_GROWTH_BYTES > MAX_BINARY_BYTES:
        return source.read(file, MAX_BINARY_BYTES)
    try:
        return source.read(file, size + _MOST_GROWTH_BYTES)
    except PastLimitError:
        stated = f"{os.path.basename(json_path)} says {size:,} bytes"
        raise DamagedError(f"{file}: is far larger than it should be, and is not read; {stated}") from None


def _check_akg_object(file: str, expected: str, path: str, source: Source) -> None:
    """Some MindSpore versions load the `.o` even where the `.so` is there, so a bad one is damage too."""
    with suppress(FileNotFoundError):
        data = source.read(file, MAX_BINARY_BYTES)
        if sha256(data).hexdigest() != expected:
            raise DamagedError(_mismatch(file, data, expected, path, {}))


def _mismatch(file: str, data: bytes, expected: str, json_path: str, record: Mapping[str, Any]) -> str:
    size = record.get("size")
    return describe_mismatch(file, data, expected, os.path.basename(json_path), size if isinstance(size, int) else None)


def _no_binary(path: str, info: KernelJsonInfo, source: Source) -> str:
    names = binary_names(_stem(path), info)
    message = f"{path}: its binary is missing: there is no {' or '.join(names)} beside it"
    if info.bin_file_name and not is_file_name(info.bin_file_name):
        return f"{message}, and binFileName {brief(info.bin_file_name)} is not a plain file name"
    for name in names:
        if source.is_link(os.path.join(os.path.dirname(path), name)):
            return f"{path}: its binary is missing: {name} is a broken symbolic link"
    return message


def _has_binary(path: str, source: Source) -> bool:
    base = os.path.splitext(path)[0]
    return any(base + suffix != path and source.exists(base + suffix) for suffix in BINARY_SUFFIXES)


def _was_a_kernels(path: str, source: Source, is_cut_short: bool) -> bool:
    """For JSON that cannot be parsed: it has a kernel's keys, or a binary and nothing to say otherwise."""
    start = source.start(path, 4096).replace(b"\0", b"")  # the zeros of UTF-16 and UTF-32
    keys = {key.decode() for key in re.findall(rb'"([\w.]+)"\s*:', start)}
    if keys & {"kernelName", "binFileName", "blockIdx.x"} or has_our_info(os.path.splitext(path)[0], source):
        return True
    return (is_cut_short or not keys or bool(keys & _KERNEL_KEYS)) and _has_binary(path, source)
