"""The code that makes a compiler instantiate functions by their C++ names, and tell us their symbols.

A name may hold typedefs, macros and constants, so only the compiler can say which symbol it means.
"""

import re
from collections.abc import Collection, Sequence

from kernel_cache.source.entry import split_overload

# Chooses the overload that has these parameters, whatever it returns.
_OVERLOAD = (
    "template <class... kcache_Types> struct kcache_overload { template <class kcache_Result> "
    "static constexpr auto of(kcache_Result (*kcache_f)(kcache_Types...)) -> decltype(kcache_f) "
    "{ return kcache_f; } };\n"
)
# A function that takes the entry's own parameters and calls it. It is exported, even if the entry is static.
_FORWARDER = (
    'template <class... kcache_Types> __attribute__((visibility("default"))) '
    "void kcache_entry_{number}(kcache_Types... kcache_values) "
    "{{ (void)({address})(static_cast<kcache_Types &&>(kcache_values)...); }} "
    "template <class kcache_Result, class... kcache_Types> "
    "constexpr auto kcache_choose_{number}(kcache_Result (*)(kcache_Types...)) -> void (*)(kcache_Types...) "
    "{{ return &kcache_entry_{number}<kcache_Types...>; }} "
    "__attribute__((used)) static const auto kcache_kept_{number} = kcache_choose_{number}({address});\n"
)
# The kernel's address is loaded inside a comment of the PTX, which so names its symbol and adds no code.
_MARKER = (
    'extern "C" __device__ __noinline__ __attribute__((used)) void kcache_entry_{number}() '
    '{{ asm volatile("/*"); asm volatile("%0" :: "l"({address})); asm volatile("*/"); }}\n'
)


def forwarders(names: Sequence[str]) -> str:
    """Return the code for a C++ compiler."""
    addresses = map(_address_of_function, names)
    return _OVERLOAD + "".join(_FORWARDER.format(number=number, address=each) for number, each in enumerate(addresses))


def forwarder_symbols(names: Sequence[str], functions: Collection[str]) -> dict[str, str]:
    found = (re.match(r"_Z\d+kcache_entry_(\d+)I", symbol) for symbol in sorted(functions))
    return {names[int(each[1])]: each.string for each in found if each}


def markers(names: Sequence[str]) -> str:
    """Return the code for nvcc."""
    return "".join(_MARKER.format(number=number, address=address_of_kernel(name)) for number, name in enumerate(names))


def marked_symbols(names: Sequence[str], ptx: str) -> dict[str, str]:
    found = re.findall(r"\.func kcache_entry_(\d+)\(\s*\)\s*\{[^}]*?mov\.u64\s+%\w+, ([\w$]+);", ptx)
    return {names[int(number)]: symbol for number, symbol in found}


def address_of_kernel(entry: str) -> str:
    """Return C++ for the address of a CUDA kernel, which returns nothing."""
    name, parameters = split_overload(entry)
    return f"&{name}" if parameters is None else f"static_cast<void (*)({parameters})>(&{name})"


def _address_of_function(entry: str) -> str:
    name, parameters = split_overload(entry)
    if parameters is None:
        return f"&{name}"
    return f"kcache_overload<{'' if parameters == 'void' else parameters}>::of(&{name})"
