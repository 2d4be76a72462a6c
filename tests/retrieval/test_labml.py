import gzip
import json
import pickle

import pytest

import batchkit as bk
from batchkit.retrieval import RetroDataset
from tests.support import plain

STOI = {character: 9 - number for number, character in enumerate("abcdefghé")}
SAMPLES = [
    ["abcd", "bcde", [["efgh", "hgfe"], ["aaaé", "bbbb"]]],
    # Too few were left by the filter for overlaps, or faiss's -1 was taken for an offset.
    ["éfgh", "fgha", [["abab"], []]],
    ["dcba", "cbab", [["", "cdcd"], ["dddd", ""]]],
]


def ids(text):
    return [STOI[character] for character in text]


def opened(tmp_path, samples=SAMPLES, vocab=STOI, **options):
    data = samples if isinstance(samples, bytes) else json.dumps(samples).encode()
    (tmp_path / "retro.json").write_bytes(data)
    return RetroDataset.from_labml(tmp_path / "retro.json", vocab, **options)


def test_lists_of_unequal_length_and_empty_neighbours_are_masked(tmp_path, backend):
    dataset, none = opened(tmp_path), [0] * 4
    (batch,) = bk.Loader(pickle.loads(pickle.dumps(dataset)), 3, backend=backend)
    assert plain(batch) == {
        "src": [ids("abcd"), ids("éfgh"), ids("dcba")],
        "tgt": [ids("bcde"), ids("fgha"), ids("cbab")],
        "neighbors": [
            [[ids("efgh"), ids("hgfe")], [ids("aaaé"), ids("bbbb")]],
            [[ids("abab"), none], [none, none]],
            [[ids("cdcd"), none], [ids("dddd"), none]],
        ],
        "neighbor_mask": [[[1, 1], [1, 1]], [[1, 0], [0, 0]], [[1, 0], [1, 0]]],
    }
    assert dataset.decode(batch["tgt"]) == ["bcde", "fgha", "cbab"]
    assert (dataset.chunk_len, dataset.offsets, dataset.neighbor_offsets) == (2, None, None)


def test_a_file_with_no_neighbour_at_all_opens(tmp_path):
    (row,) = opened(tmp_path, [["abcd", "bcde", [[]]]])
    assert (row["neighbors"].tolist(), row["neighbor_mask"].tolist()) == ([[[0] * 8]], [[False]])


def test_a_last_sample_that_is_one_short_is_left_out_only_if_asked(tmp_path):
    samples = [*SAMPLES, ["abc", "bcd", [["abcd"], ["abcd"]]]]
    with pytest.raises(bk.SourceError, match=r"(?s)sample, 3, is one character short.*drop_short"):
        opened(tmp_path, samples)
    dataset = opened(tmp_path, samples, drop_short=True)
    assert plain(list(dataset)) == plain(list(opened(tmp_path)))


def test_neighbours_that_hold_their_samples_text_are_masked(tmp_path):
    (row,) = opened(tmp_path, [["abcd", "bcde", [["bcde", "abhh"], ["habc", "cdeh"]]]])
    assert row["neighbor_mask"].tolist() == [[False, True], [False, False]]
    assert not row["neighbors"][1].any()


def test_a_vocab_may_be_a_vocab_and_must_cover_the_file(tmp_path):
    vocab = bk.text.Vocab.build("abcdefgh", tokenizer=list)
    assert opened(tmp_path, vocab=vocab)[1]["src"].tolist() == vocab.encode("éfgh").tolist()
    for lacking in (dict.fromkeys("abcdefgh", 0), bk.text.Vocab(list("abcdefgh"))):
        with pytest.raises(bk.SourceError, match="vocab lacks: 'é'"):
            opened(tmp_path, vocab=lacking)
    with pytest.raises(TypeError, match="stoi"):
        opened(tmp_path, vocab=list(STOI))


def test_the_fingerprint_follows_the_rows(tmp_path):
    state = bk.Loader(opened(tmp_path)).state_dict()
    bk.Loader(opened(tmp_path)).load_state_dict(state)
    with pytest.raises(bk.StateError):
        bk.Loader(opened(tmp_path, SAMPLES[::-1])).load_state_dict(state)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: gzip.compress(text.encode()),
    ],
)
def test_a_file_gives_the_same_rows_however_it_was_saved(save, tmp_path):
    data = save(json.dumps(SAMPLES, indent=1, ensure_ascii=False))
    assert plain(list(opened(tmp_path, data))) == plain(list(opened(tmp_path)))


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        (b"", "line 1, column 1: it is not JSON"),
        (json.dumps(SAMPLES).encode()[:-9], "it is not JSON"),
        (b'[["\xe9"]]', "not UTF-8"),
        ([], "no list of samples"),
        ({"src": "abcd"}, "no list of samples"),
        ([*SAMPLES, ["abcd", "bcde"]], "sample 3: it is not two strings"),
        ([["abcd", "bcde", ["abcd", "abcd"]]], "sample 0: it is not two strings"),
        ([["abcd", "bcde", [[[1, 2, 3, 4]], []]]], "sample 0: it is not two strings"),
        ([SAMPLES[0], ["abc", "bcd", [[], []]], SAMPLES[1]], "sample 1: it has 3 characters"),
        ([*SAMPLES, ["abcd", "abcd", [[], []]]], "sample 3: tgt is not src moved on"),
        ([["abcd", "bcde", [[], ["abc"]]]], "sample 0: a neighbour of chunk 1 has 3 characters"),
        ([["abc", "bcd", [[], []]]], "one character short, and there is no other"),
    ],
)
def test_a_bad_file_is_refused_with_the_place_and_cause(samples, message, tmp_path):
    with pytest.raises(bk.SourceError, match=f"retro.json.*{message}"):
        opened(tmp_path, samples)


def test_each_way_of_opening_points_to_the_other(tmp_path):
    opened(tmp_path)
    with pytest.raises(bk.SourceError, match="from_labml"):
        RetroDataset(tmp_path / "retro.json")
    with pytest.raises(bk.SourceError, match=r"RetroDataset\(path\)"):
        RetroDataset.from_labml(tmp_path, STOI)
