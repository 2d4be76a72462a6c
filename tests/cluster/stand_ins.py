"""Small servers on 127.0.0.1 that speak as a web server, S3, GCS, Azure and the Hub do.

They serve a dict of files, and run in the test's own process, so a test can change any answer.
"""

import contextlib
import copy
import json
import re
import sys
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, quote, unquote, urlsplit
from xml.sax.saxutils import escape

DATE = "Mon, 01 Jan 2024 00:00:00 GMT"


def as_json(value, status=200, **headers):
    return status, {"Content-Type": "application/json", **headers}, json.dumps(value).encode()


class _Request(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        parts = urlsplit(self.path)
        self.name, self.query = unquote(parts.path), dict(parse_qsl(parts.query))
        self.status, headers, body = self.server.spoil(self) or self.server.answer(self)
        self.sent = len(body) if self.command == "GET" else 0
        self.server.requests.append(copy.copy(self))  # It goes on to its connection's next one.
        self.send_response_only(self.status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[: self.sent])

    do_HEAD = do_GET


class Web(ThreadingHTTPServer):
    """``spoil(request)`` may give another answer. ``stale`` files are described but not sent."""

    request_queue_size = 128

    def __init__(self, files):
        super().__init__(("127.0.0.1", 0), _Request)
        self.files, self.stale, self.headers, self.requests = files, {}, {}, []
        self.address = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.005], daemon=True).start()

    def handle_error(self, *arguments):
        if not isinstance(sys.exc_info()[1], OSError):
            super().handle_error(*arguments)

    def close(self):
        self.shutdown()
        self.server_close()
        for request in self.requests:
            with contextlib.suppress(OSError):
                request.connection.shutdown(2)

    def spoil(self, request):
        return None

    def url(self, name):
        return f"{self.address}/{name}"

    def options(self):
        return {}

    def version(self, data):
        return str(zlib.crc32(data))

    def described(self, name):
        return self.stale.get(name, self.files[name])

    def inside(self, prefix, deep=False):
        """The files and the folders that a listing of this prefix has."""
        below = [name.removeprefix(prefix) for name in self.files if name.startswith(prefix)]
        folders = {f"{prefix}{name.partition('/')[0]}/" for name in below if "/" in name}
        files = sorted(prefix + name for name in below if deep or "/" not in name)
        return files, [] if deep else sorted(folders)

    def version_headers(self, data):
        return {"ETag": f'"{self.version(data)}"', "Last-Modified": DATE}

    def file(self, request, name):
        if name not in self.files:
            return 404, {"x-ms-error-code": "BlobNotFound"}, b""
        data = self.files[name] if request.command == "GET" else self.described(name)
        headers = {**self.version_headers(data), "x-ms-blob-type": "BlockBlob", **self.headers}
        asked = request.headers["Range"] or request.headers["x-ms-range"]
        if not asked:
            return 200, headers, data
        start, last = map(int, re.findall(r"\d+", asked))
        if not (part := data[start : last + 1]):
            return 416, {"Content-Range": f"bytes */{len(data)}"}, b""
        place = f"bytes {start}-{start + len(part) - 1}/{len(data)}"
        return 206, {**headers, "Content-Range": place}, part

    def answer(self, request):
        name = request.name[1:]
        if name.endswith("/"):
            found = [one for group in self.inside(name) for one in group]
            page = "".join(f'<a href="/{quote(one)}">.</a>' for one in found)
            return 200 if found else 404, {"Content-Type": "text/html"}, page.encode()
        if name not in self.files and any(self.inside(f"{name}/")):
            return 301, {"Location": f"/{quote(name)}/"}, b""
        return self.file(request, name)


class S3(Web):
    def url(self, name):
        return f"s3://bucket/{name}"

    def options(self):
        login = {"key": "made-up-key", "secret": "made-up-secret", "endpoint_url": self.address}
        return {**login, "client_kwargs": {"region_name": "us-east-1"}}

    def answer(self, request):
        if "list-type" not in request.query:
            return self.file(request, request.name.removeprefix("/bucket/"))
        files, folders = self.inside(request.query.get("prefix", ""))
        page = [f"<CommonPrefixes><Prefix>{one}</Prefix></CommonPrefixes>" for one in folders]
        page += [
            f"<Contents><Key>{escape(name)}</Key><Size>{len(data)}</Size>"
            f'<ETag>"{self.version(data)}"</ETag></Contents>'
            for name, data in zip(files, map(self.described, files))
        ]
        return 200, {}, f"<ListBucketResult>{''.join(page)}</ListBucketResult>".encode()


class Gcs(Web):
    edits = 0  # Of the metadata.

    def url(self, name):
        return f"gs://bucket/{name}"

    def options(self):
        return {"token": "anon", "project": "made-up", "endpoint_url": self.address}

    def version_headers(self, data):
        return {"x-goog-generation": self.version(data), "ETag": f"{self.version(data)}-download"}

    def item(self, name):
        data = self.described(name)
        versions = {"generation": self.version(data), "etag": f"{self.version(data)}-{self.edits}"}
        return {"bucket": "bucket", "name": name, "size": str(len(data)), **versions}

    def answer(self, request):
        if not (name := request.name.partition("/o/")[2]):
            deep = "delimiter" not in request.query
            files, folders = self.inside(request.query.get("prefix", ""), deep)
            return as_json({"items": list(map(self.item, files)), "prefixes": folders})
        if name in self.files and "alt" not in request.query:
            return as_json(self.item(name))
        if "Content-Encoding" in self.headers and "gzip" not in request.headers["Accept-Encoding"]:
            return 200, {}, zlib.decompress(self.files[name], 31)
        return self.file(request, name)


class Azure(Web):
    def url(self, name):
        return f"az://box/{name}"

    def options(self):
        login = "DefaultEndpointsProtocol=http;AccountName=made;AccountKey=bWFkZS11cA=="
        return {"connection_string": f"{login};BlobEndpoint={self.address}/made"}

    def answer(self, request):
        if "comp" not in request.query:
            return self.file(request, request.name.removeprefix("/made/box/"))
        deep = "delimiter" not in request.query
        files, folders = self.inside(request.query.get("prefix", ""), deep)
        page = [f"<BlobPrefix><Name>{escape(one)}</Name></BlobPrefix>" for one in folders]
        page += [
            f"<Blob><Name>{escape(name)}</Name><Properties><Etag>{self.version(data)}</Etag>"
            f"<Content-Length>{len(data)}</Content-Length><BlobType>BlockBlob</BlobType>"
            "</Properties></Blob>"
            for name, data in zip(files, map(self.described, files))
        ]
        top = f'<EnumerationResults ServiceEndpoint="{self.address}" ContainerName="box">'
        text = f"{top}<Blobs>{''.join(page)}</Blobs><NextMarker/></EnumerationResults>"
        return 200, {"Content-Type": "application/xml"}, text.encode()


class Hub(Web):
    """``commit`` moves the branch. A listing has ten names on a page."""

    def __init__(self, files):
        self.commits = []
        self.commit(files)
        super().__init__(files)

    def commit(self, files):
        self.commits.append(files)

    def url(self, name):
        return f"hf://datasets/owner/data/{name}"

    def options(self):
        return {"endpoint": self.address, "token": False}

    def answer(self, request):
        found = re.fullmatch(r".*?/data/(tree|resolve)/(\w+)/?(.*)", request.name)
        if not found:
            return as_json({"id": "owner/data", "sha": f"{len(self.commits) - 1:040}"})
        action, revision, name = found.groups()
        self.files = self.commits[int(revision) if revision.isdigit() else -1]
        if action == "resolve":
            return self.file(request, name)
        files, folders = self.inside(name and f"{name}/", "recursive" in request.query)
        entries = [{"type": "directory", "path": one[:-1], "oid": "0"} for one in folders]
        entries += [
            {"type": "file", "path": one, "size": len(data), "oid": self.version(data)}
            for one, data in zip(files, map(self.files.get, files))
        ]
        if not entries:
            return as_json({}, 404, **{"X-Error-Code": "EntryNotFound"})
        start = int(request.query.get("cursor", 0))
        more = f'<{self.address}{urlsplit(request.path).path}?cursor={start + 10}>; rel="next"'
        link = {"Link": more} if entries[start + 10 :] else {}
        return as_json(entries[start : start + 10], **link)
