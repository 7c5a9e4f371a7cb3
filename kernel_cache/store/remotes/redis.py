"""Redis or Valkey, through redis-py. A lease is a key that expires."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from hashlib import sha1
from typing import Any

from kernel_cache.errors import ArgumentError, RemoteError, install_advice
from kernel_cache.store.remotes.remote import LEASE_SUFFIX, DeletingRemote, LeasingRemote, StoredObject
from kernel_cache.store.remotes.url import RemoteUrl

_CLUSTER = "it is a Redis Cluster, which kcache does not support; use one server, or a proxy in front of the cluster"
_HASH_SCRIPT = "return redis.sha1hex(redis.call('GET', KEYS[1]) or '')"


class RedisRemote(LeasingRemote, DeletingRemote):
    """Keeps each object as one key, after a prefix."""

    options: tuple[str, ...] = ("prefix", "expire", "lease")
    batch_size = 64
    parallel_calls = 4

    def __init__(self, url: RemoteUrl, timeout: float) -> None:
        super().__init__(url, timeout)
        try:
            import redis  # noqa: PLC0415 (slow to import, and a hit on this host does not need it)
        except ImportError as error:
            raise RemoteError(install_advice("redis", "redis")) from error
        self._refusal = redis.ResponseError
        self._prefix = url.options.get("prefix", "kcache") + ":"
        self._expiry = round(url.duration("expire", 0) * 1000) or None
        self._lease = round(self.lease_seconds * 1000)
        self.expires = self._expiry is not None
        tls: dict[str, Any] = {name: value for name, value in url.options.items() if name.startswith("ssl_")}
        # As in redis-cli, a lone word before the @ is the password.
        user, password = (url.user, url.password) if url.password else ("", url.user)
        self._client: Any = redis.Redis(
            url.host,
            url.port or 6379,
            int(url.path or 0),
            username=user or None,
            password=password or None,
            ssl=url.scheme == "rediss",
            ssl_check_hostname=True,
            socket_timeout=timeout,
            socket_connect_timeout=timeout,
            # Once more, for a connection that the server closed while it was idle.
            retry=redis.retry.Retry(redis.backoff.NoBackoff(), 1, (redis.ConnectionError,)),
            protocol=2,
            max_connections=1 << 20,  # one for each thread that asks at once
            **tls,
        )

    @classmethod
    def check_url(cls, url: RemoteUrl) -> None:
        super().check_url(url)
        url.duration("expire", 0)
        if not re.fullmatch("[0-9]{0,6}", url.path):
            raise ArgumentError("the path of a Redis URL is a database's number; use ?prefix= to share one")

    @classmethod
    def describe_error(cls, message: str) -> str:
        is_redirection = re.match(r"(MOVED |ASK )?\d+ \S*:\d+$", message)
        return _CLUSTER if is_redirection or "in cluster mode" in message else super().describe_error(message)

    def check(self) -> None:
        """A server of a cluster answers for its own keys, so a listing would look whole and not be."""
        with suppress(self._refusal):  # a lone server has no such command
            if str(self._client.execute_command("CLUSTER INFO").get("cluster_size")) != "1":
                raise RemoteError(_CLUSTER)
        super().check()

    def get(self, name: str) -> bytes | None:
        return self.get_many([name])[0]

    def get_many(self, names: Sequence[str]) -> list[bytes | None]:
        return self._all([("GET", self._prefix + name) for name in names])

    def get_ranges(self, ranges: Sequence[tuple[str, int, int]]) -> list[bytes | None]:
        commands = [("GETRANGE", self._prefix + name, start, start + length - 1) for name, start, length in ranges]
        return [data or None for data in self._all(commands)]

    def has_same(self, objects: Sequence[tuple[str, bytes]]) -> list[bool]:
        """Where scripts are forbidden, the answer is an error, and so not the same."""
        hashes = self._each([("EVAL", _HASH_SCRIPT, 1, self._prefix + name) for name, _ in objects])
        ours = (sha1(data, usedforsecurity=False).hexdigest().encode() for _, data in objects)
        return [found == expected for found, expected in zip(hashes, ours, strict=True)]

    def touch(self, names: Sequence[str]) -> None:
        self._all([("PEXPIRE", self._prefix + name, self._expiry) for name in names])

    def delete(self, names: Sequence[str]) -> None:
        self._all([("DEL", self._prefix + name) for name in names])

    def list_objects(self) -> dict[str, StoredObject]:
        self.check()
        keys = list(self._client.scan_iter(re.sub(r"([][*?\\])", r"\\\1", self._prefix) + "*", 5000))
        sizes: list[Any] = []
        for start in range(0, len(keys), 5000):
            sizes += self._each([("STRLEN", key) for key in keys[start : start + 5000]])
        for size in sizes:
            if isinstance(size, Exception) and "WRONGTYPE" not in str(size):
                raise size
        names = (key.decode(errors="replace").removeprefix(self._prefix) for key in keys)
        return {name: StoredObject(size) for name, size in zip(names, sizes, strict=True) if isinstance(size, int)}

    def put(self, name: str, data: bytes, *, replace: bool) -> bool:
        return self.put_many([(name, data)], replace=replace)[0]

    def put_many(self, objects: Sequence[tuple[str, bytes]], *, replace: bool) -> list[bool]:
        options = (*(() if replace else ("NX",)), *(("PX", self._expiry) if self._expiry else ()))
        return list(map(bool, self._all([("SET", self._prefix + name, data, *options) for name, data in objects])))

    def acquire(self, name: str, token: str) -> str:
        key = self._prefix + name + LEASE_SUFFIX
        if self._client.set(key, token, nx=True, px=self._lease):
            return token
        return bytes(self._client.get(key) or b"").decode(errors="replace")

    def renew(self, name: str, token: str) -> bool:
        return self._if_held(name, token, lambda key: self._client.pexpire(key, self._lease))

    def release(self, name: str, token: str) -> None:
        self._if_held(name, token, self._client.delete)

    def close(self) -> None:
        self._client.connection_pool.disconnect(inuse_connections=False)

    def _if_held(self, name: str, token: str, change: Callable[[str], object]) -> bool:
        """In two steps, since servers may forbid transactions. At worst, that doubles a build."""
        key = self._prefix + name + LEASE_SUFFIX
        return self._client.get(key) == token.encode() and bool(change(key))

    def _each(self, commands: Sequence[tuple[object, ...]]) -> list[Any]:
        """Send the commands in one round trip, and return each one's answer or error."""
        pipeline = self._client.pipeline(transaction=False)
        for command in commands:
            pipeline.execute_command(*command)
        return list(pipeline.execute(raise_on_error=False))  # its own error would quote the whole command

    def _all(self, commands: Sequence[tuple[object, ...]]) -> list[Any]:
        answers = self._each(commands)
        for answer in answers:
            if isinstance(answer, Exception):
                raise answer
        return answers


class RedisTlsRemote(RedisRemote):
    """Redis over TLS."""

    options = (*RedisRemote.options, "ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
