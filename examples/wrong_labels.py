"""Find the wrong labels in a text classifier's training data by the loss of each row.

    python examples/wrong_labels.py

The reviews are synthetic, and some of their labels are flipped on purpose. A model learns the rule
before it learns the exceptions, so those rows keep a high loss. Needs transformers, accelerate and
torch; downloads nothing.
"""

import argparse
import tempfile

import numpy as np
import transformers

from batchkit.integrations.transformers import track_rows

LABELS = ["negative", "positive"]
OPINIONS = [
    ["dull", "clumsy", "tedious", "flat", "awful", "forgettable"],
    ["moving", "clever", "gripping", "warm", "superb", "memorable"],
]
SUBJECTS = ["plot", "cast", "ending", "score", "script", "dialogue"]
WORDS = ["[PAD]", "[CLS]", "the", "was", "and", *SUBJECTS, *OPINIONS[0], *OPINIONS[1]]


def review(label, rng):
    return " and ".join(
        f"the {rng.choice(SUBJECTS)} was {rng.choice(OPINIONS[label])}"
        for _ in range(rng.integers(1, 4))
    )


def encode(text):
    ids = [WORDS.index(word) for word in ["[CLS]", *text.split()]]
    padding = [0] * (16 - len(ids))
    return {"input_ids": ids + padding, "attention_mask": [1] * len(ids) + padding}


class MeanLoss:
    """The cross-entropy of each row, averaged over the times that training saw it."""

    def __init__(self, count):
        self.sums = np.zeros(count)
        self.visits = np.zeros(count)

    def __call__(self, record):
        if record.phase == "train":
            of_label = record.logits[np.arange(len(record.labels)), record.labels]
            losses = np.logaddexp.reduce(record.logits, axis=1) - of_label
            np.add.at(self.sums, record.indices[record.valid], losses[record.valid])
            np.add.at(self.visits, record.indices[record.valid], 1)

    def means(self):
        return self.sums / np.maximum(self.visits, 1)


def train(dataset, callback):
    transformers.set_seed(0)
    config = transformers.BertConfig(
        vocab_size=len(WORDS),
        hidden_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=64,
        max_position_embeddings=16,
    )
    with tempfile.TemporaryDirectory() as folder:
        args = transformers.TrainingArguments(
            folder,
            num_train_epochs=5,
            per_device_train_batch_size=32,
            learning_rate=5e-3,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            use_cpu=True,
        )
        model = transformers.BertForSequenceClassification(config)
        trainer = transformers.Trainer(model, args, train_dataset=dataset)
        track_rows(trainer, callback)
        trainer.train()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=512)
    parser.add_argument("--wrong", type=int, default=16, help="how many labels to flip")
    options = parser.parse_args(argv)
    if not 0 < options.wrong < options.rows:
        parser.error("--wrong must be above 0 and below --rows")

    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=options.rows)
    texts = [review(label, rng) for label in labels]
    planted = rng.choice(options.rows, options.wrong, replace=False)
    labels[planted] ^= 1

    losses = MeanLoss(options.rows)
    train([{**encode(text), "label": int(label)} for text, label in zip(texts, labels)], losses)

    means = losses.means()
    suspects = np.argsort(-means)[: options.wrong]
    for row in suspects:
        print(f"row {row:4}  loss {means[row]:.2f}  labelled {LABELS[labels[row]]}: {texts[row]}")
    found = np.isin(suspects, planted).sum()
    print(f"{found} of the {options.wrong} rows with the highest loss have a planted wrong label")


if __name__ == "__main__":
    main()
