"""Graphs that are bundled into their autograd entry, as by `aot_compile` and `standalone_compile(aot=True)`.

torch looks such a graph up only by the autograd key, which may hold a UUID, and cannot be trusted with a custom
operator. So Inductor is made to use its cache of FX graphs as for any other, and torch then bundles what that gives.
This is a part of the feature in `graphs.py`.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from kernel_cache import Scope

from .state import inductor

_will_be_bundled: Scope[bool] = Scope()


def is_on() -> bool:
    return bool(sys.modules["torch._functorch.config"].bundled_autograd_cache)


def has_nothing_to_compile(graph: Any) -> bool:
    """Unless it is bundling, Inductor hands such a graph back as a plain function, which cannot be bundled."""
    return not sys.modules["torch._dynamo.utils"].count_calls(graph.graph)


@contextmanager
def through_the_graph_cache() -> Iterator[None]:
    with _will_be_bundled.enter(True), sys.modules["torch._functorch.config"].patch(bundled_autograd_cache=False):
        yield


def will_be_saved_again() -> bool:
    """Whether the graph that Inductor is loading or compiling goes on into an autograd entry."""
    return _will_be_bundled.get() is not None


def compile_with_kernels(compile_graph: Callable[[], Any]) -> Any:
    """Compile a graph that has no key. Inductor would not collect its Triton kernels, which a bundle must have."""
    if not will_be_saved_again():
        return compile_graph()
    bundler = inductor("triton_bundler").TritonBundler
    bundler.begin_compile()
    try:
        graph = compile_graph()
        graph.set_triton_bundle(bundler.collect()[0])
        return graph
    finally:
        bundler.end_compile()
