import json
import multiprocessing
import os
import signal
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import batchkit as bk
from batchkit.retrieval import ChunkIndex, NgramEncoder, RetroDataset, build_dataset
from tests.retrieval.texts import build, build_index, by_place, files, words

pytestmark = pytest.mark.main_env("faiss")

TEXT = words(4000)
LONG = words(20_000, seed=1)  # Three searches, in chunks of 2.
KINDS = pytest.mark.parametrize("kind", ["exact", "ivfpq"])


def test_rows_lead_back_to_the_text_which_is_stored_once(tmp_path):
    dataset = build(build_index(TEXT), tmp_path)
    assert len(dataset) == 7
    for row, start, found in zip(dataset, dataset.offsets, dataset.neighbor_offsets):
        assert dataset.decode(row["src"]) == TEXT[start : start + 512]
        assert dataset.decode(row["tgt"]) == TEXT[start + 1 : start + 513]
        assert dataset.decode(row["neighbors"]) == [[TEXT[o : o + 32] for o in f] for f in found]
        assert row["neighbor_mask"].tolist() == [[True, True]] * 32
    stored = {path.name: np.load(path).nbytes for path in tmp_path.glob("*.npy")}
    assert stored == {"corpus.npy": 4000, "offsets.npy": 56, "neighbor_offsets.npy": 7 * 64 * 8}


@settings(max_examples=40)
@given(
    kind=st.sampled_from(["exact", "ivfpq"]),
    length=st.integers(70, 200),
    chunk_len=st.integers(1, 4),
    chunks=st.integers(1, 17),
    k=st.integers(1, 5),
    skip_range=st.integers(1, 9),
)
def test_neighbours_are_the_nearest_that_overlap_no_part_of_their_sample(
    kind, length, chunk_len, chunks, k, skip_range
):
    index = build_index(np.arange(length), chunk_len, by_place, kind=kind)
    with tempfile.TemporaryDirectory() as path:
        dataset = build(index, path, chunks_per_sample=chunks, neighbors=k, skip_range=skip_range)
    for row in dataset:
        own = {*row["src"].tolist(), *row["tgt"].tolist()}
        starts = range(0, length - 2 * chunk_len + 1, chunk_len)
        allowed = [at for at in starts if own.isdisjoint(range(at, at + 2 * chunk_len))]
        for first, found, mask in zip(
            row["src"][::chunk_len], row["neighbors"], row["neighbor_mask"]
        ):
            nearest = sorted(allowed, key=lambda at: abs(at - first))[:k]
            given = found[mask, 0].tolist()
            assert given == nearest if kind == "exact" else len({*given} & {*allowed}) == len(given)
            assert found[mask].tolist() == [list(range(at, at + 2 * chunk_len)) for at in given]
            assert mask.tolist() == [place < len(nearest) for place in range(k)]
            assert not found[~mask].any()


def test_the_search_widens_where_faiss_finds_too_few_and_gives_minus_one(tmp_path):
    # A list holds about 16 chunks, so that nearest to a chunk holds only its own sample.
    ids = np.arange(1, 2001)
    narrow = build(
        build_index(ids, 2, by_place, kind="ivfpq", probes=1), tmp_path, chunks_per_sample=200
    )
    found, starts = narrow.neighbor_offsets, narrow.offsets[:, None, None]
    assert found.shape == (4, 200, 2)
    assert (found >= 0).all()
    assert ((found + 4 <= starts) | (found > starts + 400)).all()
    assert abs(found - starts - 200).max() < 300


@KINDS
def test_where_too_few_neighbours_exist_the_mask_says_so(kind, tmp_path):
    index = build_index(np.arange(1, 561), kind=kind)
    (row,) = dataset = build(index, tmp_path / "one", skip_range=1, neighbors=3)
    assert dataset.neighbor_offsets.tolist() == [[[528, -1, -1]] * 32]
    assert row["neighbor_mask"].tolist() == [[True, False, False]] * 32
    assert row["neighbors"].tolist() == [[list(range(529, 561)), [0] * 32, [0] * 32]] * 32
    (row,) = build(build_index(np.arange(1, 514), kind=kind), tmp_path / "none")
    assert not row["neighbor_mask"].any() and not row["neighbors"].any()


@KINDS
def test_chunks_of_whitespace_have_neighbours_like_any_other(kind, tmp_path):
    blanks = "".join(np.random.default_rng(0).choice(list(" \n\t"), 600))
    text = TEXT[:900] + blanks + TEXT[900:]
    dataset = build(build_index(text, kind=kind), tmp_path, chunks_per_sample=2)
    assert (dataset.neighbor_offsets >= 0).all()
    blank = [row for row in dataset if dataset.decode(row["src"]).isspace()]
    assert len(blank) > 10
    assert all(dataset.decode(row["neighbors"][0, 0, :16]).isspace() for row in blank)


@KINDS
@pytest.mark.parametrize(("chunk_len", "chunks"), [(16, 4), (7, 1), (4, 9)])
@pytest.mark.parametrize("held_out", [None, "!" + TEXT[2000:2300] + "?" + TEXT[333:600]], ids=bool)
def test_no_neighbour_overlaps_a_passage_that_its_sample_has_too(
    kind, chunk_len, chunks, held_out, tmp_path
):
    text = TEXT[:2500] + TEXT[301:700] * 40 + TEXT[2500:] + TEXT[2001:2101]
    text += "".join(TEXT[at : at + 50] + " " * 300 for at in range(0, 400, 50))
    index = build_index(text, chunk_len, kind=kind)
    dataset = build(index, tmp_path, corpus=held_out, chunks_per_sample=chunks, skip_range=500)
    span = chunks * chunk_len
    width = min(2 * chunk_len, span + 1)
    assert (dataset.neighbor_offsets >= 0).all()
    for start, found in zip(dataset.offsets, dataset.neighbor_offsets):
        own = (held_out or text)[start : start + span + 1]
        near = {at + step for at in found.flat for step in range(1 - width, 2 * chunk_len)}
        assert not any(text[at : at + width] in own for at in near if 0 <= at <= len(text) - width)


@KINDS
def test_a_text_that_only_repeats_itself_has_no_neighbours(kind, tmp_path):
    dataset = build(build_index(" " * 2000, kind=kind), tmp_path, chunks_per_sample=2)
    assert (dataset.neighbor_offsets == -1).all()


@pytest.mark.parametrize(("length", "offsets"), [(513, [0]), (1024, [0]), (1025, [0, 512])])
def test_the_last_sample_is_never_one_short(length, offsets, tmp_path):
    dataset = build(build_index(np.arange(length)), tmp_path, skip_range=1)
    assert dataset.offsets.tolist() == offsets
    assert dataset[-1]["tgt"].tolist() == list(range(offsets[-1] + 1, offsets[-1] + 513))


def test_skips_take_each_value_below_skip_range_and_follow_the_seed(tmp_path):
    index = build_index(TEXT, 8)
    first, other = (build(index, tmp_path / str(n), chunks_per_sample=2, seed=n) for n in (0, 1))
    assert set(np.diff(first.offsets) - 16) == set(range(8))
    assert first.offsets[:4].tolist() == [7, 24, 40, 61]
    assert other.offsets[:4].tolist() != first.offsets[:4].tolist()
    assert len(TEXT) - first.offsets[-1] < 2 * 16 + 8


def test_a_corpus_that_holds_one_sample_gives_it_whatever_is_drawn(tmp_path):
    index = build_index(TEXT[:514])
    found = [build(index, tmp_path / str(n), seed=n, skip_range=10**30).offsets for n in range(6)]
    assert {tuple(offsets) for offsets in found} == {(0,), (1,)}


def test_held_out_samples_get_any_neighbour_of_the_index_and_keep_its_ids(tmp_path):
    index = build_index(TEXT)
    text = "".join(TEXT[at : at + 16] for at in range(496, -1, -16)) + "!É" + TEXT[:600]
    held_out = build(index, tmp_path / "held", corpus=text, skip_range=1)
    assert held_out.neighbor_offsets[0, :, 0].tolist() == list(range(496, -1, -16))
    assert held_out.decode(held_out[0]["neighbors"][3, 0]) == TEXT[448:480]
    assert held_out.decode(held_out[1]["src"]) == text[512:1024]
    assert held_out.alphabet == build(index, tmp_path / "own").alphabet + "!É"


def test_held_out_ids_may_be_larger_than_the_indexs(tmp_path):
    ids = np.arange(9) + 2**40
    (row,) = build(build_index(range(64), 4), tmp_path, corpus=ids, chunks_per_sample=2)
    assert row["tgt"].tolist() == ids[1:].tolist()


@pytest.mark.parametrize(
    ("start", "stop"), [(300, 900), (401, 700), (0, 1000), (803, 1000), (0, 333)]
)
def test_a_corpus_that_is_not_truly_held_out_does_not_leak(start, stop, tmp_path):
    index = build_index(np.arange(300, 900), 4, by_place)
    for row in build(index, tmp_path, corpus=np.arange(start, stop), chunks_per_sample=4):
        assert row["neighbor_mask"].all()
        assert not np.isin(row["neighbors"], [row["src"], row["tgt"]]).any()


def test_an_overlap_is_found_though_it_begins_with_words_that_came_before(tmp_path):
    text = TEXT[:3000] + TEXT[100:140] + TEXT[3000:]
    dataset = build(build_index(text[:3500]), tmp_path, corpus=text[3000:], chunks_per_sample=4)
    found, starts = dataset.neighbor_offsets, 3000 + dataset.offsets[:, None, None]
    assert ((found + 32 <= starts) | (found > starts + 64)).all()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"corpus": ""}, bk.SourceError, "the corpus is empty"),
        ({"corpus": "x" * 512}, bk.SourceError, "has 512 characters, but .* needs 513"),
        ({"chunks_per_sample": 250}, bk.SourceError, "has 4,000 characters, but .* needs 4,001"),
        ({"corpus": range(600)}, TypeError, "of characters, but corpus is of token ids"),
        ({"corpus": Path("text.txt")}, TypeError, "not a path"),
        ({"skip_range": 0}, ValueError, "skip_range"),
        ({"neighbors": 0}, ValueError, "neighbors"),
        ({"seed": None}, TypeError, "seed"),
    ],
)
def test_a_bad_argument_is_refused_before_anything_is_written(options, error, message, tmp_path):
    with pytest.raises(error, match=message):
        build(build_index(TEXT), tmp_path / "dataset", **options)
    assert not files(tmp_path)


def test_a_folder_that_holds_something_else_is_left_alone(tmp_path):
    index = build_index(TEXT)
    index.save(tmp_path / "index")
    before = files(tmp_path / "index")
    for path, message in [
        (tmp_path, "holds other files"),
        (tmp_path / "index", "a folder of their own"),
        (tmp_path / "index/corpus.npy", "is a file"),
        (tmp_path / "index/corpus.npy/dataset", "Give another folder"),
        (f"file://{tmp_path}/dataset", "is a URL"),
    ]:
        with pytest.raises(bk.SourceError, match=message):
            build(index, path)
    assert (os.listdir(tmp_path), files(tmp_path / "index")) == (["index"], before)


def test_nobody_is_told_to_remove_a_folder_with_another_programs_manifest(tmp_path):
    (tmp_path / "manifest.json").write_text('{"audio": "a.wav"}\n{"audio": "b.wav"}\n')
    with pytest.raises(bk.SourceError, match="Give another folder") as caught:
        build(build_index(TEXT), tmp_path)
    assert "remove it" not in str(caught.value)
    assert os.listdir(tmp_path) == ["manifest.json"]


class Watched:
    """An embed that counts chunks, and calls ``stop`` once it has been given ``limit``."""

    def __init__(self):
        self.count, self.limit, self.stop = 0, np.inf, None

    def __call__(self, chunks):
        if self.count >= self.limit:
            self.stop()
        self.count += len(chunks)
        return NgramEncoder(8)(chunks)


def interrupt():
    raise KeyboardInterrupt


def begun(index, embed, path, limit=5000):
    embed.count, embed.limit, embed.stop = 0, limit, interrupt
    with pytest.raises(KeyboardInterrupt):
        build(index, path, corpus=LONG)
    embed.count, embed.limit = 0, np.inf


@pytest.mark.parametrize(("kind", "limit", "kept"), [("exact", 0, 0), ("ivfpq", 5000, 4096)])
def test_an_interrupted_build_never_opens_and_goes_on_to_the_same_files(
    kind, limit, kept, tmp_path
):
    index = build_index(TEXT[:600], 2, embed := Watched(), kind=kind)
    whole = build(index, tmp_path / "whole", corpus=LONG)
    begun(index, embed, tmp_path / "parts", limit)
    with pytest.raises(bk.SourceError, match=r"only partly written.\n.*build_dataset again"):
        RetroDataset(tmp_path / "parts")

    again = build_index(TEXT[:600], 2, embed, kind=kind)
    embed.count = 0
    build(again, tmp_path / "parts", corpus=LONG)
    assert embed.count == 32 * len(whole) - kept
    assert files(tmp_path / "parts") == files(tmp_path / "whole")
    build(again, tmp_path / "parts", corpus=LONG)
    assert embed.count == 32 * len(whole) - kept


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_build_that_is_killed_goes_on_with_the_saved_index(tmp_path, capsys):
    index = build_index(TEXT[:600], 2, embed := Watched(), kind="ivfpq")
    index.save(tmp_path / "index")
    whole = build(index, tmp_path / "whole", corpus=LONG)
    embed.count, embed.limit, embed.stop = 0, 5000, lambda: signal.raise_signal(signal.SIGKILL)
    child = multiprocessing.get_context("fork").Process(
        target=build, args=(index, tmp_path / "parts"), kwargs={"corpus": LONG}, daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == -signal.SIGKILL
    assert json.loads((tmp_path / "parts/manifest.json").read_text())["done"] == 128

    build_dataset(ChunkIndex.load(tmp_path / "index", Watched()), tmp_path / "parts", corpus=LONG)
    assert files(tmp_path / "parts") == files(tmp_path / "whole")
    shown = capsys.readouterr().err
    assert f" 128/{len(whole)}" in shown and f"{len(whole)}/{len(whole)}" in shown


@pytest.mark.parametrize("finished", [False, True])
def test_going_on_with_other_settings_is_refused(finished, tmp_path):
    index = build_index(TEXT[:600], 2, embed := Watched())
    begun(index, embed, tmp_path)
    if finished:
        build(index, tmp_path, corpus=LONG)
    before = files(tmp_path)
    for change, message in [
        ({"seed": 1}, r"seed=0 \(now 1\)"),
        ({"neighbors": 3}, r"neighbors=2 \(now 3\)"),
        ({"skip_range": 4}, "skip_range=8"),
        ({"chunks_per_sample": 8}, "chunks_per_sample=32"),
        ({"corpus": None}, "another corpus"),
        ({"corpus": LONG[:9000] + LONG[9000:].replace("a", "e", 1)}, "another corpus"),
        ({"index": build_index(TEXT[:600], 2)}, "another index"),
        ({"index": build_index(TEXT[:600], 2, embed, kind="ivfpq")}, "another index"),
        ({"index": build_index(TEXT[1:601], 2, embed)}, "another index"),
    ]:
        with pytest.raises(bk.StateError, match=message):
            build(**{"index": index, "path": tmp_path, "corpus": LONG, **change})
    assert files(tmp_path) == before


def test_a_build_does_not_go_on_from_a_file_that_was_cut_short(tmp_path):
    index = build_index(TEXT[:600], 2, embed := Watched())
    begun(index, embed, tmp_path)
    os.truncate(tmp_path / "neighbor_offsets.npy", 1000)
    with pytest.raises(bk.SourceError, match=r"neighbor_offsets\.npy is missing or damaged"):
        build(index, tmp_path, corpus=LONG)


@pytest.mark.parametrize("name", ["neighbor_offsets.npy", "held_out.npy"])
def test_a_build_does_not_go_on_from_a_file_that_has_changed(name, tmp_path):
    index = build_index(TEXT[:600], 2, embed := Watched())
    begun(index, embed, tmp_path)
    np.save(tmp_path / name, np.zeros_like(np.load(tmp_path / name)))
    with pytest.raises(bk.SourceError, match=f"{name} is missing or damaged"):
        build(index, tmp_path, corpus=LONG)
    assert embed.count == 0


def test_of_several_builders_at_once_one_does_the_work(tmp_path):
    index = build_index(TEXT[:600], 2, embed := Watched())
    embed.count = 0
    with ThreadPoolExecutor(3) as pool:
        built = list(pool.map(lambda _: build(index, tmp_path / "new", corpus=LONG), range(3)))
    assert embed.count == 32 * len(built[0])
    assert all((dataset.neighbor_offsets >= 0).all() for dataset in built)
