"""Google Cloud Storage. obstore finds a service account's key, the user's own login, or the machine's identity."""

from typing import Any

from kernel_cache.errors import ArgumentError
from kernel_cache.store.remotes.object_store import ObjectStoreRemote
from kernel_cache.store.remotes.url import RemoteUrl


class GcsRemote(ObjectStoreRemote):
    """For `gs://BUCKET/PREFIX`."""

    options = ("endpoint", "lease", "anonymous")
    extra = "gcs"
    permission_to_list = "storage.objects.list"

    @classmethod
    def check_url(cls, url: RemoteUrl) -> None:
        super().check_url(url)
        if url.user or url.password or url.password_file:
            raise ArgumentError("takes no password; name a key's file in GOOGLE_APPLICATION_CREDENTIALS")

    def open_store(self) -> Any:
        endpoint = self.url.options.get("endpoint", "").rstrip("/")
        return self.new_store("GCSStore", {"base_url": endpoint} if endpoint else {}, endpoint)
