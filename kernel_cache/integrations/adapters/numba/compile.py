"""One compile of one signature by Numba: its key, its lookup, and storing it."""

import copy
import os
import pickle
from collections.abc import Iterator
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

from kernel_cache import KernelKey, RuntimeCache, Scope

from . import entry as entries
from .definitions import Part, compiler_parts, dispatcher_of, methods_read_globals
from .entry import Callee, Code, Entry, Origin
from .inputs import Inputs
from .libraries import is_library, loaded
from .settings import common_fields, current_settings, have_settings_changed
from .values import Use

# A function that does not set one of these takes it from whichever caller has it compiled first.
_INHERITED_FLAGS = {"fastmath": "fastmath", "error_model": "error_model", "forceinline": "forceinline", "nrt": "_nrt"}
_THREADS_MODULE = "numba.np.ufunc.parallel"

_cache = RuntimeCache("numba")
compiling: Scope["Compile"] = Scope()
# By symbol, for all that this process has compiled or loaded.
_origins: dict[str, Origin] = {}
_shared_symbols: set[str] = set()


class _Made(NamedTuple):
    """A specialisation that was added to a function during a compile of another."""

    dispatcher: Any
    signature: Any
    result: Any
    code: Code | None  # if it is known already. Numba cannot pickle again what it has loaded.


class Compile:
    """A call in which Numba asks `numba_cache` for code, and compiles and saves it if there is none."""

    def __init__(self, numba_cache: Any) -> None:
        self.numba_cache = numba_cache
        self.outer: Compile | None = compiling.get()
        self.inputs: Inputs | None = None
        self.made: list[_Made] = []
        # What the inner compiles of a hit are given, by the id of their dispatcher.
        self.supplied: dict[int, tuple[Any, Callee]] = {}
        self._key: KernelKey | None = None

    @property
    def is_cached(self) -> bool:
        """Whether the function has `cache=True`."""
        return bool(vars(self.numba_cache).get("_enabled"))

    def load(self, signature: Any, target: Any, is_forced: bool) -> Any:
        raise NotImplementedError

    def save(self, signature: Any, result: Any) -> None:
        raise NotImplementedError

    def _outer_compiles(self) -> Iterator["Compile"]:
        outer = self.outer
        while outer is not None:
            yield outer
            outer = outer.outer

    def _look_up(self, fields: dict[str, Any], target: Any, is_forced: bool) -> Entry | None:
        name = vars(self.numba_cache)["_impl"].filename_base
        label = name.rpartition("-")[0]
        self._key = _cache.key(label, {"function": name, **fields, **common_fields(target.codegen())})
        # Functions may call each other, so two processes that each held one and waited for the other would never go on.
        pack = _cache.get(self._key, building_in=compiling, may_wait=not _cache.is_reserving(), replace=is_forced)
        if pack is None:
            return None
        return Entry.from_bytes(pack.binary)

    def _refuse(self, reason: str) -> None:
        """Count and report a compile that is not stored."""
        if self._key is not None:
            _cache.skip(self._key)
            self._key = None
        refuse(self.numba_cache, reason)


class FunctionCompile(Compile):
    """The compile of a jitted function, a cfunc or a ufunc's kernel.

    `compiler` is Numba's `_FunctionCompiler`. A ufunc has none, and gives its `flags` and `local_types` instead.
    """

    def __init__(
        self, numba_cache: Any, owner: Any, compiler: Any = None, flags: Any = None, local_types: Any = None
    ) -> None:
        super().__init__(numba_cache)
        self._owner, self._compiler, self._flags, self._local_types = owner, compiler, flags, local_types
        self._function = (compiler or owner).py_func

    def load(self, signature: Any, target: Any, is_forced: bool) -> Any:
        """Return Numba's `CompileResult`, or None if Numba is to compile."""
        if self.outer is not None and id(self._owner) in self.outer.supplied:
            result, callee = self.outer.supplied.pop(id(self._owner))
            self._note(signature, result, callee.origin, callee.code)
            return result
        if self._flags is None:
            self._flags = _flags_of(self._compiler)
        current_settings()
        if not self.is_cached:
            if self.outer is None:  # or else its code and its time are part of its caller's
                compiling.at_end(_cache.never_kept(self._function.__qualname__, "it has no cache=True").end)
            # Looking at its inputs notes their values, so that a change is seen by a later caller that is cached.
            if self._is_unseen():
                self.inputs = self._find_inputs(signature, target)
            return None
        self.inputs = inputs = self._find_inputs(signature, target)
        specialisations = inputs.add(self._specialisations(inputs))
        if have_settings_changed():
            inputs.refuse("Numba's settings have changed since an earlier compile in this process")
        if not inputs.is_portable(_normalized(signature)):
            inputs.refuse("the type of an argument, such as a jitclass or a function, exists only in this process")
        if inputs.why_uncacheable:
            self._refuse(inputs.why_uncacheable)
            return None
        entry = self._look_up(self._fields(signature, inputs, specialisations), target, is_forced)
        if entry is None:
            return None
        return self._rebuild(entry, signature, inputs, target)

    def save(self, signature: Any, result: Any) -> None:
        code = None
        if self._key is not None and self.inputs is not None:
            code = self._store(self._key, signature, result, self.inputs)
        self._note(signature, result, self._origin(signature), code)

    def _is_unseen(self) -> bool:
        if self.outer is None:
            return True
        if is_library(self._function):
            return False
        seen = (each.value for outer in self._outer_compiles() if outer.inputs for each in outer.inputs.definitions)
        return not any(each is self._function for each in seen)

    def _find_inputs(self, signature: Any, target: Any) -> Inputs:
        # Numba fills its tables late. What one round puts in them registers some more.
        target.refresh()
        target.refresh()
        parts = [Part("signature", _normalized(signature), Use.COMPILED)]
        parts.append(Part("flags", (self._flags.values(), self._local_types), Use.RUN))
        if self._compiler is not None:
            parts += [part for part in compiler_parts(self._compiler) if part.use is not Use.BODY]
        return Inputs(self._function, parts, target)

    def _fields(self, signature: Any, inputs: Inputs, specialisations: bytes) -> dict[str, Any]:
        fields = {
            "source": repr(_source_stamp(self.numba_cache, self._function.__code__.co_filename)),
            "module": self._function.__module__,
            # This one is for the reader of `kcache explain`. The name of a default argument would hold its value.
            "signature": ", ".join(map(_plain_name, _normalized(signature)[0])),
            "inputs": inputs.digest,
            "specialisations": specialisations,
        }
        if _THREADS_MODULE in inputs.library_modules:
            fields["threads"] = loaded("numba.core.config").NUMBA_NUM_THREADS  # `set_num_threads` holds its limit
        return fields

    def _specialisations(self, inputs: Inputs) -> Iterator[Part]:
        """Yield the specialisations that the callees have, less those that this compile would make just the same."""
        callees = inputs.callees()
        own = _inheritable(self._flags)
        set_by_some = {flag for callee in callees.values() for flag in _flags_set_by(callee)}
        for number, callee in callees.items():
            inherited = _INHERITED_FLAGS.keys() - _flags_set_by(callee)
            # A ufunc converts its arguments to the loops that it has, as does a function with fixed signatures.
            is_open = callee is dispatcher_of(callee) and callee._can_compile  # noqa: SLF001 (Numba has no public way)
            yield Part(f"callee {number}", (is_open, getattr(callee, "_frozen", None)), Use.COMPILED)
            for result in list(dispatcher_of(callee).overloads.values()):
                origin = _origins.get(result.fndesc.mangled_name)
                if origin is None:
                    inputs.refuse(f"{callee.__name__} was compiled before kcache was switched on")
                    continue
                may_differ = any(flag in set_by_some or origin.inherited_flags[flag] != own[flag] for flag in inherited)
                if may_differ or origin.has_given_return_type or not is_open:
                    yield Part(f"callee {number}", (result.signature, origin.inherited_flags), Use.COMPILED)

    def _origin(self, signature: Any) -> Origin:
        return Origin(_normalized(signature)[1] is not None, _inheritable(self._flags))

    def _note(self, signature: Any, result: Any, origin: Origin, code: Code | None) -> None:
        _origins[result.fndesc.mangled_name] = origin
        for outer in self._outer_compiles():
            outer.made.append(_Made(self._owner, signature, result, code))

    def _store(self, key: KernelKey, signature: Any, result: Any, inputs: Inputs) -> Code | None:
        if not vars(self.numba_cache)["_impl"].check_cachable(result) or not _can_keep(result, inputs):
            self._refuse("Numba cannot keep it")
            return None
        if self._find_inputs(signature, result.target_context).digest != inputs.digest:
            self._refuse("compiling it changes what it reads")
            return None
        code = _code_of(result)
        callees = list(self._callees_to_store(inputs))
        entry = Entry(code, callees, entries.class_ids_of(each.value for each in inputs.definitions))
        for number in entry.class_ids.values():
            kind = inputs.definitions[number].value
            if methods_read_globals(kind):
                self._refuse(f"Numba would store the class {kind.__qualname__} with the globals that its methods read")
                return None
        if entry.is_whole():
            _cache.put(key, entry.to_bytes(), seconds=0, target="cpu")
            _shared_symbols.add(result.fndesc.mangled_name)
        else:
            _cache.skip(key)  # the entry of the recursion's outer function will hold it
        return code

    def _callees_to_store(self, inputs: Inputs) -> Iterator[Callee]:
        numbers = {id(dispatcher_of(callee)): number for number, callee in inputs.callees().items()}
        for made in self.made:
            if id(made.dispatcher) in numbers and (made.code or _can_keep(made.result, inputs)):
                origin = _origins[made.result.fndesc.mangled_name]
                code = made.code or _code_of(made.result)
                yield Callee(numbers[id(made.dispatcher)], entries.dumps(made.signature), origin, code)

    def _rebuild(self, entry: Entry, signature: Any, inputs: Inputs, target: Any) -> Any:
        codegen = target.codegen()
        if not entries.adopt_classes(entry, [each.value for each in inputs.definitions]):
            self._refuse("its entry is in use for another class of the same name")
            return None
        reduced = [pickle.loads(code.pickled) for code in entry.all_code()]
        _prepare_process(reduced, inputs)
        symbol = entries.missing_symbol(entry, codegen)
        if symbol is not None:
            self._refuse(f"its code needs the symbol {symbol}, which this process does not have yet")
            return None
        entries.make_pointers(entry, codegen)
        rebuild = vars(self.numba_cache)["_impl"].rebuild
        *callee_results, result = (rebuild(target, each) for each in reduced)
        entries.fill_pointers(entry, codegen)
        for callee, callee_result in zip(entry.callees, callee_results, strict=True):
            self._add_to_callee(inputs.definitions[callee.number].value, callee, callee_result)
        _shared_symbols.add(result.fndesc.mangled_name)
        self._note(signature, result, self._origin(signature), entry.code)
        return result

    def _add_to_callee(self, function: Any, callee: Callee, result: Any) -> None:
        """Leave a callee as the compile would have. Else its next call would see later globals and other flags."""
        dispatcher = dispatcher_of(function)
        signature = pickle.loads(callee.pickled_signature)
        self.supplied[id(dispatcher)] = result, callee
        if function is dispatcher:
            function.compile(signature)
        else:
            function.add(signature)
        self.supplied.clear()  # it may have had that specialisation already


class WrapperCompile(Compile):
    """The compile of a gufunc's loop, which calls its kernel by a symbol that only one build of the kernel has."""

    def __init__(self, wrapper: Any) -> None:
        super().__init__(wrapper.cache)
        self._wrapper = wrapper

    def load(self, signature: Any, target: Any, is_forced: bool) -> Any:
        """Return Numba's `CodeLibrary`, or None if Numba is to compile."""
        if not self.is_cached:
            return None
        kernel = self._wrapper.fndesc.mangled_name
        if kernel not in _shared_symbols:
            self._refuse("its kernel is not")
            return None
        fields = {"kernel": kernel.encode(), "layout": repr((self._wrapper.sin, self._wrapper.sout))}
        entry = self._look_up(fields, target, is_forced)
        if entry is None:
            return None
        # Its pointers and symbols are those of its kernel, which is loaded.
        return vars(self.numba_cache)["_impl"].rebuild(target, pickle.loads(entry.code.pickled))

    def save(self, signature: Any, result: Any) -> None:
        if self._key is None:
            return
        implementation = vars(self.numba_cache)["_impl"]
        if not implementation.check_cachable(result):
            self._refuse("Numba cannot keep it")
            return
        entry = Entry(entries.code_of(implementation.reduce(result), result), [], {})
        _cache.put(self._key, entry.to_bytes(), seconds=0, target="cpu")


def refuse(numba_cache: Any, reason: str) -> None:
    build = _cache.uncacheable(vars(numba_cache)["_py_func"].__qualname__, reason)
    if compiling.get() is not None:
        compiling.at_end(build.end)


def _source_stamp(numba_cache: Any, path: str) -> object:
    """Return the hash of a function's file. An older Numba has only its time and size, which differ on each node."""
    stamp = vars(vars(numba_cache)["_cache_file"])["_source_stamp"]
    with suppress(OSError):
        if isinstance(stamp, tuple) and stamp == (os.path.getmtime(path), os.path.getsize(path)):
            return sha256(Path(path).read_bytes()).digest()
    return stamp


def _normalized(signature: Any) -> tuple[tuple[Any, ...], Any]:
    """Return the argument types, and the return type if one is given."""
    arguments, return_type = loaded("numba.core.sigutils").normalize_signature(signature)
    return tuple(arguments), return_type


def _plain_name(numba_type: Any) -> str:
    types = loaded("numba.core.types")
    if isinstance(numba_type, (types.Array, types.Boolean, types.Number)):
        return str(types.unliteral(numba_type))
    return type(numba_type).__name__


def _flags_of(compiler: Any) -> Any:
    """Return the flags that the compile will have, with those that it inherits from the compile around it."""
    flags = loaded("numba.core.compiler").Flags()
    # Numba empties a dictionary of options as it reads it.
    options = {name: copy.copy(value) for name, value in compiler.targetoptions.items()}
    compiler.targetdescr.options.parse_as_flags(flags, options)
    return flags


def _inheritable(flags: Any) -> dict[str, str]:
    values = {name: str(getattr(flags, name)) for name in _INHERITED_FLAGS}
    return values | {"fastmath": " ".join(sorted(flags.fastmath.flags))}


def _flags_set_by(callee: Any) -> set[str]:
    dispatcher = dispatcher_of(callee)
    flags = {flag for flag, option in _INHERITED_FLAGS.items() if option in dispatcher.targetoptions}
    if callee is not dispatcher:
        flags.add("error_model")  # a ufunc has NumPy's
    return flags


def _can_keep(result: Any, inputs: Inputs) -> bool:
    if result.library.has_dynamic_globals or result.lifted:
        return False
    if result.fndesc.global_dict is not None:
        return False  # a function with no module would be pickled with all of its globals
    return inputs.is_portable(result.signature)


def _code_of(result: Any) -> Code:
    return entries.code_of(result._reduce(), result.library)  # noqa: SLF001 (as Numba's own cache does)


def _prepare_process(reduced_results: list[Any], inputs: Inputs) -> None:
    """Start Numba's threads where the compile would have, since that gives the process their symbols."""
    for *_, initializers, _environments in reduced_results:
        for initialize in initializers or ():
            initialize()
    if _THREADS_MODULE in inputs.library_modules:
        vars(loaded(_THREADS_MODULE))["_launch_threads"]()
