"""What shapes a JAX executable and is not in JAX's own key, and the programs that no key can describe.

We add the build of jaxlib, the files that XLA's flags name, the names of scopes and parameters, and the model of the
device or processor.
"""

import copy
import os
import shlex
import sys
from collections.abc import Iterator
from hashlib import sha256
from importlib import import_module
from pathlib import Path
from typing import Any

from kernel_cache import UncacheableError, describe_cpu, host_target

from .build import compiler_build, cuda_build

_FLAG_VARIABLES = ("XLA_FLAGS", "LIBTPU_INIT_ARGS")
# XLA reads these itself when it picks a GPU's algorithms.
_GPU_VARIABLES = ("NVIDIA_TF32_OVERRIDE", "TF_CUDNN_", "TF_DETERMINISTIC_OPS")
# XLA's own caches, which JAX puts in its cache folder. They only save work, and each compile changes them.
XLA_CACHES = ("xla_gpu_per_fusion_autotune_cache_dir", "xla_gpu_kernel_cache_file")
_TOOLKIT_FLAG = "xla_gpu_cuda_data_dir"

compiler: Any = import_module("jax._src.compiler")
cache_key: Any = import_module("jax._src.cache_key")


class Extensions:
    """What the program has added to XLA. The compiler calls these, and the module shows at most their names."""

    def __init__(self) -> None:
        self.has_passes = False
        # The targets of custom calls that Python code partitions. JAX may register its own before it is hooked.
        self.partitioned = {"CustomSPMDPartitioning", "InspectSharding"}
        self.batched: set[str] = set()


extensions = Extensions()


def is_set(switch: str) -> bool:
    """Whether one of JAX's switches is on. Not every version has each."""
    return bool(getattr(getattr(compiler.config, switch, None), "value", False))


def check_own_key(make_key: Any, options: Any) -> None:
    """Raise LookupError unless JAX's key follows the module and the options, which are not among our fields."""
    changed = copy.deepcopy(options)
    changed.env_option_overrides = [*options.env_option_overrides, ("xla_backend_optimization_level", -1)]
    with compiler.mlir.make_ir_context():
        one, other = (compiler.ir.Module.parse(f"module @m attributes {{kcache.n = {n}}} {{}}") for n in (1, 2))
    if make_key(module=one) in (make_key(module=other), make_key(module=one, compile_options=changed)):
        raise LookupError("its key no longer holds the whole program and its options")


def missing_fields(backend: Any, module: Any, devices: list[Any], options: Any) -> dict[str, Any]:
    """Return the fields to add to JAX's key, or raise UncacheableError."""
    names, targets = _survey(module)
    if extensions.has_passes:
        raise UncacheableError("the program has added a pass of its own to XLA")
    if called := targets & extensions.partitioned:
        raise UncacheableError(f"XLA calls Python code in order to partition its {min(called)}")
    try:
        flags = dict(_flags(options))
        fields = {
            # Bytes stand as a hash in the entry's `.info`, so no variable's value and no name is stored there.
            "names": "\n".join(names).encode(),
            "flags": _describe_flags(flags, options),
            "build": compiler_build(backend.platform),
            "devices": sorted({_describe_device(device) for device in devices}),
            "processes": len({device.process_index for device in devices}),
        }
        if backend.platform == "gpu":
            fields |= _gpu_fields(flags, options)
    except OSError as error:
        raise UncacheableError(f"a file that shapes it cannot be read: {error.strerror}") from None
    if options.num_partitions > 1:
        fields["batched"] = sorted(targets & extensions.batched)
    if backend.platform == "cpu":
        fields |= {"cpu": describe_cpu(), "host": host_target()}
    return fields


def _survey(module: Any) -> tuple[list[str], set[str]]:
    """Return the names of the module's operations and parameters, and the targets of its custom calls.

    The names, with their scopes, go into the executable and its profiles. JAX strips them along with files and lines.
    """
    ir = compiler.ir
    has_frames = is_set("include_full_tracebacks_in_locations")
    names, targets = [], set()

    def name_of(location: Any) -> str:
        parts = []
        while _is_location(location, "NameLoc", "is_a_name"):
            name, location = location.name_str, location.child_loc
            # The name around a file and line is a caller's, and who calls a program does not shape it.
            if not (has_frames and _is_location(location, "FileLineColLoc", "is_a_file")):
                parts.append(name)
        return " ".join(parts)

    def visit(operation: Any) -> Any:
        names.append(name_of(operation.location))
        kind = operation.name
        if kind == "stablehlo.custom_call":
            targets.add(operation.attributes["call_target_name"].value)
        elif kind == "func.func":
            for block in operation.regions[0].blocks:
                names.extend(name_of(parameter.location) for parameter in block.arguments)
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    return names, targets


def _is_location(location: Any, kind: str, test: str) -> bool:
    """MLIR has a class for each kind of location. Before JAX 0.10 it had one class, with a test for each kind."""
    if hasattr(compiler.ir, kind):
        return isinstance(location, getattr(compiler.ir, kind))
    return bool(getattr(location, test)())


def _flags(options: Any) -> Iterator[tuple[str, str]]:
    """Yield XLA's flags with their values, in the order in which a later one wins."""
    words = [word for word in sys.argv if word.startswith("--xla")]
    for variable in _FLAG_VARIABLES:
        text = os.environ.get(variable, "").strip()
        if os.path.isfile(text):  # XLA takes that for a file of flags
            text = Path(text).read_text(errors="replace")
        try:
            words += shlex.split(text)
        except ValueError:  # a quote is left open
            words += text.split()
    for word in words:
        name, _, value = word.lstrip("-").partition("=")
        yield name, value
    for name, value in options.env_option_overrides:
        yield name, str(value)


def _describe_flags(flags: dict[str, str], options: Any) -> bytes:
    """JAX sorts the flags, which loses the winner among repeats, and it reads no file that one of them names."""
    if options.executable_build_options.debug_options.xla_dump_to or any("dump_" in name for name in flags):
        raise UncacheableError("XLA is asked to dump its work, which takes a compile")
    without_effect = {*cache_key.env_override_flags_to_exclude_from_cache_key, *XLA_CACHES}
    described = []
    for name, value in sorted(flags.items()):
        if name not in without_effect:
            described.append((name, value, [sha256(path.read_bytes()).hexdigest() for path in _files_named(value)]))
    return repr(described).encode()


def _files_named(value: str) -> Iterator[Path]:
    """Any flag may name files or a folder of them, as those for profiles and for tuning results do."""
    for word in value.split(","):
        if os.path.isfile(word):
            yield Path(word)
        elif os.path.isdir(word):
            yield from sorted(path for path in Path(word).iterdir() if path.is_file())


def _describe_device(device: Any) -> str:
    facts = [getattr(device, name, None) for name in ("device_kind", "compute_capability", "core_count")]
    return " ".join(str(fact) for fact in facts if fact is not None)


def _gpu_fields(flags: dict[str, str], options: Any) -> dict[str, Any]:
    toolkit = flags.get(_TOOLKIT_FLAG) or options.executable_build_options.debug_options.xla_gpu_cuda_data_dir
    variables = sorted((name, value) for name, value in os.environ.items() if name.startswith(_GPU_VARIABLES))
    return {"cuda": cuda_build(toolkit), "variables": repr(variables).encode()}
