"""torch.compile under kcache gives what it gives with empty caches, whatever another node has stored."""

import json
import zipfile

import pytest

from support.differential import check_seed, seeds
from support.nodes import builds
from support.samples import write_all

GATE = {"options": ["--fail-on-miss"]}
# These only save time. The tests of a whole model run without them.
QUICK = {"TORCHINDUCTOR_VEC_ISA_OK": 1, "TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS": 0}

# Each case differs by NEW in something that torch's own keys leave out. Most end in a product of matrices, for which
# torch compiles no C++.
HIDDEN_CHANGES = """
import builtins, json, unittest.mock, torch
from torch.utils.checkpoint import checkpoint
from torch.utils._python_dispatch import return_and_correct_aliasing

builtins.display = lambda value: None  # as a notebook does

def square(*numbers):
    return torch.tensor(numbers, dtype=torch.float32).view(2, 2)

def gradient_of_a_custom_operator():
    @torch.library.custom_op("test::same", mutates_args=())
    def same(x: torch.Tensor) -> torch.Tensor:
        return x.clone()
    same.register_fake(torch.empty_like)
    same.register_autograd(lambda _, grad: grad @ grad if NEW else same(grad))
    x = square(1, 2, 3, 4).requires_grad_()
    torch.compile(lambda x: same(x))(x).backward(square(1, 1, 1, 1))
    return x.grad

def what_a_custom_operator_mutates():
    @torch.library.custom_op("test::grow", mutates_args=["x"] if NEW else [])
    def grow(x: torch.Tensor) -> None:
        x += 5
    grow.register_fake(lambda x: None)
    return torch.compile(lambda x: (grow(x), x @ x)[1])(square(1, 0, 0, 1))

def type_of_a_custom_operators_output():
    kind = torch.int32 if NEW else torch.float32
    @torch.library.custom_op("test::halve", mutates_args=())
    def halve(x: torch.Tensor) -> torch.Tensor:
        return (x / 2).to(kind)
    halve.register_fake(lambda x: torch.empty_like(x, dtype=kind))
    return torch.compile(lambda x: halve(x) * 2)(square(1, 3, 5, 7))

def body_of_a_composite_operator():
    library = torch.library.Library("composite", "DEF")
    library.define("power(Tensor x) -> Tensor")
    library.impl("power", lambda x: x @ x @ x if NEW else x @ x, "CompositeImplicitAutograd")
    return torch.compile(lambda x: torch.ops.composite.power(x))(square(2, 0, 0, 2))

@torch.compiler.allow_in_graph
def opaque(x):
    return x @ x @ x if NEW else x @ x

def function_behind_a_checkpoint():
    return torch.compile(lambda x: checkpoint(lambda y: opaque(y), x, use_reentrant=False))(square(3, 0, 0, 3))

class Scaled(torch.Tensor):
    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
    def __init__(self, inner):
        self.inner = inner
    def __repr__(self):
        return "Scaled"
    def __tensor_flatten__(self):
        return ["inner"], None
    @staticmethod
    def __tensor_unflatten__(parts, *_):
        return Scaled(parts["inner"])
    @classmethod
    def __torch_dispatch__(cls, operator, types, arguments, options=None):
        plain = [each.inner if isinstance(each, Scaled) else each for each in arguments]
        result = operator(*plain, **(options or {}))
        if NEW and operator is torch.ops.aten.mm.default:
            result = result @ result
        return return_and_correct_aliasing(operator, arguments, options or {}, Scaled(result))

def code_of_a_tensor_subclass():
    return torch.compile(lambda x: torch.mm(x, x))(Scaled(square(2, 0, 0, 2))).inner

def inputs_that_overlap():
    def change_one_and_read_the_other(one, other):
        one.mul_(3)
        return other.sum()
    whole = torch.arange(4.0)
    return torch.compile(change_one_and_read_the_other)(whole[:3], (whole if NEW else whole.clone())[1:])

def kernel_of_attention():
    from torch.nn.attention import SDPBackend, sdpa_kernel
    x = torch.ones(1, 1, 2, 2)
    attend = torch.compile(lambda x: torch.nn.functional.scaled_dot_product_attention(x, x, x))
    backend = SDPBackend.MATH if NEW else SDPBackend.FLASH_ATTENTION
    with sdpa_kernel(backend), torch._inductor.config.patch(pattern_matcher=False):
        attend(x)
        with torch.profiler.profile() as profile:
            attend(x)
    return torch.tensor(any("flash" in event.name for event in profile.events()))

def kernel_registered_for_one_of_torchs_operators():
    library = torch.library.Library("aten", "IMPL")
    library.impl("tril", lambda x, diagonal=0: x @ x @ x if NEW else x @ x, "AutogradCPU")
    result = torch.compile(lambda x: x.tril())(square(2, 0, 0, 2))
    library._destroy()
    return result

def function_of_torch_that_another_calls():
    with unittest.mock.patch("torch.relu", lambda x: x @ x @ x if NEW else x @ x):
        return torch.compile(lambda x: torch.nn.functional.relu(x))(square(4, 0, 0, 4))

def setting_that_a_patch_hands_to_its_helper():
    holder = type("Holder", (), {})()
    holder.is_cubed = NEW
    def helper(x, holder):
        return x @ x @ x if holder.is_cubed else x @ x
    with unittest.mock.patch("torch.relu", lambda x: helper(x, holder)):
        return torch.compile(lambda x: torch.nn.functional.relu(x))(square(5, 0, 0, 5))

def range_of_a_dynamic_size():
    x, multiply = torch.ones(4, 2), torch.compile(lambda x, w: x @ w)
    torch._dynamo.mark_dynamic(x, 0, min=2, max=1000 if NEW else 8)
    multiply(x, square(1, 2, 3, 4))
    return multiply(torch.ones(100 if NEW else 4, 2), square(1, 2, 3, 4)).sum()

def fallback_in_the_place_of_a_lowering():
    from torch._inductor import lowering
    if NEW:
        lowering.make_fallback(torch.ops.aten.mm, override_decomp=True)
    x = square(1, 2, 3, 4)
    _, (code,) = torch._inductor.utils.run_and_get_code(torch.compile(lambda x: (x @ x).t()), x)
    return torch.tensor("extern_kernels.mm" in code)

def denormals_in_a_folded_constant():
    torch.set_flush_denormal(bool(NEW))
    result = torch.compile(lambda x: x @ (torch.full([2, 2], 1e-30) * 1e-10 * 1e30))(square(1, 0, 0, 1))
    torch.set_flush_denormal(False)
    return result

cases = [
    gradient_of_a_custom_operator, what_a_custom_operator_mutates, type_of_a_custom_operators_output,
    body_of_a_composite_operator, function_behind_a_checkpoint, code_of_a_tensor_subclass, inputs_that_overlap,
    kernel_of_attention, kernel_registered_for_one_of_torchs_operators, function_of_torch_that_another_calls,
    setting_that_a_patch_hands_to_its_helper, range_of_a_dynamic_size, fallback_in_the_place_of_a_lowering,
    denormals_in_a_folded_constant,
]
print(json.dumps({case.__name__: case().tolist() for case in cases}))
"""


@pytest.fixture
def fleet(node, tmp_path):
    """A function that gives a new node, with the remote that all of them share."""
    return lambda **variables: node(KCACHE_REMOTE=f"file://{tmp_path}/remote", **QUICK | variables)


def test_changes_that_torchs_keys_leave_out(node, fleet, tmp_path):
    write_all(tmp_path, {f"{new}/main.py": HIDDEN_CHANGES.replace("NEW", str(new)) for new in (0, 1)})
    first, changed = fleet(), fleet()
    first.run(tmp_path / "0/main.py")
    fleet().run(tmp_path / "0/main.py", **GATE)
    changed.run(tmp_path / "1/main.py")

    before, right = json.loads(first.stdout), json.loads(node(**QUICK).run_alone(tmp_path / "1/main.py"))
    assert [case for case in right if right[case] == before[case]] == [], "these changes show nothing"
    assert json.loads(changed.stdout) == right


def test_two_ranks_of_a_dtensor_job_on_two_nodes(fleet, tmp_path):
    program = """
import sys, time, torch, torch.distributed as distributed
from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh
rank = int(sys.argv[1])
distributed.init_process_group("gloo", init_method="file://" + sys.argv[2], rank=rank, world_size=2)
mesh = init_device_mesh("cpu", (2,))
whole = DTensor.from_local(torch.arange(4.0), mesh, [Replicate()])
part = DTensor.from_local(torch.full([2], 10.0), mesh, [Shard(0)])
for turn in range(2):  # rank 1 compiles after rank 0 has stored its graph
    if turn == rank:
        result = torch.compile(lambda x, y: x * y)(whole, part)
        assert torch.equal(result.to_local(), (whole * part).to_local())
    distributed.barrier()
print(result.full_tensor().tolist())
"""
    for meeting, options in (("cold", {}), ("warm", GATE)):
        ranks = [fleet(GLOO_SOCKET_IFNAME="lo") for _ in range(2)]
        jobs = [rank.start("-c", program, number, tmp_path / meeting, **options) for number, rank in enumerate(ranks)]
        for rank, job in zip(ranks, jobs, strict=True):
            rank.finish(job)
            assert rank.stdout == "[0.0, 10.0, 20.0, 30.0]\n"


def test_graph_that_a_registered_lowering_may_shape_is_not_shared(fleet):
    program = """
import sys, torch
from torch._inductor.lowering import lowerings
import torch._inductor.compile_fx, torch._inductor.kernel
if sys.argv[1:]:
    multiply = lowerings[torch.ops.aten.mm.default]
    lowerings[torch.ops.aten.mm.default] = lambda a, b: multiply(b, a)
a, b = torch.tensor([[0.0, 1], [0, 0]]), torch.tensor([[0.0, 0], [1, 0]])
print(torch.compile(lambda a, b: a @ b)(a, b).diagonal().tolist())
"""
    plain, swapped = fleet(), fleet()
    plain.run("-c", program)
    swapped.run("-c", program, "swap")
    assert (plain.stdout, swapped.stdout) == ("[1.0, 0.0]\n", "[0.0, 1.0]\n")
    assert "is not cached, because __main__.<lambda> is in torch._inductor" in swapped.stderr
    assert not list(swapped.cache.glob("torch_graph*")) and not list(swapped.cache.glob("torch_autograd*"))


@pytest.mark.parametrize("watch", [1, 0])
def test_header_of_inductors_cpp_counts(fleet, tmp_path, watch):
    """A header in an earlier folder takes the place of the system's, under the same command line."""
    program = """
from torch._inductor.codecache import CppCodeCache
print(CppCodeCache.load('#include <answer.h>\\nextern "C" int answer() { return ANSWER; }').answer())
"""
    seen = []
    for folder, answer in (("late", 1), ("late", 1), ("early", 2), ("early", 3)):
        write_all(tmp_path, {f"{folder}/answer.h": f"#define ANSWER {answer}"})
        one = fleet(CPATH=f"{tmp_path}/early:{tmp_path}/late", KCACHE_WATCH=watch)
        report = one.run("-c", program)
        seen.append((int(one.stdout), any(miss["name"].startswith("torch_cpp") for miss in report["torch"]["misses"])))
    assert seen == [(1, True), (1, False), (2, True), (3, True)]


def test_no_variable_is_stored_and_recache_builds_again(fleet, tmp_path):
    secret = "a-password-for-this-test"
    variables = dict.fromkeys(["DYNAMODB_PASSWORD", "TORCH_HUB_TOKEN", "TRITON_SERVER_KEY", "API_KEY"], secret)
    program = "import torch; torch.compile(lambda x: x.sin() @ x)(torch.eye(2, requires_grad=True)).sum().backward()"
    first = fleet(KCACHE_JOB="job", **variables)
    each_once = builds(first.run("-c", program))
    with zipfile.ZipFile(first.export()) as bundle:
        stored = {name: bundle.read(name) for name in bundle.namelist()}
    files = [*first.cache.rglob("*"), *(tmp_path / "remote").rglob("*")]
    stored |= {path: path.read_bytes() for path in files if path.is_file()}
    assert {"torch_autograd", "torch_graph", "torch_cpp"} <= {path.name.rpartition("_")[0] for path in files}
    assert [name for name, data in stored.items() if secret.encode() in data] == []

    assert builds(fleet().run("-c", program)) == 0
    assert builds(fleet(KCACHE_RECACHE=1).run("-c", program)) == each_once


def test_graph_whose_code_names_its_builders_folder_is_not_shared(fleet):
    """The wrapper in C++ of a GPU graph names its binaries in this way."""
    program = """
import torch, torch._inductor.config as config
from torch._inductor.runtime.runtime_utils import cache_dir
@torch.library.custom_op("test::load", mutates_args=())
def load(x: torch.Tensor, path: str) -> torch.Tensor:
    return x.clone()
load.register_fake(lambda x, path: torch.empty_like(x))
path = cache_dir() + "/ab/kernel.cubin"
torch.compile(lambda x: load(x, path))(torch.ones(2))
"""
    one = fleet()
    one.run("-c", program)
    assert "names files in this node's folders" in one.stderr and not list(one.cache.glob("torch_graph*"))


def test_hash_of_torchs_code_is_the_one_that_torch_makes(node, tmp_path):
    """With another value, the artifacts that a program has saved without kcache would miss."""
    modules = ["a.py", "a.pyi", "a_b.py", "both.py", "both/__init__.py", "native.py", "native.abi3.so", "only.pyc"]
    modules += ["p/__init__.py", "p/q/__init__.pyc", "p/q/r.py", "p/__pycache__/s.cpython-311.pyc", "with-dash.py"]
    others = ["data/x.py", "data.py", "README", ".hidden.py", "two.dots.py", "old.copy/__init__.py"]
    write_all(tmp_path / "package", {name: name for name in modules + others})
    program = """
import hashlib, sys
from torch._inductor.codecache import build_code_hash, torch_key
build_code_hash([sys.argv[1]], "", hasher := hashlib.sha256())
print(hasher.hexdigest(), torch_key().hex())
"""
    ours = node(KCACHE_RUNTIMES="torch")
    arguments = ("-c", program, tmp_path / "package")
    assert ours.run_alone(*arguments) == node().run_alone(*arguments)
    assert "keeps its own cache" not in ours.stderr


def test_hash_of_torch_that_a_program_has_changed_is_not_remembered(node):
    program = """
import sys, kernel_cache, torch._inductor.codecache as codecache
if sys.argv[1:]:
    own = codecache.torch_key
    codecache.torch_key = lambda: own() + b"salt"
kernel_cache.activate("torch")
print(codecache.torch_key().endswith(b"salt"))
"""
    ours = node()
    assert [ours.run_alone("-c", program, *salt) for salt in (["salt"], [])] == ["True\n", "False\n"]


def test_torch_whose_key_has_lost_a_part_shares_no_graph(fleet):
    program = """
import torch, kernel_cache
from torch._inductor.codecache import FxGraphHashDetails as Details
def forgetful(self, *arguments, stock=Details.__init__, **options):
    stock(self, *arguments, **options)
    del self.inductor_config
Details.__init__ = forgetful
kernel_cache.activate("torch")
assert torch.compile(lambda x: x @ x)(torch.ones(2, 2)).sum() == 8
"""
    one = fleet(KCACHE_RUNTIMES="none")
    assert one.run("-c", program)["torch"]["unhooked"] == ["graphs: its key no longer holds inductor_config"]
    assert not list(one.cache.glob("torch_graph*")) and not list(one.cache.glob("torch_autograd*"))


def test_header_is_precompiled_at_once_for_a_caller_that_compiles_by_itself(fleet):
    """AOTInductor is such a caller."""
    program = """
import os
from torch._inductor.codecache import _precompile_header
from torch._inductor.cpu_vec_isa import invalid_vec_isa
print(os.path.exists(_precompile_header("stddef.h", "flags", vec_isa=invalid_vec_isa, device_type="cpu") + ".gch"))
"""
    assert fleet(KCACHE_RUNTIMES="torch").run_alone("-c", program) == "True\n"


def test_extension_gives_hipcc_a_flag_of_clangs(fleet, tmp_path):
    """There is no ROCm here, so a stand-in writes the file that torch would."""
    program = f"""
import pathlib, torch, kernel_cache
from torch.utils import cpp_extension
cpp_extension._write_ninja_file_to_build_library = lambda path: pathlib.Path(path).write_text("nvcc = compiler")
kernel_cache.activate("torch")
for torch.version.hip in (None, "7.0"):
    cpp_extension._write_ninja_file_to_build_library("{tmp_path}/build.ninja")
    print(pathlib.Path("{tmp_path}/build.ninja").read_text().split()[-1])
"""
    mapping = f"-ffile-prefix-map={tmp_path}=."
    assert fleet().run_alone("-c", program).split() == [f"-Xcompiler={mapping}", mapping]


KNOBS = {
    "aliasing": ["apart", "overlapping", "same"],
    "callee": ["sin", "cos", "tanh"],
    "rank": [0, 1],
    "gradient": [2, 3, 5],
    "type": ["float32", "float64"],
    "constant": [2, 3, 7],
    "option": ["float32", "float64"],
}
WAYS_TO_CALL = ["helpers.callee(x)", "helpers.opaque(x)", "checkpoint(helpers.hidden, x, use_reentrant=False)"]


def write_program(choice, chance):
    settings = f"CONSTANT = {choice['constant']}\nGRADIENT = {choice['gradient']}\nRANK = {choice['rank']}"
    helpers = f"""import torch, settings
def callee(x): return x.{choice["callee"]}()
@torch.compiler.allow_in_graph
def opaque(x): return callee(x)
def hidden(x): return opaque(x)
@torch.library.custom_op("test::same", mutates_args=())
def same(x: torch.Tensor) -> torch.Tensor: return x.clone()
same.register_fake(torch.empty_like)
same.register_autograd(lambda _, grad: grad * settings.GRADIENT)
"""
    other = {"apart": "whole.clone()[1:]", "overlapping": "whole[1:]", "same": "whole[:-1]"}[choice["aliasing"]]
    main = f"""import torch, torch.distributed as distributed, helpers, settings
from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.checkpoint import checkpoint
torch.set_default_dtype(torch.{choice["option"]})
distributed.init_process_group("fake", rank=settings.RANK, world_size=2, store=FakeStore())
mesh = init_device_mesh("cpu", (2,))

def plain(one, other, counts):
    one.add_(settings.CONSTANT)
    return other.{chance.choice(["sum", "prod", "amax"])}(), counts / 3
whole = torch.arange(1, {chance.randrange(4, 9)}, dtype=torch.{choice["type"]}) / 3
print([each.tolist() for each in torch.compile(plain)(whole[:-1], {other}, torch.arange(2))], whole.tolist())

x = torch.ones(2, requires_grad=True)
torch.compile(lambda x: helpers.same({chance.choice(WAYS_TO_CALL)}))(x).backward(torch.ones(2))
print(x.grad.tolist())

everywhere = DTensor.from_local(torch.arange(4.0), mesh, [Replicate()])
part = DTensor.from_local(torch.ones(2), mesh, [Shard(0)])
print(torch.compile(lambda x, y: x {chance.choice("+*")} y)(everywhere, part).to_local().tolist())
"""
    return {"settings.py": settings, "helpers.py": helpers, "main.py": main}


@pytest.mark.parametrize("seed", seeds(in_ci=2))
def test_differential(tmp_path, seed):
    check_seed(tmp_path, seed, KNOBS, write_program, **QUICK)


EXPLAINED = """
import torch
from torch._inductor import codecache, config
config.max_autotune_conv_backends = "hunter2"
def run(work=lambda x: x.sin() + 7, rows=4):
    torch._dynamo.reset()
    codecache.CppPythonBindingsCodeCache.cache_clear()
    torch.compile(work)(torch.ones(rows, 4))
"""
CHANGES = {
    "settings.size_asserts: True -> False": "with config.patch(size_asserts=False): run()",
    "settings.max_autotune_conv_backends changed": "with config.patch(max_autotune_conv_backends='hunter3'): run()",
    "inputs.0.type: float32[4, 4] -> float32[5, 4]": "run(rows=5)",
    "operators.aten::cos: unset -> 1": "run(lambda x: x.cos() + 7)",
    'added "-ffp-contract=fast"': "with config.patch('cpp.enable_floating_point_contract_flag', 'fast'): run()",
}


def test_explain_says_what_changed_and_no_entry_holds_the_text_of_a_setting(node):
    only = node(**QUICK)

    def explain(*lines):
        misses = only.run("-c", "\n".join([EXPLAINED, *lines]))["torch"]["misses"]
        names = [miss["name"] for miss in misses if miss["name"].startswith(("torch_graph", "torch_cpp"))]
        return only.run_alone("-m", "kernel_cache.cli", "explain", *names)

    explained = explain("run()", *CHANGES.values())
    assert [words for words in CHANGES if words not in explained] == [], explained
    upgraded = "torch.__version__ = type(torch.__version__)(torch.__version__ + '.1')"
    assert "version of torch: " in explain(upgraded, "run()")
    assert not any(b"hunter" in each.read_bytes() for each in only.cache.glob("torch_*.*") if each.is_file())


@pytest.mark.parametrize("folder", ["None", "os.environ['HOME']"], ids=["torch's folder", "the program's"])
def test_warm_folder_of_an_extension_hides_nothing_from_the_gate(node, tmp_path, folder):
    program = f"""import os
from torch.utils.cpp_extension import load_inline
load_inline("ops", "int one;", is_python_module=False, no_implicit_headers=True, build_directory={folder})"""
    warm = node()
    warm.run("-c", program)
    assert warm.run("-c", program, **GATE)["torch"]["hits"] == {"directory": 2}
    assert builds(warm.run("-c", program, status=1, KCACHE_DIR=str(tmp_path / "empty"), **GATE)) == 2
