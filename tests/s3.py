"""An S3 server (moto) on loopback, which `s3://` paths reach through the real s3fs."""

import contextlib
import os
import threading
import uuid

import fsspec
import pytest


class Server:
    """Serves S3 in a thread, and counts the bytes of the objects that it sends."""

    def __init__(self):
        from moto.server import create_backend_app
        from werkzeug.serving import WSGIRequestHandler, make_server

        class Quiet(WSGIRequestHandler):
            def log(self, *args):
                pass

        self.bytes_sent = 0
        self._moto = create_backend_app("s3")
        self._http = make_server("127.0.0.1", 0, self._serve, threaded=True, request_handler=Quiet)
        self.endpoint = f"http://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, daemon=True).start()

    def _serve(self, request, start_response):
        with contextlib.closing(self._moto(request, start_response)) as response:
            body = list(response)
        if request["REQUEST_METHOD"] == "GET" and not request["QUERY_STRING"]:
            self.bytes_sent += sum(map(len, body))
        return body

    def stop(self):
        self._http.shutdown()
        self._http.server_close()


class Bucket:
    """A new, empty bucket.

    Attributes:
        url: `s3://<name>`.
        other_client: A filesystem that shares no cache with the one that the package uses, and keeps none itself.
        server: Its `bytes_sent` can be read and reset.
    """

    def __init__(self, server):
        self.server, self.url = server, f"s3://bucket-{uuid.uuid4().hex[:12]}"
        self.other_client = fsspec.filesystem(
            "s3", endpoint_url=server.endpoint, skip_instance_cache=True, use_listings_cache=False
        )
        self.other_client.mkdir(self.url)


@pytest.fixture(scope="session")
def s3_server():
    for package in ("moto", "flask", "flask_cors", "s3fs"):
        pytest.importorskip(package)
    server = Server()
    yield server
    server.stop()


@pytest.fixture
def s3(s3_server, monkeypatch):
    """A `Bucket`. This process and its children reach only the local server, and read nobody's credentials."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    variables = {
        "AWS_ENDPOINT_URL": s3_server.endpoint,
        "FSSPEC_S3_ENDPOINT_URL": s3_server.endpoint,
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": s3_server.endpoint})
    return Bucket(s3_server)
