import re
import runpy

import numpy as np
import pytest

import batchkit as bk
from batchkit.text import Encode, Vocab, replace_unk, tokenize
from tests.support import ROOT

VOCAB = Vocab.build(["met said"], bos="<s>", eos="</s>")
PAD, UNK, BOS, EOS, MET, SAID = range(6)
ROWS = [{"text": "Ann met Bob"}, {"text": "Zoë"}]
OUTPUT = np.array([[UNK, MET, UNK, EOS], [SAID, UNK, EOS, UNK]])
WANTED = [["Bob", "met", "Ann"], ["said", "Zoë"]]
ONE = np.array([[[0.1, 0.7, 0.2]]])


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("time_major", [False, True])
@pytest.mark.parametrize("markers", [False, True])
def test_names_come_back_in_every_layout(backend, side, time_major, markers):
    encode = Encode(VOCAB, bos=markers, eos=markers)
    rule = bk.Pad(PAD, side=side, time_major=time_major, mask="mask")
    (batch,) = bk.Loader(ROWS, 2, transform=encode, fields={"text": rule}, backend=backend)
    ids = bk.convert(batch["text"], "numpy")
    ids = ids.T if time_major else ids
    # Padding and the start and end tokens draw the most attention, as they often do.
    attention = np.where(np.isin(ids, [PAD, BOS, EOS]), 0, -9.0)[:, None].repeat(4, 1)
    ann, bob = np.flatnonzero(ids[0] == UNK)
    attention[0, 0, bob] = attention[0, 2, ann] = -1
    output = np.c_[[BOS, BOS], OUTPUT] if markers else OUTPUT
    if time_major:
        output, attention = output.T, attention.swapaxes(0, 1)
    tensors = bk.convert((output, attention.astype("f4")), backend)
    tokens = encode.tokens(ROWS, batch.indices)
    assert replace_unk(*tensors, tokens, VOCAB, mask=batch["mask"], time_major=time_major) == WANTED


@pytest.mark.backend("torch")
def test_torchs_attention_is_read_as_it_comes():
    import torch

    layer = torch.nn.MultiheadAttention(4, 1)
    with torch.no_grad():
        layer.in_proj_weight.copy_(torch.eye(4).repeat(3, 1))
    keys = 3 * torch.eye(4)[:2, None].repeat(1, 2, 1)
    queries = torch.stack([keys[[1, 0], 0], keys[[1, 1], 0]], 1)
    # A time-major layer, whose weights have the batch first all the same, and need gradients.
    weights = layer(queries, keys, keys)[1].bfloat16()
    tokens = [["a", "b"], ["c", "d"]]
    found = replace_unk(
        torch.full((2, 2), UNK), weights, tokens, VOCAB, time_major=True, attention_axes="bts"
    )
    assert found == [["b", "a"], ["d", "d"]]


def test_heads_are_averaged():
    heads = np.array([[[[0.5, 0.4, 0.1]], [[0.0, 0.4, 0.6]]]])
    assert replace_unk([[UNK]], heads, [["a", "b", "c"]], VOCAB) == [["b"]]


@pytest.mark.parametrize("start", [BOS, EOS, PAD])
def test_any_special_token_may_start_an_output(start):
    assert replace_unk([[start, UNK]], ONE, [["a", "b", "c"]], VOCAB) == [["b"]]


def test_one_token_may_be_both_start_and_end():
    vocab = Vocab(["|", "?"], unk="?", bos="|", eos="|")
    assert replace_unk([[0, 1, 0, 1]], ONE.repeat(4, 1), [["a", "b", "c"]], vocab) == [["b"]]


def test_a_special_token_is_passed_over_but_text_that_spells_it_is_copied():
    assert replace_unk([[UNK]], ONE, [["a", "<s>", "c"]], VOCAB) == [["c"]]
    assert replace_unk([[UNK]], ONE, [tokenize("a <s> c", str.split)], VOCAB) == [["<s>"]]


def test_nan_is_never_chosen_and_with_no_choice_unk_stays():
    attention = np.array([[[np.nan, -np.inf]], [[np.nan, np.nan]], [[1, 1]]])
    mask = [[1, 1], [1, 1], [0, 0]]
    found = replace_unk([[UNK]] * 3, attention, [["a", "b"], ["c", "d"], []], VOCAB, mask=mask)
    assert found == [["b"], ["<unk>"], ["<unk>"]]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"source_tokens": [["a"]]}, ValueError, "pass mask="),
        ({"source_tokens": [["a", "b"]], "mask": [[1, 1, 1]]}, ValueError, "start and end tokens"),
        ({"source_tokens": ["abc"]}, ValueError, "a list of tokens for each"),
        ({"source_tokens": [[1, 2, 3]]}, TypeError, "not a token"),
        ({"mask": [[1], [1], [1]]}, ValueError, "check time_major"),
        ({"mask": [[0, 0, -1e9]]}, ValueError, "true or 1 at real"),
        ({"output": [[MET, UNK]]}, ValueError, "1 rows of 2 steps"),
        ({"output": [UNK]}, ValueError, "needs two axes"),
        ({"output": [[99]]}, ValueError, "the id 99"),
        ({"attention": ONE[0]}, ValueError, "needs the axes 'bts'"),
        ({"attention_axes": "btt"}, ValueError, "once each"),
        ({"vocab": Vocab(["a", "b"])}, ValueError, "no unk token"),
    ],
)
def test_what_does_not_line_up_is_refused(change, error, message):
    given = {"output": [[UNK]], "attention": ONE, "source_tokens": [list("abc")], "vocab": VOCAB}
    with pytest.raises(error, match=message):
        replace_unk(**{**given, **change})


@pytest.fixture
def example(one_torch_thread):
    return runpy.run_path(str(ROOT / "examples" / "restore_names.py"))


@pytest.mark.main_env
def test_the_example_restores_names_that_its_model_cannot_write(example, capsys):
    example["main"](["--steps", "100"])
    output = capsys.readouterr().out
    lines = int(re.search(r"(\d+) lines of new speakers", output)[1])
    before, after = re.search(r"(\d+) from the model alone, (\d+) after", output).groups()
    assert int(before) == 0
    assert int(after) > 0.9 * lines


@pytest.mark.main_env
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_example_reads_a_play_however_it_was_saved(example, tmp_path, encoding):
    play = "Zoë:\r\nSpeak: now.\r\nMore:\r\nof it\r\n \r\n\r\nALL: \r\nAy.\r\n\r\nMute:\r\n\r\n"
    (tmp_path / "play.txt").write_bytes(play.encode(encoding))
    speeches = example["read_speeches"](tmp_path / "play.txt")
    assert speeches == [("Zoë", "Speak: now."), ("ALL", "Ay.")]
