import collections
import functools
import pickle
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import batchkit as bk
from batchkit.sources import Cached, JsonLines, Mix, Tokens
from batchkit.sources._tokens import _files
from tests.sources.token_files import (
    bare,
    datatrove,
    fairseq,
    litgpt,
    llmc,
    megatron,
    npy,
    rows_of,
    with_offsets,
)
from tests.support import Rows, Stream, plain

IDS = np.arange(65_000, 65_100)
LENGTHS, SHIFTS = st.integers(1, 9), st.booleans()


def assert_rows(source, expected, **options):
    """Singly, and in shuffled batches."""
    assert list(map(plain, source)) == expected
    with bk.Loader(source, 5, shuffle=True, backend="numpy", **options) as loader:
        for batch in loader if expected else ():
            assert {values.dtype.name for values in batch.values()} == {"int64"}
            assert plain(batch) == {n: [expected[row][n] for row in batch.indices] for n in batch}


@pytest.mark.parametrize(
    ("write", "dtype"),
    [
        *((bare, dtype) for dtype in ("u2", "i4", "u4", "i8")),
        *((npy, dtype) for dtype in ("u1", "i1", "i2", "u2", "u8")),
        *((llmc, "u2"), (llmc, "u4"), (megatron, "u2"), (megatron, "i4")),
        *((litgpt, "u2"), (litgpt, "i4"), (fairseq, "u2"), (fairseq, "u4")),
        (functools.partial(megatron, modes=[0, 0, 0]), "u2"),
        *(
            (functools.partial(datatrove, beside=beside), dtype)
            for beside in (["index"], ["metadata"], ["index", "metadata"])
            for dtype in ("u2", "u4")
        ),
    ],
)
def test_each_format_gives_its_tokens(write, dtype, tmp_path):
    ids = IDS.astype(dtype)
    path = write(tmp_path / "corpus", ids)
    expected = rows_of(ids.tolist(), 7, shift=True)
    assert_rows(Tokens(path, 7, dtype=dtype, shift=True), expected)
    if write is not bare:
        assert_rows(Tokens(tmp_path, 7, shift=True), expected)


def written(folder, sizes):
    """Files of these sizes in all the formats, and all their tokens."""
    ids = np.arange(sum(sizes), dtype="u2") * 7
    parts = np.split(ids, np.cumsum(sizes)[:-1])
    writers = [bare, npy, llmc, megatron, litgpt, fairseq, datatrove]
    return [
        writers[(n + len(ids)) % 7](Path(folder, f"{n}"), part) for n, part in enumerate(parts)
    ], ids.tolist()


SIZES = st.lists(st.integers(0, 4) | st.integers(0, 60), min_size=1, max_size=6)


@settings(max_examples=40)
@given(SIZES, LENGTHS, SHIFTS)
def test_rows_run_on_across_files_and_know_where_they_start(sizes, length, shift):
    with tempfile.TemporaryDirectory() as folder:
        paths, ids = written(folder, sizes)
        source = Tokens(paths, length, dtype="u2", shift=shift)
        assert_rows(source, rows_of(ids, length, shift))
        places = [(str(path), at) for path, size in zip(paths, sizes) for at in range(size)]
        found = zip(*source.locate(range(len(source))))
        assert list(found) == places[: len(source) * length : length]


@pytest.mark.main_env("fsspec")
@settings(max_examples=40)
@given(SIZES, LENGTHS, SHIFTS, st.integers(0, 63))
def test_a_remote_row_needs_only_the_piece_that_it_starts_in(
    tmp_path_factory, sizes, length, shift, local
):
    import fsspec

    memory, folder = fsspec.filesystem("memory"), tmp_path_factory.mktemp("remote")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_files, "SPAN", 32)
        paths, ids = written(folder, sizes)
        memory.pipe({str(path): path.read_bytes() for path in Path(folder).iterdir()})
        urls = [path if local >> n & 1 else f"memory://{path}" for n, path in enumerate(paths)]
        options = {"dtype": "u2", "shift": shift, "cache_dir": Path(folder, "cache")}
        source, near = Tokens(urls, length, **options), Tokens(paths, length, **options)
        assert source.fingerprint() == near.fingerprint()
        assert source.pieces().tolist() == near.pieces().tolist()

        pieces, asked = source.__reader__.stored, set()
        patch.setattr(pieces, "view", lambda n, view=pieces.view: asked.add(n) or view(n))
        piece_of_row = np.repeat(np.arange(len(pieces)), source.pieces())
        assert len(piece_of_row) == len(source)
        for row, piece in enumerate(piece_of_row):
            asked.clear()
            source[row]
            assert asked <= {piece}
        assert_rows(source, rows_of(ids, length, shift))
        memory.rm(str(folder), recursive=True)


DOCUMENTS = st.lists(
    st.lists(st.integers(0, 9) | st.integers(-5, 2**40), max_size=14), min_size=1, max_size=8
)


@pytest.mark.parametrize("kind", ["list", "bare", "cached", "subset"])
@settings(max_examples=30)
@given(DOCUMENTS, LENGTHS, SHIFTS, st.sampled_from([None, 0, 50_256]))
def test_documents_are_joined_with_eos_and_can_be_found_again(kind, documents, length, shift, eos):
    with tempfile.TemporaryDirectory() as folder:
        rows = documents if kind == "bare" else [{"input_ids": ids, "n": 1} for ids in documents]
        rows = Cached(rows, path=folder) if kind in ("cached", "subset") else rows
        rows = bk.sources.Subset(rows, range(len(rows))) if kind == "subset" else rows
        source = Tokens(rows, length, eos=eos, shift=shift)
        ended = [ids + [eos] * (eos is not None) for ids in documents]
        assert_rows(source, rows_of([token for ids in ended for token in ids], length, shift))
        owners = [number for number, ids in enumerate(ended) for _ in ids]
        for row, found in enumerate(source.locate(range(len(source)))):
            assert found.tolist() == sorted(set(owners[row * length :][: length + shift]))


@pytest.mark.main_env("pyarrow")
def test_a_parquet_column_is_read_and_a_null_is_named(tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    documents = [list(range(n, 2 * n)) for n in range(20)]
    for name, rows in {"good": documents, "null": [*documents, None]}.items():
        table = pa.table({"ids": pa.array(rows, pa.list_(pa.int32()))})
        pq.write_table(table, tmp_path / f"{name}.parquet", row_group_size=6)
    source = Tokens(bk.sources.Arrow(tmp_path / "good.parquet"), 8, field="ids", eos=99)
    joined = [token for ids in documents for token in [*ids, 99]]
    assert_rows(source, [{"ids": row["input_ids"]} for row in rows_of(joined, 8)])
    with pytest.raises(bk.SourceError, match="row 20 of the source is the NoneType"):
        Tokens(bk.sources.Arrow(tmp_path / "null.parquet"), 8, field="ids")


@pytest.mark.main_env
def test_a_hugging_face_dataset_and_a_tokenizers_own_mapping_are_documents(tmp_path):
    import datasets

    table = datasets.Dataset.from_dict({"input_ids": [part.tolist() for part in np.split(IDS, 4)]})
    cached = Cached(table, collections.UserDict, path=tmp_path)
    assert cached.__reader__.sequences("input_ids") is not None
    for documents in (table, cached):
        assert_rows(Tokens(documents, 9), rows_of(IDS.tolist(), 9))


def test_over_files_of_documents_a_piece_has_the_rows_that_start_in_it(tmp_path):
    for name, sizes in {"a": [4, 5], "b": [1], "c": [12]}.items():
        lines = [f'{{"input_ids": {[size] * size}}}\n' for size in sizes]
        (tmp_path / f"{name}.jsonl").write_text("".join(lines))
    assert Tokens(JsonLines(tmp_path), 4).pieces().tolist() == [3, 0, 2]
    assert Tokens([[1, 2]], 1).pieces() is None


@pytest.mark.parametrize("array", [IDS, IDS.astype(">u4"), IDS[::2], IDS.reshape(10, 10)])
def test_an_array_is_its_tokens(array):
    assert_rows(Tokens(array, 6), rows_of(array.ravel().tolist(), 6))


def test_a_list_or_a_tensor_is_its_tokens(backend):
    (tensor,) = bk.Loader(IDS.astype("i4"), len(IDS), backend=backend)
    for tokens in (IDS.tolist(), tensor):
        assert_rows(Tokens(tokens, 6), rows_of(IDS.tolist(), 6))


def test_a_folder_of_cached_rows_is_not_read_as_bare_tokens(tmp_path):
    Cached([{"input_ids": IDS}], path=tmp_path)
    with pytest.raises(bk.SourceError, match=r"pass bk\.sources\.Cached\(None, path="):
        Tokens(tmp_path, 6, dtype="u2")
    assert_rows(Tokens(Cached(None, path=tmp_path), 6), rows_of(IDS.tolist(), 6))
    (tmp_path / "manifest.json").write_text('{"written by": "another program"}')
    path = bare(tmp_path / "samples", IDS)
    assert_rows(Tokens(path, 6, dtype="i8"), rows_of(IDS.tolist(), 6))


@pytest.mark.parametrize("pool", [None, bk.Processes("spawn")])
def test_workers_give_the_same_rows(pool, tmp_path):
    documents = [{"input_ids": part} for part in np.split(IDS, 10)]
    parts = [
        Tokens(npy(tmp_path / "a", IDS), 5),
        Tokens(Cached(documents, path=tmp_path / "b"), 5),
        Tokens(documents, 5),
    ]
    assert_rows(bk.sources.Concat(parts), rows_of(IDS.tolist(), 5) * 3, num_workers=1, pool=pool)


def test_tokens_travel_by_their_paths(tmp_path):
    ids = np.arange(200_000)
    cached = Cached([{"input_ids": ids}], path=tmp_path / "b")
    for source in (Tokens(npy(tmp_path / "a", ids), 5), Tokens(cached, 5)):
        source[3]
        assert len(pickle.dumps(source)) < 10_000


def test_rules_apply_to_the_fields():
    fields = {"input_ids": bk.Stack("int32"), "targets": bk.Drop()}
    (batch,) = bk.Loader(Tokens(IDS, 40, shift=True), 2, fields=fields, backend="numpy")
    assert (list(batch), batch["input_ids"].dtype) == (["input_ids"], "int32")
    (batch,) = bk.Loader(Tokens(IDS, 40, shift=True), 2, fields={"input_ids": bk.Drop()})
    assert plain(batch) == {"targets": [IDS[1:41].tolist(), IDS[41:81].tolist()]}


def test_a_state_fits_only_the_same_tokens_cut_in_the_same_way(tmp_path):
    ids = IDS.astype("u2")
    state = bk.Loader(Tokens(npy(tmp_path / "a", ids), 7)).state_dict()
    bk.Loader(Tokens(llmc(tmp_path / "b", ids), 7)).load_state_dict(state)
    for other in (
        Tokens(npy(tmp_path / "c", ids + 1), 7),
        Tokens(tmp_path / "a.npy", 7, shift=True),
    ):
        with pytest.raises(bk.StateError, match="source="):
            bk.Loader(other).load_state_dict(state)


def test_the_epoch_reaches_the_documents():
    class Epochs(Rows):
        def set_epoch(self, epoch):
            self.epoch = epoch

    documents = Epochs(2, lambda row: [documents.epoch] * 2)
    documents.epoch = 0
    loader = bk.Loader(Tokens(documents, 4))
    assert [plain(next(iter(loader)))["input_ids"] for _ in "ab"] == [[[0] * 4], [[1] * 4]]


@pytest.mark.parametrize("write", [npy, llmc, megatron, litgpt, fairseq, datatrove])
@pytest.mark.parametrize("change", [lambda data: data[:-2], lambda data: data + b"\0\0"])
def test_a_file_that_was_cut_or_added_to_is_refused(write, change, tmp_path):
    path = write(tmp_path / "a", IDS.astype("u2"))
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(bk.SourceError, match=f"{path.name} should have .* for its 100 tokens"):
        Tokens(path, 4, dtype="u2")


def saved(data, suffix=".bin"):
    def write(path):
        path.with_suffix(suffix).write_bytes(data)
        return path.with_suffix(suffix)

    return write


@pytest.mark.parametrize(
    ("write", "dtype", "message"),
    [
        (saved(bytes(8)), None, "dtype='uint16'"),
        (saved(bytes(7)), "u2", "no whole number of uint16"),
        (saved(bytes(8), ".bin.gz"), "u2", "Unpack it"),
        (saved(b"[1, 2]\n\n", ".jsonl"), "u2", "Cached"),
        (saved(b"version https://git-lfs.github.com/spec/v1"), "u2", "git lfs pull"),
        (saved(b"\x93NUMPY\x01\0\x04\0{{{\n"), "u2", "header of .* cannot be read"),
        (saved(np.array([20240520, 2, 0], "<i4").tobytes()), "u2", "version 2"),
        (saved(np.array([20240326, 3, *[0] * 254], "<i4").tobytes()), "u2", "llm.c's model"),
        (saved(b"LITPKDS\x02" + bytes(16)), "u2", "litgpt's, with version 2"),
        (saved(b"<!DOCTYPE html>\n"), "u2", "web page"),
        (saved(bytes(8), ".ds.index"), "u2", r"the \.ds file"),
        (lambda path: megatron(path, IDS.astype("u2"), modes=[0, 1, 0]), "u2", "multimodal"),
        (lambda path: saved(b"TNTIDX\0\0", ".idx")(path) and bare(path, IDS), "i8", "adds 1"),
        (lambda path: saved(b"HUFFIDX\0\0", ".idx")(path) and bare(path, IDS), "i8", "Huffman"),
        (lambda path: npy(path, IDS), "u2", "holds int64 tokens, but dtype is uint16"),
        (lambda path: npy(path, IDS / 2), None, "float64, where token ids"),
        (lambda path: npy(path, np.array([[1], 2], object)), None, "object, where token ids"),
        (lambda path: npy(path, IDS.reshape(5, 20).T), None, "Fortran order"),
        (lambda path: npy(path, IDS.astype(">i4")), None, "byte order"),
        (lambda path: npy(path, np.full(4, 2**63, "u8")), None, "int64 cannot hold"),
        (lambda path: megatron(path, IDS.astype("i4")).with_suffix(".idx"), "u2", r"the \.bin"),
    ],
)
def test_a_file_that_is_not_what_it_is_taken_for_is_named(write, dtype, message, tmp_path):
    with pytest.raises(bk.SourceError, match=message) as caught:
        list(Tokens(write(tmp_path / "corpus"), 2, dtype=dtype))
    assert "corpus" in str(caught.value)


@pytest.fixture(params=["disk", pytest.param("url", marks=pytest.mark.main_env("fsspec"))])
def opened(request, tmp_path, tmp_path_factory):
    """Makes the Tokens of a name in ``tmp_path``, from there or from a remote copy."""
    if request.param == "disk":
        yield lambda name, **options: Tokens(tmp_path / name, 4, **options)
        return
    import fsspec

    def remote(name, **options):
        memory.pipe({str(p): p.read_bytes() for p in tmp_path.rglob("*") if p.is_file()})
        return Tokens(f"memory://{tmp_path / name}", 4, cache_dir=cache, **options)

    memory, cache = fsspec.filesystem("memory"), tmp_path_factory.mktemp("cache")
    yield remote
    memory.rm(str(tmp_path), recursive=True)


DIGEST = "0123456789abcdef" * 2


@pytest.mark.parametrize(
    "name",
    [
        f"c/cache/GPTDataset_indices/{DIGEST}-GPTDataset-train-shuffle_index.npy",
        f"{DIGEST}-BlendedDataset-valid-dataset_sample_index.npy",
        f"index-cache/{DIGEST}_doc_idx.npy",
        f"index-cache/{DIGEST}_index.npy",
        f"index-cache/{DIGEST}_sample_index.npy",
        "c_train_indexmap_8ns_8sl_1234s_doc_idx.npy",
        "c_test_indexmap_3mns_512msl_0.10ssp_1234s.npy",
    ],
)
def test_the_orders_that_megatron_caches_are_not_tokens(name, opened, tmp_path):
    megatron(tmp_path / "c", IDS.astype("u2"))
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    np.save(tmp_path / name, np.arange(64))
    assert_rows(opened(""), rows_of(IDS.tolist(), 4))
    with pytest.raises(bk.SourceError, match="Megatron has cached"):
        opened(name)


def test_what_datatrove_writes_beside_its_tokens_is_left_out(opened, tmp_path):
    datatrove(tmp_path / "000_a", IDS.astype("u2"))
    for name in ("000_a.ds.loss", "a.ds.metadata"):
        (tmp_path / name).write_bytes(bytes(100))
    assert_rows(opened(""), rows_of(IDS.tolist(), 4))


@pytest.mark.parametrize(
    "names", [("train", "val"), ("fineweb_train_000001", "fineweb_val_000000")]
)
def test_the_splits_of_a_folder_are_not_joined(names, opened, tmp_path):
    for name, ids in zip(names, (IDS, IDS + 1)):
        bare(tmp_path / name, ids)
    with pytest.raises(bk.SourceError, match=f"(?s){names[0]}.bin.*{names[1]}.bin"):
        opened("", dtype="i8")
    assert_rows(opened("*train*.bin", dtype="i8"), rows_of(IDS.tolist(), 4))


MDS = with_offsets(IDS, b'{"column_encodings": ["bytes"]}')


@pytest.mark.parametrize("dtype", [None, "u2"])
@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"renamed.bin": with_offsets(IDS)}, "litdata"),
        ({"renamed.bin": with_offsets(IDS[:0]) + b"rows of Arrow:  LDARW01\0"}, "litdata"),
        ({"chunk-0-0.zstd.bin": bytes(8)}, "litdata"),
        ({"chunk-0-0.bin": bytes(8), "index.json": b'{"chunks": [{"chunk_bytes": 8'}, "litdata"),
        ({"shard.00000.mds": MDS, "index.json": b"{}"}, "MDS shard"),
        ({"shard.00000.mds.zstd": bytes(8), "index.json": b"{}"}, "MDS shard"),
        ({"renamed.bin": MDS}, "MDS shard"),
    ],
)
def test_shards_with_offsets_are_refused_by_name(files, message, dtype, opened, tmp_path):
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    for name in ("", next(iter(files))):
        with pytest.raises(bk.SourceError, match=message):
            opened(name, dtype=dtype)


@pytest.mark.parametrize(
    "ids",
    [
        np.array([1, 12, 13, 14, 15, 16, 17, 18], "u4"),
        np.array([2, *range(16, 99)], "u4"),
        np.full(8, -1, "i4"),
        np.frombuffer(b"<!doctype html>\n", "u1"),
    ],
)
def test_tokens_that_only_start_like_another_format_are_read(ids, opened, tmp_path):
    bare(tmp_path / "chunk-0-0", ids)
    assert_rows(opened("", dtype=ids.dtype), rows_of(ids.tolist(), 4))


def test_with_a_dtype_no_index_has_to_be_within_reach(tmp_path):
    (tmp_path / "a.idx").symlink_to(tmp_path / "elsewhere")
    path = bare(tmp_path / "a", IDS)
    assert_rows(Tokens(path, 9, dtype="i8"), rows_of(IDS.tolist(), 9))
    with pytest.raises(bk.SourceError, match=r"a\.idx cannot be read"):
        Tokens(path, 9)


def test_a_file_that_changes_is_noticed(tmp_path):
    source = Tokens(bare(tmp_path / "a", IDS), 4, dtype="i8")
    source[0]
    bare(tmp_path / "a", IDS[:10])
    with pytest.raises(bk.SourceError, match=r"a\.bin has changed"):
        list(bk.Loader(source, 5, max_errors=100))


def test_a_document_whose_length_changes_is_noticed():
    documents = [[1, 2, 3], [4, 5, 6]]
    source = Tokens(documents, 2)
    documents[1].append(7)
    with pytest.raises(bk.SourceError, match="row 1 of the source has 4 tokens, but had 3"):
        list(bk.Loader(source, 3))


@pytest.mark.parametrize(
    ("tokens", "options", "error", "message"),
    [
        ([{"text": "a"}], {}, bk.SourceError, r"(?s)no field 'input_ids', only \['text'\].*field="),
        ([{"text": "a"}], {"field": "text"}, bk.SourceError, "Tokenise the text first"),
        ([{"input_ids": {"a": [1]}}], {}, bk.SourceError, "only the field that holds them"),
        (Stream([[1]]), {}, bk.SourceError, "Cached"),
        (Mix([[[1]]], [1], length=3), {}, bk.SourceError, "fixed rows"),
        (Rows(3, lambda row: [1 // (2 - row)]), {}, bk.SampleError, "reading row 2"),
        ([[1]], {"dtype": "u2"}, ValueError, "dtype is for files"),
        ("a.bin", {"eos": 0}, ValueError, "Leave eos out"),
        ("a.bin", {"dtype": "f4"}, ValueError, "integer type"),
        (IDS, {"field": "targets", "shift": True}, ValueError, "adds a field 'targets'"),
    ],
)
def test_misuse_is_explained(tokens, options, error, message):
    with pytest.raises(error, match=message):
        Tokens(tokens, 2, **options)


def test_documents_that_draw_are_the_same_for_the_same_seed():
    source = Tokens(Rows(6, lambda row: bk.rng().integers(99, size=3)), 4)
    first, second = (plain(list(bk.Loader(source, 2, seed=1))) for _ in range(2))
    assert first == second


def test_a_list_is_read_as_it_is_now_and_must_keep_its_lengths():
    documents = [{"input_ids": np.arange(4) + 4 * number} for number in range(600)]
    loader = bk.Loader(Tokens(documents, 1200), 2, backend="numpy")
    documents[1]["input_ids"] = np.array([9, 0, 8, 0, 7, 0, 6, 0], ">u2")[::2]
    [batch] = loader
    assert batch["input_ids"].ravel().tolist() == [0, 1, 2, 3, 9, 8, 7, 6, *range(8, 2400)]
    documents[2] = np.arange(5)
    with pytest.raises(bk.SourceError, match="row 2 of the source has 5 tokens, but had 4"):
        list(loader)
