"""Loading a shared library from bytes, so that the code that runs is the code that was hashed."""

import ctypes
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial

from kernel_cache.errors import LoadError
from kernel_cache.loader.devices.cpu_origin import stand_in, uses_origin
from kernel_cache.pack.binary.elf import ElfContents

libc = ctypes.CDLL(None)
# Before glibc 2.34 these live in libdl.
_dl = libc if hasattr(libc, "dlopen") else ctypes.CDLL("libdl.so.2")
_libm = libc if hasattr(libc, "fegetenv") else ctypes.CDLL("libm.so.6")
_dlopen = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int)(("dlopen", _dl))
_dlsym = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_char_p)(("dlsym", _dl))
_dlclose = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(("dlclose", _dl))
_dlinfo = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(("dlinfo", _dl))
_RTLD_DI_LINKMAP = 2
_OMP_PAUSE_SOFT = 1
_dlerror = ctypes.CFUNCTYPE(ctypes.c_char_p)(("dlerror", _dl))


def open_library(binary: bytes, contents: ElfContents, folder: str | None) -> int:
    """Load `binary` as a new library, whatever is loaded already. Its `$ORIGIN` is `folder`."""
    has_origin = uses_origin(contents)
    try:
        with ExitStack() as stack:
            if has_origin and folder is not None:
                # Lazily, since those libraries may call functions of the kernel's.
                stack.callback(close_library, _open(stand_in(binary, contents, folder), os.RTLD_LAZY))
            handle = _open(binary, os.RTLD_NOW)
    except OSError as error:
        raise LoadError(f"it could not be handed to the dynamic loader: {error.strerror}") from error
    except LoadError as error:
        if has_origin and folder is None:
            advice = "its rpath has $ORIGIN, which is followed only from a plain folder, so install or unpack it"
            raise LoadError(f"{error}; {advice}") from None
        raise
    # What it brought in stays for good: unloading OpenMP's runtime under its idle threads is a crash.
    for name in contents.needed:
        if library := _dlopen(os.fsencode(name), os.RTLD_LAZY | os.RTLD_NOLOAD | os.RTLD_NODELETE):
            _prepare_openmp_for_forks(library)
    return handle


def _open(binary: bytes, mode: int) -> int:
    """Hand the bytes to the dynamic loader. No descriptor stays open."""
    with _as_file(binary) as path, _same_floating_point_modes():
        handle: int | None = _dlopen(os.fsencode(path), mode | os.RTLD_LOCAL)
        if not handle:
            reason = os.fsdecode(_dlerror() or b"no reason given").removeprefix(f"{path}: ")
            raise LoadError(f"the dynamic loader refused it: {reason}")
    return handle


@cache
def _prepare_openmp_for_forks(library: int) -> None:
    """If this library is or needs gcc's OpenMP, end its idle threads before each fork.

    A child would otherwise wait for ever for threads that it does not have. They start again when they are needed.
    LLVM's and Intel's OpenMP see to forks themselves.
    """
    pause = find_symbol(library, "omp_pause_resource_all")
    if pause and not find_symbol(library, "__kmpc_fork_call"):
        os.register_at_fork(before=partial(ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)(pause), _OMP_PAUSE_SOFT))


def close_library(handle: int) -> None:
    _dlclose(handle)


def find_start(handle: int) -> int | None:
    """What to add to a symbol's place in the file to get its address: the first field of its `link_map`."""
    link_map = ctypes.c_void_p()
    if _dlinfo(handle, _RTLD_DI_LINKMAP, ctypes.byref(link_map)) or not link_map.value:
        return None
    return ctypes.c_size_t.from_address(link_map.value).value


def find_symbol(handle: int, name: str) -> int | None:
    address: int | None = _dlsym(handle, name.encode(errors="surrogatepass"))
    return address


@contextmanager
def _same_floating_point_modes() -> Iterator[None]:
    """A library linked with -Ofast turns on flush-to-zero as it loads, for all other arithmetic too."""
    saved = (ctypes.c_uint64 * 64)()  # larger than any machine's fenv_t
    _libm.fegetenv(saved)
    try:
        yield
    finally:
        _libm.fesetenv(saved)


@contextmanager
def _as_file(binary: bytes) -> Iterator[str]:
    if hasattr(os, "memfd_create") and os.path.isdir("/proc/self/fd"):
        with open(os.memfd_create("kcache"), "wb") as file:
            file.write(binary)
            file.flush()
            yield f"/proc/self/fd/{_unique_detour()}{file.fileno()}"
    else:
        with tempfile.NamedTemporaryFile(prefix=f"kcache-{os.urandom(8).hex()}-", suffix=".so") as named:
            named.write(binary)
            named.flush()
            yield named.name


def _unique_detour() -> str:
    """A path that leads nowhere, such as `.//./`, spelt from 64 random bits.

    `dlopen` returns the old library for a path that it has seen, and descriptor numbers are reused.
    """
    return f"{int.from_bytes(os.urandom(8)):064b}".replace("0", "./").replace("1", ".//")
