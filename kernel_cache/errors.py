"""What kcache raises, and the helpers that word it."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

# Control characters, line separators, text-direction overrides, and the surrogates of undecodable file names.
_UNSAFE = "[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]"

# What stands before the @ of a URL. One that was taken for a path may have lost a slash.
_CREDENTIALS = r"(://|\b(?:https?|rediss?|s3):/)(?:[^\s/:]{0,256}:\S{0,4096}|[^\s/]{0,4096})@"


def without_passwords(text: str) -> str:
    """A URL can be typed anywhere, as in place of a path, so every message comes through here."""
    return re.sub(_CREDENTIALS, r"\1", text) if "@" in text else text


def printable(text: str, keep: str = "") -> str:
    """Escape whatever a terminal would obey rather than show, except the characters in `keep`, and hide passwords."""
    text = without_passwords(text)
    if text.isprintable():
        return text
    return re.sub(_UNSAFE, lambda found: found[0] if found[0] in keep else ascii(found[0])[1:-1], text)


def brief(value: object) -> str:
    """A value's repr, cut short enough to quote in a message."""
    text = without_passwords(repr(value))
    return text if len(text) <= 60 else text[:59] + "…"


def suggestion(word: str, choices: Iterable[str]) -> str:
    """The tail of a message that offers the nearest spelling, or nothing."""
    from difflib import get_close_matches  # noqa: PLC0415 (only an error needs it)

    near = get_close_matches(word, list(choices), n=1)
    return f"; did you mean {near[0]!r}?" if near else ""


def install_advice(package: str, extra: str) -> str:
    return f"{package} is not installed; run: pip install 'kernel-cache[{extra}]'"


def explain_os_error(error: OSError, path: str) -> str:
    """`path: cause`, without Python's `[Errno N]`."""
    return f"{error.filename2 or error.filename or path}: {error.strerror or error}"


def describe(error: Exception, path: str) -> str:
    """The message of one of our errors or of an OSError, which is blamed on `path` if it names no file."""
    return printable(explain_os_error(error, path)) if isinstance(error, OSError) else str(error)


class KernelCacheError(Exception):
    """The base of every error that kcache raises. Its message is safe to print."""

    _kept_controls = ""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message, self._kept_controls))


class DamagedError(KernelCacheError):
    """An entry's files are incomplete, malformed, or not the ones that its JSON describes."""


class NotAKernelError(KernelCacheError):
    """A file is named like a kernel's JSON but holds something else."""


class NewerFormatError(KernelCacheError):
    """An entry needs a later version of kcache."""


class UntrustedError(KernelCacheError):
    """A kernel came from elsewhere, and no trusted key signed it."""


class RemoteError(KernelCacheError):
    """A remote is down, slow, full or refusing. The message holds no credentials."""


class SelectionError(KernelCacheError, LookupError):
    """No kernel fits, or several do. The lines after the first say what there is."""

    _kept_controls = "\n"


class MissError(KernelCacheError):
    """A kernel is not in the cache, and compiling is turned off."""


class UncacheableError(KernelCacheError):
    """A build reads something that no key can hold. The message says what."""


class WatchRefusedError(KernelCacheError):
    """A command cannot be watched, and must run unwatched. The message says why."""


class CompileError(KernelCacheError):
    """A compiler failed or is missing. The message ends with the compiler's own words."""

    _kept_controls = "\n\t"


class LoadError(KernelCacheError):
    """A device refused an intact binary."""


class WrongDeviceError(LoadError):
    """A binary is for another device, so building it again would not help."""


class DeviceError(KernelCacheError):
    """A device or its library is missing, or a call failed. The message has the driver's name for the error."""


class ArgumentError(KernelCacheError, TypeError, ValueError):
    """The caller passed something wrong: a name, a setting, a manifest, or an argument of a kernel."""


@contextmanager
def blaming(subject: object, *others: type[KernelCacheError]) -> Iterator[None]:
    """Put `subject` before the message of an ArgumentError, or of an error of the other kinds."""
    try:
        yield
    except KernelCacheError as error:
        if not isinstance(error, (ArgumentError, *others)):
            raise
        raise type(error)(f"{subject}: {error}") from error.__cause__
