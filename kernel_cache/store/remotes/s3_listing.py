"""Listing a bucket that obstore cannot list: it refuses a whole page for one key such as `logs//a` or `a/../b`."""

import hmac
import os
import time
from collections.abc import Mapping
from datetime import datetime
from hashlib import sha256
from typing import Any
from urllib.parse import quote, unquote, urlencode, urlsplit
from urllib.request import Request, urlopen
from xml.etree import ElementTree

from kernel_cache.errors import RemoteError
from kernel_cache.pack.names import is_file_name
from kernel_cache.store.remotes.remote import StoredObject
from kernel_cache.store.remotes.url import AWS_KEY_VARIABLES, RemoteUrl


def list_bucket(url: RemoteUrl, settings: Mapping[str, Any], timeout: float, cause: str) -> dict[str, StoredObject]:
    """Return the objects under the URL's path, without those whose keys kcache cannot have written."""
    region = settings.get("region") or os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION", "us-east-1")
    bucket = f"{settings.get('endpoint', f'https://s3.{region}.amazonaws.com').rstrip('/')}/{url.host}"
    keys = (url.user, url.password, "") if url.user else tuple(os.environ.get(name, "") for name in AWS_KEY_VARIABLES)
    if not keys[0] and not settings.get("skip_signature"):
        raise RemoteError(f"delete the foreign key, or list with keys in the AWS_ variables and not a role: {cause}")
    prefix = unquote(url.path) + "/" if url.path else ""
    objects, query = {}, {"list-type": "2", "prefix": prefix}
    while True:
        address = f"{bucket}?{urlencode(sorted(query.items()), quote_via=quote)}"
        headers = {} if settings.get("skip_signature") else _signed_headers(address, region, *keys)
        with urlopen(Request(address, headers=headers), timeout=timeout) as response:
            page = ElementTree.parse(response).getroot()
        for each in page.iterfind("{*}Contents"):
            name, size, date = (each.findtext("{*}" + tag, "") for tag in ("Key", "Size", "LastModified"))
            if (
                name.startswith(prefix)
                and all(map(is_file_name, name[len(prefix) :].split("/")))
                and name.isprintable()
            ):
                objects[name[len(prefix) :]] = StoredObject(int(size), datetime.fromisoformat(date).timestamp())
        if not (token := page.findtext("{*}NextContinuationToken")):
            return objects
        query["continuation-token"] = token


def _signed_headers(address: str, region: str, key_id: str, secret: str, token: str) -> dict[str, str]:
    """Return the headers of AWS's Signature Version 4 for a GET, whose query is sorted and quoted already."""
    parts, now, no_body = urlsplit(address), time.strftime("%Y%m%dT%H%M%SZ", time.gmtime()), sha256().hexdigest()
    headers = {"host": parts.netloc, "x-amz-content-sha256": no_body, "x-amz-date": now}
    if token:
        headers["x-amz-security-token"] = token
    names, scope = ";".join(headers), f"{now[:8]}/{region}/s3/aws4_request"
    request = [
        "GET",
        parts.path,
        parts.query,
        *(f"{name}:{value}" for name, value in headers.items()),
        "",
        names,
        no_body,
    ]
    message = "\n".join(["AWS4-HMAC-SHA256", now, scope, sha256("\n".join(request).encode()).hexdigest()])
    signature = f"AWS4{secret}".encode()
    for part in (*scope.split("/"), message):
        signature = hmac.digest(signature, part.encode(), "sha256")
    credential = f"Credential={key_id}/{scope}, SignedHeaders={names}, Signature={signature.hex()}"
    return headers | {"authorization": f"AWS4-HMAC-SHA256 {credential}"}
