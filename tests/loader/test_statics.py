"""Libraries that kcache did not compile, whose statics the dynamic loader would merge."""

import pytest

from kernel_cache import KernelPack, LoadError

from support.samples import compile_c

SOURCE = """#include <memory>
inline const int *%s() { static %s int values[2] = {%d}; return values; }
extern "C" void answer(int *x) { x[0] = *std::make_shared<int>(*%s() + %d); }"""


def answer(manager, function, qualifier, value, added=0, flags=()):
    binary = compile_c(SOURCE % (function, qualifier, value, function, added), *flags, compiler="g++", suffix=".cpp")
    return manager.load(KernelPack.create("answer", binary, ".so", args=["out x: int32[1]"]))()[0]


def test_library_that_would_get_anothers_static_is_refused(manager):
    assert answer(manager, "counts", "", 1) == 1
    with pytest.raises(LoadError, match=r"would share the static _ZZ6counts\w+ .* -fno-gnu-unique"):
        answer(manager, "counts", "", 2)
    assert answer(manager, "counts", "", 2, flags=["-fno-gnu-unique"]) == 2


def test_only_equal_constants_may_be_shared(manager):
    assert [answer(manager, "table", "const", 1, added) for added in (0, 10)] == [1, 11]
    with pytest.raises(LoadError, match="would share the static"):
        answer(manager, "table", "const", 2)
