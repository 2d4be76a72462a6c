import functools
import pickle

import pytest
from hypothesis import given, settings

import batchkit as bk
from batchkit.text import Encode, Vocab, tokenize
from tests.support import everything
from tests.text.texts import TEXTS, assert_lossless

pytestmark = pytest.mark.main_env

BERT = "google-bert/bert-base-cased"
GPT2 = "openai-community/gpt2"
MINI = "sentence-transformers/all-MiniLM-L6-v2"
LINES = ["  Don't, Coriolanus!\n\nZoë 😀 said  so. ", "", "Speak, speak."]


@functools.cache
def load(name):
    if name == "spacy":
        import spacy

        return spacy.blank("en")
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name)


@pytest.mark.parametrize("name", ["spacy", BERT, GPT2, MINI])
@settings(max_examples=60)
@given(TEXTS)
def test_every_string_comes_back(name, text):
    assert_lossless(text, load(name))


def test_spacys_tokens_and_spans_are_kept():
    nlp = load("spacy")
    wanted = [(t.text, t.whitespace_, t.idx, t.idx + len(t)) for t in nlp(LINES[0])]
    assert ("n't", "", 4, 7) in wanted
    for tokenizer in (nlp, nlp.tokenizer):
        assert [token[:4] for token in tokenize(LINES[0], tokenizer)] == wanted


@pytest.mark.parametrize("name", [BERT, GPT2, MINI])
def test_hugging_faces_ids_pieces_and_spans_are_kept(name, tmp_path):
    tokenizer = load(name)
    vocab = Vocab.from_tokenizer(tokenizer)
    encode = Encode(vocab, None, tokenizer=tokenizer, bos=name != GPT2, eos=name != GPT2)
    for line, tokens in zip(LINES, encode.tokens(LINES, [0, 1, 2])):
        theirs = tokenizer(line, return_offsets_mapping=True)
        assert encode(line).tolist() == theirs["input_ids"]
        assert [token.piece for token in tokens] == theirs.tokens()
        spans = [span for span in theirs["offset_mapping"] if span != (0, 0)]
        assert [(token.start, token.end) for token in tokens if token.text] == spans
    assert (vocab.pad_id, vocab.unk_id) == (tokenizer.pad_token_id, tokenizer.unk_token_id)
    vocab.save(tmp_path / "vocab.json")
    assert Vocab.load(tmp_path / "vocab.json") == vocab


def test_a_tokenizer_that_cuts_and_pads_does_neither_and_is_left_as_it_is():
    bare = pickle.loads(pickle.dumps(load(MINI).backend_tokenizer))
    bare.enable_truncation(8)
    bare.enable_padding(length=8)
    assert [len(tokenize("word " * count, bare)) for count in (2, 600)] == [2, 600]
    assert len(bare.encode("word " * 600)) == len(bare.encode("word")) == 8
    bare.add_tokens(["coriolanus"])
    assert [token.piece for token in tokenize("Coriolanus", bare)] == ["coriolanus"]


def test_unknown_text_and_tokens_that_take_in_spaces_get_the_tokenizers_own_ids():
    from tokenizers import AddedToken, Tokenizer, models

    bare = Tokenizer(models.Unigram([("a", -1.0), ("<unk>", 0.0), (" ", -1.0)], 1))
    bare.add_special_tokens([AddedToken("<mask>", lstrip=True)])  # As RoBERTa's.
    vocab, text = Vocab.from_tokenizer(bare), "a <mask>☃"
    assert Encode(vocab, None, tokenizer=bare)(text).tolist() == bare.encode(text).ids == [0, 3, 1]
    assert [token.text for token in tokenize(text, bare)] == ["a", " <mask>", "☃"]
    assert vocab.unk_id == 1
    with pytest.raises(ValueError, match="made with the tokenizer tokenizers"):
        Encode(vocab, None)(text)


def test_special_tokens_are_split_as_asked_in_a_workers_copy_too():
    tokenizer = pickle.loads(pickle.dumps(load(MINI)))
    tokenizer.split_special_tokens = True
    encode = Encode(Vocab.from_tokenizer(tokenizer), None, tokenizer=tokenizer)
    found = [each("a [SEP]").tolist() for each in (encode, pickle.loads(pickle.dumps(encode)))]
    assert found == [tokenizer("a [SEP]", add_special_tokens=False)["input_ids"]] * 2
    assert tokenizer.sep_token_id not in found[0]


def test_a_tokenizer_without_offsets_is_refused():
    from transformers import ByT5Tokenizer

    with pytest.raises(TypeError, match="does not tell where its tokens are"):
        tokenize("a", ByT5Tokenizer())


def test_both_libraries_tokenizers_reach_fresh_workers():
    nlp, bert = load("spacy"), load(BERT)
    rows = [{"words": line, "pieces": line} for line in LINES]
    options = {
        "transform": Encode(Vocab.build(LINES, tokenizer=nlp), "words", tokenizer=nlp)
        + Encode(Vocab.from_tokenizer(bert), "pieces", tokenizer=bert),
        "fields": {"words": bk.Pad(), "pieces": bk.Pad()},
    }
    with bk.Loader(rows, 2, num_workers=1, pool=bk.Processes("spawn"), **options) as loader:
        assert list(map(everything, loader)) == list(map(everything, bk.Loader(rows, 2, **options)))


def test_another_models_tokenizer_is_refused_and_another_form_of_the_same_is_not():
    vocab = Vocab.from_tokenizer(bert := load(BERT))
    for same in (bert.backend_tokenizer, bert.tokenize, pickle.loads(pickle.dumps(bert))):
        Encode(vocab, tokenizer=same)
    for other in (load(MINI), load(GPT2), load("spacy"), str.split):
        with pytest.raises(ValueError, match="not the vocabulary's"):
            Encode(vocab, tokenizer=other)
