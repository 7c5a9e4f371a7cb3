"""One JAX program on its way through the cache: it is loaded, or else compiled and stored."""

import hashlib
import inspect
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from kernel_cache import KernelKey, KernelPack, LoadError, MissError, RuntimeCache, Scope, UncacheableError

from .agreement import Agreement, Verdict, Vote
from .key import cache_key, compiler, is_set, missing_fields

# By default, each process compiles for these platforms by itself.
_SOLITARY_PLATFORMS = ("cpu", "tpu")
# How many seconds a process waits for the votes of the others: if it loses nothing by going on, if it would lose its
# hit, and if it would have to refuse.
_SHORT_WAIT, _WAIT_FOR_HIT, _WAIT_BEFORE_REFUSING = 5.0, 30.0, 600.0

cache = RuntimeCache("jax")
compiling: Scope["Program"] = Scope()


class Program:
    """The state of one call of `compile_or_get_cached`."""

    def __init__(self, backend: Any, module: Any, devices: Any, options: Any, runs_on: Any, callbacks: Any) -> None:
        self._backend = backend
        self._module = module
        self._devices = devices
        self._options = options
        self._runs_on = runs_on
        self._callbacks = callbacks
        self._name = module.operation.attributes["sym_name"].value
        self._processes = sorted({device.process_index for device in self._devices})
        self._fields: dict[str, Any] | None = None  # None for a program that is not cached
        self._found: dict[str, KernelPack] = {}  # by JAX's key, what `is_cached` has fetched
        self._missed: str | None = None  # JAX's key of the entry to store
        self._refusal: MissError | None = None  # raised once the compile that the others need is over
        self._is_counted = False
        self._is_compiled_here = False

    def prepare(self) -> None:
        """Work out the key. A program that can have none is counted, or under `no_compile` refused."""
        try:
            if self._callbacks and "host_callbacks" not in inspect.signature(vars(compiler)["_cache_read"]).parameters:
                raise UncacheableError("this JAX keeps no program that calls back into Python")
            self._require_cache_on()
            self._fields = missing_fields(self._backend, self._module, self._devices, self._options)
        except UncacheableError as reason:
            self._is_counted = True
            verdict = self._agree("load", Vote(False, cache.may_compile()), patience=0)
            with self._joining(verdict):
                compiling.at_end(cache.uncacheable(self._name, str(reason)).end)

    def is_cached(self, jax_key: str) -> bool:
        """Say whether all the processes can load this entry. JAX asks that of a program that PGLE has optimised."""
        if self._fields is None:
            return False
        pack = cache.get(self._key(jax_key))
        has_loaded = self._load(pack, self._options) is not None
        if pack is not None and has_loaded:
            self._found[jax_key] = pack
        verdict = self._agree("look", Vote(has_loaded, may_compile=True), self._patience(pack))
        return has_loaded and verdict is Verdict.LOAD

    def load(self, jax_key: str, options: Any) -> tuple[Any, int]:
        """Return the executable and the seconds that it took to compile. With None, JAX goes on to compile it."""
        if self._fields is None:
            return None, 0
        key = self._key(jax_key)
        pack = self._found.get(jax_key)
        if len(self._processes) == 1:
            executable, pack = self._load_or_reserve(key, pack, options)
        else:
            # The holder of a lock may need this process for its compile, so none is taken or waited for.
            pack = pack or cache.get(key)
            executable = self._load_together(key, pack, options)
        if pack is not None and executable is not None:
            return executable, pack.build_ms // 1000
        self._missed, self._is_counted = jax_key, True
        return None, 0

    def note_compile(self) -> bool:
        """Note that XLA is about to compile, and return whether that has been counted."""
        self._is_compiled_here = True
        return self._is_counted

    def finish(self, executable: Any) -> None:
        """Store what was compiled. Every process does, since their keys or their caches may differ."""
        if self._refusal is not None:
            raise self._refusal
        if self._missed is None:
            return
        compiler.monitoring.record_event("/jax/compilation_cache/cache_misses")
        key = self._key(self._missed)
        try:
            pack = cache.pack(self._name, self._serialize(executable, self._missed))
        except RuntimeError as error:
            cache.skip(key)
            cache.report(UncacheableError(f"{self._name}: XLA cannot save it: {error}"), "it is not cached")
            return
        cache.put(key, pack, target=self._target())

    def _require_cache_on(self) -> None:
        config = compiler.config
        folder = config.compilation_cache_dir.value
        # JAX has no folder by default. One that the variable gave and that is gone was taken away by the program.
        is_emptied = folder == "" or (folder is None and "JAX_COMPILATION_CACHE_DIR" in os.environ)
        if is_emptied or not config.enable_compilation_cache.value or config.compilation_cache_max_size.value == 0:
            raise UncacheableError("the program has switched JAX's cache off")
        if is_set("compilation_cache_check_contents"):
            raise UncacheableError("the program has asked JAX to check its own cache by compiling")
        if self._backend.runtime_type == "compile_only_runtime":
            raise UncacheableError("it is compiled for devices that are not here")

    def _key(self, jax_key: str) -> KernelKey:
        assert self._fields is not None
        return cache.key(self._name, {"jax": jax_key, **self._fields})

    def _load_or_reserve(self, key: KernelKey, pack: KernelPack | None, options: Any) -> tuple[Any, KernelPack | None]:
        pack = pack or cache.get(key, building_in=compiling)
        executable = self._load(pack, options)
        if pack is not None and executable is None:
            cache.get(key, building_in=compiling, replace=True)
        return executable, pack

    def _load_together(self, key: KernelKey, pack: KernelPack | None, options: Any) -> Any:
        # Loading comes before the vote, since an entry that fails to load is a miss.
        executable = self._load(pack, options)
        if executable is None:
            pack = None
        verdict = self._agree("load", Vote(pack is not None, cache.may_compile()), self._patience(pack))
        if verdict is Verdict.LOAD and executable is not None:
            return executable
        if verdict is Verdict.REFUSE and executable is not None:
            raise self._refusal_of_another()
        with self._joining(verdict):
            cache.build_alone(key)
        return None

    def _load(self, pack: KernelPack | None, options: Any) -> Any:
        if pack is None:
            return None
        try:
            serialized = compiler.compilation_cache.decompress_executable(pack.binary)
            # A version that has no devices or callbacks to give has no parameter for them.
            given = [self._runs_on, options, self._callbacks or None]
            return self._backend.deserialize_executable(serialized, *(each for each in given if each is not None))
        except Exception as error:  # XLA and each library for compression have their own
            cache.report(LoadError(f"{pack.name}: JAX cannot load it: {error}"), "compiling it again")
            return None

    def _serialize(self, executable: Any, jax_key: str) -> bytes:
        if self._is_compiled_here:
            return bytes(compiler.compilation_cache.compress_executable(self._backend.serialize_executable(executable)))
        # Another process compiled it for all, and an executable that was loaded is saved without its code.
        return bytes(compiler.distributed.global_state.client.key_value_try_get_bytes(jax_key))

    def _target(self) -> str:
        capability = str(getattr(self._backend.local_devices()[0], "compute_capability", ""))  # "9.0", or "gfx942"
        if "." in capability:
            return f"sm_{capability.replace('.', '')}"
        return capability or str(self._backend.platform)

    def _agree(self, question: str, vote: Vote, patience: float) -> Verdict:
        """Where there is nobody to agree with, the verdict lets this process use whatever it has."""
        if self._agreement is None:
            return Verdict.LOAD
        return self._agreement.reach(question, vote, patience)

    def _patience(self, pack: KernelPack | None) -> float:
        if pack is None or not self._is_collective():
            return _SHORT_WAIT
        if not cache.may_compile():
            return _WAIT_BEFORE_REFUSING
        return max(_WAIT_FOR_HIT, pack.build_ms / 1000)

    @contextmanager
    def _joining(self, verdict: Verdict) -> Iterator[None]:
        """Wrap the step at which `no_compile` refuses, so that a refusal leaves no other process waiting."""
        try:
            yield
        except MissError as refusal:
            if verdict is not Verdict.COMPILE or not self._is_collective():
                raise
            self._refusal = refusal  # this vote came too late, and the others have begun
        if verdict is Verdict.REFUSE:
            raise self._refusal_of_another()

    def _refusal_of_another(self) -> MissError:
        return MissError(f"{self._name}: not all of its processes have it cached, and no_compile forbids compiling it")

    def _is_collective(self) -> bool:
        is_shared = is_set("share_binary_between_hosts") or is_set("enable_pgle")
        return is_shared or self._backend.platform not in _SOLITARY_PLATFORMS

    @cached_property
    def _agreement(self) -> Agreement | None:
        client, process = compiler.distributed.global_state.client, self._backend.process_index()
        if client is None or len(self._processes) == 1 or process not in self._processes:
            return None
        # JAX's key may differ from one process to the next, and the program's text does not.
        without_pointers = cache_key.IgnoreCallbacks.ALL if hasattr(cache_key, "IgnoreCallbacks") else True
        identity = hashlib.sha256(cache_key._canonicalize_ir(self._module, without_pointers))  # noqa: SLF001
        ignored = cache_key.env_override_flags_to_exclude_from_cache_key
        overrides = [each for each in self._options.env_option_overrides if each[0] not in ignored]
        identity.update(repr((self._processes, overrides)).encode())
        count = len(self._processes)
        return Agreement(client, identity.hexdigest(), process, count, is_collective=self._is_collective())
