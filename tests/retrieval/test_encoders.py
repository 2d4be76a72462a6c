import numpy as np
import pytest

import batchkit as bk
from batchkit.retrieval import ChunkIndex, HuggingFaceEncoder, NgramEncoder
from tests.retrieval.texts import build, build_index

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def test_ngram_vectors_are_those_of_the_stored_format():
    vectors = NgramEncoder(8)(["abc", "\U0001f600"])
    assert np.sign(vectors).tolist() == [[0, 0, 0, 1, -1, 0, 1, 0], [0, 0, 0, 0, 0, 0, 1, 0]]
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), 1, rtol=1e-6)
    np.testing.assert_equal(
        NgramEncoder(8)([[97, 98, 99], np.array([0x1F600], np.uint64)]), vectors
    )


def test_an_ngram_vector_depends_on_its_chunk_alone():
    chunks = ["to be or not", "", " ", "\n" * 16, "to be or else", "\ud800"]
    together = NgramEncoder()(chunks)
    np.testing.assert_equal(together, np.concatenate([NgramEncoder()([one]) for one in chunks]))
    assert np.isfinite(together).all()
    assert np.argsort(together @ together[0])[-2] == 4
    assert NgramEncoder()([]).shape == (0, 128)
    assert not NgramEncoder()([[], [5]])[0].any()


@pytest.fixture(scope="module")
def minilm():
    return HuggingFaceEncoder(MINILM, batch_size=3)


@pytest.mark.main_env
def test_a_vector_is_the_mean_of_the_last_layer_without_the_padding(minilm):
    from transformers import AutoModel, AutoTokenizer

    model, tokenizer = AutoModel.from_pretrained(MINILM), AutoTokenizer.from_pretrained(MINILM)
    chunks = ["First Citizen:\nBefore we proceed", " \n\n ", "Speak.", "", "any further, hear"]
    alone = [model(**tokenizer(chunk, return_tensors="pt")).last_hidden_state for chunk in chunks]
    wanted = [states[0].mean(0).detach().numpy() for states in alone]
    np.testing.assert_allclose(minilm(chunks), wanted, atol=1e-4)
    assert minilm([]).shape == (0, 384)
    assert np.isfinite(minilm(["\ud83d"])).all()


@pytest.mark.main_env
def test_a_saved_index_finds_by_meaning_and_makes_its_encoder_again(minilm, tmp_path):
    chunks = ["the king is dead", "a bowl of soup", "", "ships and sails", "", "the end"]
    build_index("".join(chunk.ljust(16) for chunk in chunks), embed=minilm).save(tmp_path / "index")
    index = ChunkIndex.load(tmp_path / "index")
    assert index.search(["ocean voyage", "monarch", "dinner"], 1)[0].tolist() == [[48], [0], [16]]
    dataset = build(index, tmp_path / "dataset", corpus="\n" * 17, chunks_per_sample=1)
    assert dataset.neighbor_offsets.tolist() == [[[32, 64]]]


@pytest.mark.main_env
def test_a_decoder_with_no_padding_token_embeds_a_chunk_with_no_tokens(tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import GPT2Config, GPT2Model, PreTrainedTokenizerFast

    backend = Tokenizer(models.WordLevel({"a": 0, "b": 1}, "a"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=backend, padding_side="left").save_pretrained(tmp_path)
    size = {"n_embd": 8, "n_layer": 1, "n_head": 1, "bos_token_id": 0, "eos_token_id": 0}
    GPT2Model(GPT2Config(vocab_size=2, **size)).save_pretrained(tmp_path)
    encoder = HuggingFaceEncoder(tmp_path)
    vectors = encoder(["a b b", "  ", "b"])
    assert vectors.any(1).tolist() == [True, False, True]
    np.testing.assert_allclose(vectors[2], encoder(["b"])[0], atol=1e-5)


@pytest.mark.main_env
def test_a_model_that_was_saved_without_its_tokenizer_is_refused(tmp_path):
    from transformers import BertConfig, BertModel

    size = {"num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    BertModel(BertConfig(vocab_size=8, hidden_size=8, **size)).save_pretrained(tmp_path)
    with pytest.raises(bk.SourceError, match="tokenizer"):
        HuggingFaceEncoder(tmp_path)


@pytest.mark.main_env
def test_what_the_model_cannot_embed_is_refused(minilm, tmp_path):
    with pytest.raises(TypeError, match="batch_decode"):
        build_index(range(64), embed=minilm)
    with pytest.raises(ValueError, match=r"has 602 tokens, but .* takes 512"):
        minilm(["word " * 600])
    with pytest.raises(bk.SourceError, match="cannot be loaded"):
        HuggingFaceEncoder(tmp_path)
