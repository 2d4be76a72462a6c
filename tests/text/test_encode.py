import collections
import dataclasses
import json
import random

import pandas as pd
import pytest

import batchkit as bk
from batchkit.text import Encode, Vocab, detokenize, tokenize
from tests.support import Stream, plain

TEXTS = [" we know  Marcius\n", "we", "", " \n", "know Zoë, we know", "Caius"]
ROWS = [{"text": text, "label": row} for row, text in enumerate(TEXTS)]
VOCAB = Vocab(
    ["<pad>", "<unk>", "<s>", "</s>", "we", "know"], pad="<pad>", unk="<unk>", bos="<s>", eos="</s>"
)
Pair = collections.namedtuple("Pair", "label text")


def assert_batches_lead_back(source, **options):
    encode = Encode(VOCAB, bos=True, eos=True)
    fields = {"text": bk.Pad(VOCAB.pad_id, lengths="lengths")}
    seen = []
    with bk.Loader(
        source, 4, shuffle=True, transform=encode, fields=fields, index_field="row", **options
    ) as loader:
        for batch in loader:
            texts, tokens = encode.texts(source, batch.indices), encode.tokens(source, batch["row"])
            found = plain(batch)
            assert texts == list(map(detokenize, tokens)) == [TEXTS[row] for row in found["label"]]
            for ids, length, own in zip(found["text"], found["lengths"], tokens):
                assert ids[:length] == VOCAB.encode(own).tolist()
            seen += texts
    assert sorted(seen) == sorted(TEXTS)


def test_a_batch_of_any_backend_leads_back_to_its_texts_and_tokens(backend):
    assert_batches_lead_back(ROWS, backend=backend, num_workers=2, pool=bk.Threads())


def test_a_batch_from_processes_leads_back():
    assert_batches_lead_back(ROWS, num_workers=2)


def test_columns_and_files_lead_back(tmp_path):
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    assert_batches_lead_back(bk.sources.JsonLines(tmp_path / "rows.jsonl"))
    assert_batches_lead_back(pd.DataFrame(ROWS, index=range(9, 3, -1)))
    assert_batches_lead_back({"text": TEXTS, "label": range(6)})


@pytest.mark.parametrize(
    ("sample", "options", "wanted"),
    [
        ({"text": "we x", "y": 1}, {}, {"text": [4, 1], "y": 1}),
        ({"text": "we x"}, {"to": "ids"}, {"text": "we x", "ids": [4, 1]}),
        ({"a": {"b": "we"}}, {"field": "a.b", "to": "c"}, {"a": {"b": "we", "c": [4]}}),
        ({"text": ["we", "New York"]}, {}, {"text": [4, 1]}),
        ({"text": "we,know"}, {"tokenizer": str.split}, {"text": [1]}),
        ("we", {"field": None}, [4]),
        ("we", {"field": None, "to": "ids", "eos": True}, {"ids": [4, 3]}),
        ((7, "we"), {"field": -1, "bos": True}, [7, [2, 4]]),
        (Pair(7, "we"), {}, [7, [4]]),
    ],
)
def test_any_kind_of_sample_is_encoded_and_left_unchanged(sample, options, wanted):
    before = repr(sample)
    assert plain(Encode(VOCAB, **options)(sample)) == wanted
    assert repr(sample) == before


def test_max_length_counts_the_markers_and_cuts_tokens_as_it_cuts_ids():
    encode = Encode(VOCAB, bos=True, eos=True, max_length=4)
    assert encode(ROWS[4])["text"].tolist() == [2, 5, 1, 3]
    assert [token.text for token in encode.tokens(ROWS, [4])[0]] == ["", "know", "Zoë", ""]
    assert encode.texts(ROWS, [4]) == [TEXTS[4]]


def test_a_list_of_tokens_leads_back_too():
    rows, encode = [{"text": ["we", "New York"]}], Encode(VOCAB)
    assert [t[:4] for t in encode.tokens(rows, [0])[0]] == [
        ("we", " ", 0, 2),
        ("New York", "", 3, 11),
    ]
    assert encode.texts(rows, [0]) == ["we New York"]


@pytest.mark.parametrize("text", TEXTS)
def test_stored_tokens_lead_back_as_their_text_does(text):
    encode = Encode(VOCAB, None, eos=True)
    assert encode.texts([tokenize(text)], [0]) == [text]
    assert encode.tokens([tokenize(text)], [0]) == encode.tokens([text], [0])


def test_a_dataclass_is_encoded():
    row = dataclasses.make_dataclass("Row", ["label", "text"], frozen=True)(7, "we")
    assert plain(vars(Encode(VOCAB)(row))) == {"label": 7, "text": [4]}
    assert Encode(VOCAB).texts([row], [0]) == ["we"]


def test_a_vocabulary_is_not_used_without_its_tokenizer(tmp_path):
    Vocab.build(["we"], tokenizer=list).save(tmp_path / "vocab.json")
    vocab = Vocab.load(tmp_path / "vocab.json")
    with pytest.raises(ValueError, match="made with the tokenizer list"):
        Encode(vocab, None)("we")
    assert plain([Encode(vocab, None, tokenizer=list)("we"), Encode(vocab, None)(["e"])]) == [
        [3, 2],
        [2],
    ]


def test_a_row_without_text_is_named_and_can_be_skipped():
    rows = [{"text": "we"}, {"text": None}]
    with pytest.raises(bk.SampleError, match=r"Encode\('text'\) on row 1 .* field 'text' is"):
        list(bk.Loader(rows, 2, transform=Encode(VOCAB)))
    assert plain(list(bk.Loader(rows, 2, transform=Encode(VOCAB), max_errors=1))) == [
        {"text": [[4]]}
    ]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda e: Encode("text", VOCAB), TypeError, "Vocab first"),
        (lambda e: Encode(VOCAB, ["a", "b"]), TypeError, "one field"),
        (lambda e: Encode(Vocab(["a"]), bos=True), ValueError, "bos='<bos>'"),
        (lambda e: Encode(VOCAB, eos="</s>"), TypeError, "True or False"),
        (lambda e: Encode(VOCAB, bos=True, max_length=1), ValueError, "at least 2"),
        (lambda e: Encode(VOCAB, to="label")(ROWS[0]), ValueError, "field 'label' already"),
        (lambda e: e("a bare text"), LookupError, "field=None"),
        (lambda e: e.texts(Stream(ROWS), [0]), bk.SourceError, "Cached"),
        (lambda e: e.texts(ROWS, [-1]), bk.SourceError, "row -1"),
        (lambda e: e.texts(ROWS, bk.batchify(ROWS)), TypeError, "batch.indices"),
        (lambda e: e.tokens([e(ROWS[0])], [0]), bk.SourceError, "before it was encoded"),
    ],
)
def test_misuse_is_explained(call, error, message):
    with pytest.raises(error, match=message):
        call(Encode(VOCAB))


def words_of(text):
    return text.split()


def some_words(text):
    return [word for word in text.split() if random.random() < 0.5]


def bases(text):
    assert set(text) <= set("ACGT")
    return [text[at : at + 3] for at in range(0, len(text), 3)]


@pytest.mark.parametrize(
    ("built_with", "given", "is_same"),
    [
        (str.split, list, False),
        (list, str.split, False),
        (None, str.split, False),
        (lambda text: text.split(), lambda text: text.split("e"), False),
        (bases, list, False),
        (str.split, words_of, True),
        (words_of, lambda text: ["<s>", *text.lower().split()[:20]], True),
        (None, lambda text: [token.text for token in tokenize(text)], True),
        (str.split, some_words, True),
        (bases, bases, True),
    ],
)
def test_only_a_tokenizer_that_splits_otherwise_is_refused(built_with, given, is_same, tmp_path):
    texts = ["ACGTTG"] if built_with is bases else TEXTS
    state = random.getstate()
    vocab = Vocab.build(texts, tokenizer=built_with, bos="<s>", lowercase=True)
    vocab.save(tmp_path / "vocab.json")
    for one in vocab, Vocab.load(tmp_path / "vocab.json"):
        if is_same:
            Encode(one, tokenizer=given)
            continue
        with pytest.raises(ValueError, match=r"(?s)not the vocabulary's.*Vocab\(vocab.tokens"):
            Encode(one, tokenizer=given)
        Encode(Vocab(one.tokens, unk="<unk>"), tokenizer=given)
    assert random.getstate() == state


def test_a_vocabulary_of_lists_of_tokens_takes_any_tokenizer():
    encode = Encode(Vocab.build([["a", "b"]]), None, tokenizer=list)
    assert encode("ba").tolist() == [3, 2]
