"""A real S3 server for tests: SeaweedFS on loopback, and a relay that makes it misbehave."""

import http.client
import json
import os
import shutil
import socket
import subprocess
import threading
import time
import uuid
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from dermray.storage.locations import Location
from dermray.storage.s3 import client

WEED = shutil.which("weed") or shutil.which(
    "weed", path=Path(__file__).parent.parent / ".tools/seaweedfs/bin"
)
ACCESS_KEY, SECRET_KEY = "dummy-access-key", "dummy-secret-key"


def aws_settings(endpoint):
    """The environment that points every AWS client at `endpoint`, and at nothing else."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }


class SeaweedFS:
    """A server that keeps its data in `folder`, and runs for the length of a `with` block."""

    def __init__(self, folder, address="127.0.0.1"):
        self._folder, self._address = folder, address
        services = ("master", "volume", "filer", "s3")
        options = [f"-{service}.port{kind}" for service in services for kind in ("", ".grpc")]
        with ExitStack() as sockets:
            free = [sockets.enter_context(socket.create_server((address, 0))) for _ in options]
            self._ports = {name: s.getsockname()[1] for name, s in zip(options, free, strict=True)}
        self.endpoint = f"http://{address}:{self._ports['-s3.port']}"
        keys = [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]
        identity = {"name": "tests", "credentials": keys, "actions": ["Admin"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        folder = self._folder
        command = [
            *(WEED, "server", "-s3", f"-dir={folder}", f"-s3.config={folder / 's3.json'}"),
            *(f"{option}={self._address}" for option in ("-ip", "-ip.bind", "-s3.ip.bind")),
            *("-master.telemetry=false", "-s3.port.iceberg=0"),
            *("-master.raftHashicorp", "-master.electionTimeout=500ms"),
            *("-volume.max=2000", "-master.volumeSizeLimitMB=256", "-volume.minFreeSpace=0"),
            *(f"{option}={port}" for option, port in self._ports.items()),
        ]
        with (folder / "log").open("wb") as log:
            self._server = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        deadline = time.monotonic() + 90
        while self._server.poll() is None and time.monotonic() < deadline:
            with socket.socket() as probe:
                if probe.connect_ex((self._address, self._ports["-s3.port"])) == 0:
                    return
            time.sleep(0.1)
        self.kill()
        raise RuntimeError(f"SeaweedFS did not start:\n{(folder / 'log').read_text()[-3000:]}")

    def kill(self):
        self._server.kill()
        self._server.wait()
        for port in self._ports.values():  # its services also talk through sockets in /tmp
            for leftover in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                leftover.unlink()

    @contextmanager
    def as_default(self):
        """Point this process's AWS settings at the server."""
        with pytest.MonkeyPatch.context() as environment:
            for name in [name for name in os.environ if name.startswith("AWS_")]:
                environment.delenv(name)
            for name, value in aws_settings(self.endpoint).items():
                environment.setenv(name, value)
            yield


def new_bucket():
    name = f"test-{uuid.uuid4().hex[:12]}"
    client().create_bucket(Bucket=name)
    # A new master holds writes back for 15 s, from its second on, for volume servers to join.
    probe = Location.of(f"s3://{name}/probe")
    for data in (b"first", b"second"):
        probe.write_bytes(data)
    probe.delete()
    return f"s3://{name}"


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    """The URL of a bucket, with AWS_* set to reach it. Tests share it: use a prefix each."""
    if not WEED:
        pytest.skip("needs SeaweedFS: install micromamba, then run `make test` again")
    with SeaweedFS(tmp_path_factory.mktemp("s3")) as server, server.as_default():
        yield new_bucket()


class Relay(ThreadingHTTPServer):
    """Passes requests on to S3. Append to `faults` what should befall the next ones:

    "busy" answers 503 and "denied" 403, "cut" breaks off the reply's body, and "lost" drops the
    reply after S3 has acted. `delay` is added to each request, and `requests` lists them.
    """

    request_queue_size = 256

    def __init__(self, endpoint, delay=0.0):
        super().__init__(("127.0.0.1", 0), _RelayHandler)
        self.upstream, self.delay = endpoint.removeprefix("http://"), delay
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.faults, self.requests = [], []
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _RelayHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, self.path))
        fault = self.server.faults.pop(0) if self.server.faults else None
        time.sleep(self.server.delay)
        if fault in ("busy", "denied"):
            return self.send_error(503 if fault == "busy" else 403)
        upstream = http.client.HTTPConnection(self.server.upstream)
        upstream.request(self.command, self.path, body, dict(self.headers))
        reply = upstream.getresponse()
        content = reply.read()
        upstream.close()
        self.close_connection = fault is not None
        if fault != "lost":
            self.send_response_only(reply.status)
            for name, value in reply.getheaders():
                if name != "Transfer-Encoding":
                    self.send_header(name, value)
            if not reply.getheader("Content-Length"):
                self.send_header("Content-Length", len(content))
            self.end_headers()
            self.wfile.write(content[: len(content) // 2] if fault == "cut" else content)
        return None

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay  # noqa: N815

    def log_message(self, *_):
        pass


@pytest.fixture
def relay(s3, monkeypatch):
    """A Relay that this process's S3 requests go through."""
    with Relay(os.environ["AWS_ENDPOINT_URL"]) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.endpoint)
        yield server


@pytest.fixture(params=["disk", pytest.param("s3", marks=pytest.mark.slow)])
def place(request, tmp_path):
    """A folder that does not exist yet: the test runs once on disk and once in S3."""
    root = tmp_path if request.param == "disk" else request.getfixturevalue("s3")
    return Location.of(root) / uuid.uuid4().hex
