"""What Triton is about to compile. It gives its cache manager nothing but a hash.

Just before, it has the source and then the back end parse their options, so those two calls show all that the hash
stands for. They are methods, and so are seen through any copy of `triton.compile`. With TRITON_CACHE_MANAGER alone,
the first compile is what imports kcache, too late for its own calls. Its objects are looked for among the living.
"""

import gc
import itertools
import sys
import threading
from functools import partial
from hashlib import sha256
from typing import Any

import triton

from kernel_cache import RuntimeHook, UncacheableError

HOOK = RuntimeHook("triton", feature="kernels", builds_in=["triton:runtime.cache.get_cache_manager"])
_parsed = threading.local()


@HOOK.around("triton:compiler.compiler.ASTSource.parse_options")
@HOOK.around("triton:compiler.compiler.IRSource.parse_options")
def _note_source(original: Any, self: Any) -> Any:
    _parsed.parts = [self]
    return original()


def _note_options(original: Any, backend: Any, *arguments: Any, **more: Any) -> Any:
    options = original(backend, *arguments, **more)
    if hasattr(_parsed, "parts"):
        _parsed.parts[1:] = [backend, options]
    return options


@HOOK.on_import("triton")
def _watch_backends(_triton: Any) -> None:
    for backend in triton.backends.backends.values():
        HOOK.replace(backend.compiler, "parse_options", None, _note_options)
        # The oldest versions load a driver by its path, so no patch finds the functions that it has imported.
        imported = backend.driver.__init__.__globals__
        for module, name in ((triton.runtime.cache, "get_cache_manager"), (triton.runtime.build, "_build")):
            if name in imported and imported["__name__"] not in sys.modules:
                imported[name] = partial(_call_present, module, name)


def _call_present(module: Any, name: str, /, *arguments: Any, **options: Any) -> Any:
    return getattr(module, name)(*arguments, **options)


def take_compile() -> list[Any] | None:
    """Return the source, the back end and the options of this thread's compile, if the patches have seen them."""
    parts: list[Any] = vars(_parsed).pop("parts", [])
    return parts if len(parts) == 3 else None


def find_compile(key: str, filename: str, environment: dict[str, str]) -> list[Any]:
    """Return those of which Triton has made this hash, or raise UncacheableError."""
    compiler, found = triton.compiler.compiler, []
    own_hash = (getattr(triton.runtime.cache, "triton_key", None) or compiler.triton_key)()
    sources = instances_of(compiler.ASTSource, compiler.IRSource)
    named = [source for source in sources if filename == f"{source.name[:150]}.json"]
    for backend in instances_of(*(each.compiler for each in triton.backends.backends.values())):
        for source, options in itertools.product(named, instances_of(type(backend.parse_options({})))):
            text = f"{own_hash}-{source.hash()}-{backend.hash()}-{options.hash()}-{sorted(environment.items())}"
            if spelt(sha256(text.encode()).hexdigest()) == key:
                found.append([source, backend, options])
    # Two threads may compile one kernel, and two different kernels may have one hash.
    if not found or any(vars(each[0]) != vars(found[0][0]) for each in found):
        raise UncacheableError("kcache cannot see its source")
    return found[0]


def instances_of(*classes: type) -> list[Any]:
    kinds = [*classes, *itertools.chain.from_iterable(map(type.__subclasses__, classes))]
    return [each for each in gc.get_referrers(*kinds) if type(each) in kinds]


def spelt(key: str) -> str:
    """Return a hash as Triton gives it to a manager."""
    stock = triton.runtime.cache
    return str((getattr(stock, "_base32", None) or stock._base64)(key))  # noqa: SLF001 (Triton has no public way)
