"""Turning what a remote holds into verified entries."""

from collections.abc import Sequence

from kernel_cache.errors import DamagedError, KernelCacheError, NewerFormatError, NotAKernelError
from kernel_cache.pack.pack import KernelPack, read_pack
from kernel_cache.store.formats.kpack import OBJECT_SUFFIX, FetchedFiles, decode_object
from kernel_cache.store.remotes.remote import Remote


def fetch_entry(remote: Remote, name: str) -> KernelPack | None:
    return entry_of(remote, name, remote.get(name + OBJECT_SUFFIX))


def fetch_entries(remote: Remote, names: Sequence[str]) -> list[KernelPack | KernelCacheError | None]:
    """Return for each name its verified entry, or what is wrong with it, or None if there is none."""

    def entry(name: str, data: bytes | None) -> KernelPack | KernelCacheError | None:
        try:
            return entry_of(remote, name, data)
        except (DamagedError, NewerFormatError) as error:
            return error

    try:
        return list(map(entry, names, remote.get_many([name + OBJECT_SUFFIX for name in names])))
    except DamagedError as error:
        return [error] * len(names)


def entry_of(remote: Remote, name: str, data: bytes | None) -> KernelPack | None:
    """Verify the entry whose object is `data`. Without one, look for it as the files of a plain directory."""
    place = f"{remote.url}/"
    if data is not None:
        return decode_object(place, name, data)
    files = FetchedFiles(lambda path, limit: remote.get_file(path.removeprefix(place), limit))
    try:
        pack = read_pack(f"{place}{name}.json", files)
    except FileNotFoundError:
        return None
    except NotAKernelError as error:
        raise DamagedError(str(error)) from None
    files.exists(f"{place}{name}.info")  # now, so that storing the pack makes no request
    return pack
