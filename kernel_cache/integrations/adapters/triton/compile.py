"""One call of `triton.compile`, and what its key needs besides Triton's own hash.

A kernel counts by the values that it reads, where all of them can be described. Any other counts by the IR that the
front end makes of it, which is all that the rest of the compiler sees. That costs a hit some milliseconds.
"""

import inspect
import re
import threading
from collections.abc import Mapping
from contextlib import suppress
from hashlib import sha256
from typing import Any

import triton
from triton._C.libtriton import ir
from triton.compiler.compiler import ASTSource, IRSource

from kernel_cache import ForeignCode, UncacheableError

from .settings import digest_of_settings
from .values import digest_of_values, outer_names

# Quoted text in the IR. It is the path of a source file if a line and a column follow.
_QUOTED = r'"(?:[^"\\]|\\.)*"(:\d+:\d+)?'
# Inductor imports these modules, under these names, for each kernel that it writes.
_INDUCTORS_NAMES = {"triton", "tl", "tl_math", "libdevice", "triton_helpers"}
_FOREIGN = ForeignCode(["triton", "numpy", "torch", "typing_extensions", "importlib_metadata"])


class Compile:
    """Holds what Triton has made its hash of. `environment` has the variables that count."""

    def __init__(self, source: Any, backend: Any, options: Any, environment: Mapping[str, str]) -> None:
        self._source = source
        self._backend = backend
        self._options = options
        self._environment = environment
        self._values: bytes | None = None
        self._module: Any = None

    def fields(self) -> dict[str, Any]:
        """Return the fields that make Triton's hash a whole key, or raise UncacheableError."""
        fields = {"settings": digest_of_settings(self._backend, self._options, self._environment)}
        fields["patches to Triton"] = _FOREIGN.digest_of_patches("triton")
        if type(self._source) is IRSource:  # Triton's hash holds its text
            return fields | {"stage": self._source.ext}
        self._values = self._digest_of_values()
        if self._values is not None:
            return fields | {"values that it reads": self._values}
        try:
            self._module = self._run_front_end()
        except Exception:
            # Triton now runs it again, and raises the error in its own way.
            raise UncacheableError("Triton's front end failed when kcache ran it") from None
        text = re.sub(_QUOTED, lambda found: found[1] or found[0], str(self._module))
        return fields | {"IR": sha256(text.encode()).digest()}

    def own_inputs(self) -> bytes:
        """Return all that Triton's hash should stand for, for a version whose hash nobody has checked."""
        return ascii([self._source.hash(), self._backend.hash(), self.details(), self._environment]).encode()

    def hand_over_ir(self) -> None:
        """Have Triton compile the very IR that is in the key, so that the program's own code runs only once."""
        if self._module is None:
            return
        source, module, thread = self._source, self._module, threading.get_ident()
        self._module = None

        def make_ir(*arguments: Any, **options: Any) -> Any:
            is_this_compile = any(each is self._options for each in (*arguments, *options.values()))
            if not is_this_compile or threading.get_ident() != thread:
                return type(source).make_ir(source, *arguments, **options)
            vars(source).pop("make_ir", None)
            return module

        source.make_ir = make_ir

    def has_changed(self) -> bool:
        """Whether a value that the kernel reads was changed during the compile, as by another thread."""
        return self._values is not None and self._values != self._digest_of_values()

    def is_generated_by_inductor(self) -> bool:
        """Whether the kernel takes only numbers, and reads only the libraries that Inductor imports for it."""
        if type(self._source) is not ASTSource:
            return False
        has_numbers = all(type(value) in (bool, int, float, type(None)) for value in self._source.constants.values())
        return has_numbers and outer_names(self._source.fn) <= _INDUCTORS_NAMES

    def details(self) -> dict[str, Any] | None:
        """Say what Triton's hash stands for, so that `explain` can name the part that differs."""
        with suppress(LookupError, AttributeError, TypeError):
            source, names = self._source, self._source.fn.arg_names
            constants = {
                names[at[0]] if isinstance(at, tuple) and len(at) == 1 else at: value
                for at, value in source.constants.items()
            }
            # The architecture has a line of its own, and the libraries are paths of this host.
            options = {name: each for name, each in vars(self._options).items() if name not in ("arch", "extern_libs")}
            return {
                "version": triton.__version__,
                "architecture": f"{self._backend.target.backend} {self._backend.target.arch}",
                "source": source.fn.cache_key,
                "signature": _as_text(source.signature),
                "constants": _as_text(constants),
                "alignment": str(source.attrs) if isinstance(source.attrs, dict) else None,
                "options": _as_text(options),
            }
        return None

    def _digest_of_values(self) -> bytes | None:
        source = self._source
        if type(source) is not ASTSource or "make_ir" in vars(source):  # such as Gluon's
            return None
        # Following a chain runs the program's properties, and its `repr` may name the kernel. Either may raise.
        with suppress(Exception):
            if source.fn.repr(None).rpartition(".")[2] == source.fn.__name__:
                # Triton's hash has the signature and the constants without their names, and as text.
                return digest_of_values(source.fn, source.signature, source.constants)
        return None

    def _run_front_end(self) -> Any:
        context = ir.context()
        ir.load_dialects(context)
        self._backend.load_dialects(context)
        # The parameters of these two functions differ between versions.
        known = {"target": self._backend.target, "options": self._options, "context": context}
        known["codegen_fns"] = _call_with(self._backend.get_codegen_implementation, known)
        known["module_map"] = self._backend.get_module_map()
        return _call_with(self._source.make_ir, known)


def _call_with(function: Any, known: Mapping[str, Any]) -> Any:
    return function(*(known[name] for name in inspect.signature(function).parameters))


def _as_text(values: Mapping[Any, Any]) -> dict[str, str]:
    return {str(name): _one_as_text(value) for name, value in values.items()}


def _one_as_text(value: object) -> str:
    """The text of a program's own object may hold anything, such as a password, so it stands as a hash."""
    text = str(getattr(value, "cache_key", value))
    if value is None or isinstance(value, (int, float, str, tuple)) or type(value).__module__.startswith("triton."):
        return text
    return sha256(text.encode(errors="replace")).hexdigest()[:16]
