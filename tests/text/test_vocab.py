import json
import pickle

import numpy as np
import pandas as pd
import pytest

import batchkit as bk
from batchkit.text import Vocab, tokenize

TEXTS = ["the cat and the dog", "The bird and the cat"]
VERSION_1 = """{"format": "batchkit.vocab", "version": 1, "lowercase": true, "pad": null,
"tokenizer": "str.split", "unk": "<UNK>", "bos": null, "eos": "</s>", "specials": ["<UNK>", "</s>"],
"tokens": ["é", "<UNK>", "</s>", "\\n"]}"""


def test_specials_come_first_and_then_the_most_frequent():
    vocab = Vocab.build(TEXTS, bos="<s>", eos="</s>", specials=["<sep>"])
    assert vocab.specials == vocab.tokens[:5] == ("<pad>", "<unk>", "<s>", "</s>", "<sep>")
    assert vocab.tokens[5:] == ("the", "and", "cat", "The", "bird", "dog")
    assert (vocab.pad_id, vocab.unk_id, vocab.bos_id, vocab.eos_id) == (0, 1, 2, 3)


def test_min_count_and_max_size_limit_the_tokens():
    assert list(Vocab.build(TEXTS, min_count=2)) == ["<pad>", "<unk>", "the", "and", "cat"]
    assert list(Vocab.build(TEXTS, max_size=3)) == ["<pad>", "<unk>", "the"]


def test_the_order_and_form_of_the_texts_do_not_matter():
    forms = [TEXTS[::-1], iter(TEXTS), map(str.split, TEXTS), map(tokenize, TEXTS), np.array(TEXTS)]
    for texts in [*forms, " ".join(TEXTS).split(), tokenize(" ".join(TEXTS))]:
        assert Vocab.build(texts) == Vocab.build(TEXTS)


def test_any_iterable_of_tokens_is_encoded_as_int64():
    vocab, words = Vocab.build(TEXTS), ["the", "yak", "cat"]
    for tokens in (words, iter(words), np.array(words), tokenize("the yak cat")):
        ids = vocab.encode(tokens)
        assert (ids.tolist(), ids.dtype) == ([2, 1, 4], np.int64)
    assert vocab.encode([]).dtype == np.int64
    assert (vocab["cat"], vocab["yak"], "cat" in vocab, "yak" in vocab) == (4, 1, True, False)


def test_a_vocabulary_of_characters_gives_the_text_back():
    text = "To be,\r\n or not 😀"
    vocab = Vocab.build(text, tokenizer=list, pad=None, unk=None)
    assert len(vocab) == len(set(text))
    assert "".join(vocab.decode(vocab.encode(text))) == text
    with pytest.raises(ValueError, match="token 1, 'x', is not in the vocabulary"):
        vocab.encode("ox")
    with pytest.raises(KeyError):
        vocab["x"]


def test_lowercase_joins_the_counts_and_spares_the_specials():
    vocab = Vocab.build([*TEXTS, ["[UNK]"]], unk="[UNK]", pad="[PAD]", lowercase=True, min_count=4)
    assert list(vocab) == ["[PAD]", "[UNK]", "the"]
    assert vocab.encode(["THE", "[PAD]", "x"]).tolist() == [vocab["THE"], vocab["[PAD]"], 1]
    assert vocab["THE"] == 2


def test_a_batch_of_any_backend_is_decoded(backend):
    vocab = Vocab.build(TEXTS, eos="<eos>")
    ids = bk.convert(np.array([[3, 1, 2], [5, 2, 0]]), backend)
    assert vocab.decode(ids) == [["the", "<unk>", "<eos>"], ["cat", "<eos>", "<pad>"]]
    assert vocab.decode(list(ids), skip_specials=True) == [["the", "<unk>"], ["cat"]]
    assert vocab.decode([ids[0], [5], []]) == [["the", "<unk>", "<eos>"], ["cat"], []]


def test_odd_tokens_survive_saving_and_pickling(tmp_path):
    vocab = Vocab(
        ["", " ", "\r\n", '"\\', "\0", "\u2028", "😀", "\\\ude00\ud83d", "null"], unk="null"
    )
    vocab.save(tmp_path / "vocab.json")
    assert Vocab.load(tmp_path / "vocab.json") == pickle.loads(pickle.dumps(vocab)) == vocab
    assert json.loads((tmp_path / "vocab.json").read_text("utf-8"))["tokens"] == list(vocab)
    with pytest.raises(ValueError, match="read back as one character"):
        Vocab(["\ud83d\ude00"]).save(tmp_path / "pair.json")
    assert [path.name for path in tmp_path.iterdir()] == ["vocab.json"]


def test_a_vocabulary_that_was_pickled_without_examples_encodes():
    vocab = Vocab.build(TEXTS, tokenizer=str.split)
    del vars(vocab)["_examples"]
    encode = bk.text.Encode(pickle.loads(pickle.dumps(vocab)), tokenizer=str.split)
    assert encode({"text": "the cat"})["text"].tolist() == [vocab["the"], vocab["cat"]]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_version_1_is_read_however_it_was_saved(tmp_path, encoding):
    path = tmp_path / "vocab.json"
    path.write_bytes(VERSION_1.replace("\n", "\r\n").encode(encoding))
    vocab = Vocab.load(path)
    assert vocab.encode(["É", "\n", "x", "</s>"]).tolist() == [0, 3, 1, vocab.eos_id]
    vocab.save(path)
    again = json.loads(path.read_bytes())
    assert again == {**json.loads(VERSION_1), "version": 2, "examples": again["examples"]}
    for loaded in vocab, Vocab.load(path):
        bk.text.Encode(loaded, tokenizer=lambda text: text.split())
        with pytest.raises(ValueError, match="not the vocabulary's"):
            bk.text.Encode(loaded, tokenizer=list)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not JSON"),
        (VERSION_1[:-9], "not JSON"),
        ('{"the": 0}', 'no "format"'),
        (VERSION_1.replace('"version": 1', '"version": 3'), "version 3"),
        (VERSION_1.replace('"version": 1', '"version": 2'), "'examples' is missing"),
        (VERSION_1.replace('"version": 1', '"version": "1"'), "not a number"),
        (VERSION_1.replace('"bos": null,', ""), "'bos' is missing"),
        (VERSION_1.replace('"é"', '"\\n"'), "two ids, 0 and 3"),
        (VERSION_1.replace('"é"', "7"), "7 is a int"),
        (VERSION_1.replace('"pad": null', '"pad": "x"'), "'x' is not among the tokens"),
    ],
)
def test_another_file_is_refused_by_name(tmp_path, text, message):
    (tmp_path / "other.json").write_text(text, "utf-8")
    with pytest.raises(bk.SourceError, match=f"other.json .*{message}"):
        Vocab.load(tmp_path / "other.json")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda v: Vocab.build("one text"), TypeError, "tokenizer=list"),
        (lambda v: Vocab.build(["a", {"text": "b"}]), TypeError, "row 1 of texts is a dict"),
        (lambda v: Vocab.build(["a", None]), TypeError, "row 1 of texts"),
        (lambda v: Vocab.build({"text": TEXTS}), TypeError, "is a mapping"),
        (lambda v: Vocab.build(pd.DataFrame({"text": TEXTS})), TypeError, "or a table"),
        (lambda v: Vocab.build([" "]), ValueError, "no tokens"),
        (lambda v: Vocab.build(TEXTS, max_size=1), ValueError, "no room"),
        (lambda v: Vocab.build(TEXTS, specials="<s>"), TypeError, "list of tokens"),
        (lambda v: Vocab.build(TEXTS, bos=True), TypeError, "special token is a str"),
        (lambda v: Vocab({"a": 1, "b": 0}), TypeError, "order of their ids"),
        (lambda v: Vocab(["A"], lowercase=True), ValueError, "never be found"),
        (lambda v: Vocab.from_tokenizer(str.split), TypeError, "Vocab.build"),
        (lambda v: v.encode("the cat"), TypeError, "vocabulary of words"),
        (lambda v: v.encode([1, 2]), TypeError, "a token is a str"),
        (lambda v: v[3], TypeError, r"vocab.tokens\[id\]"),
        (lambda v: v.decode([[2, -100]]), ValueError, r"row 0 .* id -100 at \[1\]"),
        (lambda v: v.decode([8]), ValueError, "0 to 7"),
        (lambda v: v.decode([0.3]), TypeError, "argmax"),
        (lambda v: v.save("no/such/folder.json"), FileNotFoundError, "no/such/folder.json"),
    ],
)
def test_misuse_is_explained(call, error, message):
    with pytest.raises(error, match=message):
        call(Vocab.build(TEXTS))


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    Vocab("ab").save("~/vocab.json")
    assert Vocab.load("~/vocab.json") == Vocab.load(tmp_path / "vocab.json") == Vocab("ab")
