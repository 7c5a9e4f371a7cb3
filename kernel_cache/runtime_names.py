"""The runtimes that kcache can go under, and which of them the environment chooses.

Every Python of a job imports this at its start, so it imports next to nothing.
"""

import os

RUNTIMES = ("cupy", "deepgemm", "flashinfer", "jax", "numba", "torch", "triton")
# The user's choice. `no_compile` binds the runtimes that it names.
NAMED_VARIABLE = "KCACHE_RUNTIMES"
# Set by `kcache exec` and by a bare `activate()`: all are hooked unless the user has chosen, and none is named.
IMPLIED_VARIABLE = "KCACHE_ALL_RUNTIMES"
# Set by `kcache exec`: a file that each Python with kcache creates, so that one without it does not go unnoticed.
PRESENCE_VARIABLE = "KCACHE_RUN_PRESENCE"


def split_names(text: str) -> set[str]:
    names = set(text.lower().replace(",", " ").split()) - {"none"}
    return names - {"all"} | set(RUNTIMES) if "all" in names else names


def named_runtimes() -> set[str]:
    return split_names(os.environ.get(NAMED_VARIABLE, ""))


def chosen_runtimes() -> set[str]:
    is_implied = os.environ.get(IMPLIED_VARIABLE) and not os.environ.get(NAMED_VARIABLE, "").strip()
    return set(RUNTIMES) if is_implied else named_runtimes()


def why_unknown(names: set[str]) -> str | None:
    unknown = sorted(names.difference(RUNTIMES))
    return f"{unknown[0]!r} is not a runtime; choose among {', '.join(RUNTIMES)}, or all" if unknown else None


def is_exempt_from_no_compile(runtime: str | None) -> bool:
    """Release 1 covered only Triton of these. A job with its bundle has nothing for the others, and must still run."""
    return runtime in RUNTIMES and runtime != "triton" and runtime not in named_runtimes()
