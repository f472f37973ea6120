"""A file server on loopback, which also answers on the hub's routes."""

import gzip
import hashlib
import json
import re
import threading
from email.utils import formatdate
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

import pytest
import yaml

from isotron import outside

PAGE = 5
"""The hub gives 1,000 entries a page."""


class Handler(SimpleHTTPRequestHandler):
    """A repository's revision is the folder www/OWNER/NAME/REVISION, with `-` for each `/` in it."""

    def log_message(self, *arguments):
        pass

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        server, path = self.server, unquote(urlsplit(self.path).path)
        server.requests.append(path)
        if status := next((status for part, status in server.broken.items() if part in path), None):
            return self.answer(status, b"", server.fault_headers)
        if asked := re.fullmatch(r"/api/datasets/(\w+(?:/\w+)?)(?:/revision/(.+))?", path):
            return self.describe(server.aliases.get(asked[1], asked[1]), asked[2] or "main")
        if asked := re.fullmatch(r"/api/datasets/(\w+/\w+)/tree/(\w+)/?(.*)", path):
            return self.tree(self.revision(asked[1], asked[2]), asked[3])
        file, headers = server.root / path.lstrip("/"), {}
        if asked := re.fullmatch(r"(?:/datasets)?/(\w+/\w+)/resolve/(\w+)/(.+)", path):
            file = (folder := self.revision(asked[1], asked[2])) / asked[3]
            headers = {"X-Repo-Commit": commit(folder)}
            if not file.is_file():
                return self.answer(404, b"", headers | {"X-Error-Code": "EntryNotFound"})
        file = file.with_name(parse_qs(urlsplit(self.path).query)["name"][0]) if path == "/get" else file
        if file.is_dir() and server.slashless:
            links = "".join(f'<a href="{path.rstrip("/")}/{one.name}">x</a>' for one in file.iterdir())
            return self.answer(200, links.encode(), {"Content-Type": "text/html"})
        if file.is_file():
            return self.send_file(file, headers)
        return super().do_GET() if self.command == "GET" else super().do_HEAD()

    def answer(self, status, body, headers, cut=False):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if cut else body)

    def send_file(self, file, headers):
        server, content = self.server, file.read_bytes()
        tags = {
            "ETag": f'"{hashlib.sha1(content).hexdigest()}"',
            "Last-Modified": formatdate(file.stat().st_mtime, usegmt=True),
        }
        tag = tags[server.tag]
        if (
            server.conditions
            and (self.headers["If-Match"] or self.headers["If-Unmodified-Since"] or tag) != tag
        ):
            return self.answer(412, b"", {})
        headers[server.tag] = tag
        if server.gzips:
            content, headers["Content-Encoding"] = gzip.compress(content, mtime=0), "gzip"
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if not (span and server.ranges):
            return self.answer(200, content, headers)
        fault = server.faults.pop(0) if server.faults else None
        if isinstance(fault, int):
            return self.answer(fault, b"", {})
        body = content[int(span[1]) : int(span[2]) + 1][: server.most]
        server.sent += len(body)
        headers["Content-Range"] = f"bytes {span[1]}-{int(span[1]) + len(body) - 1}/{len(content)}"
        return self.answer(206, body, headers, fault == "cut")

    def revision(self, name, revision):
        repository = self.server.root / name
        by_commit = {commit(folder): folder for folder in repository.glob("*")}
        return by_commit.get(revision, repository / revision.replace("/", "-"))

    def describe(self, name, revision):
        if not (folder := self.revision(name, revision)).is_dir():
            return self.answer(404, b"", {})
        card = folder / "README.md"
        info = {
            "id": name,
            "sha": commit(folder),
            "siblings": [{"rfilename": "README.md"}],  # The hub cuts this list in a large repository.
            "cardData": yaml.safe_load(card.read_text().split("---")[1]) if card.exists() else None,
        }
        return self.answer(200, json.dumps(info).encode(), {})

    def tree(self, root, folder):
        if not (root / folder).is_dir():
            return self.answer(404, b"", {})
        query = parse_qs(urlsplit(self.path).query)
        paths = sorted((root / folder).glob("**/*" if query["recursive"] == ["true"] else "*"))
        first = int(query.get("cursor", [0])[0])
        entries = [
            {
                "type": "file" if path.is_file() else "directory",
                "path": str(path.relative_to(root)),
                "size": path.stat().st_size,
                "oid": hashlib.sha1(path.read_bytes() if path.is_file() else b"").hexdigest(),
            }
            for path in paths[first : first + PAGE]
        ]
        following = f"{self.server.url}{self.path.partition('&cursor')[0]}&cursor={first + PAGE}"
        links = {"Link": f'<{following}>; rel="next"'} if first + PAGE < len(paths) else {}
        return self.answer(200, json.dumps(entries).encode(), links)


def commit(folder):
    files = [(str(path.relative_to(folder)), path.stat().st_mtime_ns) for path in sorted(folder.rglob("*.*"))]
    return hashlib.sha1(json.dumps(files).encode()).hexdigest()


@pytest.fixture
def server(monkeypatch):
    """Serves the folder `www`.

    `faults` lists what the next requests for ranges meet, and `broken` maps a part of a path to its status.
    """
    root = Path("www").absolute()
    root.mkdir()
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), lambda *arguments: Handler(*arguments, directory=root)
    ) as running:
        running.root, running.url = root, f"http://127.0.0.1:{running.server_port}"
        running.ranges, running.tag, running.conditions, running.aliases = True, "ETag", True, {}
        running.faults, running.broken, running.fault_headers = [], {}, {}
        running.slashless, running.gzips, running.most = False, False, None
        running.sent, running.requests = 0, []
        running.handle_error = lambda *_: None
        monkeypatch.setattr(outside, "FIRST_PAUSE", 0.002)
        template = running.url + "/{repo_id}/resolve/{revision}/{filename}"
        hub_cache = str(Path("hub-cache").absolute())
        settings = {
            "ENDPOINT": running.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": template,
            "HF_HUB_CACHE": hub_cache,
        }
        for name, value in settings.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        variables = {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1", "HF_ENDPOINT": running.url}
        for name, value in (variables | {"HF_TOKEN": "dummy"}).items():
            monkeypatch.setenv(name, value)
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield running
        running.shutdown()
