import io
import json
import pickle
import sys

import numpy as np
import pytest

import batchkit as bk
from batchkit.retrieval import ChunkIndex, NgramEncoder
from tests.retrieval.texts import build_index, by_place, files, words
from tests.support import run_python

pytestmark = pytest.mark.main_env("faiss")

TEXT = words(4000)
QUERIES = [TEXT[at : at + 16] for at in range(3, 3900, 53)]
KINDS = pytest.mark.parametrize("kind", ["exact", "ivfpq"])


@KINDS
def test_search_gives_the_nearest_chunks_and_their_exact_distances(kind, capfd):
    index = build_index(TEXT, kind=kind)
    offsets, distances = index.search(QUERIES, 3)
    chunks = NgramEncoder()([TEXT[at : at + 16] for at in range(0, 4000 - 31, 16)])
    every = ((NgramEncoder()(QUERIES)[:, None] - chunks) ** 2).sum(-1)
    assert (index.kind, len(index), index.corpus) == (kind, 249, TEXT)
    np.testing.assert_allclose(distances, np.sort(every)[:, :3], atol=1e-5)
    np.testing.assert_allclose(distances, np.take_along_axis(every, offsets // 16, 1), atol=1e-5)
    assert capfd.readouterr() == ("", "")


def test_the_kind_is_exact_when_small_and_ivfpq_when_large():
    kinds = [build_index(np.arange(n), 1, by_place).kind for n in (20_001, 20_002)]
    assert kinds == ["exact", "ivfpq"]


def test_ivfpq_finds_nine_in_ten_neighbours_from_a_part_of_its_lists():
    text = words(64_000)
    queries = [text[at : at + 16] for at in range(5, 60_000, 160)]
    exact = build_index(text, kind="exact").search(queries)[0]
    found = build_index(text, kind="ivfpq", probes=32).search(queries)[0]
    assert (exact[:, :, None] == found[:, None]).any(-1).mean() >= 0.9


@pytest.mark.parametrize("dim", [1, 7, 131])
def test_ivfpq_takes_vectors_of_any_width(dim):
    index = build_index(TEXT, embed=NgramEncoder(dim), kind="ivfpq")
    assert index.search([TEXT[160:176]], 1)[1].tolist() == [[0]]


@KINDS
def test_every_offset_is_real_when_more_neighbours_are_asked_for_than_exist(kind):
    index = build_index(TEXT[:400], kind=kind, probes=1)
    offsets, _ = index.search(QUERIES[:2], 100)
    assert np.sort(offsets).tolist() == [list(range(0, 384, 16))] * 2
    assert index.search([])[0].shape == (0, 2)


@pytest.mark.parametrize(("length", "chunks"), [(32, 1), (47, 1), (48, 2)])
def test_only_chunks_with_a_whole_continuation_are_indexed(length, chunks):
    assert len(build_index(TEXT[:length])) == chunks


def test_embed_may_give_any_frameworks_tensor(backend):
    def embed(chunks):
        assert all(chunk.dtype == np.int64 for chunk in chunks)
        return bk.convert(by_place(chunks), backend)

    index = build_index(bk.convert(np.arange(100), backend), 4, embed)
    queries = bk.convert(np.array([[41, 0, 0, 0]]), backend)
    assert index.search(queries)[0].tolist() == [[40, 44]]


def test_an_index_keeps_its_own_copy_of_the_ids():
    ids = np.arange(100, dtype=np.uint8)
    index = build_index(ids, 4)
    ids[:] = 0
    assert index.corpus.tolist() == list(range(100))


@pytest.mark.parametrize(
    ("corpus", "options", "error", "message"),
    [
        ("", {}, bk.SourceError, "the corpus is empty, but .* needs 32"),
        ([], {}, bk.SourceError, "the corpus is empty"),
        ("x" * 31, {}, bk.SourceError, "has 31 characters, but .* needs 32"),
        (__file__, {"chunk_len": 2}, bk.SourceError, "not its path"),
        (TEXT[:256], {"kind": "ivfpq"}, bk.SourceError, "needs 16 chunks .* has 15"),
        (["one", "two"], {}, TypeError, "Join the parts"),
        ([np.arange(50), np.arange(60)], {}, TypeError, "Join the parts"),
        (io.StringIO(TEXT), {}, TypeError, r"file\.read"),
        (b"bytes", {}, TypeError, "Decode them"),
        (None, {}, TypeError, "a text or one row"),
        (np.zeros(64), {}, TypeError, "float64"),
        (np.zeros((8, 64), int), {}, TypeError, r"shape \(8, 64\)"),
        ([5, -100] * 32, {}, ValueError, "-100 at 1"),
        (TEXT, {"chunk_len": 0}, ValueError, "chunk_len"),
        (TEXT, {"kind": "hnsw"}, ValueError, "'auto', 'exact', 'ivfpq'"),
        (TEXT, {"embed": "bert-base-uncased"}, TypeError, "HuggingFaceEncoder"),
        (TEXT, {"embed": lambda chunks: None}, ValueError, "NoneType for 249 chunks"),
        (TEXT, {"embed": lambda chunks: np.ones((3, 8))}, ValueError, r"shape \(3, 8\) for 249"),
        (TEXT, {"embed": lambda chunks: np.ones((249, 16, 8))}, ValueError, r"\(249, dim\)"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_bad_corpus_or_argument_is_refused(corpus, options, error, message):
    with pytest.raises(error, match=message):
        build_index(corpus, **options)


def test_an_embedding_that_is_nan_for_whitespace_is_refused_with_the_chunk():
    def mean_length(chunks):
        return [[np.mean([len(word) for word in chunk.split()] or np.nan)] for chunk in chunks]

    with pytest.raises(ValueError, match=r"NaN.* ' \\n\\n '"):
        build_index("a bc \n\n de f", 4, mean_length)


def test_a_query_of_the_wrong_kind_is_refused():
    with pytest.raises(TypeError, match=r"pass \[chunk\]"):
        build_index(TEXT).search("one chunk")
    with pytest.raises(TypeError, match="must be a string"):
        build_index(TEXT).search([[1, 2]])
    with pytest.raises(TypeError, match="must be a row of ids"):
        build_index(range(64)).search(["text"])


def test_a_missing_faiss_is_named_as_pip_knows_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "faiss", None)
    with pytest.raises(bk.BackendError, match="pip install faiss-cpu"):
        build_index(TEXT)


@KINDS
def test_a_saved_or_pickled_index_finds_the_same(kind, tmp_path):
    text = TEXT + "\0\r\n\ud83d\ude00\U0001f600é"
    index = build_index(text, embed=NgramEncoder(24), kind=kind, probes=2)
    index.save(tmp_path / "new/index")
    loaded = ChunkIndex.load(tmp_path / "new/index")
    loaded.save(tmp_path / "new/index")
    for other in (
        loaded,
        ChunkIndex.load(tmp_path / "new/index"),
        pickle.loads(pickle.dumps(loaded)),
    ):
        assert (other.kind, other.chunk_len, other.corpus) == (kind, 16, text)
        np.testing.assert_equal(other.search(QUERIES), index.search(QUERIES))
    arrays = {path.stem: np.load(path, allow_pickle=False) for path in tmp_path.rglob("*.npy")}
    assert set(arrays) == {"corpus", "vectors", kind} - {"exact"}


def test_a_function_must_be_passed_again_and_be_the_same(tmp_path):
    build_index(range(100), 4, by_place).save(tmp_path)
    with pytest.raises(bk.SourceError, match="built with embed=by_place"):
        ChunkIndex.load(tmp_path)
    for other in (NgramEncoder(), lambda chunks: -by_place(chunks)):
        with pytest.raises(bk.SourceError, match="does not give the vectors"):
            ChunkIndex.load(tmp_path, other)
    assert ChunkIndex.load(tmp_path, by_place).search([[41]])[0].tolist() == [[40, 44]]


def test_saving_replaces_an_index_and_nothing_else(tmp_path):
    (tmp_path / "corpus.npy").write_text("mine")
    with pytest.raises(bk.SourceError, match="holds other files"):
        build_index(TEXT).save(tmp_path)
    assert files(tmp_path) == {"corpus.npy": b"mine"}
    build_index(TEXT, kind="ivfpq").save(tmp_path / "index")
    (tmp_path / "index/notes.txt").write_text("mine")
    old = ChunkIndex.load(tmp_path / "index")
    build_index(TEXT[:100]).save(tmp_path / "index")
    assert (old.corpus, ChunkIndex.load(tmp_path / "index").corpus) == (TEXT, TEXT[:100])
    assert (tmp_path / "index/notes.txt").read_text() == "mine"


def test_a_fresh_worker_does_not_search_another_index_that_was_saved_meanwhile(tmp_path):
    text = words(200_000)
    build_index(text[:100_000]).save(tmp_path)
    index = ChunkIndex.load(tmp_path)
    build_index(text[100_000:]).save(tmp_path)

    def search(row):
        return index.search([text[16:32]], 1)[0][0, 0]

    with bk.Loader([0], transform=search, num_workers=1, pool=bk.Processes("spawn")) as loader:
        assert next(iter(loader)).tolist() == [16]


def test_a_save_that_fails_leaves_the_index_that_was_there(tmp_path):
    import resource

    build_index(TEXT[:100]).save(tmp_path)
    before, larger = files(tmp_path), build_index(TEXT)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
        with pytest.raises(OSError):
            larger.save(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert files(tmp_path) == before


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("vectors.npy", lambda data: data[:-4], "vectors.npy is missing or damaged"),
        ("vectors.npy", lambda data: data[:-512] + bytes(512), "vectors.npy .* what was written"),
        ("corpus.npy", lambda data: data[:-8] + bytes(8), "corpus.npy .* what was written"),
        ("ivfpq.npy", lambda data: data[:-1] + bytes([data[-1] ^ 1]), "checksum"),
        ("manifest.json", lambda data: data.replace(b'"ngrams"', b'"os.system"'), "'embed'"),
        (
            "manifest.json",
            lambda data: json.dumps(json.loads(data) | {"version": 2}).encode(),
            "version 2",
        ),
    ],
)
def test_a_damaged_or_newer_index_is_refused(name, spoil, message, tmp_path):
    build_index(TEXT[:400], kind="ivfpq").save(tmp_path)
    (tmp_path / name).write_bytes(spoil((tmp_path / name).read_bytes()))
    with pytest.raises(bk.SourceError, match=message):
        ChunkIndex.load(tmp_path)


@pytest.mark.backend("torch")
def test_workers_search_after_faiss_and_torch_have_started_their_threads():
    done = run_python(
        """
        import batchkit as bk
        from tests.retrieval.texts import build_index, words

        text = words(8000)
        index = build_index(text, kind="ivfpq")
        import faiss, torch

        def search(row):
            return index.search([text[16 * row : 16 * row + 16]] * 64, 1)[0][0, 0]

        torch.ones(400, 400).exp().sum()
        wanted = [0, 16, 32, 48]
        assert [search(row) for row in range(4)] == wanted
        options = {"num_workers": 1, "timeout": 60}
        for pool in (bk.Processes("fork"), bk.Processes("spawn")):
            (batch,) = bk.Loader(range(4), 4, transform=search, pool=pool, **options)
            assert batch.tolist() == wanted
        theirs = torch.utils.data.DataLoader(range(4), None, collate_fn=search, **options)
        assert list(theirs) == wanted
        assert faiss.omp_get_max_threads() == 2
        """,
        env={"OMP_NUM_THREADS": "2"},
    )
    assert done.stderr == ""


def test_an_alphabet_that_lacks_a_rare_character_is_refused(tmp_path):
    build_index(TEXT[:400] + "\u4e00").save(tmp_path)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    manifest["alphabet"].pop()
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(bk.SourceError, match="outside the alphabet"):
        ChunkIndex.load(tmp_path)
