"""What an earlier version saved opens in this one, with the same values. See samples.py."""

import json
import re
import shutil

import msgpack
import numpy as np
import pytest

import batchkit as bk
from batchkit.retrieval import ChunkIndex, NgramEncoder, RetroDataset
from batchkit.text import Vocab
from tests.compatibility import samples
from tests.compatibility.samples import HELD_OUT, IDS, STORED, TEXT
from tests.support import ROOT, everything

NEEDS = {name: pytest.mark.main_env(name) for name in ("ml_dtypes", "numpy-2")}
NEEDS["hugging-face"] = pytest.mark.main_env
NEEDS["arrow-columns"] = NEEDS["table"] = pytest.mark.main_env("pyarrow")


def spelt_out(value):
    """All that tells one value from another, in a form that == can compare."""
    if isinstance(value, (np.ndarray, np.generic)):
        return type(value), value.dtype, value.shape, repr(value.tolist())
    if isinstance(value, dict):
        return type(value), [(key, spelt_out(part)) for key, part in value.items()]
    if isinstance(value, (list, tuple)):
        return type(value), list(map(spelt_out, value))
    return type(value), repr(value)


def stored_values(name):
    return bk.serde.loads((STORED / f"serde/{name}.msgpack").read_bytes())


@pytest.mark.parametrize("name", [pytest.param(n, marks=NEEDS.get(n, ())) for n in samples.VALUES])
def test_stored_bytes_give_their_values(name):
    assert spelt_out(stored_values(name)) == spelt_out(samples.VALUES[name]())


def test_stored_batches_know_their_rows():
    batches = stored_values("batches")
    origin = [3, 4, 4], [True, True, False], 4, 1
    fields = {"x": [1.5, 2, 2], "name": ["row 3", "row 4", "row 4"]}
    assert everything(batches["dict"]) == (fields, *origin)
    assert everything(batches["tuple"]) == ([[3, 4, 4], [[3, -3], [4, -4], [4, -4]]], *origin)
    assert not hasattr(batches["without rows"], "indices")


def test_every_documented_kind_of_value_has_a_stored_sample():
    page = (ROOT / "docs/contributing/formats.md").read_text()
    table = page.partition("| kind |")[2].partition("\n\n")[0]
    documented = re.findall(r"`(.+?)`", " ".join(re.findall(r"^\|(.+?)\|", table, re.MULTILINE)))
    tags = set()
    for path in STORED.glob("serde/*"):
        msgpack.unpackb(path.read_bytes(), ext_hook=lambda code, data: tags.add((code, data[1:])))
    assert {kind.decode() for code, kind in tags if code == 66} == set(documented)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        pytest.param(kind, name, marks=NEEDS.get(kind, ()), id=name)
        for kind in samples.LOADERS
        for name in samples.state_files(kind)
    ],
)
def test_a_stored_state_resumes_with_the_batches_that_followed_it(kind, name):
    stored = json.loads((STORED / name).read_text())
    assert {epoch for *_, epoch, _ in stored["then"]} == {1, 2}
    loader = samples.loader(kind)
    loader.load_state_dict(stored["state"])
    assert samples.two_passes(loader) == stored["then"]


def test_stored_vocabularies_give_the_same_ids():
    words = Vocab.load(STORED / "vocab-words.json")
    assert words.specials == ("<pad>", "<unk>", "<s>", "</s>", "<mask>")
    assert words.tokens == (*words.specials, "the", "cat", ".", "saw", "éclair", "\ud800")
    assert (words.pad_id, words.unk_id, words.bos_id, words.eos_id) == (0, 1, 2, 3)
    assert words.encode(["The", "ÉCLAIR", "dog", "<mask>"]).tolist() == [5, 9, 1, 4]

    characters = Vocab.load(STORED / "vocab-characters.json")
    assert characters.tokens == ("<unk>", "a", "b", " ", "c")
    assert (characters.pad_id, characters.unk_id, characters.lowercase) == (None, 0, False)
    assert characters.encode(list("cAb")).tolist() == [4, 0, 2]


def test_a_stored_vocabulary_knows_its_tokenizer():
    words = Vocab.load(STORED / "../version-2/vocab-words.json")
    assert words == Vocab.load(STORED / "vocab-words.json")
    bk.text.Encode(words, tokenizer=lambda text: [token.text for token in bk.text.tokenize(text)])
    for vocab in words, Vocab.load(STORED / "vocab-characters.json"):
        with pytest.raises(ValueError, match="not the vocabulary's"):
            bk.text.Encode(vocab, tokenizer=str.split)


def chunks_of(corpus):
    """Those that an index holds: all that have a whole chunk after them."""
    return [corpus[at : at + 6] for at in range(0, len(corpus) - 11, 6)]


def distances(queries, corpus):
    asked, held = NgramEncoder(16)(queries), NgramEncoder(16)(chunks_of(corpus))
    return ((asked[:, None] - held) ** 2).sum(-1)


@pytest.mark.main_env("faiss")
@pytest.mark.parametrize(
    ("kind", "corpus"), [("exact", TEXT), ("ivfpq", IDS)], ids=["exact", "ivfpq"]
)
def test_a_stored_index_finds_the_nearest_chunks(kind, corpus):
    index = ChunkIndex.load(STORED / f"index-{kind}")
    assert (index.kind, index.chunk_len, len(index)) == (kind, 6, len(chunks_of(corpus)))
    assert list(index.corpus) == list(corpus)
    queries = [*chunks_of(corpus), *chunks_of(corpus[1:])]
    offsets, found = index.search(queries, neighbors=2)
    right = distances(queries, corpus)
    np.testing.assert_allclose(found, np.sort(right)[:, :2], atol=1e-5)
    np.testing.assert_allclose(found, np.take_along_axis(right, offsets // 6, 1), atol=1e-5)


@pytest.mark.parametrize(
    ("name", "corpus", "own", "starts", "count"),
    [
        ("text", TEXT, TEXT, [7, 20, 32], 2),
        ("ids", IDS, IDS, [0, 17, 29], 3),
        ("held-out", TEXT, HELD_OUT, [7, 20, 32], 2),
    ],
    ids=["text", "ids", "held-out"],
)
def test_a_stored_retro_dataset_gives_its_samples_and_neighbours(name, corpus, own, starts, count):
    alphabet = [*sorted(set(TEXT)), *sorted(set(own) - set(TEXT))] if corpus is TEXT else None

    def ids(items):
        return [alphabet.index(item) for item in items] if alphabet else items.tolist()

    dataset = RetroDataset(STORED / f"retro-{name}")
    (batch,) = bk.Loader(dataset, len(dataset))
    assert dataset.offsets[:3].tolist() == starts
    assert batch["neighbor_mask"].shape == (len(dataset), 2, count)
    assert batch["neighbor_mask"].all()
    for row, (at, found) in enumerate(zip(dataset.offsets, dataset.neighbor_offsets)):
        assert batch["src"][row].tolist() == ids(own[at : at + 12])
        assert batch["tgt"][row].tolist() == ids(own[at + 1 : at + 13])
        neighbours = [[ids(corpus[start : start + 12]) for start in chunk] for chunk in found]
        assert batch["neighbors"][row].tolist() == neighbours
        apart = distances([own[at : at + 6], own[at + 6 : at + 12]], corpus)
        if own is corpus:  # None overlaps its own sample.
            held = 6 * np.arange(apart.shape[1])
            apart[:, (at - 12 < held) & (held < at + 13)] = np.inf
        nearest = np.take_along_axis(apart, found // 6, 1)
        np.testing.assert_allclose(nearest, np.sort(apart)[:, :count], atol=1e-5)


@pytest.mark.parametrize("name", ["cached", "../version-2/cached"])
def test_a_stored_cache_has_its_samples_and_passes_its_check(name, tmp_path):
    shutil.copytree(STORED / name, tmp_path / "cached")  # Opening adds a key to the folder.
    cached = bk.sources.Cached(*samples.cached_rows(), path=tmp_path / "cached")
    rows = [row for row in range(14) for _ in range(row % 3)]
    assert cached.locate(range(len(cached))).tolist() == rows
    for row, sample in zip(rows, cached):
        (expected, *_) = samples.cached_rows()[1].function(row)
        assert spelt_out({**sample, "draws": None}) == spelt_out({**expected, "draws": None})


@pytest.mark.main_env
def test_a_tar_that_the_first_release_indexed_is_checked_and_no_other_file_is_read(tmp_path):
    shutil.copytree(STORED / "file-indexes", tmp_path / "indexes")
    before = {path: path.stat().st_ino for path in tmp_path.glob("indexes/*")}
    sources = samples.remote_sources(tmp_path)
    after = {path: path.stat().st_ino for path in tmp_path.glob("indexes/*")}
    (added,) = after.keys() - before.keys()
    assert (STORED / "../version-2/file-indexes" / added.name).exists()
    assert before.items() < after.items()
    for source in sources:
        assert list(source) == [{"__key__": f"k{row}", "cls": row} for row in range(3)]


@pytest.mark.main_env
def test_stored_indexes_of_files_are_used_as_they_are(tmp_path):
    shutil.copytree(STORED / "../version-2/file-indexes", tmp_path / "indexes")
    before = {path: path.stat().st_ino for path in tmp_path.glob("indexes/*")}
    sources = samples.remote_sources(tmp_path)
    assert {path: path.stat().st_ino for path in tmp_path.glob("*/*")} == before
    for source in sources:
        assert list(source) == [{"__key__": f"k{row}", "cls": row} for row in range(3)]
