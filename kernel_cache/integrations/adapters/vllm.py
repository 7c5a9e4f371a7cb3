"""vLLM: what it learns of a model's class, for which each new node would start one more Python. Its graphs are torch's.

vLLM's own key is a hash of the model's file, though the answer depends on the classes that it inherits from too.
"""

import dataclasses
import json
import os
import sys
from importlib.metadata import entry_points
from importlib.util import find_spec
from typing import Any

from kernel_cache import KernelPack, RuntimeCache, RuntimeHook, UncacheableError
from kernel_cache.integrations.kit.compile_once import compile_once
from kernel_cache.integrations.kit.versions import version_of

_REGISTRY = "vllm.model_executor.models.registry"
HOOK = RuntimeHook("vllm", feature="models", builds_in=[f"{_REGISTRY}:_run_in_subprocess"])

_cache = RuntimeCache("vllm")


@HOOK.around(f"{_REGISTRY}:_LazyRegisteredModel.inspect_model_cls", knows="")
def _inspect(original: Any, self: Any) -> Any:
    return compile_once(
        _cache,
        f"vllm_{self.class_name}",
        original,
        describe=lambda _: _describe(self.module_name, self.class_name),
        save=lambda info: {"info.txt": json.dumps(dataclasses.asdict(info)).encode()},
        load=_info_in,
    )


@HOOK.around(f"{_REGISTRY}:_LazyRegisteredModel._load_modelinfo_from_cache")
def _ignore_own_file(_original: Any) -> None:
    """It may be left from another version of vLLM."""


def _describe(module: str, name: str) -> dict[str, Any]:
    # The other Python loads the plugins before it looks at the class.
    plugins = [plugin.module for plugin in entry_points(group="vllm.general_plugins")]
    packages = sorted({each.partition(".")[0] for each in ("vllm", module, *plugins)})
    platform = type(sys.modules["vllm.platforms"].current_platform)
    return {
        "class": f"{module}:{name}",
        "code": {package: _hash_of_package(package) for package in packages},
        "plugins": os.environ.get("VLLM_PLUGINS"),
        "platform": f"{platform.__module__}:{platform.__name__}",
        "versions": {package: version_of(package) for package in ("torch", "transformers")},
    }


def _hash_of_package(package: str) -> list[str]:
    spec = find_spec(package)
    if spec is None:
        raise UncacheableError(f"{package} is not installed")
    return [_cache.hash_of(path) for path in spec.submodule_search_locations or [str(spec.origin)]]


def _info_in(pack: KernelPack) -> Any:
    fields = {
        name: tuple(value) if isinstance(value, list) else value for name, value in json.loads(pack.binary).items()
    }
    return sys.modules[_REGISTRY]._ModelInfo(**fields)  # noqa: SLF001 (no public way)
