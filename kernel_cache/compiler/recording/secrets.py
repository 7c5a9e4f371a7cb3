"""Keeping the environment's values out of what is stored, since any of them may be a password.

A compiler's own settings may be stored, and so may the variables that a kernel names in `env`. Any other value is
masked in messages and in the flags that an entry lists. A result or a record that holds one is not cached.

A value that also stands in a file that the build read, without its variable's name, is taken for that file's text.
"""

import json
import os
import re
from collections.abc import Collection, Mapping
from typing import Any

from kernel_cache.compiler.dependencies import variables
from kernel_cache.compiler.dependencies.facts import facts_in, short_hash
from kernel_cache.compiler.dependencies.search import paths_read, searchable
from kernel_cache.compiler.invocation import Invocation
from kernel_cache.compiler.scratch import SEARCH_PATH_VARIABLES
from kernel_cache.errors import UncacheableError
from kernel_cache.hardware import opencl
from kernel_cache.pack.pack import KernelPack
from kernel_cache.store.formats.deps import Groups
from kernel_cache.store.key import KernelKey

_SETTINGS = frozenset(
    (
        *("CC", "CXX", "CUDACXX", "CUDAHOSTCXX", "OBJCOPY", "CFLAGS", "CXXFLAGS", "CPPFLAGS", "CUDAFLAGS", "LDFLAGS"),
        *("CUDAARCHS", "TORCH_CUDA_ARCH_LIST", "SOURCE_DATE_EPOCH", *SEARCH_PATH_VARIABLES, *opencl.VARIABLES),
        *(*variables.OF_CC, *variables.OF_NVCC, *variables.LESSER, *variables.LESSER_OF_NVCC, *variables.OF_THE_LOADER),
    )
)
# A shorter value, such as a rank or `true`, turns up in any binary by chance.
_SHORTEST_VALUE = 6
_FIELDS_WITH_FLAGS = ("flags", "defines", "command", "environment")


class KeyWithoutSecrets(KernelKey):
    """A key whose flags are masked where they are listed. A shell may have put a variable's value in one."""

    __slots__ = ()

    def recorded_fields(self) -> dict[str, Any]:
        fields, values = super().recorded_fields(), _private_values()
        return fields | {name: _masked(fields[name], values) for name in _FIELDS_WITH_FLAGS if name in fields}


def without_secrets(invocation: Invocation, pack: KernelPack, messages: Collection[str], groups: Groups) -> KernelPack:
    """Return the pack with its `messages` masked. Raise UncacheableError if another part or the record has a value."""
    if not invocation.may_read_any_variable and not invocation.why_doubtful():
        return pack  # a plain compiler reads only its own settings
    results = [pack.binary, pack.raw, *(data for label, data in pack.files.items() if label not in messages)]
    names = [name for group in groups.values() for leaves in group["absent"].values() for name in leaves]
    results.append(os.fsencode("\0".join([*names, *(fact.subject for fact in facts_in(groups.values()))])))
    printed = {label: os.fsdecode(pack.files[label]) for label in messages}
    given = repr(invocation.fields(invocation.movable))
    in_results, in_messages = {}, {}
    for name, value in _private_values().items():
        # What the user wrote in a flag is meant to be compiled in.
        is_meant = name in invocation.named_variables or value in given
        if not is_meant and any(spelling in data for spelling in _spellings(value) for data in results):
            in_results[name] = value
        if any(value in text for text in printed.values()):
            in_messages[name] = value
    taken = _not_from_files(invocation, groups, in_results | in_messages)
    if name := min(taken.keys() & in_results.keys(), default=""):
        raise UncacheableError(f"it holds the value of the variable {name}, which may be a secret")
    if not taken:
        return pack
    return pack.with_files({**pack.files, **{label: os.fsencode(_masked(printed[label], taken)) for label in printed}})


def _private_values() -> dict[str, str]:
    return {
        name: value for name, value in os.environ.items() if len(value) >= _SHORTEST_VALUE and name not in _SETTINGS
    }


def _is_path_here(value: str) -> bool:
    return value.startswith("/") and os.path.exists(value)


def _spellings(value: str) -> set[bytes]:
    return {os.fsencode(value), json.dumps(value)[1:-1].encode()}


def _not_from_files(invocation: Invocation, groups: Groups, values: Mapping[str, str]) -> dict[str, str]:
    """Leave out the values that the build could as well have taken from a file or a path, such as a target's name."""
    left = {name: value for name, value in values.items() if not _is_path_here(value)}
    if not left:
        return left
    movable = invocation.movable
    paths = [
        invocation.program.command[0],
        *(path for group in groups.values() for path in paths_read(invocation.host, movable, group)),
    ]
    folders = [movable.path_of(folder) for group in groups.values() for folder in group["absent"]]
    subjects = [movable.path_of(fact.subject) for fact in facts_in(groups.values())]
    on_disk = "\0".join([*paths, *filter(os.path.lexists, [*folders, *subjects]), os.path.realpath(invocation.root)])
    left = {name: value for name, value in left.items() if value not in on_disk}
    for path in paths:
        if not left:
            break
        with searchable(path) as data:
            for name, value in list(left.items()):
                # A file that has the name too, as `.env` does, is where the variable itself came from.
                if data.find(os.fsencode(value)) >= 0 and data.find(os.fsencode(name)) < 0:
                    del left[name]
    return left


def _masked(field: Any, values: Mapping[str, str]) -> Any:
    """Put a variable's name and a hash wherever the field, which is JSON, has its value."""
    if isinstance(field, dict):
        return {_masked(name, values): _masked(item, values) for name, item in field.items()}
    if isinstance(field, list):
        return [_masked(item, values) for item in field]
    if not isinstance(field, str):
        return field
    names = {value: name for name, value in sorted(values.items()) if value in field and not _is_path_here(value)}
    if not names:
        return field
    longest_first = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    return re.sub(longest_first, lambda found: f"<{names[found[0]]} {short_hash(found[0])[:8]}>", field)
