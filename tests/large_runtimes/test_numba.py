"""Numba under kcache gives what it gives with empty caches, whatever another node has stored."""

import json
import re

import pytest

from kernel_cache import KernelCache, KernelMeta

from support.differential import check_seed, seeds
from support.samples import write_all

GATE = {"options": ["--fail-on-miss"]}
IMPORTS = """
import collections, dataclasses, enum, functools, json, math, os, sys, types
import numba, numpy as np
from numba import extending, njit
from numba.experimental import jitclass
"""
# Each `case_` function is a case. `unchanged` shows that a change does not simply make everything miss.
REPORT = """
@njit(cache=True)
def unchanged(): return 1

def outcome(case):
    try:
        return repr(case())
    except (ArithmeticError, IndexError) as error:
        return repr(error)

print(json.dumps({name: outcome(case) for name, case in list(globals().items()) if name.startswith("case_")}))
assert unchanged() == 1
"""

# A kind of change is the text of `other.py`, in which <<old|new>> marks each edit, and of a `main.py` that has none.
DEFINITIONS = (
    """
def scale(x): ...
@extending.overload(scale)
def _(x): return lambda x: x * <<2|3>>

def pick(x): ...
@dataclasses.dataclass(frozen=True)
class Settings:
    step: int = <<2|3>>
def choose_step(): return Settings().step
@extending.overload(pick)
def _(x):
    step = choose_step()
    return lambda x: x + step

class Unit(enum.Enum):
    FOOT = 1
Unit.FOOT.length = <<2|3>>
def length(): ...
@extending.overload(length)
def _():
    found = Unit.FOOT.length
    return lambda: found

@extending.register_jitable
def jitable(x, step=<<2|3>>): return x + step

@extending.intrinsic
def constant(_context):
    return numba.int64(), lambda context, *_: context.get_constant(numba.int64, <<2|3>>)

@jitclass([("x", numba.int64)])
class Box:
    def __init__(self, x): self.x = x
    def scaled(self): return self.x * <<2|3>>

@jitclass([("size", numba.int64)])
class Bag:
    def __init__(self): pass
@extending.lower_getattr(Bag.class_type.instance_type, "size")
def _(context, *_): return context.get_constant(numba.int64, <<2|3>>)

@numba.vectorize
def ufunc(x): return x * <<2|3>>
""",
    """
@njit(cache=True)
def case_overload(): return other.scale(10)
@njit(cache=True)
def case_python_that_an_overload_runs(): return other.pick(10)
@njit(cache=True)
def case_default_of_a_jitable(): return other.jitable(10)
@njit(cache=True)
def case_intrinsic(): return other.constant()
@njit(cache=True)
def case_jitclass(): return other.Box(10).scaled()
@njit(cache=True)
def case_lowering_for_a_jitclass(): return other.Bag().size
@njit(cache=True)
def case_attribute_of_an_enums_member(): return other.length()
@njit(cache=True)
def case_ufunc(): return other.ufunc(10)
""",
)
TYPES_AND_VALUES = (
    """
REAL = numba.<<float32|float64>>
RECORDS = np.zeros(1, [("x", "<<f4|f8>>")])
TABLE = np.array([1, <<2|3>>])
ZERO = <<0.0|-0.0>>
Pair = collections.namedtuple("Pair", "<<x y|y x>>")
class Level(enum.Enum):
    HIGH = <<2|3>>
nested = types.ModuleType("nested")
nested.STEP = <<2|3>>
""",
    """
@njit(cache=True)
def case_numba_type(): return float(other.REAL(0.1))
@njit(cache=True)
def case_record(): return other.RECORDS.itemsize
@njit(cache=True)
def case_array(): return other.TABLE[1]
@njit(cache=True)
def case_sign_of_zero(): return other.ZERO
@njit(cache=True)
def case_order_of_fields(): return other.Pair(1, 2).x
@njit(cache=True)
def case_module_in_a_variable():
    module = other.nested
    return module.STEP
@njit(cache=True)
def value_of(level): return level.value
def case_enum_as_an_argument(): return value_of(other.Level.HIGH)
""",
)
OPTIONS_AND_SIGNATURES = (
    """
FAST, CHECKED, ERRORS = <<True|False>>, <<False|True>>, "<<python|numpy>>"
LOCAL, RESULT = numba.<<float32|float64>>, "<<float32|float64>>"
fixed = njit("<<float32(float32)|float64(float64)>>")(lambda x: x)
divide = njit(error_model=ERRORS)(lambda x: 1 / x)
rounded = njit(lambda x: x)
<<rounded.compile("float32(float64)")|>>
is_nan = njit(lambda x: math.isnan(x))
njit(fastmath=FAST)(lambda x: is_nan(x))(1.0)
""",
    """
def jitted(*signature, **options): return njit(*signature, cache=True, **options)
def case_fastmath(): return jitted(fastmath=other.FAST)(lambda x: math.isnan(x))(math.nan)
def case_boundscheck(): return jitted(boundscheck=other.CHECKED)(lambda x: x[6])(np.arange(8)[:4])
def case_error_model(): return jitted(error_model=other.ERRORS)(lambda x: 1 / x)(0.0)
def case_return_type(): return jitted(other.RESULT + "(float64)")(lambda x: x)(0.1)
@jitted(locals={"x": other.LOCAL})
def case_type_of_a_local():
    x = 0.1
    return x
def case_callees_signature(): return jitted()(lambda x: other.fixed(x))(0.1)
def case_callees_option(): return jitted()(lambda x: other.divide(x))(0.0)
def case_callee_compiled_beforehand(): return jitted()(lambda x: other.rounded(x))(0.1)
def case_option_that_a_callee_inherited(): return jitted()(lambda x: other.is_nan(x))(math.nan)
""",
)


def write_job(folder, other, main, is_new=False):
    edited = re.sub(r"<<(.*?)\|(.*?)>>", r"\2" if is_new else r"\1", other)
    write_all(folder / "job", {"other.py": IMPORTS + edited, "main.py": f"{IMPORTS}import other\n{main}"})
    return folder / "job/main.py"


@pytest.fixture
def fleet(node, tmp_path):
    """Make nodes that share a remote."""
    return lambda **variables: node(KCACHE_REMOTE=f"file://{tmp_path}/remote", **variables)


def run_on(node, other, main, is_new=False, **options):
    """Run the node's own copy of a program, and return Numba's part of the report."""
    report = node.run(write_job(node.folder, other, main, is_new), **options)["numba"]
    assert not report["unhooked"]
    return report


@pytest.mark.parametrize(
    "kind", [DEFINITIONS, TYPES_AND_VALUES, OPTIONS_AND_SIGNATURES], ids=["definitions", "types", "options"]
)
def test_change_in_another_file_is_seen(fleet, node, kind):
    other, main = kind[0], kind[1] + REPORT
    first, same, changed, stock = fleet(), fleet(), fleet(), node()
    run_on(first, other, main)
    run_on(same, other, main, **GATE)
    assert same.stdout == first.stdout

    old, right = json.loads(first.stdout), json.loads(stock.run_alone(write_job(stock.folder, other, main, True)))
    assert [case for case in right if right[case] == old[case]] == [], "these changes have no effect"
    assert run_on(changed, other, main, is_new=True)["hits"] == {"remote": 1}
    assert json.loads(changed.stdout) == right


EXTENSION = """
@extending.overload_method(numba.types.Integer, "scaled")
def _(x): return lambda x: x * <<2|3>>
"""
PATCH = """
@extending.overload_method(numba.types.Integer, "scaled")
def _(x): return lambda x: x * 77
def constant(self, builder, kind, value, stock=numba.core.base.BaseContext.get_constant_generic):
    return stock(self, builder, kind, <<2|3>> if type(value) is int and value == 77 else value)
numba.core.base.BaseContext.get_constant_generic = constant
"""


@pytest.mark.parametrize("other", [EXTENSION, PATCH], ids=["extension", "patch"])
def test_addition_to_numba_that_the_function_does_not_name_is_seen(fleet, other):
    main = "print(njit(cache=True)(lambda x: x.scaled())(10))"
    nodes = [fleet(), fleet(), fleet()]
    built = [run_on(each, other, main, is_new)["builds"] for each, is_new in zip(nodes, (0, 1, 0), strict=True)]
    assert built == [1, 1, 0] and [each.stdout for each in nodes] == ["20\n", "30\n", "20\n"]


UNKNOWN_EXTENSION = """
import threading
LOCK = threading.Lock()
@extending.overload_method(numba.types.Integer, "scaled")
def _(x): return LOCK and None

lazy = types.ModuleType("lazy")
lazy.__getattr__ = lambda name: print("walked") if name == "unused" else getattr(object, name)
STEP = 2
def step(): ...
@extending.overload(step)
def _():
    value = STEP or lazy.unused
    return lambda: value
"""


def test_addition_to_numba_that_no_key_can_hold_ends_all_looking_at_inputs(fleet):
    """The second function gets the overload from before STEP changed, and nothing has noted that."""
    main = """
print(njit(cache=True)(lambda: other.step())())
other.LOCK, other.STEP = None, 3
print(njit(cache=True)(lambda: other.step() + 10)())
"""
    one, without_lock = fleet(), fleet()
    misses = run_on(one, UNKNOWN_EXTENSION, main)["misses"]
    assert one.stdout == "2\n12\n" and [miss["reason"] for miss in misses] == ["uncacheable"] * 2

    run_on(without_lock, UNKNOWN_EXTENSION + "LOCK = None", main)
    assert "walked" in without_lock.stdout


def test_addition_to_numba_that_imports_late_costs_only_the_first_entry(fleet):
    other = """
@extending.overload_method(numba.types.Integer, "scaled")
def _(x):
    from late import STEP
    return lambda x: x * STEP
"""
    main = """
print(njit(cache=True)(lambda: 1)())
import late
print(njit(cache=True)(lambda x: x.scaled())(10))
"""
    one = fleet()
    write_all(one.folder / "job", {"late.py": "STEP = 2"})
    assert run_on(one, other, main)["builds"] == 1 and one.stdout == "1\n20\n"


def test_fastmath_of_an_earlier_function_does_not_reach_an_entry(fleet):
    """Numba compiles its helper for complex division once in a process, with the options of its first caller."""
    main = """
if other.IS_FAST_FIRST:
    njit(fastmath=True)(lambda x, y: x / y)(1j, 1j)
divide = njit(cache=True)(lambda x, y: x / y)
pairs = [(complex(1, number), complex(number, 7)) for number in range(50)]
print(all(divide(x, y) == divide.py_func(x, y) for x, y in pairs))
"""
    other, second = "IS_FAST_FIRST = <<True|False>>", fleet()
    run_on(fleet(), other, main)
    run_on(second, other, main, is_new=True, **GATE)
    assert second.stdout == "True\n"


def test_code_from_two_nodes_shares_no_symbol(fleet):
    other = """
def times(factor):
    return njit(cache=True)(lambda x: x * factor)
def steps(factor):
    @njit
    def generate(x): yield x * factor
    return njit(cache=True)(lambda x: next(generate(x)))
"""
    for factor in (2, 3):
        run_on(fleet(), other, f"other.times({factor})(10), other.steps({factor})(10)")
    both = """
a, b, c, d = other.times(2), other.times(3), other.steps(2), other.steps(3)
print(njit(lambda x: (a(x), b(x), c(x), d(x)))(10))
"""
    third = fleet()
    assert run_on(third, other, both, **GATE)["hits"] == {"remote": 4}
    assert third.stdout == "(20, 30, 20, 30)\n"


def test_hit_behaves_as_the_compile_does(fleet):
    """These have pointers, classes, threads or callees that Numba sets up only while it compiles."""
    main = """
@njit(cache=True)
def depth(parents, at):
    return 0 if parents[at] == at else 1 + depth(parents, parents[at])
@njit(cache=True)
def even(n): return True if n == 0 else odd(n - 1)
@njit(cache=True)
def odd(n): return False if n == 0 else even(n - 1)
print(depth(np.array([0, 0, 1, 2], np.int32), 3), even(4), odd(4))

class Refused(Exception): ...
@njit(cache=True)
def refuse(): raise Refused("no")
try:
    refuse()
except Refused as error:
    print(error)

@njit(cache=True, parallel=True)
def total(n):
    result = 0
    for number in numba.prange(n):
        result += number
    return result
print(total(5), numba.cfunc("int64(int64)", cache=True)(lambda x: x + 1).ctypes(1))

STEP = 1
callee = njit(lambda x: x + STEP)
njit(cache=True)(lambda x: callee(x))(1)
STEP = 2
print(callee(1))
"""
    first, second = fleet(), fleet()
    run_on(first, "", main)
    run_on(second, "", main, **GATE)
    assert first.stdout == second.stdout == "3 True False\nno\n10 2\n2\n"


GUFUNC = """
@numba.guvectorize(["void(f8[:], f8[:])"], "(n)->(n)", cache=True)
def double(x, out):
    out[0] = 2 * x[0]
print(double(np.ones(1)))
"""


def test_gufunc_runs_after_its_kernel_alone_was_evicted(node, tmp_path):
    shared = tmp_path / "shared"
    nodes = [node(KCACHE_DIR=shared) for _ in range(3)]
    assert run_on(nodes[0], "", GUFUNC)["builds"] == 2
    (kernel,) = (name for name in KernelMeta(shared) if name.startswith("main.double"))
    assert KernelCache(shared).remove(kernel)
    assert [run_on(each, "", GUFUNC)["builds"] for each in nodes[1:]] == [2, 0]
    assert [each.stdout for each in nodes] == ["[2.]\n"] * 3


def test_recache_replaces_the_entries_on_the_remote(fleet):
    def kernel_on(one):
        (path,) = one.cache.glob("main.double*.bin")
        return path.read_bytes()

    first, cure, later = fleet(), fleet(KCACHE_RECACHE=1), fleet()
    assert [run_on(each, "", GUFUNC)["builds"] for each in (first, cure, later)] == [2, 2, 0]
    # Each build has symbols of its own.
    assert kernel_on(first) != kernel_on(cure) == kernel_on(later)
    assert later.stdout == "[2.]\n"


def test_function_is_compiled_where_no_key_can_hold_its_inputs(fleet):
    other = """
def overload_with(find_step):
    def function(): ...
    @extending.overload(function)
    def _():
        step = int(find_step())
        return lambda: step
    return function

STEP = <<2|3>>
os.environ["STEP"] = str(STEP)
@dataclasses.dataclass
class Fields:
    step: "<<2|3>>"
environment = overload_with(lambda: os.environ["STEP"])
with open(__file__ + ".txt", "w") as written:
    written.write(str(STEP))
file = overload_with(lambda: open(__file__ + ".txt").read())
wrapper = overload_with(functools.lru_cache(lambda: <<2|3>>))
bound_method = overload_with("<<2|3>>".format)
annotation = overload_with(lambda: dataclasses.fields(Fields)[0].type)
stale_callee = njit(lambda: STEP)
stale_callee()
STEP = 0
"""
    cases = ["environment", "file", "wrapper", "bound_method", "annotation", "stale_callee"]
    main = "".join(f"@njit(cache=True)\ndef {case}(): return other.{case}()\nprint({case}())\n" for case in cases)
    for is_new, step in ((False, "2"), (True, "3")):
        one = fleet()
        misses = run_on(one, other, main, is_new)["misses"]
        assert one.stdout.split() == [step] * len(cases)
        assert [(miss["name"], miss["reason"]) for miss in misses] == [(case, "uncacheable") for case in cases]
        assert one.stderr.count("is not cached, because") == len(cases) and not list(one.cache.glob("*.bin"))


def test_no_entry_holds_the_value_of_a_variable(fleet):
    """Numba pickles a class of the main script whole, with the globals that its methods read."""
    main = """
TOKEN = os.environ["SERVICE_TOKEN"]
class Refused(Exception):
    def report(self): return TOKEN
@njit(cache=True)
def check(x):
    if x: raise Refused()
@njit(cache=True)
def plain(): return 1
check(0), plain()
"""
    secret = "not-for-any-cache"
    one = fleet(SERVICE_TOKEN=secret, NUMBA_SERVICE_TOKEN=secret)
    run_on(one, "", main)
    stored = [path for path in one.cache.rglob("*") if path.is_file()]
    assert any(path.name.startswith("main.plain") for path in stored)
    assert [path.name for path in stored if secret.encode() in path.read_bytes()] == []


KNOBS = {
    "callee": ["math.sin", "math.cos", "math.tanh"],
    "type": ["float32", "float64"],
    "option": ["python", "numpy"],
    "constant": [2, 3, 7],
    "signature": ["float32", "float64"],
    "table": [0.25, 0.5, 0.75],
}
WAYS_TO_DEFINE = [
    "@njit\ndef callee(x): return BODY",
    "@njit(inline='always')\ndef callee(x): return BODY",
    "@njit(cache=True)\ndef callee(x): return BODY",
    "@numba.vectorize\ndef callee(x): return BODY",
    "@extending.register_jitable\ndef callee(x): return BODY",
    "def callee(x): ...\n@extending.overload(callee)\ndef _(x): return lambda x: BODY",
    "@jitclass([])\nclass Box:\n    def __init__(self): pass\n    def apply(self, x): return BODY\n"
    "callee = njit(lambda x: Box().apply(x))",
]


def write_program(choice, chance):
    settings = f"""import math, numba, numpy
CONSTANT, REAL, ERRORS = {choice["constant"]}, numba.{choice["type"]}, "{choice["option"]}"
function, TABLE = {choice["callee"]}, numpy.array([1, {choice["table"]}])
fixed = numba.njit("{choice["signature"]}({choice["signature"]})")(lambda x: x)
"""
    prefix = chance.choice(["", "settings."])
    body = f"{prefix}function(x) {chance.choice('+*')} {prefix}CONSTANT + {prefix}REAL(0.1) + {prefix}TABLE[1]"
    helpers = f"{IMPORTS}import settings\nfrom settings import *\n{chance.choice(WAYS_TO_DEFINE).replace('BODY', body)}"
    main = f"""import numba, helpers, settings
@numba.njit(cache=True, error_model=settings.ERRORS)
def answer(x, y):
    return helpers.callee(x) + settings.fixed(x), 1 / y
for y in (1.0, 0.0):
    try:
        print(answer(0.{chance.randrange(1, 5)}, y))
    except ZeroDivisionError as error:
        print(error)
"""
    return {"settings.py": settings, "helpers.py": helpers, "main.py": main}


@pytest.mark.parametrize("seed", seeds(in_ci=2))
def test_differential(tmp_path, seed):
    check_seed(tmp_path, seed, KNOBS, write_program)


def test_function_without_cache_is_counted_with_its_time_and_fails_nothing(node):
    program = "import numba\ninner = numba.njit(lambda: 1)\n@numba.njit\ndef outer(): return inner()\nouter(), outer()"
    only = node(KCACHE_NO_COMPILE=1)
    (counted,) = only.run("-c", program, options=["--fail-on-miss"])["numba"]["not_kept"]
    assert (counted["name"], counted["reason"], counted["count"]) == ("outer", "it has no cache=True", 1)
    assert counted["seconds"] > 0 and "; not cached: numba" in only.stderr
