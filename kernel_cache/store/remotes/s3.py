"""S3 and its kin. obstore finds keys in variables and roles, and botocore is asked only about AWS's profiles."""

import os
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from importlib.util import find_spec
from typing import Any
from urllib.parse import unquote

from kernel_cache.errors import RemoteError, install_advice
from kernel_cache.pack.names import is_file_name
from kernel_cache.store.remotes.object_store import ObjectStoreRemote
from kernel_cache.store.remotes.remote import StoredObject

_ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
_PROFILE_FILES = {"AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials", "AWS_CONFIG_FILE": "~/.aws/config"}
# botocore renews keys 10 minutes before they run out at the latest, and obstore asks again 5 minutes before this.
_KEYS_LAST = timedelta(minutes=9)


class S3Remote(ObjectStoreRemote):
    """For `s3://BUCKET/PREFIX`."""

    options = ("endpoint", "region", "profile", "lease", "anonymous")
    extra = "s3"
    permission_to_list = "s3:ListBucket"

    def open_store(self) -> Any:
        url = self.url
        # We delete one object at a time, and some of S3's kin cannot delete in bulk.
        settings: dict[str, Any] = {"disable_bulk_delete": True}
        region = url.options.get("region")
        endpoint = url.options.get("endpoint") or next(filter(None, map(os.environ.get, _ENDPOINT_VARIABLES)), "")
        credentials = None
        if url.user:
            settings |= {"access_key_id": url.user, "secret_access_key": url.password}
            if any(map(os.environ.get, ("AWS_SESSION_TOKEN", "AWS_TOKEN"))):  # obstore would send it with our keys
                keys = {"access_key_id": url.user, "secret_access_key": url.password, "expires_at": None}
                credentials = keys.copy
        elif self._uses_profile():
            session = self._aws_session()
            region = region or os.environ.get("AWS_REGION") or session.get_config_variable("region")
            endpoint = endpoint or _endpoint_of_profile(session)
            credentials = _credentials_of(session)
        if region:
            settings["region"] = region
        if endpoint:
            settings["endpoint"] = endpoint
            if os.environ.get(_ENDPOINT_VARIABLES[0]):  # obstore would prefer it to any `endpoint`
                settings["aws_endpoint_url_s3"] = endpoint
        self._region, self._endpoint = region, endpoint
        return self.new_store("S3Store", settings, endpoint, credentials)

    def list_despite_foreign_key(self, cause: str) -> dict[str, StoredObject]:
        """List with botocore, and leave out the keys that kcache cannot have written."""
        session = self._aws_session()
        from botocore import UNSIGNED  # noqa: PLC0415 (it is slow to import, and rarely needed)
        from botocore.config import Config  # noqa: PLC0415

        if self.url.user:
            session.set_credentials(self.url.user, self.url.password)
        config = Config(signature_version=UNSIGNED if self.is_anonymous else None, read_timeout=self.timeout)
        region = self._region or os.environ.get("AWS_REGION")
        client = session.create_client("s3", region, endpoint_url=self._endpoint or None, config=config)
        prefix = unquote(self.url.path) + "/" if self.url.path else ""
        objects = {}
        for page in client.get_paginator("list_objects_v2").paginate(Bucket=self.url.host, Prefix=prefix):
            for each in page.get("Contents", ()):
                name = each["Key"].removeprefix(prefix)
                if name.isprintable() and all(map(is_file_name, name.split("/"))):
                    objects[name] = StoredObject(each["Size"], each["LastModified"].timestamp())
        return objects

    def _uses_profile(self) -> bool:
        """As in AWS's own tools, keys in variables outrank a profile, unless that is named in the call itself."""
        if self.is_anonymous:
            return False
        if "profile" in self.url.options:
            return True
        if os.environ.get("AWS_ACCESS_KEY_ID"):
            return False
        files = (os.path.expanduser(os.environ.get(name, default)) for name, default in _PROFILE_FILES.items())
        return bool(os.environ.get("AWS_PROFILE")) or (any(map(os.path.exists, files)) and bool(find_spec("botocore")))

    def _aws_session(self) -> Any:
        try:
            from botocore.session import Session  # noqa: PLC0415 (it is slow to import, and few nodes need it)
        except ImportError as error:
            raise RemoteError(install_advice("botocore", self.extra)) from error
        return Session(profile=self.url.options.get("profile"))


def _endpoint_of_profile(session: Any) -> str:
    profile = session.get_scoped_config()
    services = session.full_config.get("services", {}).get(profile.get("services"), {})
    return str(services.get("s3", {}).get("endpoint_url") or profile.get("endpoint_url", ""))


def _credentials_of(session: Any) -> Callable[[], dict[str, Any]]:
    """Finding keys may run a program or ask a server, so that is left to the first request, which has a timeout."""

    def current_keys() -> dict[str, Any]:
        if (found := session.get_credentials()) is None:
            raise RemoteError(f"the AWS profile {session.profile or 'default'!r} gives no keys")
        keys = found.get_frozen_credentials()
        pair = {"access_key_id": keys.access_key, "secret_access_key": keys.secret_key}
        return pair | {"token": keys.token, "expires_at": datetime.now(UTC) + _KEYS_LAST}

    return current_keys
