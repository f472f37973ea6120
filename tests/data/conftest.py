"""A file server on loopback, which also answers as a hub of datasets."""

import json
import re
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

from isotron.data.sources import remote


class Handler(SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        server, path = self.server, unquote(urlsplit(self.path).path)
        if asked := re.fullmatch(r"/api/datasets/(\w+/\w+)(?:/revision/(\w+))?", path):
            return self.describe(asked[1], asked[2] or "main")
        file = server.root / path.removeprefix("/datasets").replace("/resolve/commit-", "/").lstrip("/")
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if not (file.is_file() and span and server.ranges):
            return super().do_GET()
        fault = server.faults.pop(0) if server.faults else None
        if isinstance(fault, int):
            return self.send_error(fault)
        content = file.read_bytes()
        body = content[int(span[1]) : int(span[2]) + 1]
        server.sent += len(body)
        self.send_response(206)
        self.send_header("Content-Range", f"bytes {span[1]}-{int(span[1]) + len(body) - 1}/{len(content)}")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return self.wfile.write(body[: len(body) // 2] if fault == "cut" else body)

    def describe(self, name, revision):
        folder = self.server.root / name / revision
        if not folder.is_dir():
            return self.send_error(404)
        files = [path for path in folder.rglob("*") if path.is_file()]
        siblings = [
            {"rfilename": str(p.relative_to(folder)), "size": p.stat().st_size, "blobId": revision}
            for p in files
        ]
        body = json.dumps(
            {"id": name, "sha": f"commit-{revision}", "siblings": siblings, "cardData": self.server.card}
        )
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return self.wfile.write(body.encode())


@pytest.fixture
def server(monkeypatch):
    """Serves the folder `www`. `faults` lists what the next requests for ranges meet."""
    root = Path("www").absolute()
    root.mkdir()
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), lambda *arguments: Handler(*arguments, directory=root)
    ) as running:
        running.root, running.url = root, f"http://127.0.0.1:{running.server_port}"
        running.ranges, running.faults, running.sent, running.card = True, [], 0, None
        running.handle_error = lambda *_: None
        monkeypatch.setattr(remote, "PAUSES", (0.01,) * 6)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", running.url)
        template = running.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield running
        running.shutdown()
