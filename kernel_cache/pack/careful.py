"""Reading an entry of any dialect with every check, and naming the cause when one fails."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from hashlib import sha256
from types import MappingProxyType
from typing import Any

from kernel_cache.errors import DamagedError, NotAKernelError, brief
from kernel_cache.pack.diagnose import describe_mismatch
from kernel_cache.pack.enums import Dialect
from kernel_cache.pack.files import DISK, MAX_BINARY_BYTES, MAX_JSON_BYTES, Files
from kernel_cache.pack.json_info import KernelJsonInfo, Needs
from kernel_cache.pack.jsonio import CUT_SHORT, parse_json
from kernel_cache.pack.names import BINARY_SUFFIXES, FILES_SUFFIX, is_file_name
from kernel_cache.pack.pack import KernelPack
from kernel_cache.pack.request import akg_args, akg_cpu_features, has_our_info, read_info
from kernel_cache.pack.seal import MEMBER, check_seal

_KERNEL_KEYS = frozenset(
    (
        "binFileName",
        "binFileSuffix",
        "blockDim",
        "blockIdx.x",
        "kernelList",
        "kernelName",
        "magic",
        "objSha256",
    )
)
_ATTEMPTS = 4


def read_carefully(path: str, files: Files = DISK) -> KernelPack:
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
            return _read(path, files)
        except DamagedError:
            after = files.stamp(path)
            if after == before:
                raise
            before = after
    return _read(path, files)


def read_document(path: str, files: Files = DISK) -> tuple[bytes, dict[str, Any]]:
    """A kernel's JSON as bytes and as a value, judged by content to be one; its binary is not read."""
    try:
        raw = files.read(path, MAX_JSON_BYTES)
        document = parse_json(raw, path)
    except DamagedError as error:
        if _was_a_kernels(path, files, is_cut_short=CUT_SHORT in str(error)):
            raise
        files.stamp(path)  # if a writer has just removed the entry, it is absent
        raise NotAKernelError(str(error)) from None
    if isinstance(document, dict):
        signs = len(_KERNEL_KEYS.intersection(document)) + isinstance(document.get(MEMBER), dict)
        # Plenty of other JSON has a sha256, so that alone is no sign.
        if signs > 1 or (signs == 1 and ("sha256" in document or _has_binary(path, files))):
            return raw, document
    raise NotAKernelError(f"{path}: is JSON, but not a kernel's: it does not name a kernel and its binary")


def read_summary(path: str, files: Files = DISK) -> tuple[KernelJsonInfo, int, str]:
    """An entry's metadata, with the size and stated sha256 of its binary, which is not read."""
    raw, document = read_document(path, files)
    check_seal(raw, document, path)
    info = KernelJsonInfo.parse(document, path)
    for base in _bases(path, files):
        folder, stem = os.path.split(base)
        for name in binary_names(stem, info):
            with suppress(FileNotFoundError):
                size = files.size(os.path.join(folder, name))
                return info, size, expected_sha256(info, os.path.splitext(name)[1])
    raise DamagedError(_no_binary(path, info, files))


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


def listed_files(document: Mapping[str, Any], path: str) -> Mapping[str, Mapping[str, Any]]:
    """The further files that our member lists, each with its `sha256` and `size`."""
    listed = document.get(MEMBER, {}).get("files", {})
    if not isinstance(listed, dict):
        raise DamagedError(f"{path}: its further files are {brief(listed)}, not an object")
    for label, record in listed.items():
        if not is_file_name(label):
            raise DamagedError(f"{path}: the label {brief(label)} is not a plain file name")
        if not isinstance(record, dict) or not isinstance(record.get("sha256"), str):
            raise DamagedError(f"{path}: the further file {label!r} has no sha256")
    return listed


def verified_files(
    document: Mapping[str, Any], path: str, folder: str, read: Callable[[str], bytes]
) -> Mapping[str, bytes]:
    """Each further file, fetched with `read(folder + label)` and checked against its sha256."""
    files = {}
    for label, record in listed_files(document, path).items():
        try:
            files[label] = data = read(folder + label)
        except (FileNotFoundError, NotADirectoryError):
            raise DamagedError(f"{path}: its further file {folder}{label} is missing") from None
        if sha256(data).hexdigest() != record["sha256"]:
            raise DamagedError(_mismatch(folder + label, data, record["sha256"], path, record))
    return MappingProxyType(files)


def _read(path: str, files: Files) -> KernelPack:
    raw, document = read_document(path, files)
    check_seal(raw, document, path)
    info = KernelJsonInfo.parse(document, path)
    for base in _bases(path, files):
        if found := _find_binary(path, base, info, document, files):
            break
    else:
        raise DamagedError(_no_binary(path, info, files))
    binary, suffix = found
    further = verified_files(document, path, f"{base}{FILES_SUFFIX}/", lambda each: files.read(each, MAX_BINARY_BYTES))
    if info.dialect in (Dialect.AKG_CPU, Dialect.AKG_CUDA) and MEMBER not in document:
        request = read_info(base + ".json", files)
        needs = Needs(cpu_features=akg_cpu_features(request) if info.dialect is Dialect.AKG_CPU else ())
        args = akg_args(request, info.kernel_name, info.workspaces)
        info = replace(info, bin_file_suffix=suffix, args=args, needs=needs)
    pack = KernelPack(_stem(path), path, raw, document, binary, expected_sha256(info, suffix), suffix, further, info)
    pack._beside = files
    return pack


def _bases(path: str, files: Files) -> Iterator[str]:
    """Where an entry's other files are: beside its JSON, else beside the file that this links to."""
    yield os.path.splitext(path)[0]
    if files.is_link(path):
        yield os.path.splitext(os.path.realpath(path))[0]


def _stem(path: str) -> str:
    return os.path.splitext(os.path.basename(path))[0]


def _find_binary(
    path: str, base: str, info: KernelJsonInfo, document: Mapping[str, Any], files: Files
) -> tuple[bytes, str] | None:
    """The binary and its suffix, or None if there is no such file at all."""
    folder, stem = os.path.split(base)
    member = document.get(MEMBER, {})
    names = binary_names(stem, info)
    mismatch = None
    for name in names:
        file = os.path.join(folder, name)
        file_stem, suffix = os.path.splitext(name)
        if member and suffix != info.bin_file_suffix:
            continue
        try:
            data = files.read(file, MAX_BINARY_BYTES)
        except FileNotFoundError:
            continue
        expected = expected_sha256(info, suffix)
        if sha256(data).hexdigest() == expected:
            if suffix != ".o" and info.obj_sha256 and not member:
                _check_akg_object(os.path.join(folder, file_stem + ".o"), info.obj_sha256, path, files)
            return data, suffix
        mismatch = mismatch or _mismatch(file, data, expected, path, member)
        # Beside a renamed foreign JSON, the file with its stem may be another kernel's. Otherwise it is
        # the entry's own, and a good copy under another name must not hide the damage.
        if member or not info.bin_file_name:
            break
    if mismatch:
        raise DamagedError(mismatch)
    return None


def _check_akg_object(file: str, expected: str, path: str, files: Files) -> None:
    """Some MindSpore versions load the `.o` even where the `.so` is there, so a bad one is damage too."""
    with suppress(FileNotFoundError):
        data = files.read(file, MAX_BINARY_BYTES)
        if sha256(data).hexdigest() != expected:
            raise DamagedError(_mismatch(file, data, expected, path, {}))


def _mismatch(file: str, data: bytes, expected: str, json_path: str, record: Mapping[str, Any]) -> str:
    size = record.get("size")
    return describe_mismatch(file, data, expected, os.path.basename(json_path), size if isinstance(size, int) else None)


def _no_binary(path: str, info: KernelJsonInfo, files: Files) -> str:
    names = binary_names(_stem(path), info)
    message = f"{path}: its binary is missing: there is no {' or '.join(names)} beside it"
    if info.bin_file_name and not is_file_name(info.bin_file_name):
        return f"{message}, and binFileName {brief(info.bin_file_name)} is not a plain file name"
    for name in names:
        if files.is_link(os.path.join(os.path.dirname(path), name)):
            return f"{path}: its binary is missing: {name} is a broken symbolic link"
    return message


def _has_binary(path: str, files: Files) -> bool:
    base = os.path.splitext(path)[0]
    return any(base + suffix != path and files.exists(base + suffix) for suffix in BINARY_SUFFIXES)


def _was_a_kernels(path: str, files: Files, is_cut_short: bool) -> bool:
    """For JSON that cannot be parsed: it has a kernel's keys, or a binary and nothing to say otherwise."""
    start = files.start(path, 4096).replace(b"\0", b"")  # the zeros of UTF-16 and UTF-32
    keys = {key.decode() for key in re.findall(rb'"([\w.]+)"\s*:', start)}
    if keys & {"kernelName", "binFileName", "blockIdx.x"} or has_our_info(os.path.splitext(path)[0], files):
        return True
    return (is_cut_short or not keys or bool(keys & _KERNEL_KEYS)) and _has_binary(path, files)
