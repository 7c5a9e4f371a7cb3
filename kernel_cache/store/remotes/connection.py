"""Reaching a remote, with every failure as one RemoteError that holds no credentials."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from kernel_cache.errors import DamagedError, NewerFormatError, RemoteError, explain_os_error
from kernel_cache.forks import PerProcess
from kernel_cache.store.remotes.registry import remote_class
from kernel_cache.store.remotes.remote import Remote, WritableRemote
from kernel_cache.store.remotes.url import RemoteUrl, without_secrets

_Value = TypeVar("_Value")
_LONGEST_CAUSE = 400
LEAST_SIZE_LIMIT = 1 << 20  # no server is known to take less


class NoAnswerError(RemoteError):
    """The wait ran out."""


class Connection:
    """Makes calls to a remote. An action is given the remote, whose `kind` says what it can do."""

    def __init__(self, url: RemoteUrl, timeout: float) -> None:
        self.url = url
        self.kind = remote_class(url.scheme)
        self._timeout = timeout
        self._remotes = PerProcess[Remote]()  # a forked child must not speak on its parent's sockets

    @property
    def remote(self) -> Remote:
        # Twice our own wait, so that a silent remote is always told by that one.
        return self._remotes.get(lambda: self._worded(lambda: self.kind(self.url, 2 * self._timeout)))

    def call(self, action: Callable[[Any], _Value]) -> _Value:
        """Wait for as long as the remote makes progress. Trouble with one entry is raised as it is."""
        remote = self.remote
        return self._worded(lambda: action(remote))

    def call_briefly(self, action: Callable[[Any], _Value]) -> _Value:
        """Return within the timeout, even if the name server is dead or the remote sends a byte at a time."""
        remote = self.remote
        results: list[_Value] = []
        errors: list[Exception] = []

        def run() -> None:
            try:
                results.append(self._worded(lambda: action(remote)))
            except Exception as error:
                errors.append(error)

        worker = threading.Thread(target=run, name="kcache-remote", daemon=True)
        try:
            worker.start()
        except RuntimeError:  # no thread can be had, as while the interpreter shuts down
            return self.call(action)
        worker.join(self._timeout)
        if results:
            return results[0]
        silence = NoAnswerError(f"{self.url}: no answer within {self._timeout:g} s (remote_timeout)")
        raise errors[0] if errors else silence

    def is_refused_for_size(self, error: RemoteError, size: int) -> bool:
        """Whether an upload that failed was merely too large. A server may hang up on one, and not say why."""
        if size < LEAST_SIZE_LIMIT or isinstance(error, NoAnswerError):
            return False
        try:
            self.call_briefly(lambda remote: remote.check())
        except RemoteError:
            return False
        return True

    def why_not(self, ability: type) -> str | None:
        """Say so if this kind of remote, or its URL, rules out an ability."""
        if not issubclass(self.kind, ability):
            scheme = self.url.scheme
            return "it is a static host" if scheme.startswith("http") else f"no {scheme}:// remote can be"
        return "its URL says readonly" if self.url.is_readonly and issubclass(ability, WritableRemote) else None

    def close(self) -> None:
        if remote := self._remotes.existing():
            with suppress(Exception):  # nothing is lost by it
                remote.close()

    def _worded(self, action: Callable[[], _Value]) -> _Value:
        try:
            return action()
        except (DamagedError, NewerFormatError, KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # a panic in a Rust library is not an Exception
            if isinstance(error, RemoteError) and str(error).startswith(f"{self.url}: "):
                raise  # from a call inside this one
            secrets = [self.url.user, self.url.password]
            if self.kind.options is None:
                secrets += [self.url.query, *self.url.options.values()]
            text = explain_os_error(error, "") if isinstance(error, OSError) and error.filename else str(error)
            cause = self.kind.describe_error(without_secrets(text, secrets)) or type(error).__name__
        # Outside the handler, so that no traceback leads to the library's own words.
        raise RemoteError(f"{self.url}: {cause[:_LONGEST_CAUSE].rstrip('. ')}")
