"""Azure Blob Storage. obstore finds a key, a signature, a workload's identity or the machine's."""

import os
from typing import Any

from kernel_cache.errors import RemoteError
from kernel_cache.store.remotes.object_store import ObjectStoreRemote


class AzureRemote(ObjectStoreRemote):
    """For `az://ACCOUNT:KEY@CONTAINER/PREFIX`, where the variables may stand for the account and the key."""

    options = ("account", "endpoint", "lease", "anonymous")
    extra = "azure"

    def open_store(self) -> Any:
        url = self.url
        variables = map(os.environ.get, ("AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_ACCOUNT"))
        account = url.user or url.options.get("account") or next(filter(None, variables), None)
        if account is None:
            raise RemoteError("names no storage account; add ?account=NAME, or set AZURE_STORAGE_ACCOUNT_NAME")
        settings = {"account_name": account}
        if url.password:
            settings["account_key"] = url.password
        if endpoint := url.options.get("endpoint") or os.environ.get("AZURE_STORAGE_ENDPOINT", ""):
            settings["endpoint"] = endpoint
        return self.new_store("AzureStore", settings, endpoint)
