"""What shapes a JAX executable and is not in JAX's own key, and the programs that no key can describe."""

import os
import shlex
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from kernel_cache import UncacheableError, describe_cpu, host_target
from kernel_cache.integrations.jax_build import compiler_build, cuda_build, hash_file

_FLAG_VARIABLES = ("XLA_FLAGS", "LIBTPU_INIT_ARGS")
# XLA reads these itself when it picks a GPU's algorithms.
_GPU_VARIABLES = ("NVIDIA_TF32_OVERRIDE", "TF_CUDNN_", "TF_DETERMINISTIC_OPS")
# XLA's own caches, which JAX puts in its cache folder. They only save work, and each compile changes them.
XLA_CACHES = ("xla_gpu_per_fusion_autotune_cache_dir", "xla_gpu_kernel_cache_file")
_TOOLKIT_FLAG = "xla_gpu_cuda_data_dir"


class Extensions:
    """What the program has added to XLA. The compiler calls these, and the module shows at most their names."""

    def __init__(self) -> None:
        self.has_passes = False
        # The targets of custom calls that Python code partitions. JAX may register its own before it is hooked.
        self.partitioned = {"CustomSPMDPartitioning", "InspectSharding"}
        self.batched: set[str] = set()

    def watch(self, xla: Any, client: Any) -> None:
        """Note each registration from now on. These functions are native, so they have no signature to check."""
        _call_first(client, "register_custom_call_partitioner", self._note_partitioner)
        _call_first(client, "register_custom_call_as_batch_partitionable", self._note_batched)
        _call_first(xla, "register_xla_transform", self._note_pass)
        _call_first(xla, "register_xla_transform_c_api", self._note_pass)

    def _note_partitioner(self, name: str, *_more: Any, **_options: Any) -> None:
        self.partitioned.add(name)

    def _note_batched(self, target_name: str, *_more: Any, **_options: Any) -> None:
        self.batched.add(target_name)

    def _note_pass(self, *_more: Any, **_options: Any) -> None:
        self.has_passes = True


extensions = Extensions()


def missing_fields(compiler: Any, backend: Any, module: Any, devices: list[Any], options: Any) -> dict[str, Any]:
    """Return the fields to add to JAX's key, or raise UncacheableError."""
    names, targets = _survey(compiler, module)
    if extensions.has_passes:
        raise UncacheableError("the program has added a pass of its own to XLA")
    if called := targets & extensions.partitioned:
        raise UncacheableError(f"XLA calls Python code in order to partition its {min(called)}")
    try:
        flags = dict(_flags(options))
        fields = {
            # Bytes stand as a hash in the entry's `.info`, so no variable's value and no name is stored there.
            "names": "\n".join(names).encode(),
            "flags": _describe_flags(compiler, flags, options),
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


def _survey(compiler: Any, module: Any) -> tuple[list[str], set[str]]:
    """Return the names of the module's operations and parameters, and the targets of its custom calls.

    The names, with their scopes, go into the executable and its profiles. JAX strips them along with files and lines.
    """
    ir = compiler.ir
    has_frames = compiler.config.include_full_tracebacks_in_locations.value
    names, targets = [], set()

    def name_of(location: Any) -> str:
        parts = []
        while isinstance(location, ir.NameLoc):
            name, location = location.name_str, location.child_loc
            # The name around a file and line is a caller's, and who calls a program does not shape it.
            if not (has_frames and isinstance(location, ir.FileLineColLoc)):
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


def _describe_flags(compiler: Any, flags: dict[str, str], options: Any) -> bytes:
    """JAX sorts the flags, which loses the winner among repeats, and it reads no file that one of them names."""
    if options.executable_build_options.debug_options.xla_dump_to or any("dump_" in name for name in flags):
        raise UncacheableError("XLA is asked to dump its work, which takes a compile")
    without_effect = {*compiler.cache_key_type.env_override_flags_to_exclude_from_cache_key, *XLA_CACHES}
    described = []
    for name, value in sorted(flags.items()):
        if name not in without_effect:
            described.append((name, value, [hash_file(path) for path in _files_named(value)]))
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


def _call_first(owner: Any, name: str, note: Callable[..., None]) -> None:
    original = getattr(owner, name, None)
    if original is None:  # this jaxlib cannot be extended in that way
        return

    def noting(*arguments: Any, **options: Any) -> Any:
        note(*arguments, **options)
        return original(*arguments, **options)

    setattr(owner, name, noting)
