"""A web server and an S3 server on 127.0.0.1, which count their bytes and fail on request.

    with Server(folder, latency=0.03) as server:  # Or Server(folder, s3=True), which is moto.
        source = bk.sources.Tar(server.url("{00..15}.tar"), **server.where(cache_dir))
        server.fail("503", times=2)
        print(server.counts()["bytes"])

Each runs in a process of its own, so that it shares no socket with a loader's forked workers.
"""

import collections
import email.utils
import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

BUCKET = "bucket"
SECRET = "s3cr3t-of-the-tests"


class Server:
    def __init__(self, folder, *, s3=False, latency=0.0):
        self.folder, self.s3 = Path(folder), s3
        command = [sys.executable, __file__, str(folder), str(int(s3)), str(latency)]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.port = int(self._process.stdout.readline())
        self.publish()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._process.kill()
        self._process.communicate()

    def url(self, name=""):
        return f"s3://{BUCKET}/{name}" if self.s3 else f"http://127.0.0.1:{self.port}/{name}"

    def where(self, cache_dir, cache_limit=None):
        """The keywords for a source. With these, an S3 client asks no other host for anything."""
        options = {}
        if self.s3:
            options = {"key": "test-key-id", "secret": SECRET}
            options["endpoint_url"] = f"http://127.0.0.1:{self.port}"
            options["client_kwargs"] = {"region_name": "us-east-1"}
            options["config_kwargs"] = {"retries": {"total_max_attempts": 1}}
        return {"storage_options": options, "cache_dir": str(cache_dir), "cache_limit": cache_limit}

    def publish(self):
        """Copy what is new in the folder to the bucket. The web server needs no such step."""
        self._control(publish=True)

    def fail(self, how, times=10**9, *, path="", method="GET"):
        """Spoil the next requests whose path holds `path`. `method` may be "" for any.

        `how` is a status, or "drop" (no answer), "cut" (half of the body), "short" (half of the
        body, as if that were all), "stall" (half, then silence) or "whole" (no heed of Range).
        """
        self._control(fault={"how": how, "times": times, "path": path, "method": method})

    def delay(self, seconds):
        """Answer each request only after this time."""
        self._control(latency=seconds)

    def reset(self):
        """Forget the faults and the counts."""
        self._control(reset=True)

    def counts(self):
        """The "bytes" of files sent, the "requests", the "faults", and the "most_at_once"."""
        return collections.Counter(self._control())

    def _control(self, **orders):
        connection = HTTPConnection("127.0.0.1", self.port)
        try:
            connection.request("POST", "/", json.dumps(orders))
            return json.load(connection.getresponse())
        finally:
            connection.close()


def size_of(folder):
    """The bytes in a cache at one moment, although others may be writing to it."""
    seen = None
    while True:
        paths = [os.path.join(at, name) for at, _, names in os.walk(folder) for name in names]
        try:
            before, seen = seen, {path: os.stat(path).st_size for path in paths}
        except FileNotFoundError:
            continue
        if before == seen:
            return sum(seen.values())


class _Files:
    def __init__(self, folder):
        self.folder = Path(folder)

    def publish(self):
        pass

    def answer(self, method, target, headers):
        path = self.folder / unquote(urlsplit(target).path).lstrip("/")
        if path.is_dir():
            names = [quote(entry.name) + "/" * entry.is_dir() for entry in path.iterdir()]
            page = "".join(f'<a href="{name}">{name}</a>\n' for name in ["../", "?C=N", *names])
            return 200, {"Content-Type": "text/html"}, page.encode()
        if not path.is_file():
            return 404, {}, b""
        status = path.stat()
        about = {
            "ETag": f'"{status.st_mtime_ns:x}-{status.st_size:x}"',
            "Last-Modified": email.utils.formatdate(status.st_mtime, usegmt=True),
            "Content-Type": "application/octet-stream",
            "Accept-Ranges": "bytes",
        }
        if method == "HEAD":
            return 200, {**about, "Content-Length": status.st_size}, b""
        span = re.fullmatch(r"bytes=(\d+)-(\d*)", headers.get("Range", ""))
        if not span:
            return 200, about, path.read_bytes()
        start = int(span[1])
        stop = min(int(span[2] or status.st_size) + 1, status.st_size)
        if start >= stop:
            return 416, {}, b""
        with path.open("rb") as file:
            body = os.pread(file.fileno(), stop - start, start)
        return 206, {**about, "Content-Range": f"bytes {start}-{stop - 1}/{status.st_size}"}, body


class _Bucket:
    def __init__(self, folder):
        from moto.server import create_backend_app
        from werkzeug.test import Client

        self.folder = Path(folder)
        self.client = Client(create_backend_app("s3"), use_cookies=False)
        self.client.put(f"/{BUCKET}")
        self.published = {}

    def publish(self):
        files = {path: path.stat().st_mtime_ns for path in self.folder.rglob("*") if path.is_file()}
        for path in files.keys() | self.published.keys():
            target = f"/{BUCKET}/{quote(str(path.relative_to(self.folder)))}"
            if path not in files:
                self.client.delete(target, headers={"Authorization": "test"})
            elif files[path] != self.published.get(path):
                self.client.put(target, data=path.read_bytes(), headers={"Authorization": "test"})
        self.published = files

    def answer(self, method, target, headers):
        response = self.client.open(target, method=method, headers=headers)
        return response.status_code, dict(response.headers), response.data


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def do_POST(self):
        server = self.server
        orders = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            if orders.get("reset"):
                server.faults.clear()
                server.counts.clear()
            server.latency = orders.get("latency", server.latency)
            if orders.get("publish"):
                server.content.publish()
            server.faults += [orders["fault"]] if "fault" in orders else []
            self.send(200, {}, json.dumps(server.counts).encode())

    def do_GET(self):
        server = self.server
        with server.lock:
            how = self.fault()
            server.at_once += 1
            server.counts.update(requests=1, faults=bool(how))
            server.counts["most_at_once"] = max(server.counts["most_at_once"], server.at_once)
        time.sleep(server.latency)
        with server.lock:
            server.at_once -= 1
        if how.isdigit():
            code = {"403": "AccessDenied", "404": "NoSuchKey"}.get(how, "ServiceUnavailable")
            page = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>"
            return self.send(int(how), {}, page.encode())
        if how != "drop":
            asked = {k: v for k, v in self.headers.items() if (k, how) != ("Range", "whole")}
            status, headers, body = server.content.answer(self.command, self.path, asked)
            sent = body[: len(body) // 2] if how in ("cut", "short", "stall") else body
            if self.command == "GET":
                headers = {k: v for k, v in headers.items() if k.lower() != "content-length"}
                headers["Content-Length"] = len(sent if how == "short" else body)
                is_file = any(name.lower() == "etag" for name in headers)
                with server.lock:
                    server.counts["bytes"] += len(sent) * is_file
            self.send(status, headers, sent)
        if how == "stall":
            self.rfile.read(1)  # Until the client goes.
        if how in ("drop", "cut", "stall"):
            self.close_connection = True
            self.connection.shutdown(socket.SHUT_RDWR)

    do_HEAD = do_GET

    def fault(self):
        for fault in self.server.faults:
            if fault["times"] and fault["path"] in self.path and fault["method"] in self.command:
                fault["times"] -= 1
                return fault["how"]
        return ""

    def send(self, status, headers, body):
        self.send_response_only(status)
        if not any(name.lower() == "content-length" for name in headers):
            self.send_header("Content-Length", len(body))
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command != "HEAD" else b"")


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, content, latency):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.content, self.latency = content, latency
        self.lock = threading.Lock()
        self.faults, self.counts, self.at_once = [], collections.Counter(), 0

    def handle_error(self, *arguments):
        if not isinstance(sys.exc_info()[1], OSError):  # Clients are killed on purpose.
            super().handle_error(*arguments)


if __name__ == "__main__":
    del sys.path[0]  # The folder of the tests has names that would hide libraries.
    folder, is_s3, latency = sys.argv[1:]
    server = _Server((_Bucket if int(is_s3) else _Files)(folder), float(latency))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(server.server_address[1], flush=True)
    sys.stdin.read()  # Until the process that started it ends.
