"""Packed rows in real models, in plain loops and under the Trainer."""

import numpy as np
import pytest

import batchkit as bk
from batchkit.integrations.transformers import use_loader
from batchkit.sources import Cached, Subset
from batchkit.text import Packed
from batchkit.transforms import Filter
from tests.integrations.transformers_tiny import bert, causal_model, make_trainer, tokenizer

pytestmark = [pytest.mark.main_env, pytest.mark.usefixtures("one_torch_thread")]

DOCUMENTS = [
    {"input_ids": np.uint16(ids), "labels": np.uint16(ids), "attention_mask": [1] * len(ids)}
    for ids in ([3, 4, 5, 6, 7], [8, 9, 10], [11], [*range(13, 28)], [28, 29, 30, 31])
]
FIELDS = list(DOCUMENTS[0])


def pack(field=FIELDS, **options):
    return Packed(DOCUMENTS, 12, field=field, too_long="split", **options)


def with_mask(row):
    return {**row, "attention_mask": row["segment_ids"] > 0, "labels": row["input_ids"]}


def assert_apart(model, ids, logits, loss=None):
    import torch

    packed, total, count = pack(), 0, 0
    known = {row["input_ids"][0]: row["segment_ids"] for row in packed}
    assert len(ids) == len(known) == 3
    for row, found in zip(ids, logits):
        segments = torch.tensor(known[row[0].item()])
        for own in (segments == number for number in range(1, segments.max() + 1)):
            alone = model(row[own][None]).logits[0]
            assert torch.allclose(found[own], alone, atol=1e-4)
            total += torch.nn.functional.cross_entropy(alone[:-1], row[own][1:], reduction="sum")
            count += len(alone) - 1
    assert loss is None or loss == pytest.approx(total.item() / count, rel=1e-4)


def train_and_check(trainer):
    seen = []
    with trainer.model.register_forward_hook(
        lambda model, args, kwargs, out: seen.append((kwargs["input_ids"], out.logits)),
        with_kwargs=True,
    ):
        loss = trainer.train().training_loss
    assert_apart(trainer.model, *seen[0], loss)


def still_trainer(folder, data=None, model=None, **options):
    options = {"max_steps": 1, "learning_rate": 0.0, "collator": None, **options}
    return make_trainer(folder, data, model=model or causal_model(), **options)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("kind", ["Llama", "GPT2", "Qwen2", "Qwen3"])
def test_a_packed_documents_logits_and_loss_are_its_own_alone(kind, attention):
    model = causal_model(kind, attention)
    (batch,) = bk.Loader(pack(), 3, backend="torch")
    for training in (True, False):
        output = model.train(training)(**{name: value.to("cpu") for name, value in batch.items()})
        assert_apart(model, batch["input_ids"], output.logits, output.loss.item())


def test_every_way_to_a_torch_batch_keeps_documents_apart(tmp_path):
    import torch
    import transformers

    model, packed = causal_model(), pack()
    loaders = [
        (packed, {"num_workers": 1}),
        (packed, {"num_workers": 1, "transform": Filter(len)}),
        (packed, {"device": "cpu", "transform": with_mask}),
        (packed, {"collate_fn": transformers.default_data_collator}),
        (packed, {"fields": {"input_ids": bk.Pad(mask="attention_mask")}}),
        (Subset(packed, [2, 0, 1]), {}),
        (Cached(packed, path=tmp_path / "rows"), {}),
        (iter(packed), {}),
    ]
    batches = [next(iter(bk.Loader(rows, 3, backend="torch", **more))) for rows, more in loaders]
    batches += [bk.batchify(packed, backend="torch"), *torch.utils.data.DataLoader(packed, 3)]
    for batch in batches:
        assert_apart(model, batch["input_ids"], model(**batch).logits)


def test_flash_attention_is_given_the_bounds_that_transformers_would_find():
    from transformers.modeling_flash_attention_utils import prepare_fa_kwargs_from_position_ids

    (batch,) = bk.Loader(pack(), 3, backend="torch")
    (bounds, _), (longest, _) = prepare_fa_kwargs_from_position_ids(batch["position_ids"])
    for side in "qk":
        given = batch[f"cu_seq_lens_{side}"]
        assert (given.tolist(), given.dtype) == (bounds.tolist(), bounds.dtype)
        assert batch[f"max_length_{side}"] == longest


def test_a_mask_that_hides_tokens_of_packed_rows_is_refused():
    loader = bk.Loader(
        pack(), backend="torch", transform=lambda row: {**row, "attention_mask": np.arange(12)}
    )
    with pytest.raises(bk.CollateError, match="hides tokens"):
        loader.peek()


@pytest.mark.parametrize("use_cache", [False, True])
def test_the_trainers_own_loader_keeps_documents_apart(use_cache, tmp_path):
    trainer = still_trainer(tmp_path, pack(), use_cache=use_cache)
    train_and_check(trainer)
    output = trainer.predict(pack())
    ids = bk.batchify(pack(), backend="torch")["input_ids"]
    logits = bk.convert(output.predictions, "torch")
    assert_apart(trainer.model, ids, logits, output.metrics["test_loss"])


@pytest.mark.parametrize("name", ["DataCollatorWithPadding", "DataCollatorForSeq2Seq"])
def test_a_collator_that_would_add_a_mask_is_refused(name, tmp_path):
    import transformers

    trainer = still_trainer(tmp_path, pack(), collator=getattr(transformers, name)(tokenizer()))
    with pytest.raises(ValueError) as caught:
        trainer.train()
    assert "data_collator=transformers.default_data_collator" in str(caught.value.__cause__)


@pytest.mark.parametrize(
    ("packing", "loading", "options"),
    [
        ({}, {"num_workers": 1}, {}),
        ({}, {}, {"use_cache": True, "remove_unused_columns": False}),
        ({"field": "input_ids"}, {"transform": with_mask}, {}),
        ({"positions": "position_ids"}, {"num_workers": 1}, {"use_cache": True}),
    ],
)
def test_use_loader_keeps_documents_apart(packing, loading, options, tmp_path):
    trainer = still_trainer(tmp_path, **options)
    use_loader(trainer, bk.Loader(pack(**packing), 3, **loading))
    train_and_check(trainer)


@pytest.mark.parametrize(
    ("make", "positions", "message"),
    [
        (causal_model, "positions", "gets no position_ids"),
        (lambda: causal_model("Bloom"), "auto", "BloomForCausalLM cannot keep"),
        (lambda: bert("BertForMaskedLM"), "auto", "BertForMaskedLM cannot keep"),
    ],
)
def test_use_loader_refuses_packed_rows_that_the_model_would_mix(
    make, positions, message, tmp_path
):
    trainer = still_trainer(tmp_path, model=make())

    def train(positions):
        rows = Packed(DOCUMENTS[:3], 8, field=FIELDS, positions=positions)
        use_loader(trainer, bk.Loader(rows))
        trainer.train()

    with pytest.raises(bk.CollateError, match=f"(?s){message}.*positions=None"):
        train(positions)
    train(None)
