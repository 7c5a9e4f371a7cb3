"""The kinds of remote: our own, and those that other packages add through an entry point."""

from functools import cache

from kernel_cache.errors import ArgumentError, suggestion
from kernel_cache.plugins import find_plugins, load_class
from kernel_cache.store.remotes.remote import LeasingRemote, Remote
from kernel_cache.store.remotes.url import COMMON_OPTIONS, RemoteUrl

ENTRY_POINT_GROUP = "kernel_cache.remotes"
_BUILT_IN = {
    "redis": f"{__package__}.redis:RedisRemote",
    "rediss": f"{__package__}.redis:RedisTlsRemote",
    "s3": f"{__package__}.s3:S3Remote",
    "gs": f"{__package__}.gcs:GcsRemote",
    "az": f"{__package__}.azure:AzureRemote",
    "https": f"{__package__}.http:HttpRemote",
    "http": f"{__package__}.http:HttpRemote",
    "file": f"{__package__}.file:FileRemote",
}


@cache
def remote_class(scheme: str) -> type[Remote]:
    kinds = _BUILT_IN if scheme in _BUILT_IN else _BUILT_IN | find_plugins(ENTRY_POINT_GROUP)
    if scheme == "oci" and scheme not in kinds:
        raise ArgumentError("names an image, which is no remote; use 'kcache import', or mount it as a layer")
    if scheme not in kinds:
        *others, last = (f"{each}://" for each in kinds)
        raise ArgumentError(f"must start with {', '.join(others)} or {last}, and then a name")
    return load_class(kinds[scheme], Remote, ArgumentError)


def parse_url(text: str) -> RemoteUrl:
    """Parse a remote's URL, and check it against its kind. No connection is made."""
    url = RemoteUrl(text)
    kind = remote_class(url.scheme)
    for name in url.options:
        if kind.options is not None and name not in kind.options:
            known = (*kind.options, *COMMON_OPTIONS)
            hint = suggestion(name, known) or f"; {url.scheme}:// takes {', '.join(known)}"
            raise ArgumentError(f"has an unknown option{hint}")
    if issubclass(kind, LeasingRemote):
        url.duration("lease", 0)
    kind.check_url(url)
    return url
