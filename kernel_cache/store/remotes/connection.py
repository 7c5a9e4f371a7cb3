"""Reaching a remote, with every failure as one RemoteError that holds no credentials."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, Generic, TypeVar

from kernel_cache.errors import DamagedError, NewerFormatError, RemoteError, explain_os_error
from kernel_cache.forks import PerProcess
from kernel_cache.store.remotes.registry import remote_class
from kernel_cache.store.remotes.remote import Remote, WritableRemote
from kernel_cache.store.remotes.retries import retrying
from kernel_cache.store.remotes.url import RemoteUrl, without_secrets

_Value = TypeVar("_Value")
_LONGEST_CAUSE = 400


class NoAnswerError(RemoteError):
    """The wait ran out."""


class BackgroundCall(Generic[_Value]):
    """A call in a thread of its own. A pool's threads are waited for at exit, so Ctrl-C would wait for the remote."""

    def __init__(self, action: Callable[[], _Value]) -> None:
        self.ended = threading.Event()
        self._results: list[_Value] = []
        self._errors: list[BaseException] = []
        try:
            threading.Thread(target=self._run, args=[action], name="kcache-remote", daemon=True).start()
        except RuntimeError:  # no thread can be had, as while the interpreter shuts down
            self._run(action)

    def result(self) -> _Value:
        self.ended.wait()
        if self._errors:
            raise self._errors.pop()
        return self._results.pop()

    def _run(self, action: Callable[[], _Value]) -> None:
        try:
            self._results.append(action())
        except BaseException as error:
            self._errors.append(error)
        self.ended.set()


class Connection:
    """Makes calls to a remote. An action is given the remote, whose `kind` says what it can do."""

    def __init__(self, url: RemoteUrl, timeout: float) -> None:
        self.url = url
        self.kind = remote_class(url.scheme)
        self.timeout = timeout
        self.moved_bytes = 0
        self._moved_at = 0.0
        self._login = url  # the URL with the password that was last read from its file
        # By password. A forked child must not speak on its parent's sockets.
        self._remotes: dict[str, PerProcess[Remote]] = {}

    @property
    def remote(self) -> Remote:
        if remote := self._existing(self._login.password):
            return remote
        if not self._remotes:
            self._login = self._worded(self.url.with_password)
        login = self._login
        # Twice our own wait, so that a silent remote is always told by that one.
        make = partial(self.kind, login, 2 * self.timeout)
        return self._remotes.setdefault(login.password, PerProcess()).get(lambda: self._worded(make))

    @property
    def progressed_at(self) -> float:
        """When a transfer last got further, by the monotonic clock."""
        remotes = filter(None, map(self._existing, list(self._remotes)))
        return max([self._moved_at, *(remote.progressed_at for remote in remotes)])

    def note_moved(self, size: int) -> None:
        """Count bytes that a transfer has moved. Leases and the like are left out, since they go on for ever."""
        self.moved_bytes += size
        self._moved_at = time.monotonic()

    def call(self, action: Callable[[Any], _Value]) -> _Value:
        """Wait for as long as the remote's library does. Trouble with one entry is raised as it is."""
        remote = self.remote
        try:
            return self._worded(lambda: retrying(partial(action, remote), self.timeout))
        except RemoteError:
            # A mounted secret is replaced while the job runs, and the old password then stops working.
            self._login = self._worded(self.url.with_password)
            if self._login.password == remote.url.password:
                raise
        return self.call(action)

    def call_briefly(self, action: Callable[[Any], _Value]) -> _Value:
        """Give up once the timeout passes without progress, even if the name server is dead or the remote trickles."""
        self.remote  # noqa: B018 (its library is imported here, since a fork would break an import in another thread)
        return self.wait_briefly(BackgroundCall(partial(self.call, action)))

    def wait_briefly(self, call: BackgroundCall[_Value]) -> _Value:
        since = time.monotonic()
        while not call.ended.wait(max(since + self.timeout - time.monotonic(), 0)):
            if self.progressed_at <= since:
                raise NoAnswerError(f"{self.url}: no answer within {self.timeout:g} s (remote_timeout)")
            since = self.progressed_at
        return call.result()

    def why_not(self, ability: type) -> str | None:
        """Say so if this kind of remote, or its URL, rules out an ability."""
        if not issubclass(self.kind, ability):
            scheme = self.url.scheme
            return "it is a static host" if scheme.startswith("http") else f"no {scheme}:// remote can be"
        return "its URL says readonly" if self.url.is_readonly and issubclass(ability, WritableRemote) else None

    def close(self) -> None:
        for remote in filter(None, map(self._existing, list(self._remotes))):
            with suppress(Exception):  # nothing is lost by it
                remote.close()

    def _existing(self, password: str) -> Remote | None:
        return self._remotes[password].existing() if password in self._remotes else None

    def _worded(self, action: Callable[[], _Value]) -> _Value:
        try:
            return action()
        except (DamagedError, NewerFormatError, KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # a panic in a Rust library is not an Exception
            if isinstance(error, RemoteError) and str(error).startswith(f"{self.url}: "):
                raise  # from a call inside this one
            secrets = [self.url.user, self._login.password, *self._remotes]
            if self.kind.options is None:
                secrets += [self.url.query, *self.url.options.values()]
            text = explain_os_error(error, "") if isinstance(error, OSError) and error.filename else str(error)
            cause = self.kind.describe_error(without_secrets(text, secrets)) or type(error).__name__
        # Outside the handler, so that no traceback leads to the library's own words.
        raise RemoteError(f"{self.url}: {cause[:_LONGEST_CAUSE].rstrip('. ')}")
