"""Reaching a remote, with every failure as one RemoteError that holds no credentials."""

import os
import re
import threading
from collections.abc import Callable
from importlib import import_module
from typing import TypeVar

from kernel_cache.errors import DamagedError, NewerFormatError, RemoteError
from kernel_cache.store.remotes.base import Remote
from kernel_cache.store.remotes.url import RemoteUrl

_Value = TypeVar("_Value")
_ENGINES = {
    **dict.fromkeys(("redis", "rediss"), ("redis", "RedisRemote")),
    **dict.fromkeys(("http", "https"), ("http", "HttpRemote")),
    "s3": ("s3", "S3Remote"),
}
_LONGEST_CAUSE = 300


class NoAnswerError(RemoteError):
    """The wait ran out."""


class Connection:
    def __init__(self, url: RemoteUrl, timeout: float) -> None:
        self.url = url
        self._timeout = timeout
        self._remotes: dict[int, Remote] = {}

    @property
    def remote(self) -> Remote:
        """This process's own: a forked child must not speak on its parent's sockets."""
        if (pid := os.getpid()) not in self._remotes:
            module, name = _ENGINES[self.url.scheme]
            engine = self._worded(lambda: getattr(import_module(f"{__package__}.{module}"), name))
            # Twice our own wait, so that a silent remote is always told by that one.
            self._remotes.setdefault(pid, self._worded(lambda: engine(self.url, 2 * self._timeout)))
        return self._remotes[pid]

    def call(self, action: Callable[[Remote], _Value]) -> _Value:
        """For as long as the remote makes progress. Trouble with one entry is raised as it is."""
        remote = self.remote
        return self._worded(lambda: action(remote))

    def call_briefly(self, action: Callable[[Remote], _Value]) -> _Value:
        """Within the timeout, even if the name server is dead or the remote sends a byte at a time."""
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
        raise (
            errors[0] if errors else NoAnswerError(f"{self.url}: no answer within {self._timeout:g} s (remote_timeout)")
        )

    def close(self) -> None:
        if remote := self._remotes.get(os.getpid()):
            remote.close()

    def _worded(self, action: Callable[[], _Value]) -> _Value:
        try:
            return action()
        except (DamagedError, NewerFormatError, KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # a panic in a Rust library is not an Exception
            cause = _gist(self.url.scrub(str(error))) or type(error).__name__
        # Outside the handler, so that no traceback leads to the library's own words.
        raise RemoteError(f"{self.url}: {cause}")


def _gist(message: str) -> str:
    if found := re.search(r"<Code>(.*?)</Code>(?:\s*<Message>(.*?)</Message>)?", message):
        return ": ".join(filter(None, found.groups()))[:_LONGEST_CAUSE]
    # obstore puts the system's own words deep in a dump of its error.
    deepest = re.findall(r'message: "(.*?)"', message)[-1:]
    return ": ".join([message.partition("\n")[0][:_LONGEST_CAUSE].rstrip(". "), *deepest])
