"""Real servers for the remote tests, each on loopback with a port of its own."""

import asyncio
import functools
import http.server
import os
import socket
import ssl
import subprocess
import threading
import time
import urllib.request
from contextlib import contextmanager, suppress
from types import SimpleNamespace

KEY_ID, SECRET = "dummy-key-id", "dummy-secret-key"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def running(command, is_ready, **options):
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **options)
    try:
        deadline = time.monotonic() + 60
        while True:
            with suppress(OSError):
                is_ready()
                break
            assert process.poll() is None and time.monotonic() < deadline, f"{command[0]} did not start"
            time.sleep(0.02)
        yield process
    finally:
        process.kill()
        process.wait()


@contextmanager
def redis_server(program, folder, *options, certificate=None):
    """Yields its port and its process."""
    port = free_port()
    ports = ["--port", port]
    if certificate:
        ports = ["--port", 0, "--tls-port", port, "--tls-auth-clients", "no"]
        ports += ["--tls-cert-file", certificate, "--tls-key-file", certificate]
    command = [program, "--bind", "127.0.0.1", *ports, "--save", "", "--dir", folder, *options]
    with running(command, lambda: socket.create_connection(("127.0.0.1", port)).close()) as process:
        yield port, process


@contextmanager
def minio_server(program, folder):
    """Yields its endpoint. It has one bucket, `kernels`."""
    address = f"127.0.0.1:{free_port()}"
    os.makedirs(folder / "data/kernels")
    variables = {"MINIO_ROOT_USER": KEY_ID, "MINIO_ROOT_PASSWORD": SECRET, "HOME": str(folder)}
    variables |= dict.fromkeys(("MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"), "off")
    command = [program, "server", folder / "data", "--address", address, "--certs-dir", folder / "certs"]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with running(command, lambda: direct.open(f"http://{address}/minio/health/cluster").close(), env=variables):
        yield f"http://{address}"


class Quiet(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        self.server.requests.append(self)


@contextmanager
def web_server(folder, certificate=None, handler=Quiet):
    """Yields the server, with its `url` and the `requests` so far."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(handler, directory=folder)) as server:
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        server.requests, server.url = [], f"http{'s' * bool(certificate)}://127.0.0.1:{server.server_port}"
        server.handle_error = lambda *_: None
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def make_certificate(openssl, folder):
    """One file with a self-signed certificate for 127.0.0.1, and its key."""
    subject = ["-subj", "/CN=127.0.0.1", "-addext", "subjectAltName=IP:127.0.0.1"]
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes", "-keyout", "-"]
    made = subprocess.run([openssl, "req", "-x509", *key, *subject], capture_output=True, check=True)
    (folder / "server.pem").write_bytes(made.stdout)
    return folder / "server.pem"


@contextmanager
def relay(port, round_trip=0.0):
    """Stands in front of a server on loopback, as a network would. Yields its `port`, and the bytes `downloaded`."""
    state = SimpleNamespace(port=None, downloaded=0)

    async def pass_on(reader, writer, is_download):
        loop = asyncio.get_running_loop()
        with suppress(OSError):
            while data := await reader.read(1 << 20):
                state.downloaded += len(data) * is_download
                loop.call_later(round_trip / 2, writer.write, data)
        loop.call_later(round_trip / 2, writer.close)

    async def connect(reader, writer):
        with suppress(asyncio.CancelledError):
            await asyncio.sleep(round_trip)  # for TCP's handshake
            server_reader, server_writer = await asyncio.open_connection("127.0.0.1", port)
            await asyncio.gather(pass_on(reader, server_writer, False), pass_on(server_reader, writer, True))

    async def serve():
        async with await asyncio.start_server(connect, "127.0.0.1", 0, backlog=1024) as server:
            state.port = server.sockets[0].getsockname()[1]
            started.set()
            await asyncio.to_thread(ended.wait)
            for task in asyncio.all_tasks() - {asyncio.current_task()}:
                task.cancel()

    started, ended = threading.Event(), threading.Event()
    threading.Thread(target=lambda: asyncio.run(serve()), daemon=True).start()
    assert started.wait(60), "the relay did not start"
    try:
        yield state
    finally:
        ended.set()
