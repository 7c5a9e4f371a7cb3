"""A stand-in for the XML API of Google Cloud Storage, with one bucket, `kernels`. Run it with a port and a token.

The emulators that can be installed speak the JSON API, and obstore speaks this one. As Google does, it goes by
generations, ignores `If-None-Match` on a put, and has no bulk delete.
"""

import hashlib
import itertools
import re
import sys
import threading
import time
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

PAGE = 50
objects, generations, lock = {}, itertools.count(1), threading.Lock()


class Stored(NamedTuple):
    data: bytes
    generation: int
    time: float


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        address = urlsplit(self.path)
        bucket, _, name = unquote(address.path[1:]).partition("/")
        with lock:
            if self.headers.get("Authorization") != f"Bearer {sys.argv[2]}":
                answer = refusal(401, "AuthenticationRequired")
            elif bucket != "kernels":
                answer = refusal(404, "NoSuchBucket")
            elif not name:
                answer = listing(dict(parse_qsl(address.query)))
            else:
                answer = self.on_object(name, body)
        status, headers, body = answer
        self.send_response(status)
        for header, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(header, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_GET = do_HEAD = do_PUT = do_DELETE = serve

    def on_object(self, name, body):
        found = objects.get(name)
        if self.command == "PUT":
            if self.headers.get("x-goog-if-generation-match") not in (None, str(found.generation if found else 0)):
                return refusal(412, "PreconditionFailed")
            objects[name] = Stored(body, next(generations), time.time())
            return 200, self.headers_of(objects[name]), b""
        if found is None:
            return refusal(404, "NoSuchKey")
        if self.command == "DELETE":
            del objects[name]
            return 204, {}, b""
        if not (wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            return 200, self.headers_of(found), found.data
        start, size = int(wanted[1]), len(found.data)
        if start >= size:
            return refusal(416, "InvalidRange")
        last = min(int(wanted[2] or size), size - 1)
        return (
            206,
            self.headers_of(found) | {"Content-Range": f"bytes {start}-{last}/{size}"},
            found.data[start : last + 1],
        )

    def headers_of(self, stored):
        return {
            "ETag": f'"{hashlib.md5(stored.data).hexdigest()}"',
            "Last-Modified": self.date_time_string(stored.time),
            "x-goog-generation": stored.generation,
        }

    def log_message(self, *_):
        pass


def refusal(status, code):
    return status, {}, f"<Error><Code>{code}</Code></Error>".encode()


def listing(query):
    after = query.get("continuation-token", "")
    names = sorted(name for name in objects if name.startswith(query.get("prefix", "")) and name > after)
    rows = [
        f"<Contents><Key>{escape(name)}</Key><Size>{len(objects[name].data)}</Size>"
        f"<LastModified>{datetime.fromtimestamp(objects[name].time, UTC).isoformat()}</LastModified></Contents>"
        for name in names[:PAGE]
    ]
    if len(names) > PAGE:
        rows.append(f"<NextContinuationToken>{escape(names[PAGE - 1])}</NextContinuationToken>")
    return 200, {}, f"<ListBucketResult>{''.join(rows)}</ListBucketResult>".encode()


if __name__ == "__main__":
    ThreadingHTTPServer.request_queue_size = 1024
    ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
