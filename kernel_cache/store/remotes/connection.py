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
from kernel_cache.store.remotes.remote import PROBE_NAME, Remote, WritableRemote
from kernel_cache.store.remotes.retries import retrying
from kernel_cache.store.remotes.url import LONGEST_CAUSE, RemoteUrl, without_secrets

_Value = TypeVar("_Value")
_LONGEST_TRANSFER = 6  # timeouts that one piece may take, while the remote answers other requests
_LOOKS_PER_TIMEOUT = 20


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
    """Makes calls to a remote. An action is given the remote, whose `kind` says what it can do.

    A job gives up after the timeout without progress. A command waits for as long as the remote's library does.
    """

    def __init__(self, url: RemoteUrl, timeout: float, *, is_for_a_job: bool = False) -> None:
        self.url = url
        self.kind = remote_class(url.scheme)
        self.timeout = timeout
        self._is_for_a_job = is_for_a_job
        self._progressed_at = 0.0
        self._login = url  # with the password that was last read from its file
        # By password. A forked child must not speak on its parent's sockets.
        self._remotes: dict[str, PerProcess[Remote]] = {}

    @property
    def remote(self) -> Remote:
        """A mounted secret is replaced while a job runs, so a password's file is read each time."""
        try:
            self._login = self._worded(self.url.with_password)
        except RemoteError:
            if not self._remotes:  # otherwise the file may be half written, and its last password still good
                raise
        login = self._login
        if remote := self._existing(login.password):
            return remote
        # Longer than our own wait, so that a silent remote is always told by that one.
        patience = self.timeout * (_LONGEST_TRANSFER + 1 if self._is_for_a_job else 2)
        remotes = self._remotes.setdefault(login.password, PerProcess())
        return remotes.get(lambda: self._worded(lambda: self.kind(login, patience)))

    def call(self, action: Callable[[Any], _Value]) -> _Value:
        """Wait for as long as the remote's library does. Trouble with one entry is raised as it is."""
        remote = self.remote
        return self._worded(lambda: retrying(partial(action, remote), self.timeout))

    def call_briefly(self, action: Callable[[Any], _Value]) -> _Value:
        """Give up once the timeout passes without progress, even if the name server is dead or the remote trickles."""
        return self._wait(self._start(action), 1)

    def start_transfer(self, action: Callable[[Any], _Value]) -> BackgroundCall[_Value]:
        """Start one of a transfer's calls. Its end is progress, unlike a lease's, whose calls go on for ever."""

        def act(remote: Remote) -> _Value:
            value = action(remote)
            self._progressed_at = time.monotonic()
            return value

        return self._start(act)

    def finish_transfer(self, call: BackgroundCall[_Value]) -> _Value:
        return self._wait(call, _LONGEST_TRANSFER) if self._is_for_a_job else call.result()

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

    def _start(self, action: Callable[[Any], _Value]) -> BackgroundCall[_Value]:
        self.remote  # noqa: B018 (its library is imported here, since a fork would break an import in another thread)
        return BackgroundCall(partial(self.call, action))

    def _wait(self, call: BackgroundCall[_Value], most_timeouts: int) -> _Value:
        """Wait for one timeout since the last progress, or for up to `most_timeouts` while the remote is alive.

        No library tells how far an upload has come, and many processes may share the link. So halfway through a
        timeout without progress, a small request finds out whether the remote is only slow.
        """
        started = time.monotonic()
        answers: list[float] = []  # when the small requests were answered
        probe: BackgroundCall[None] | None = None

        def ask(remote: Remote) -> None:
            remote.get(PROBE_NAME)
            answers.append(time.monotonic())

        while not call.ended.wait(self.timeout / _LOOKS_PER_TIMEOUT):
            remotes = filter(None, map(self._existing, list(self._remotes)))
            progressed_at = max(started, self._progressed_at, *(remote.progressed_at for remote in remotes))
            now = time.monotonic()
            silence = now - max([progressed_at, *answers])
            if silence >= self.timeout or now - progressed_at >= most_timeouts * self.timeout:
                waited = self.timeout * (1 if silence >= self.timeout else most_timeouts)
                raise NoAnswerError(f"{self.url}: no answer within {waited:g} s (remote_timeout)")
            if most_timeouts > 1 and silence >= self.timeout / 2 and (probe is None or probe.ended.is_set()):
                probe = self._start(ask)
        return call.result()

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
            secrets = [self.url.user, self.url.password, *self._remotes]
            if self.kind.options is None:
                secrets += [self.url.query, *self.url.options.values()]
            text = explain_os_error(error, "") if isinstance(error, OSError) and error.filename else str(error)
            cause = self.kind.describe_error(without_secrets(text, secrets)) or type(error).__name__
        # Outside the handler, so that no traceback leads to the library's own words.
        raise RemoteError(f"{self.url}: {cause[:LONGEST_CAUSE].rstrip('. ')}")
