"""Sending commands to Redis through redis-py, whether it is one server or a cluster."""

import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from kernel_cache.errors import RemoteError, install_advice
from kernel_cache.store.remotes.retries import BusyError
from kernel_cache.store.remotes.url import RemoteUrl

Command = tuple[object, ...]
_KEYS_PER_SCAN = 5000
_PROBES = 1000


class RedisClient:
    """Takes the server for a lone one until it says that a key is elsewhere, so that asking costs no round trip."""

    def __init__(self, url: RemoteUrl, timeout: float, prefix: str) -> None:
        try:
            import redis  # noqa: PLC0415 (slow to import, and a hit on this host does not need it)
        except ImportError as error:
            raise RemoteError(install_advice("redis", "redis")) from error
        self._redis: Any = redis
        self._prefix = prefix
        # As in redis-cli, a lone word before the @ is the password.
        user, password = (url.user, url.password) if url.password else ("", url.user)
        self._settings: dict[str, Any] = {
            "host": url.host,
            "port": url.port or 6379,
            "username": user or None,
            "password": password or None,
            "socket_timeout": timeout,
            "socket_connect_timeout": timeout,
            # Once more, for a connection that the server closed while it was idle.
            "retry": redis.retry.Retry(redis.backoff.NoBackoff(), 1, (redis.ConnectionError,)),
            "protocol": 2,
            "max_connections": 1 << 20,  # one for each thread that asks at once
        }
        if url.scheme == "rediss":
            self._settings |= {name: value for name, value in url.options.items() if name.startswith("ssl_")}
            self._settings |= {"ssl": True, "ssl_check_hostname": True}
        self._server = self._redis.Redis(db=int(url.path or 0), **self._settings)
        self._cluster: Any = None
        self._joining = threading.Lock()

    def each(self, commands: Sequence[Command]) -> list[Any]:
        """Send the commands in one round trip to each server, and return each one's answer or refusal."""
        with self._telling_busy():
            client = self._cluster or self._server
            answers = _sent(client, commands)
            elsewhere = [index for index, answer in enumerate(answers) if _is_redirection(answer)]
            if elsewhere and client is self._server:
                again = _sent(self._join_cluster(), [commands[index] for index in elsewhere])
                for index, answer in zip(elsewhere, again, strict=True):
                    answers[index] = answer
            for answer in filter(self._is_busy, answers):
                raise answer
        return answers

    def all(self, commands: Sequence[Command]) -> list[Any]:
        """Like `each`, but a refusal is raised."""
        answers = self.each(commands)
        for answer in answers:
            if isinstance(answer, Exception):
                raise answer
        return answers

    def one(self, *command: object) -> Any:
        return self.all([command])[0]

    def own_keys(self) -> list[bytes]:
        """Return the keys that start with the prefix."""
        self.find_cluster()  # or the listing of one server would look whole and not be
        with self._telling_busy():
            pattern = re.sub(r"([][*?\\])", r"\\\1", self._prefix) + "*"
            return list((self._cluster or self._server).scan_iter(match=pattern, count=_KEYS_PER_SCAN))

    def find_cluster(self) -> None:
        """Find out whether the server is one of several. `prune` would delete live pieces if it saw only a part."""
        with self._telling_busy():
            try:
                is_one_of_several = str(self._server.execute_command("CLUSTER INFO").get("cluster_size")) != "1"
            except self._redis.ResponseError as error:
                # A user who may not ask that is still told where keys are.
                probes: list[Command] = [("EXISTS", f"{self._prefix}{number}.probe") for number in range(_PROBES)]
                is_alone = "cluster support disabled" in str(error)
                is_one_of_several = not is_alone and any(map(_is_redirection, _sent(self._server, probes)))
            if is_one_of_several:
                self._join_cluster()

    def close(self) -> None:
        nodes = self._cluster.get_nodes() if self._cluster else []
        for client in filter(None, [self._server, *(node.redis_connection for node in nodes)]):
            client.connection_pool.disconnect(inuse_connections=False)

    def _join_cluster(self) -> Any:
        with self._joining:
            if self._cluster is None:
                self._cluster = self._redis.RedisCluster(require_full_coverage=False, **self._settings)
        return self._cluster

    def _is_busy(self, answer: object) -> bool:
        """A server says so while it loads its data, runs a long script, or has no leader for a key."""
        errors = self._redis.exceptions
        if isinstance(answer, (errors.BusyLoadingError, errors.ClusterDownError, errors.TryAgainError)):
            return True
        return isinstance(answer, Exception) and str(answer).startswith("BUSY ")

    @contextmanager
    def _telling_busy(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self._is_busy(error):
                raise BusyError(str(error)) from None
            raise


def _sent(client: Any, commands: Sequence[Command]) -> list[Any]:
    pipeline = client.pipeline(transaction=False)
    for command in commands:
        pipeline.execute_command(*command)
    return list(pipeline.execute(raise_on_error=False))  # its own error would quote the whole command


def _is_redirection(answer: object) -> bool:
    return isinstance(answer, Exception) and re.match(r"(MOVED |ASK )?\d+ \S*:\d+$", str(answer)) is not None
