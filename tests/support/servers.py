"""Real servers for the remote tests, each on loopback with a port of its own."""

import asyncio
import base64
import functools
import http.server
import json
import math
import os
import socket
import ssl
import subprocess
import sys
import threading
import time
import urllib.request
from contextlib import ExitStack, contextmanager, suppress
from types import SimpleNamespace

KEY_ID, SECRET = "dummy-key-id", "dummy-secret-key"
AZURE_ACCOUNT, AZURE_KEY = "dummyaccount", base64.b64encode(SECRET.encode()).decode()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def listening(port):
    return lambda: socket.create_connection(("127.0.0.1", port)).close()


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
    with running(command, listening(port)) as process:
        yield port, process


@contextmanager
def redis_cluster(program, folder, password):
    """Three servers that share the keys between them. Yields their ports."""
    import redis

    with ExitStack() as servers:
        ports, buses = [], []
        for number in range(3):
            os.mkdir(folder / str(number))
            buses.append(free_port())
            options = ("--cluster-enabled", "yes", "--cluster-port", buses[-1], "--requirepass", password)
            ports.append(servers.enter_context(redis_server(program, folder / str(number), *options))[0])
        clients = [servers.enter_context(redis.Redis("127.0.0.1", port, password=password)) for port in ports]
        for client, slots in zip(clients, [(0, 5000), (5001, 11000), (11001, 16383)], strict=True):
            client.execute_command("CLUSTER", "ADDSLOTSRANGE", *slots)
            client.execute_command("CLUSTER", "MEET", "127.0.0.1", ports[0], buses[0])
        deadline = time.monotonic() + 60
        while any(client.execute_command("CLUSTER INFO")["cluster_state"] != "ok" for client in clients):
            assert time.monotonic() < deadline, "the cluster did not form"
            time.sleep(0.1)
        yield ports


@contextmanager
def azurite_server(program, folder):
    """Yields its endpoint. It has one container, `kernels`."""
    from azure.storage.blob import ContainerClient

    port = free_port()
    command = [program, "--blobHost", "127.0.0.1", "--blobPort", port, "--inMemoryPersistence", "--silent"]
    command += ["--skipApiVersionCheck", "--disableTelemetry"]
    variables = {"AZURITE_ACCOUNTS": f"{AZURE_ACCOUNT}:{AZURE_KEY}", "PATH": os.environ["PATH"], "HOME": str(folder)}
    with running(command, listening(port), env=variables, cwd=folder):
        endpoint = f"http://127.0.0.1:{port}/{AZURE_ACCOUNT}"
        keys = {"account_name": AZURE_ACCOUNT, "account_key": AZURE_KEY}
        with ContainerClient(endpoint, "kernels", keys, use_env_settings=False) as container:
            container.create_container()
        yield endpoint


@contextmanager
def gcs_double():
    """Yields its endpoint. It takes the bearer token SECRET."""
    port = free_port()
    with running([sys.executable, "-I", os.path.dirname(__file__) + "/gcs_double.py", port, SECRET], listening(port)):
        yield f"http://127.0.0.1:{port}"


@contextmanager
def registry_server(program, folder, certificate=None, **more):
    """Yields its host and port. `more` has further sections of its settings."""
    port = free_port()
    http = {"addr": f"127.0.0.1:{port}"}
    if certificate:
        http["tls"] = {"certificate": str(certificate), "key": str(certificate)}
    settings = {"version": "0.1", "http": http, "storage": {"filesystem": {"rootdirectory": f"{folder}/images"}}}
    (folder / "registry.yml").write_text(json.dumps(settings | more))
    with running([program, "serve", folder / "registry.yml"], listening(port)):
        yield http["addr"]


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


def answering(answer):
    """A handler whose status, headers and body come from `answer(request)`. The request has its `body`."""

    class Handler(Quiet):
        def do_GET(self):
            self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, headers, body = answer(self)
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

        do_HEAD = do_PUT = do_POST = do_DELETE = do_GET

    return Handler


def make_certificate(openssl, folder):
    """One file with a self-signed certificate for 127.0.0.1, and its key."""
    subject = ["-subj", "/CN=127.0.0.1", "-addext", "subjectAltName=IP:127.0.0.1"]
    subject += ["-addext", "basicConstraints=critical,CA:FALSE"]  # obstore refuses an authority's as a server's
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes", "-keyout", "-"]
    made = subprocess.run([openssl, "req", "-x509", *key, *subject], capture_output=True, check=True)
    (folder / "server.pem").write_bytes(made.stdout)
    return folder / "server.pem"


@contextmanager
def relay(port, round_trip=0.0, bytes_per_second=math.inf):
    """Stands in front of a server on loopback, as a network would. Its connections share one wire each way.

    Yields its `port`, and the bytes `downloaded` and `uploaded`. Once their sum passes `cut_at`, that connection is
    closed; with `stays_cut`, so is every other. Once it passes `silent_at`, nothing more is passed on.
    """
    state = SimpleNamespace(port=None, downloaded=0, uploaded=0, cut_at=math.inf, stays_cut=False, silent_at=math.inf)
    free_at = {True: 0.0, False: 0.0}

    async def pass_on(reader, writer, is_download):
        loop = asyncio.get_running_loop()
        with suppress(OSError):
            while data := await reader.read(1 << 16):
                if state.downloaded + state.uploaded > state.cut_at:
                    state.cut_at = state.cut_at if state.stays_cut else math.inf
                    break
                if state.downloaded + state.uploaded > state.silent_at:
                    continue
                if is_download:
                    state.downloaded += len(data)
                else:
                    state.uploaded += len(data)
                # A sleep that lasts too long is made up for, so that the wire keeps its speed.
                free_at[is_download] = max(free_at[is_download], loop.time() - 0.01) + len(data) / bytes_per_second
                await asyncio.sleep(free_at[is_download] - loop.time())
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
