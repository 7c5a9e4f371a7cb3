"""Redis or Valkey, alone or as a cluster. A lease is a key that expires."""

import re
from collections.abc import Iterator, Sequence
from hashlib import sha1
from typing import Any

from kernel_cache.errors import ArgumentError
from kernel_cache.store.remotes.redis_client import Command, RedisClient
from kernel_cache.store.remotes.remote import LEASE_SUFFIX, DeletingRemote, LeasingRemote, StoredObject
from kernel_cache.store.remotes.url import RemoteUrl

_HASH_SCRIPT = "return redis.sha1hex(redis.call('GET', KEYS[1]) or '')"
_CHUNK_BYTES = 1 << 20


class RedisRemote(LeasingRemote, DeletingRemote):
    """Keeps each object as one key, after a prefix. Every command has one key, so any shard may hold it."""

    options: tuple[str, ...] = ("prefix", "expire", "lease")
    batch_size = 64
    parallel_calls = 8

    def __init__(self, url: RemoteUrl, timeout: float) -> None:
        super().__init__(url, timeout)
        self._prefix = url.options.get("prefix", "kcache") + ":"
        self._client = RedisClient(url, timeout, self._prefix)
        self._expiry = round(url.duration("expire", 0) * 1000) or None
        self._lease = round(self.lease_seconds * 1000)
        self.expires = self._expiry is not None

    @classmethod
    def check_url(cls, url: RemoteUrl) -> None:
        super().check_url(url)
        url.duration("expire", 0)
        if not re.fullmatch("[0-9]{0,6}", url.path):
            raise ArgumentError("the path of a Redis URL is a database's number; use ?prefix= to share one")

    def check(self) -> None:
        self._client.find_cluster()
        super().check()

    def get(self, name: str) -> bytes | None:
        return self.get_many([name])[0]

    def get_many(self, names: Sequence[str]) -> list[bytes | None]:
        """redis-py says nothing until an answer is whole, so a large object is asked for in chunks."""
        keys = [self._prefix + name for name in names]
        # Whether a key exists is asked first, so that one which is stored between the two cannot seem empty.
        commands: list[Command] = [("EXISTS", key) for key in keys]
        answers = self._client.all(commands + [("GETRANGE", key, 0, _CHUNK_BYTES - 1) for key in keys])
        objects: list[bytes | None] = []
        for key, exists, start in zip(keys, answers, answers[len(keys) :], strict=False):
            if len(start) == _CHUNK_BYTES:
                objects.append(self.gather(self._chunks(key, start)))
            elif start or (exists and self._client.one("EXISTS", key)):
                objects.append(start)
            else:
                objects.append(None)
        return objects

    def get_ranges(self, ranges: Sequence[tuple[str, int, int]]) -> list[bytes | None]:
        commands = [("GETRANGE", self._prefix + name, start, start + length - 1) for name, start, length in ranges]
        return [data or None for data in self._client.all(commands)]

    def has_same(self, objects: Sequence[tuple[str, bytes]]) -> list[bool]:
        """Where scripts are forbidden, the answer is an error, and so not the same."""
        hashes = self._client.each([("EVAL", _HASH_SCRIPT, 1, self._prefix + name) for name, _ in objects])
        ours = (sha1(data, usedforsecurity=False).hexdigest().encode() for _, data in objects)
        return [found == expected for found, expected in zip(hashes, ours, strict=True)]

    def touch(self, names: Sequence[str]) -> None:
        self._client.all([("PEXPIRE", self._prefix + name, self._expiry) for name in names])

    def delete(self, names: Sequence[str]) -> None:
        self._client.all([("DEL", self._prefix + name) for name in names])

    def list_objects(self) -> dict[str, StoredObject]:
        keys = self._client.own_keys()
        sizes: list[Any] = []
        for start in range(0, len(keys), 5000):
            sizes += self._client.each([("STRLEN", key) for key in keys[start : start + 5000]])
        for size in sizes:
            if isinstance(size, Exception) and "WRONGTYPE" not in str(size):
                raise size
        names = (key.decode(errors="replace").removeprefix(self._prefix) for key in keys)
        return {name: StoredObject(size) for name, size in zip(names, sizes, strict=True) if isinstance(size, int)}

    def put(self, name: str, data: bytes, *, replace: bool) -> bool:
        return self.put_many([(name, data)], replace=replace)[0]

    def put_many(self, objects: Sequence[tuple[str, bytes]], *, replace: bool) -> list[bool]:
        options = (*(() if replace else ("NX",)), *(("PX", self._expiry) if self._expiry else ()))
        commands = [("SET", self._prefix + name, data, *options) for name, data in objects]
        return list(map(bool, self._client.all(commands)))

    def acquire(self, name: str, token: str) -> str:
        key = self._prefix + name + LEASE_SUFFIX
        if self._client.one("SET", key, token, "NX", "PX", self._lease):
            return token
        return bytes(self._client.one("GET", key) or b"").decode(errors="replace")

    def renew(self, name: str, token: str) -> bool:
        return self._if_held(name, token, "PEXPIRE", self._lease)

    def release(self, name: str, token: str) -> None:
        self._if_held(name, token, "DEL")

    def close(self) -> None:
        self._client.close()

    def _chunks(self, key: str, chunk: bytes) -> Iterator[bytes]:
        done = 0
        while chunk:
            yield chunk
            done += len(chunk)
            chunk = self._client.one("GETRANGE", key, done, done + _CHUNK_BYTES - 1)

    def _if_held(self, name: str, token: str, command: str, *arguments: object) -> bool:
        """In two steps, since servers may forbid transactions. At worst, that doubles a build."""
        key = self._prefix + name + LEASE_SUFFIX
        return self._client.one("GET", key) == token.encode() and bool(self._client.one(command, key, *arguments))


class RedisTlsRemote(RedisRemote):
    """Redis over TLS."""

    options = (*RedisRemote.options, "ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
