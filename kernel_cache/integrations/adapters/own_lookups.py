"""For runtimes that have no adapter, and whose function in the table does not compile at every call.

Each function gets a call of that one, and says whether it will compile.
"""

from kernel_cache.integrations.kit.patch import Call


def _pyopencl(call: Call) -> bool:
    """A program that is made of binaries has no source, and nor has one that `build_program` is about to store."""
    return "_source" in vars(call.arguments[0])


def _taichi(call: Call) -> bool:
    """A `ti.func` comes here too, as a part of its kernel."""
    return bool(call.options.get("is_kernel", True))


WILL_COMPILE = {"pyopencl": _pyopencl, "taichi": _taichi}
