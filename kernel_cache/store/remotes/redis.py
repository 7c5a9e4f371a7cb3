"""Redis or Valkey, through redis-py. A lease is a key that expires."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from kernel_cache.errors import RemoteError, install_advice
from kernel_cache.store.remotes.base import LEASE_SUFFIX, Remote
from kernel_cache.store.remotes.url import RemoteUrl

try:
    import redis
    from redis.backoff import NoBackoff
    from redis.retry import Retry
except ImportError as error:
    raise RemoteError(install_advice("redis", "redis")) from error


class RedisRemote(Remote):
    batch_size = 64
    parallel_calls = 2

    def __init__(self, url: RemoteUrl, timeout: float) -> None:
        super().__init__(url, timeout)
        self._prefix = url.options.get("prefix", "kcache") + ":"
        self._expiry = round(url.expire_seconds * 1000) or None
        self._lease = round(url.lease_seconds * 1000)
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
            retry=Retry(NoBackoff(), 1, (redis.ConnectionError,)),
            protocol=2,
            **tls,
        )

    def get(self, name: str) -> bytes | None:
        return self.get_many([name])[0]

    def get_many(self, names: Sequence[str]) -> list[bytes | None]:
        return list(self._client.mget([self._prefix + name for name in names]))

    def touch(self, name: str) -> None:
        if self._expiry:
            self._client.pexpire(self._prefix + name, self._expiry)

    def list_objects(self) -> dict[str, int]:
        keys = list(self._client.scan_iter(re.sub(r"([][*?\\])", r"\\\1", self._prefix) + "*", 5000))
        sizes: list[Any] = []
        for start in range(0, len(keys), 5000):
            pipeline = self._client.pipeline(transaction=False)
            for key in keys[start : start + 5000]:
                pipeline.strlen(key)
            sizes += pipeline.execute(raise_on_error=False)
        names = (key.decode(errors="replace").removeprefix(self._prefix) for key in keys)
        return {name: size for name, size in zip(names, sizes, strict=True) if isinstance(size, int)}

    def put(self, name: str, data: bytes, *, replace: bool) -> bool:
        return bool(self._client.set(self._prefix + name, data, nx=not replace, px=self._expiry))

    def put_many(self, objects: Sequence[tuple[str, bytes]], *, replace: bool) -> list[bool]:
        pipeline = self._client.pipeline(transaction=False)
        for name, data in objects:
            pipeline.set(self._prefix + name, data, nx=not replace, px=self._expiry)
        results = pipeline.execute(raise_on_error=False)  # its own error would quote the whole command
        for result in results:
            if isinstance(result, Exception):
                raise result
        return list(map(bool, results))

    def acquire(self, name: str, token: str) -> str:
        key = self._prefix + name + LEASE_SUFFIX
        if self._client.set(key, token, nx=True, px=self._lease):
            return token
        return bytes(self._client.get(key) or b"").decode(errors="replace")

    def renew(self, name: str, token: str) -> bool:
        return self._if_held(name, token, lambda pipeline, key: pipeline.pexpire(key, self._lease))

    def release(self, name: str, token: str) -> None:
        self._if_held(name, token, lambda pipeline, key: pipeline.delete(key))

    def close(self) -> None:
        self._client.connection_pool.disconnect(inuse_connections=False)

    def _if_held(self, name: str, token: str, change: Callable[[Any, str], object]) -> bool:
        """With WATCH, since many servers forbid scripts."""
        key = self._prefix + name + LEASE_SUFFIX
        with self._client.pipeline() as pipeline:
            pipeline.watch(key)
            if pipeline.get(key) != token.encode():
                return False
            pipeline.multi()
            change(pipeline, key)
            try:
                pipeline.execute()
            except redis.WatchError:
                return False
        return True
