"""Train a tiny model that does not know most names, and get them back with replace_unk.

    python examples/restore_names.py [PLAY.txt]

The model turns a line of a script, "ROMEO: I dreamt a dream.", into "I dreamt a dream. said ROMEO".
It is tested on speakers that it has never seen, whose names mostly come out as <unk>. replace_unk
puts the source word that it attended to in each such place.

PLAY.txt has speeches between blank lines, each under a line such as "ROMEO:", as Tiny Shakespeare
does. Without it, the speeches are made up. Needs torch; downloads nothing.
"""

import argparse
import json
import re
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

import batchkit as bk
from batchkit.text import Encode, Vocab, replace_unk, tokenize

LONGEST_LINE = 10  # In tokens.
WIDTH = 64


def read_speeches(path):
    """The speaker and first line of each speech."""
    data = Path(path).read_bytes()
    text = data.decode(json.detect_encoding(data))  # UTF-8, or UTF-16 as Windows may save it.
    lines = "\n".join(line.strip() for line in text.splitlines())
    return re.findall(r"(?:\A|\n\n)\n*([^\n:]{1,30}):\n([^\n]+)", lines)


def made_up_speeches():
    rng = np.random.default_rng(0)
    syllables = ["ba", "cor", "del", "fi", "gon", "lu", "mar", "no", "pe", "ros", "ti", "val"]
    words = re.findall(r"\w+", "I thou we shall not go stay love fear the king night")
    names = ["".join(rng.choice(syllables, 3)).title() for _ in range(300)]
    shares = 1 / np.arange(1, 301)
    speakers = rng.choice(names, 2000, p=shares / shares.sum()).tolist()
    return [(name, " ".join(rng.choice(words, rng.integers(2, 6))) + ".") for name in speakers]


def split(speeches):
    """Rows to train on, and those of every fifth speaker to test on."""
    held_out = set(sorted({name for name, _ in speeches})[::5])
    train, test = [], []
    for name, line in speeches:
        if len(tokenize(line)) <= LONGEST_LINE:
            row = {"source": f"{name}: {line}", "target": f"{line} said {name}"}
            (test if name in held_out else train).append(row)
    return train, test


class Model(nn.Module):
    """An encoder and a decoder. A word reaches the output only by being attended to."""

    def __init__(self, size):
        super().__init__()
        self.embed = nn.Embedding(size, WIDTH)
        self.encoder = nn.GRU(WIDTH, WIDTH // 2, batch_first=True, bidirectional=True)
        self.decoder = nn.GRU(WIDTH, WIDTH, batch_first=True)
        self.out = nn.Linear(WIDTH, size)

    def forward(self, source, mask, written):
        words = self.embed(source)
        unpadded = nn.utils.rnn.pack_padded_sequence(words, mask.sum(1), True, False)
        keys = nn.utils.rnn.pad_packed_sequence(self.encoder(unpadded)[0], True)[0]
        queries = self.decoder(self.embed(written))[0]
        scores = queries @ keys.transpose(1, 2) / WIDTH**0.5
        attention = scores.masked_fill(~mask[:, None], -torch.inf).softmax(2)
        return self.out(attention @ words), attention


def train(model, rows, vocab, encode_source, steps):
    encode = encode_source + Encode(vocab, "target", bos=True, eos=True)
    encoded = bk.sources.Cached(rows, encode)
    loader = bk.Loader(
        encoded,
        batch_sampler=bk.ByLength([len(row["source"]) for row in encoded], batch_size=48),
        batches_per_epoch=steps,
        fields={"source": bk.Pad(vocab.pad_id, mask="mask"), "target": bk.Pad(vocab.pad_id)},
        backend="torch",
    )
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=len(loader))
    for batch in loader:
        target = batch["target"]
        logits, _ = model(batch["source"], batch["mask"], target[:, :-1])
        loss = nn.functional.cross_entropy(
            logits.flatten(0, 1), target[:, 1:].flatten(), ignore_index=vocab.pad_id
        )
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()


@torch.no_grad()
def write(model, batch, vocab):
    """The likeliest token at each step, after a start token, and where the model looked."""
    output = torch.full((batch.size, 1), vocab.bos_id)
    for _ in range(batch["source"].shape[1]):
        logits, attention = model(batch["source"], batch["mask"], output)
        output = torch.cat([output, logits[:, -1:].argmax(2)], 1)
    return output, attention


def evaluate(model, rows, vocab, encode_source):
    """For each row: its text, what the model wrote, and that with the unknown words restored."""
    loader = bk.Loader(
        rows,
        256,
        shuffle=True,
        transform=encode_source + bk.transforms.Select("source"),
        fields={"source": bk.Pad(vocab.pad_id, mask="mask")},
        backend="torch",
    )
    for batch in loader:
        output, attention = write(model, batch, vocab)
        tokens = encode_source.tokens(rows, batch.indices)
        restored = replace_unk(output, attention, tokens, vocab, mask=batch["mask"])
        written = vocab.decode(output, skip_specials=True)
        for text, plain, whole in zip(encode_source.texts(rows, batch.indices), written, restored):
            yield text, plain[: len(whole)], whole


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", nargs="?", help="a play; without it, made-up speeches")
    parser.add_argument("--steps", type=int, default=800, help="how many batches to train on")
    options = parser.parse_args(argv)
    if options.steps < 10:
        parser.error("--steps must be at least 10")
    try:
        speeches = read_speeches(options.path) if options.path else made_up_speeches()
    except (OSError, UnicodeError) as error:
        sys.exit(f"error: cannot read {options.path} as UTF-8 or UTF-16 text: {error}")
    train_rows, test_rows = split(speeches)
    if not (train_rows and test_rows):
        sys.exit(
            f"error: {options.path} has too few speeches. It needs several speakers, each named "
            "on a line such as 'ROMEO:' after a blank line."
        )

    texts = [text for row in train_rows for text in row.values()]
    vocab = Vocab.build(texts, min_count=12, max_size=400, bos="<bos>", eos="<eos>")
    encode_source = Encode(vocab, "source", eos=True)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = Model(len(vocab))
    train(model, train_rows, vocab, encode_source, options.steps)

    before = after = shown = 0
    for text, plain, restored in evaluate(model, test_rows, vocab, encode_source):
        ending = ["said", *(token.text for token in tokenize(text.partition(":")[0]))]
        before += plain[-len(ending) :] == ending
        after += restored[-len(ending) :] == ending
        if shown < 4 and plain != restored:
            shown += 1
            print(
                f"source:   {text}\nmodel:    {' '.join(plain)}\nrestored: {' '.join(restored)}\n"
            )
    print(f"{len(test_rows)} lines of new speakers, with a vocabulary of {len(vocab)} tokens")
    print(f"right name: {before} from the model alone, {after} after replace_unk")


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")  # A terminal may lack a name's letters.
    main()
