"""A tiny classifier and its data. A row's first token is its number plus one."""

import numpy as np

import batchkit as bk


def samples(count):
    return [
        {"input_ids": [row + 1] * (1 + row * 7 % 5), "label": row % 3, "text": f"row {row}"}
        for row in range(count)
    ]


class Noted(bk.sources.Source):
    """Adds the rows that are read to a list. With a fingerprint, none is read to make one."""

    def __init__(self, count, read):
        self.rows, self.noted = samples(count), read

    def __len__(self):
        return len(self.rows)

    def read(self, rows, empty):
        self.noted += rows.tolist()
        return {name: [self.rows[row][name] for row in rows] for name in self.rows[0]}

    def fingerprint(self):
        return "samples"


def table(count):
    import datasets

    return datasets.Dataset.from_list(samples(count))


def collate(rows):
    import torch

    assert all("text" not in row for row in rows), "unused columns are removed"
    ids = [torch.tensor(row["input_ids"]) for row in rows]
    ids = torch.nn.utils.rnn.pad_sequence(ids, batch_first=True)
    batch = {"input_ids": ids, "attention_mask": (ids > 0).long()}
    if "label" in rows[0]:
        batch["labels"] = torch.tensor([row["label"] for row in rows])
    return batch


def bert(head="BertForSequenceClassification", labels=3):
    import transformers

    transformers.set_seed(0)
    config = transformers.BertConfig(
        vocab_size=32,
        hidden_size=8,
        num_hidden_layers=1,
        num_attention_heads=1,
        intermediate_size=8,
        max_position_embeddings=8,
        num_labels=labels,
    )
    return getattr(transformers, head)(config)


def causal_model(kind="Llama", attention=None):
    import transformers

    transformers.set_seed(0)
    config = getattr(transformers, f"{kind}Config")(
        vocab_size=32,
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
        **dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0),
        max_position_embeddings=16,
        initializer_range=0.5,
        bos_token_id=1,
        eos_token_id=2,
    )
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)


def tokenizer():
    """Its words are the numbers from 3 to 31, and each is its own id."""
    import tokenizers
    import transformers

    words = ["<pad>", "<s>", "</s>", *map(str, range(3, 32))]
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(words)}))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = dict(zip(["pad_token", "bos_token", "eos_token"], words))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **special)


def trl_trainer(kind, folder, count, **options):
    import datasets
    import trl

    texts = [" ".join([str(row + 3)] * (1 + row % 3)) for row in range(count)]
    if kind == "SFT":
        rows, more = [{"text": f"{text} 31"} for text in texts], {}
    else:
        rows = [{"prompt": text, "chosen": " 30", "rejected": " 31 29"} for text in texts]
        more = {"ref_model": causal_model()}
    return getattr(trl, f"{kind}Trainer")(
        causal_model(),
        args=getattr(trl, f"{kind}Config")(str(folder), **arguments(**options)),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer(),
        **more,
    )


def arguments(**options):
    return {
        "per_device_train_batch_size": 3,
        "per_device_eval_batch_size": 4,
        "num_train_epochs": 2,
        "learning_rate": 0.01,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "use_cpu": True,
        **options,
    }


def make_trainer(folder, data, *, cls=None, model=None, collator=collate, evals=None, **options):
    import transformers

    args = transformers.TrainingArguments(str(folder), **arguments(**options))
    return (cls or transformers.Trainer)(
        model or bert(), args, data_collator=collator, train_dataset=data, eval_dataset=evals
    )


def make_loader(data, batch_size=3, **options):
    fields = {"input_ids": bk.Pad(mask="attention_mask")}
    return bk.Loader(data, batch_size, fields=fields, **options)


def watch(trainer):
    """The rows of each batch that really enters the model from now on."""
    seen = []

    def note(model, args, kwargs):
        assert not [key for key in kwargs if "batchkit" in key]
        seen.append((kwargs["input_ids"][:, 0] - 1).tolist())

    trainer.model.register_forward_pre_hook(note, with_kwargs=True)
    return seen


def weights(trainer):
    return np.concatenate([p.detach().numpy().ravel() for p in trainer.model.parameters()]).tolist()
