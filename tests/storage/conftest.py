"""An S3 server, an emulator of Google Cloud Storage and a web server, all on loopback."""

import functools
import http.server
import os
import shutil
import socket
import subprocess
import threading
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import pytest

from blockseg.storage.files import guard

SEAWEEDFS = Path(__file__).parents[1] / "servers/seaweedfs.sh"


def give_up(reason):
    (pytest.fail if os.environ.get("BLOCKSEG_REQUIRE_SERVERS") == "1" else pytest.skip)(reason)


@pytest.fixture(scope="session")
def s3_environment(tmp_path_factory):
    if not shutil.which("weed"):
        give_up("weed (conda-forge's seaweedfs) is not on PATH")
    folder = tmp_path_factory.mktemp("seaweedfs")
    try:
        subprocess.run([SEAWEEDFS, "start", folder], check=True)
        yield dict(line.removeprefix("export ").split("=") for line in (folder / "env").read_text().splitlines())
    finally:
        subprocess.run([SEAWEEDFS, "stop", folder], check=True)


@pytest.fixture
def no_cloud(monkeypatch):
    """Whatever the developer's shell says of accounts, endpoints and proxies stays out of the test."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "GOOGLE_", "TENSORSTORE_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)


@pytest.fixture
def s3(s3_environment, no_cloud, monkeypatch, tmp_path):
    """The URL of an empty folder in a bucket."""
    for name, value in s3_environment.items():
        monkeypatch.setenv(name, value)
    return f"s3://volumes/{tmp_path.name}"


@pytest.fixture(scope="session")  # tensorstore reads the address once in a process
def gs_address():
    if not find_spec("gcp_storage_emulator"):
        give_up("gcp-storage-emulator is not installed")
    from gcp_storage_emulator.handlers.objects import ls
    from gcp_storage_emulator.server import HANDLERS, create_server

    def list_a_range(request, response, storage):
        """The emulator ignores the bounds of a listing, on which tensorstore relies."""
        (start,), (end,) = request.query.get("startOffset", [""]), request.query.get("endOffset", ["\U0010ffff"])
        send = response.json
        response.json = lambda reply: send(reply | {"items": [x for x in reply["items"] if start <= x["name"] < end]})
        ls(request, response, storage)

    for _, handlers in HANDLERS:
        if handlers.get("GET") is ls:
            handlers["GET"] = list_a_range
    with socket.create_server(("127.0.0.1", 0)) as free:
        host, port = free.getsockname()
    long_queue = patch.object(http.server.HTTPServer, "request_queue_size", 128)  # each overflow costs a second
    with long_queue, create_server(host, port, in_memory=True, default_bucket="volumes"):
        yield f"{host}:{port}"


@pytest.fixture
def gs(gs_address, no_cloud, monkeypatch, tmp_path):
    """The URL of an empty folder in a bucket of the emulator."""
    monkeypatch.setenv("TENSORSTORE_GCS_HTTP_URL", f"http://{gs_address}")
    monkeypatch.setenv("GOOGLE_AUTH_TOKEN_FOR_TESTING", "made-up-secret")  # with this, no credentials are looked for
    # Should tensorstore come to ignore those, its requests still end at the emulator.
    for name in "GCE_METADATA_ROOT", "https_proxy":
        monkeypatch.setenv(name, gs_address)
    return f"gs://volumes/{tmp_path.name}"


@pytest.fixture(params=["s3", "gs"])
def bucket(request):
    return request.getfixturevalue(request.param)


class Handler(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        if self.server.faults:
            self.send_error(self.server.faults.pop())
        else:
            super().do_GET()

    def end_headers(self):
        if self.server.tag:
            self.send_header("ETag", f'"{self.server.tag}"')
        super().end_headers()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def web(no_cloud, tmp_path):
    """Serves `tmp_path` at `.url`. Status codes put in `.faults` answer the next requests; `.tag` is the ETag."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as server:
        server.url, server.faults, server.tag = f"http://127.0.0.1:{server.server_port}", [], ""
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def refuse():
    raise PermissionError("Another attempt owns this.")


@contextmanager
def guarded(check):
    token = guard.set(check)
    try:
        yield
    finally:
        guard.reset(token)
