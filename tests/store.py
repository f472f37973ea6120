"""A real S3 server on loopback, behind a gate that can cut it off."""

import logging
import os
import socket
import threading
from contextlib import contextmanager, suppress
from unittest import mock

import fsspec
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server


class Store:
    def __init__(self):
        self._moto = DomainDispatcherApplication(create_backend_app)
        self.down, self.refused, self.puts = False, 0, []
        self.limited = 0
        """So many more requests are answered as S3 answers too many, with `Retry-After: 1`."""
        self.fail_at = None
        """An outage begins with the first upload whose path has this in it."""
        self.flowing, self.stalled = threading.Event(), threading.Event()
        """While `flowing` is cleared, an upload of tensors hangs and sets `stalled`."""
        self.flowing.set()

    def __call__(self, environ, start_response):
        path, is_put = environ["PATH_INFO"], environ["REQUEST_METHOD"] == "PUT"
        if is_put and path.endswith(".safetensors") and not self.flowing.is_set():
            self.stalled.set()
            self.flowing.wait()
        if is_put and self.fail_at and self.fail_at in path:
            self.down, self.fail_at = True, None
        if self.down:
            self.refused += 1
            with suppress(OSError):
                environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
            start_response("503 Service Unavailable", [])
            return [b""]
        if self.limited > 0:
            self.limited -= 1
            environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
            start_response("503 Slow Down", [("Retry-After", "1"), ("Content-Type", "application/xml")])
            return [
                b"<Error><Code>SlowDown</Code><Message>Please reduce your request rate.</Message></Error>"
            ]
        self.puts += [path] * is_put
        return self._moto(environ, start_response)

    def steps(self, run):
        """Those that are complete."""
        self.files.invalidate_cache()
        return sorted(
            int(name.split("/")[-2][5:])
            for name in self.files.find(f"bucket/{run}")
            if name.endswith("/manifest.json")
        )


@contextmanager
def s3_store():
    logging.getLogger("werkzeug").setLevel(logging.CRITICAL)
    server = make_server("127.0.0.1", 0, store := Store(), threaded=True)
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    settings = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.port}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_MAX_ATTEMPTS": "1",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }
    try:
        with mock.patch.dict(os.environ, settings):
            fsspec.get_filesystem_class("s3").clear_instance_cache()
            store.files = fsspec.filesystem("s3", skip_instance_cache=True)
            # moto keeps its buckets for the whole process.
            store.files.call_s3("create_bucket", Bucket="bucket")
            yield store
    finally:
        server.shutdown()
