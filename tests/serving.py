"""HTTP servers on loopback: a folder with scriptable faults, and as much of the Hugging Face hub as `hf://` needs.

with serve(folder) as server:
    server.script("a.jpg", status(503), reset)    # the first two requests; the third gets the file
    server.always("b.jpg", status(404))
    ... server.url("a.jpg") ...
    assert server.requests["a.jpg"] == 3

with serve_hub(folder) as hub:                    # folder/datasets/OWNER/NAME/data/train.parquet
    monkeypatch.setenv("HF_ENDPOINT", hub.address)
"""

import gzip
import hashlib
import json
import re
import socket
import struct
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, quote, unquote, urlsplit


class Server(ThreadingHTTPServer):
    request_queue_size = 512

    def __init__(self, folder, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.folder = Path(folder)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.requests = Counter()  # by file name
        self.targets = []  # each request's path and query, as sent
        self.connections = 0
        self.closing = threading.Event()
        self.lock = threading.Lock()
        self._scripts = {}
        self._lasting = {}

    def url(self, name=""):
        return f"{self.address}/{quote(name)}"

    def script(self, name, *faults):
        """Answer the next requests for `name` with these faults, one each."""
        self._scripts[name] = list(faults)

    def always(self, name, fault):
        """Answer every request for `name`, or for any name with "*", with this fault. None ends it."""
        self._lasting[name] = fault

    def next_fault(self, name, target):
        with self.lock:
            self.requests[name] += 1
            self.targets.append(target)
            script = self._scripts.get(name)
            return script.pop(0) if script else self._lasting.get(name) or self._lasting.get("*")


class FolderHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with self.server.lock:
            self.server.connections += 1
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, *_):
        pass

    def do_GET(self):
        self.name = unquote(urlsplit(self.path).path).lstrip("/")
        if self.server.closing.is_set():
            reset(self)
        elif fault := self.server.next_fault(self.name, self.path):
            fault(self)
        else:
            self.answer()

    do_HEAD = do_POST = do_GET

    def answer(self):
        self.send_file(self.server.folder / self.name)

    def send_file(self, file):
        if ".." in self.name.split("/") or not file.is_file():
            return self.send(404, headers={"X-Error-Code": "EntryNotFound"})
        data, stat = file.read_bytes(), file.stat()
        headers = {"ETag": f'"{stat.st_size}-{stat.st_ctime_ns}"', "Accept-Ranges": "bytes"}
        if asked := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            first, last = int(asked[1]), min(int(asked[2] or len(data)), len(data) - 1)
            headers["Content-Range"] = f"bytes {first}-{last}/{len(data)}"
            return self.send(206, data[first : last + 1], headers)
        return self.send(200, data, headers)

    def send(self, code, body=b"", headers=None):
        self.begin(code, {"Content-Length": len(body), **(headers or {})})
        if self.command != "HEAD":
            self.wfile.write(body)

    def begin(self, code, headers):
        self.send_response(code)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()


class HubHandler(FolderHandler):
    """Dataset repositories, from `datasets/OWNER/NAME` in the folder. Every revision is the same."""

    def answer(self):
        form = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        match = re.fullmatch(r"(?:api/)?(datasets/[^/]+/[^/]+)(?:/([^/]+)/[^/]+/?(.*))?", self.name)
        if not match or not (repository := self.server.folder / match[1]).is_dir():
            return self.send(404, headers={"X-Error-Code": "RepoNotFound"})
        action, place = match[2], repository / (match[3] or "")
        if action == "resolve":
            return self.send_file(place)
        if action == "tree":
            if not place.is_dir():
                return self.send(404, headers={"X-Error-Code": "EntryNotFound"})
            files = place.rglob("*") if "recursive=true" in self.path.lower() else place.iterdir()
            data = [self.entry(file, repository) for file in sorted(files)]
        elif action == "paths-info":
            files = [repository / name for name in parse_qs(form)["paths"]]
            data = [self.entry(file, repository) for file in files if file.exists()]
        else:
            data = {"id": match[1].removeprefix("datasets/"), "sha": "0" * 40}
        return self.send(200, json.dumps(data).encode(), {"Content-Type": "application/json"})

    @staticmethod
    def entry(file, repository):
        data = file.read_bytes() if file.is_file() else b""
        return {
            "type": "file" if file.is_file() else "directory",
            "path": file.relative_to(repository).as_posix(),
            "size": len(data),
            "oid": hashlib.sha1(data).hexdigest(),
        }


@contextmanager
def serve(folder, handler=FolderHandler):
    with Server(folder, handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True)
        thread.start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
            thread.join()


def serve_hub(folder):
    return serve(folder, HubHandler)


# A fault is a function of the request's handler.


def status(code, retry_after=None):
    return lambda handler: handler.send(code, headers={} if retry_after is None else {"Retry-After": retry_after})


def body(content, headers=None):
    return lambda handler: handler.send(200, content, headers)


def without_length(content):
    """Only the end of the connection shows where the body ends."""

    def answer(handler):
        handler.begin(200, {"Connection": "close"})
        handler.wfile.write(content)

    return answer


def token_bucket(rate, burst):
    """A limit, as a function that says whether a request at that time is allowed."""
    full_at = 0.0

    def allows(now):
        nonlocal full_at
        if full_at - now > (burst - 1) / rate:
            return False
        full_at = max(full_at, now) + 1 / rate
        return True

    return allows


def fixed_window(requests, seconds):
    counts = Counter()

    def allows(now):
        counts[now // seconds] += 1
        return counts[now // seconds] <= requests

    return allows


def limited(allows, refusal):
    def answer(handler):
        with handler.server.lock:
            allowed = allows(time.monotonic())
        return handler.answer() if allowed else refusal(handler)

    return answer


def crowded(connections, seconds, refusal):
    """Each answer takes `seconds`, and only so many are under way at once."""
    free = threading.Semaphore(connections)

    def answer(handler):
        if not free.acquire(blocking=False):
            return refusal(handler)
        time.sleep(seconds)
        free.release()
        return handler.answer()

    return answer


def redirect(location, code=302):
    return lambda handler: handler.send(code, headers={"Location": location})


def tagged(*tags):
    """The file, with an `X-Robots-Tag` header for each tag."""

    def answer(handler):
        body = (handler.server.folder / handler.name).read_bytes()
        handler.send_response(200)
        for name, value in [("Content-Length", len(body)), *(("X-Robots-Tag", tag) for tag in tags)]:
            handler.send_header(name, value)
        handler.end_headers()
        handler.wfile.write(body)

    return answer


def gzipped(content):
    body = gzip.compress(content, 1)
    return lambda handler: handler.send(200, body, {"Content-Encoding": "gzip"})


def reset(handler):
    handler.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    handler.connection.close()
    handler.close_connection = True


def cut_short(handler):
    handler.begin(200, {"Content-Length": 1000})
    handler.wfile.write(b"x" * 10)
    handler.close_connection = True


def stall(handler):
    handler.server.closing.wait()
    handler.close_connection = True


def trickle(handler):
    _without_end(handler, b"x", 0.02)


def endless(handler):
    _without_end(handler, bytes(65536), 0.001)


def _without_end(handler, block, pause):
    handler.begin(200, {"Connection": "close"})
    while not handler.server.closing.wait(pause):
        handler.wfile.write(block)
