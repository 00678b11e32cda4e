"""As much of the Hugging Face hub as downloads need, on loopback."""

import contextlib
import hashlib
import json
import re
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c" * 40


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}  # each name's folder
        self.sent = Counter()  # bytes, by the file's name
        self.serves_ranges = True


@contextlib.contextmanager
def running_hub():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        yield hub
        hub.shutdown()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        route = r"(/api/models)?/([^/]+/[^/]+)(?:/(revision|tree|resolve)/[^/]+/?(.*))?"
        match = re.fullmatch(route, unquote(urlsplit(self.path).path))
        if not match or match[2] not in self.server.repositories:
            return self._answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        folder = self.server.repositories[match[2]]
        if match[3] == "resolve":
            return self._send_file(folder / match[4])
        answer = {"id": match[2], "sha": COMMIT}
        answer["siblings"] = [{"rfilename": file.name} for file in folder.iterdir()]
        if match[3] == "tree":
            answer = [
                {"type": "file", "path": f.name, "size": f.stat().st_size, "oid": _sha256(f)}
                for f in folder.iterdir()
            ]
        return self._answer(200, json.dumps(answer).encode(), {})

    do_HEAD = do_GET

    def _send_file(self, file):
        if not file.is_file():
            return self._answer(404, b"", {"X-Error-Code": "EntryNotFound"})
        status, data = 200, file.read_bytes()
        part = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if part and self.server.serves_ranges:
            status, data = 206, data[int(part[1]) : int(part[2]) + 1]
        if self.command == "GET":
            self.server.sent[file.name] += len(data)
        return self._answer(status, data, {"ETag": f'"{_sha256(file)}"'})

    def _answer(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"X-Repo-Commit": COMMIT}).items():
            self.send_header(name, value)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def _sha256(file):
    return hashlib.sha256(file.read_bytes()).hexdigest()
