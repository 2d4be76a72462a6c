"""The folders here are written from the documented format, so these tests need no faiss."""

import json
import pickle
import zlib

import numpy as np
import pytest

import batchkit as bk
from batchkit.retrieval import RetroDataset
from tests.retrieval.texts import words
from tests.support import everything, plain, run_python

TEXT = words(200_000)
ALPHABET = "".join(sorted(set(TEXT)))
IDS = np.array([ALPHABET.index(character) for character in TEXT], np.uint8)
OFFSETS = np.arange(10) * 15
FOUND = np.arange(60).reshape(10, 3, 2) * 4 + 400
FOUND[2, 1, 1] = FOUND[7, 0] = -1


def write(path, offsets=OFFSETS, found=FOUND, **changes):
    path.mkdir(exist_ok=True)
    arrays = {"corpus.npy": IDS, "offsets.npy": offsets, "neighbor_offsets.npy": found}
    for name, array in arrays.items():
        np.save(path / name, array)
    manifest = {
        "format": "batchkit.retrieval.dataset",
        "version": 1,
        "complete": True,
        "checks": {name: zlib.crc32(array.tobytes()) for name, array in arrays.items()},
        "samples": 10,
        "done": 10,
        "chunk_len": 4,
        "chunks_per_sample": 3,
        "skip_range": 8,
        "neighbors": 2,
        "seed": 0,
        "corpus_length": len(TEXT),
        "held_out_length": 0,
        "index": "a",
        "held_out": "",
        "fingerprint": "b",
        "alphabet": list(map(ord, ALPHABET)),
    }
    (path / "manifest.json").write_text(json.dumps(manifest | changes))
    return path


@pytest.fixture
def dataset(tmp_path):
    return RetroDataset(write(tmp_path))


def wanted(rows):
    def neighbor(at):
        return IDS[at : at + 8].tolist() if at >= 0 else [0] * 8

    return {
        "src": [IDS[at : at + 12].tolist() for at in OFFSETS[rows]],
        "tgt": [IDS[at + 1 : at + 13].tolist() for at in OFFSETS[rows]],
        "neighbors": [[list(map(neighbor, chunk)) for chunk in row] for row in FOUND[rows]],
        "neighbor_mask": (FOUND[rows] >= 0).tolist(),
    }


def test_every_backend_gets_the_rows_and_can_decode_them(dataset, backend):
    batches = list(bk.Loader(dataset, 4, shuffle=True, pad_last=True, backend=backend))
    assert [batch.size for batch in batches] == [4, 4, 4]
    for batch in batches:
        assert plain(batch) == wanted(batch.indices)
        assert dataset.decode(batch["src"]) == [
            TEXT[at : at + 12] for at in dataset.offsets[batch.indices]
        ]
        assert dataset.decode(batch["neighbors"], batch["neighbor_mask"]) == [
            [[TEXT[at : at + 8] if at >= 0 else "" for at in chunk] for chunk in row]
            for row in dataset.neighbor_offsets[batch.indices]
        ]


def test_whole_batches_are_gathered_and_equal_those_made_row_by_row(dataset):
    gathered, by_row = (
        bk.Loader(dataset, 4, shuffle=True, transform=transform) for transform in (None, dict)
    )
    assert list(map(everything, gathered)) == list(map(everything, by_row))
    assert gathered._runner.pipeline._reads_columns
    assert [value.dtype for value in dataset[0].values()] == [np.int64] * 3 + [bool]


def test_fresh_workers_give_the_same_batches(dataset):
    inline = bk.Loader(dataset, 4, shuffle=True)
    with bk.Loader(dataset, 4, shuffle=True, num_workers=2, pool=bk.Processes("spawn")) as loader:
        assert list(map(everything, loader)) == list(map(everything, inline))


def test_a_dataset_travels_by_its_path_and_notices_another_in_its_place(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path))
    data = pickle.dumps(RetroDataset("."))
    monkeypatch.chdir("/")
    assert len(data) < 2000
    assert plain(pickle.loads(data)[7]) == {name: rows[0] for name, rows in wanted([7]).items()}
    write(tmp_path, fingerprint="c")
    with pytest.raises(bk.SourceError, match="another dataset"):
        pickle.loads(data)


def test_field_rules_apply(dataset):
    (batch,) = bk.Loader(dataset, 10, fields={"neighbors": bk.Drop(), "tgt": bk.Drop()})
    assert plain(batch) == {name: wanted(range(10))[name] for name in ("src", "neighbor_mask")}
    (batch,) = bk.Loader(dataset, 10, fields={"src": bk.Stack(dtype=np.int32)})
    assert (batch["src"].dtype, plain(batch)) == (np.int32, wanted(range(10)))


def test_rows_are_the_users_to_change_and_the_offsets_are_not(dataset):
    row = dataset[0]
    row["src"][:] = row["neighbors"][:] = 0
    assert row["tgt"].tolist() == dataset[0]["tgt"].tolist() == IDS[1:13].tolist()
    assert not dataset.offsets.flags.writeable and not dataset.neighbor_offsets.flags.writeable
    with pytest.raises(IndexError):
        dataset[10]


def test_a_state_resumes_on_a_copy_and_not_on_other_rows(dataset, tmp_path):
    loader = bk.Loader(dataset, 4, shuffle=True)
    batches = iter(loader)
    next(batches)
    state = loader.state_dict()
    resumed = bk.Loader(RetroDataset(write(tmp_path / "copy")), 4, shuffle=True)
    resumed.load_state_dict(state)
    assert list(map(everything, resumed)) == list(map(everything, batches))
    for other in (
        RetroDataset(write(tmp_path / "other", fingerprint="c")),
        RetroDataset(tmp_path, bk.text.Vocab.build(TEXT, tokenizer=list)),
    ):
        with pytest.raises(bk.StateError):
            bk.Loader(other, 4, shuffle=True).load_state_dict(state)


def test_a_vocab_numbers_the_characters_and_decodes_its_own_ids(tmp_path):
    vocab = bk.text.Vocab(["<pad>", "<unk>", "Z", *ALPHABET.replace("a", "")], unk="<unk>")
    dataset = RetroDataset(write(tmp_path), vocab)
    (batch,) = bk.Loader(dataset, 10)
    assert batch["src"].tolist() == [vocab.encode(TEXT[at : at + 12]).tolist() for at in OFFSETS]
    assert not batch["neighbors"][7, 0].any()
    assert dataset.decode([1, 2, 99, -1]) == "<unk>Z\ufffd\ufffd"


def test_what_cannot_be_decoded_is_refused(dataset, tmp_path):
    with pytest.raises(TypeError, match="integers"):
        dataset.decode(np.zeros(3))
    with pytest.raises(ValueError, match=r"shape \(3, 2\)"):
        dataset.decode(dataset[0]["neighbors"], [True])
    of_ids = write(tmp_path / "ids", alphabet=None)
    with pytest.raises(TypeError, match="their tokenizer"):
        RetroDataset(of_ids).decode([1])
    with pytest.raises(ValueError, match="takes no vocab"):
        RetroDataset(of_ids, {"a": 0})


def test_opening_and_loading_on_forked_workers_import_no_optional_library(tmp_path):
    program = f"""
        import sys, batchkit as bk
        dataset = bk.retrieval.RetroDataset({str(write(tmp_path))!r})
        for batch in bk.Loader(dataset, 4, num_workers=2, pool=bk.Processes("fork")):
            print(batch["neighbors"].tolist())
        assert not {{"faiss", "tqdm", "torch", "transformers"}} & set(sys.modules)
    """
    batches = map(json.loads, run_python(program).stdout.splitlines())
    assert [row for batch in batches for row in batch] == wanted(range(10))["neighbors"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"complete": False}, "only partly written"),
        ({"version": 2}, "version 2"),
        ({"format": "batchkit.retrieval.index"}, "does not hold a RETRO dataset"),
        ({"chunk_len": "4"}, "no valid 'chunk_len'"),
        ({"alphabet": ["a"]}, "no valid 'alphabet'"),
        ({"alphabet": [97, 97]}, "no valid 'alphabet'"),
        ({"alphabet": ""}, "no valid 'alphabet'"),
        ({"chunk_len": 2**62}, "'chunk_len' is too long"),
        ({"samples": 11}, "offsets.npy is missing or damaged"),
        ({"held_out_length": 50}, "held_out.npy is missing or damaged"),
        ({"offsets": OFFSETS.astype(object)}, "offsets.npy is missing or damaged"),
    ],
)
def test_a_folder_that_is_not_a_whole_dataset_does_not_open(changes, message, tmp_path):
    with pytest.raises(bk.SourceError, match=message):
        RetroDataset(write(tmp_path, **changes))


@pytest.mark.parametrize("name", ["manifest.json", "corpus.npy", "neighbor_offsets.npy"])
def test_a_file_that_is_cut_short_or_missing_is_named(name, tmp_path):
    file = write(tmp_path) / name
    for data in (file.read_bytes()[:-1], b"", None):
        file.unlink() if data is None else file.write_bytes(data)
        with pytest.raises(bk.SourceError, match=name):
            RetroDataset(tmp_path)


@pytest.mark.parametrize("name", ["corpus.npy", "offsets.npy", "neighbor_offsets.npy"])
def test_a_file_of_the_right_size_whose_end_was_never_copied_is_named(name, tmp_path):
    file = write(tmp_path) / name
    file.write_bytes(file.read_bytes()[:-16] + bytes(16))
    with pytest.raises(bk.SourceError, match=f"/{name} .* does not hold what was written"):
        RetroDataset(tmp_path)


def test_a_large_file_is_checked_in_the_documented_blocks(tmp_path):
    data = np.tile(IDS, 6).tobytes()
    blocks = b"".join(data[n * (len(data) - 16384) // 63 :][:16384] for n in range(64))
    checks = json.loads((write(tmp_path) / "manifest.json").read_text())["checks"]
    write(tmp_path, corpus_length=len(data), checks=checks | {"corpus.npy": zlib.crc32(blocks)})
    np.save(tmp_path / "corpus.npy", np.tile(IDS, 6))
    assert RetroDataset(tmp_path)[0]["src"].tolist() == IDS[:12].tolist()


def test_a_vocabulary_of_words_is_refused(tmp_path):
    with pytest.raises(ValueError, match="tokenizer=list"):
        RetroDataset(write(tmp_path), bk.text.Vocab.build([TEXT[:2000]]))


@pytest.mark.parametrize("offset", [-20, len(TEXT) - 12])
def test_an_offset_outside_the_corpus_is_an_error_in_its_row(offset, tmp_path):
    dataset = RetroDataset(write(tmp_path, offsets=np.where(OFFSETS == 45, offset, OFFSETS)))
    with pytest.raises(bk.SourceError, match="in row 3"):
        list(bk.Loader(dataset, 5))


def test_an_id_outside_the_alphabet_is_an_error_in_its_row(tmp_path):
    dataset = RetroDataset(write(tmp_path, alphabet=[32, 97]))
    with pytest.raises(bk.SourceError, match="outside the alphabet, in row 0"):
        dataset[0]
