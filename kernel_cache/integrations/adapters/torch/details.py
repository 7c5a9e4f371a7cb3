"""What a graph's key stands for, in the words that `kcache explain` compares.

An entry travels, and any text in a setting or a graph may be a secret. So a value is shown only if it is made of
numbers, switches and torch's own types. Of any other there is a hash, which tells that it has changed.
"""

import re
import sys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from hashlib import sha256
from typing import Any

from .additions import operator_name

# torch describes each part of its key in a line like this.
_LINE = re.compile(r"(?s)\[(\w+)\] (\w+)(?:\[(.*?)\])?: (.*)")
_HARMLESS_WORD = r"True|False|None|torch\.(b?float|u?int|complex|bool)\w*|-?\d+(\.\d+)?(e[-+]?\d+)?"
_HARMLESS = re.compile(rf"(?:[\s,()\[\]{{}}]|\b(?:{_HARMLESS_WORD})\b|-)*+")
_SECTIONS = {"inductor_config": "settings", "autograd_config": "autograd settings", "fx_kwargs": "options"}
# These are described here in a better way.
_LEFT_OUT = ("example_inputs", "gm")


class Details:
    """Notes what must be noted while a key is made. torch's hundreds of settings are sorted out only for a miss."""

    def __init__(self, lines: Sequence[str], nodes: Iterable[Any], inputs: Sequence[Any], added: Mapping[str, Any]):
        self._lines = lines
        # Inductor changes the graph as it compiles, and none of the program's objects must be kept alive.
        self._added = {name: _described(value) for name, value in added.items()}
        self._added["process"]["gpu"] = added["process"]["gpu"]  # the name of its model is no secret
        self._operators = Counter(_operator_of(node) for node in nodes if node.op.startswith("call"))
        self._inputs = list(map(_describe_input, inputs))

    def of_variant(self, number: int) -> dict[str, Any]:
        torch = sys.modules["torch"]
        details: dict[str, Any] = {
            "version of torch": str(torch.__version__),
            "operators": dict(self._operators),
            "inputs": {str(place): each for place, each in enumerate(self._inputs)},
            "graphs before it whose guards or instruction set did not fit": number,
        }
        for digest, part, member, text in (found.groups() for found in map(_LINE.fullmatch, self._lines) if found):
            if part == "gm":
                details["source"] = digest.encode()
            if part in _LEFT_OUT:
                continue
            value = _shown(text, digest)
            if member is None:
                details[part] = value
            else:
                details.setdefault(_SECTIONS.get(part, f"{part} parts"), {})[member] = value
        return details | self._added


def without_text(line: str) -> str:
    """torch saves the lines of its key in an entry, as an aid to debugging."""
    found = _LINE.fullmatch(line)
    if found is None:
        return "(left out by kcache)"
    if found[2] in _LEFT_OUT or _HARMLESS.fullmatch(found[4]):
        return line
    return f"{line[: found.start(4)]}(left out by kcache)"


def _described(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(name): _described(item) for name, item in value.items()}
    text = repr(value)
    return _shown(text, sha256(text.encode(errors="backslashreplace")).hexdigest())


def _shown(text: str, digest: str) -> str | bytes:
    """Of bytes, an entry records only a hash."""
    return text if _HARMLESS.fullmatch(text) else digest.encode()


def _operator_of(node: Any) -> str:
    if isinstance(node.target, str):  # a method, or a part of the model
        return node.target
    return operator_name(node.target) or getattr(node.target, "__name__", type(node.target).__name__)


def _describe_input(value: Any) -> Any:
    torch = sys.modules["torch"]
    if not isinstance(value, torch.Tensor):
        return type(value).__name__
    # To compare a symbolic size would add a guard to the graph, so each is only spelt.
    described = {"type": f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}", "device": str(value.device)}
    if value.layout is torch.strided and not value.is_nested:
        described["strides"] = str(list(value.stride()))
    return described | {"requires_grad": value.requires_grad}
