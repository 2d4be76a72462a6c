"""Each kind of storage through its real client: aiohttp, s3fs, gcsfs, adlfs and huggingface_hub."""

import email.utils
import gzip
import io
import itertools
import pickle
import threading
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import batchkit as bk
from batchkit._files import _store
from batchkit._files._clients import _any
from tests.cluster.stand_ins import DATE, S3, Azure, Gcs, Hub, Web, as_json
from tests.shards import tar_bytes

pytestmark = pytest.mark.cluster


def kinds(*servers):
    return pytest.mark.parametrize("kind", servers)


@pytest.fixture
def serve(monkeypatch, tmp_path):
    monkeypatch.setattr(_store, "PAUSES", (0.001,) * 3)
    for name in "AWS_EC2_METADATA_DISABLED", "NO_GCE_CHECK", "HF_HUB_DISABLE_TELEMETRY":
        monkeypatch.setenv(name, "true")
    monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")  # That part speaks gRPC.
    started = []

    def start(kind, files):
        started.append(server := kind(files))
        server.where = {"storage_options": server.options(), "cache_dir": tmp_path / "cache"}
        return server

    yield start
    for server in started:
        server.close()


def lines(server, name):
    return list(bk.sources.JsonLines(server.url(name), **server.where))


def tokens(server, name):
    return bk.sources.Tokens(server.url(name), 8, dtype="u2", **server.where)


def filled(token, count=4000):
    return np.full(count, token, "u2").tobytes()


@kinds(Web, S3, Gcs, Azure, Hub)
def test_folder_gives_all_its_files_whatever_their_names_and_markers(serve, kind):
    names = ["a b", "c+d", "e%41", "f&g", "http_h", "i'j", "sub/k", "sub/sub/l", "é"]
    files = {f"d/{name}.jsonl": b"%d" % row for row, name in enumerate(names)}
    markers = {"d": b"", "d/": b"", "d/sub": b"", "d/sub/": b""} if kind not in (Web, Hub) else {}
    server = serve(kind, {**files, **markers, "d2/other.jsonl": b"-1"})
    assert lines(server, "d") == list(range(len(names)))
    assert lines(server, "d/sub/k.jsonl") == [6]
    for absent in "d/none.jsonl", "none/":
        with pytest.raises(bk.SourceError, match="does not exist"):
            lines(server, absent)


@kinds(S3, Gcs, Azure)
def test_files_behind_two_slashes_are_not_passed_over(serve, kind):
    server = serve(kind, {"d/a.jsonl": b"1", "d//b.jsonl": b"2"})
    with pytest.raises(bk.SourceError, match=r"d//, and a folder without a name"):
        lines(server, "d")
    urls = list(map(server.url, server.files))
    assert list(bk.sources.JsonLines(urls, **server.where)) == [1, 2]


@kinds(Web, S3, Gcs, Azure)
@pytest.mark.parametrize("new", [filled(2), filled(2, 5000), b""], ids=["same", "more", "none"])
def test_download_of_another_version_is_refused_though_the_server_describes_the_old(
    serve, kind, new
):
    server = serve(kind, {"d/a.bin": filled(1)})
    source = tokens(server, "d")
    server.files["d/a.bin"], server.stale = new, {"d/a.bin": filled(1)} if new else {}
    with pytest.raises(bk.SourceError, match=r"a\.bin has changed"):
        source[100]
    server.files["d/a.bin"] = filled(1)
    assert tokens(server, "d")[100]["input_ids"].tolist() == [1] * 8


@kinds(Web, S3, Gcs, Azure, Hub)
def test_piece_costs_one_request_even_in_another_process(serve, kind):
    server = serve(kind, {f"d/{number:02}.bin": b"%d" % number for number in range(25)})
    source = bk.sources.Folder(server.url("d"), **server.where)
    server.requests.clear()
    rows = pickle.loads(pickle.dumps(source)).__getitems__(range(25))
    assert [row["data"] for row in rows] == list(server.files.values())
    assert len(server.requests) == 25


@kinds(Gcs, Azure, Hub)
def test_forked_workers_download_with_clients_of_their_own(serve, kind):
    server = serve(kind, {f"d/{token}.bin": filled(token, 64) for token in range(8)})
    with bk.Loader(tokens(server, "d"), 8, num_workers=2, backend="numpy") as loader:
        assert [batch["input_ids"].max() for batch in loader] == list(range(8))


def test_download_that_names_no_version_is_checked_by_a_look(serve):
    server = serve(Web, {"a.bin": filled(1)})
    source = tokens(server, "a.bin")
    server.files["a.bin"] = filled(2)
    server.spoil = lambda request: request.command == "GET" and (200, {}, filled(2))
    with pytest.raises(bk.SourceError, match="has changed"):
        source[100]


def test_archive_behind_a_signed_url_is_read_until_it_changes(serve):
    server, signed = serve(Web, {"a.tar": tar_bytes([("d/a.bin", b"1")])}), "a.tar?sig=a%2Fb"
    server.spoil = lambda request: request.path != f"/{signed}" and (403, {}, b"")
    url = f"tar://d::{server.url(signed)}"
    source = bk.sources.Folder(url, **server.where)
    server.files["a.tar"] = tar_bytes([("d/a.bin", b"2")])
    with pytest.raises(bk.SourceError, match=r"a\.tar has changed"):
        source[0]
    assert bk.sources.Folder(url, **server.where)[0]["data"] == b"2"


def test_part_from_another_place_is_never_taken(serve):
    server = serve(Web, {"a.bin": np.arange(4000, dtype="u2").tobytes()})
    source = tokens(server, "a.bin")
    headers = {**server.version_headers(server.files["a.bin"]), "Content-Range": "bytes 2-8001/*"}
    server.spoil = lambda _: (206, headers, bytes(8000))
    with pytest.raises(bk.SourceError, match="came from 2 on"):
        source[100]


def test_weak_etag_and_new_metadata_are_no_change(serve):
    web, tags = serve(Web, {"a.jsonl": b"1"}), itertools.cycle(['"v"', 'W/"v"'])
    web.version_headers = lambda _: {"ETag": next(tags), "Last-Modified": DATE}
    assert lines(web, "a.jsonl") == [1]
    bucket = serve(Gcs, {"d/a.bin": filled(1)})
    source = tokens(bucket, "d")
    bucket.edits += 1
    assert source[100]["input_ids"][0] == 1


@pytest.mark.parametrize("name", ["a%2Cb.jsonl?type=a%2Fb%27&sig=%7E%3D+", "moved.jsonl"])
def test_url_signed_for_get_is_sent_as_it_is_spelled_and_never_fetched_whole(serve, name):
    server = serve(Web, {"a,b.jsonl": b"1\n2"})
    signed = "/a%2Cb.jsonl?type=a%2Fb%27&sig=%7E%3D+"

    def spoil(request):
        if request.path == "/moved.jsonl":
            return 302, {"Location": signed}, b""
        return (request.command, request.path) != ("GET", signed) and (403, {}, b"")

    server.spoil = spoil
    assert lines(server, name) == [1, 2]
    assert 200 not in [request.status for request in server.requests]


def test_index_of_tokens_is_not_taken_for_absent_when_its_server_fails(serve):
    server = serve(Web, {"a.bin": bytes(8)})
    server.spoil = lambda request: request.name == "/a.idx" and (503, {}, b"")
    with pytest.raises(bk.SourceError, match=r"a\.idx could not be read"):
        bk.sources.Tokens(server.url("a.bin"), 2, dtype="u2", **server.where)
    server.spoil = lambda request: request.name == "/a.idx" and (403, {}, b"")
    assert len(bk.sources.Tokens(server.url("a.bin"), 2, dtype="u2", **server.where)) == 2


def test_url_and_redirect_may_hold_what_cannot_be_sent(serve):
    server = serve(Web, {"100% é.jsonl": b"1", "a b.jsonl": b"2", "c::d.jsonl": b"3"})
    server.spoil = lambda r: r.name == "/old.jsonl" and (302, {"Location": "a b.jsonl"}, b"")
    assert lines(server, "x/../100% é.jsonl") + lines(server, "old.jsonl") == [1, 2]
    assert lines(server, "c::d.jsonl") == [3]


def test_listing_has_each_file_once_however_its_links_are_written(serve):
    names = ["00:00", "a&b", "bare", "http", "it's", "query", "sub/in", "twice x", "whole"]
    server = serve(Web, {f"d/{name}.jsonl": b"%d" % row for row, name in enumerate(names)})
    page = f"""
        <a href="./00:00.jsonl"> <A HREF='a&amp;b.jsonl'> <a href=bare.jsonl> <a href="http.jsonl">
        <a href="it's.jsonl"> <a href="query.jsonl?download=1#top"> <a href="sub">
        <a href="twice x.jsonl"> <a href="/d/twice%20x.jsonl">
        <a href="{server.url("d")}/whole.jsonl">
        <a href="../"> <a href="?C=N"> <a href="/up.jsonl"> <a href="gone"> <a name="top">
        <!-- <a href="old.jsonl"> -->
    """
    html = {"Content-Type": "text/html"}
    server.spoil = lambda request: request.name == "/d/" and (200, html, page.encode())
    assert lines(server, "d/**/*.jsonl") == list(range(len(names)))


@kinds(Web, Gcs)
def test_proxy_of_the_environment_is_used(serve, monkeypatch, kind):
    server, proxy = serve(kind, {}), serve(kind, {"a.jsonl": b"1"})
    monkeypatch.setenv("http_proxy", proxy.address)
    monkeypatch.setenv("no_proxy", "")
    assert lines(server, "a.jsonl") == [1]
    assert not server.requests


@pytest.mark.parametrize("spell", [lambda _: "1", email.utils.formatdate], ids=["seconds", "date"])
def test_server_is_left_alone_for_as_long_as_it_asks(serve, spell):
    server, until = serve(Web, {"a.jsonl": b"1"}), int(time.time()) + 1
    server.spoil = lambda _: time.time() < until and (429, {"Retry-After": spell(until)}, b"")
    assert lines(server, "a.jsonl") == [1]
    assert [request.status for request in server.requests].count(429) <= 1
    server.spoil = lambda _: (503, {"Retry-After": "86400"}, b"")
    with pytest.raises(bk.SourceError, match="takes no requests for 86400 seconds"):
        lines(server, "a.jsonl")


@pytest.mark.parametrize(
    "kind, answer",
    [
        (Web, (407, {}, b"")),
        (S3, (400, {}, b"<Error><Code>ExpiredToken</Code></Error>")),
        (S3, (400, {}, b"<Error><Code>InvalidToken</Code></Error>")),
        (Gcs, as_json({"error": {"code": 403, "message": "No access."}}, 403)),
        (Gcs, as_json({"error": {"code": 401, "message": "Anonymous caller."}}, 401)),
        (Azure, (403, {"x-ms-error-code": "AuthenticationFailed"}, b"")),
        (Hub, as_json({}, 401, **{"X-Error-Code": "RepoNotFound"})),
    ],
)
def test_bad_credentials_are_named_at_once_and_can_be_mended(serve, kind, answer):
    server = serve(kind, {"d/a.jsonl": b"1"})
    server.spoil = lambda _: answer
    for name in "d/a.jsonl", "d/":
        with pytest.raises(bk.SourceError, match=r"(?s)is refused.*credentials"):
            lines(server, name)
    del server.spoil
    assert lines(server, "d/") == [1]


@kinds(Web, Gcs, Azure)
def test_content_encoding_gives_the_rows_or_is_named(serve, kind):
    packed = gzip.compress(b"".join(b"%d\n" % row for row in range(1000)))
    server = serve(
        kind, {"a.jsonl": packed, "b.jsonl.gz": packed, "c.bin": gzip.compress(filled(1))}
    )
    server.headers = {"Content-Encoding": "gzip"}
    assert lines(server, "a.jsonl") == lines(server, "b.jsonl.gz") == list(range(1000))
    with pytest.raises(bk.SourceError, match=r"c\.bin is served with Content-Encoding: gzip"):
        tokens(server, "c.bin")[0]


def test_hub_source_keeps_to_its_commit_and_a_new_one_downloads_only_what_changed(serve):
    server = serve(Hub, {"d/a.bin": b"1", "d/b.bin": b"2"})
    source = bk.sources.Folder(server.url("d"), **server.where)
    server.commit({"d/a.bin": b"1", "d/b.bin": b"3"})
    assert [row["data"] for row in pickle.loads(pickle.dumps(source))] == [b"1", b"2"]
    server.requests.clear()
    later = bk.sources.Folder(server.url("d"), **server.where)
    assert [row["data"] for row in later] == [b"1", b"3"]
    assert [one.name[-5:] for one in server.requests if "/resolve/" in one.path] == ["b.bin"]


def test_hub_lists_a_folder_once_for_a_range_of_its_files(serve):
    server = serve(Hub, {f"d/{row:02}.jsonl": b"%d" % row for row in range(30)})
    assert lines(server, "d/{00..29}.jsonl") == list(range(30))
    assert sum("/api/" in request.path for request in server.requests) <= 5


def test_hub_sends_only_the_wanted_columns(serve):
    blobs = [np.random.default_rng(row).bytes(2000) for row in range(1000)]
    pq.write_table(pa.table({"n": range(1000), "blob": blobs}), sink := io.BytesIO(), 250)
    server = serve(Hub, {"a.parquet": sink.getvalue()})
    source = bk.sources.Arrow(server.url("a.parquet"), columns=["n"], **server.where)
    assert [row["n"] for row in source] == list(range(1000))
    assert sum(request.sent for request in server.requests) < sink.tell() // 10


@pytest.mark.parametrize("kind, part", [(Web, "/d/"), (Hub, "/tree/"), (Hub, "/resolve/")])
def test_silence_is_tried_again(serve, monkeypatch, kind, part):
    monkeypatch.setattr(_any, "SILENCE", 0.5)
    server, is_over, silences = serve(kind, {"d/a.jsonl": b"1"}), threading.Event(), [1]
    server.spoil = lambda r: part in r.path and silences and silences.pop() and is_over.wait() and 0
    try:
        assert lines(server, "d/") == [1]
    finally:
        is_over.set()
    assert not silences
