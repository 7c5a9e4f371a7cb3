"""A remote as the tests see it."""

import itertools
import os

import pytest

from kernel_cache import KernelCache
from kernel_cache.store.remotes.connection import Connection
from kernel_cache.store.remotes.url import RemoteUrl

PASSWORD = "pass-w0rd"
numbers = itertools.count()
writable = pytest.mark.parametrize("site", ["redis", "s3", "file"], indirect=True)


class Site:
    """An empty remote. A static host mirrors a Redis one, as a CDN does a bucket."""

    def __init__(self, folder, write_url, url=None):
        self.folder, self.write_url, self.url = folder, write_url, url or write_url
        self.remote = Connection(RemoteUrl(write_url), 30).remote

    def host(self, **settings):
        return KernelCache(self.folder / f"host{next(numbers)}-{os.getpid()}", **{"remote": self.url} | settings)

    def seed(self, key, pack, **settings):
        with self.host(remote=self.write_url, strict=True, **settings) as cache:
            cache.get_or_build(key, lambda: pack)
        self.mirror()

    def put(self, name, data):
        self.remote.put(name, data, replace=True)
        self.mirror()

    def mirror(self):
        for name in self.remote.list_objects() if self.url != self.write_url else ():
            (self.folder / "www").mkdir(exist_ok=True)
            (self.folder / "www" / name).write_bytes(self.remote.get(name))
