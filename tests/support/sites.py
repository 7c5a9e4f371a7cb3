"""A remote as the tests see it."""

import itertools
import os
import re
from contextlib import contextmanager

import pytest

from kernel_cache import KernelCache
from kernel_cache.store.formats.kpack import decode_object, encode_object
from kernel_cache.store.remotes.connection import Connection
from kernel_cache.store.remotes.url import RemoteUrl

from support.servers import relay

PASSWORD = "pass-w0rd"
numbers = itertools.count()
WRITABLE = ["redis", "cluster", "s3", "gs", "az", "file"]
writable = pytest.mark.parametrize("site", WRITABLE, indirect=True)
# Those that a relay can stand in front of. A cluster tells its clients where its servers are.
on_a_server = pytest.mark.parametrize("site", ["redis", "s3", "gs", "az"], indirect=True)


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

    def rewrite(self, name, old, new, source=None):
        """Store the entry `source`, or `name`, as `name`, with some bytes of its files or their paths replaced."""
        files = decode_object(name, self.remote.get((source or name) + ".kpack")).files
        changed = [(path.encode().replace(old, new).decode(), data.replace(old, new)) for path, data in files.items()]
        changed.sort(key=lambda file: (not file[0].endswith(".json"), file[0].count("/"), file[0].endswith(".info")))
        self.put(name + ".kpack", encode_object(changed).data)

    def pieces(self):
        return {name: stored.size for name, stored in self.remote.list_objects().items() if name.endswith(".piece")}

    @contextmanager
    def behind(self, **link):
        """Yield a relay in front of the server, with the remote's `url` through it."""
        port = re.search(r"127.0.0.1:(\d+)", self.url)
        with relay(int(port[1]), **link) as network:
            network.url = self.url.replace(port[0], f"127.0.0.1:{network.port}")
            yield network

    def mirror(self):
        for name in self.remote.list_objects() if self.url != self.write_url else ():
            (self.folder / "www").mkdir(exist_ok=True)
            (self.folder / "www" / name).write_bytes(self.remote.get(name))
