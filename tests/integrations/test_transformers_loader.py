"""use_loader in real Trainers."""

import shutil

import numpy as np
import pytest

import batchkit as bk
from batchkit.integrations.transformers import track_rows, use_loader
from batchkit.transforms import Filter
from tests.compatibility.samples import STORED
from tests.integrations.transformers_tiny import (
    Noted,
    causal_model,
    collate,
    make_loader,
    make_trainer,
    samples,
    tokenizer,
    watch,
    weights,
)
from tests.support import Stream

pytestmark = [pytest.mark.main_env, pytest.mark.usefixtures("one_torch_thread")]

SAVING = {"save_strategy": "steps", "save_steps": 1}


def fed(folder, loader, **options):
    trainer = make_trainer(folder, None, **options)
    use_loader(trainer, loader)
    return trainer, watch(trainer)


@pytest.mark.parametrize("backend_name", [None, "numpy"])
def test_the_weights_equal_those_from_the_trainers_own_loader(backend_name, tmp_path):
    import transformers

    trainer, seen = fed(tmp_path, make_loader(samples(10), backend=backend_name, index_field="row"))
    trainer.train()
    assert seen == [[0, 1, 2], [3, 4, 5], [6, 7, 8], [9]] * 2

    plain = make_trainer(tmp_path, samples(10), train_sampling_strategy="sequential")
    # torch's DataLoader takes a seed from the global generator, which would move the dropout.
    batches = list(plain.get_train_dataloader())
    plain.get_train_dataloader = lambda: batches
    transformers.set_seed(plain.args.seed)
    plain.train()
    assert weights(trainer) == weights(plain)


@pytest.mark.parametrize("accumulation", [1, 2])
def test_a_resume_from_any_step_gives_the_same_weights_and_reads_no_earlier_row(
    accumulation, tmp_path
):
    read = []

    def start(**options):
        loader = make_loader(Noted(13, read), shuffle=True)
        return fed(tmp_path, loader, gradient_accumulation_steps=accumulation, **options)

    whole, seen = start(**SAVING)
    whole.train()
    assert seen[:5] != seen[5:] and sorted(read) == sorted([*range(13)] * 2)
    ends = [1, 2, 3, 4, 5, 6, 7, 8, 9] if accumulation == 1 else [2, 4, 5, 7, 9]
    for step, done in enumerate(ends, 1):
        resumed, rest = start()
        read.clear()
        resumed.train(resume_from_checkpoint=str(tmp_path / f"checkpoint-{step}"))
        assert rest == seen[done:]
        assert read == [row for rows in rest for row in rows]
        assert weights(resumed) == weights(whole)


@pytest.mark.parametrize(
    "make",
    [
        lambda: make_loader(Stream(samples(8)), shuffle_window=4),
        lambda: make_loader(samples(9), shuffle=True, transform=Filter(lambda row: row["label"])),
        lambda: make_loader(samples(8), shuffle=True, batches_per_epoch=3, num_workers=1),
    ],
)
def test_streams_filters_and_endless_loaders_resume_in_a_later_epoch(make, tmp_path):
    options = {"max_steps": 7, "gradient_accumulation_steps": 2}
    whole, seen = fed(tmp_path, make(), **options, **SAVING)
    whole.train()
    for step in (3, 4):
        resumed, rest = fed(tmp_path, make(), **options)
        resumed.train(str(tmp_path / f"checkpoint-{step}"))
        assert len(rest) >= 7 - step and rest == seen[-len(rest) :]
        assert weights(resumed) == weights(whole)


def test_a_stop_within_an_accumulation_loses_no_fetched_batch(tmp_path):
    import transformers

    class Stop(transformers.TrainerCallback):
        def on_substep_end(self, args, state, control, **rest):
            control.should_training_stop = state.global_step == 1

    options = {"gradient_accumulation_steps": 2, "num_train_epochs": 1, "save_strategy": "epoch"}
    stopped, _ = fed(tmp_path, make_loader(samples(12)), **options)
    stopped.add_callback(Stop)
    stopped.train()
    resumed, rest = fed(tmp_path, make_loader(samples(12)), **options)
    resumed.train(resume_from_checkpoint=True)
    assert rest == [[6, 7, 8], [9, 10, 11]]


@pytest.mark.parametrize("tracks_first", [True, False])
def test_track_rows_names_the_loaders_rows(tracks_first, tmp_path):
    trainer, records = make_trainer(tmp_path, None, gradient_accumulation_steps=2, **SAVING), []
    loader = make_loader(samples(7), shuffle=True, pad_last=True)
    calls = [lambda: use_loader(trainer, loader), lambda: track_rows(trainer, records.append)]
    for call in reversed(calls) if tracks_first else calls:
        call()
    seen = watch(trainer)
    trainer.train()
    assert [record.indices.tolist() for record in records] == seen
    real = np.concatenate([record.indices[record.valid] for record in records])
    assert sorted(real) == sorted([*range(7)] * 2)
    for_users = trainer.get_train_dataloader(), trainer.callback_handler.train_dataloader
    for batches in for_users:
        assert set(next(iter(batches))) == {"input_ids", "attention_mask", "labels"}

    whole = seen.copy()
    records.clear()
    trainer.train(str(tmp_path / "checkpoint-1"))
    assert [record.indices.tolist() for record in records] == whole[2:]


def test_a_checkpoint_that_would_lose_rows_is_refused_with_a_way_on(tmp_path):
    trainer, _ = fed(tmp_path, make_loader(samples(12)), **SAVING, max_steps=2)
    trainer.train()
    checkpoint = tmp_path / "checkpoint-1"
    other, seen = fed(tmp_path, make_loader(samples(12), 2), max_steps=2)
    with pytest.raises(bk.StateError, match=r"(?s)4 batches an epoch.*are 6.*batches_per_epoch"):
        other.train(str(checkpoint))
    position = checkpoint / "batchkit_loader_0.json"
    position.write_text("{")
    with pytest.raises(bk.StateError, match="damaged"):
        trainer.train(str(checkpoint))
    position.unlink()
    with pytest.raises(bk.StateError, match=r"(?s)does not exist.*ignore_data_skip"):
        trainer.train(str(checkpoint))
    other.args.ignore_data_skip = True
    other.train(str(checkpoint))
    assert seen == [[0, 1]]


def test_with_batches_per_epoch_the_batch_size_may_change(tmp_path):
    first, _ = fed(tmp_path, make_loader(samples(20), batches_per_epoch=2), **SAVING)
    first.train()
    later, seen = fed(tmp_path, make_loader(samples(20), 2, batches_per_epoch=2))
    later.train(str(tmp_path / "checkpoint-1"))
    assert seen == [[3, 4], [5, 6], [7, 8]]


def test_a_stored_position_still_resumes(tmp_path):
    trainer, _ = fed(tmp_path, make_loader(samples(12)), **SAVING, max_steps=1)
    trainer.train()
    shutil.copy(STORED / "trainer/batchkit_loader_0.json", tmp_path / "checkpoint-1")
    resumed, seen = fed(tmp_path, make_loader(samples(12), shuffle=True), max_steps=4)
    resumed.train(str(tmp_path / "checkpoint-1"))
    assert seen == [batch.indices.tolist() for batch in make_loader(samples(12), shuffle=True)][1:]


def test_the_model_gets_what_the_trainers_own_loader_gives_it(tmp_path):
    import torch
    import transformers

    rows = [{"input_ids": row["input_ids"], "text": row["text"]} for row in samples(5)]
    flatten = transformers.DataCollatorWithFlattening(
        return_flash_attn_kwargs=True, return_seq_idx=True
    )
    for collator in (flatten, transformers.DataCollatorWithPadding(tokenizer()), collate):
        options = {"collator": collator, "train_sampling_strategy": "sequential"}
        trainer = make_trainer(tmp_path, rows, model=causal_model(), **options)
        wanted = [dict(batch) for batch in trainer.get_train_dataloader()]
        forked = bk.Processes("fork")  # A fresh worker would import transformers.
        use_loader(trainer, bk.Loader(rows, 3, collate_fn=collator, num_workers=1, pool=forked))
        torch.testing.assert_close(list(trainer.get_train_dataloader()), wanted)


@pytest.mark.parametrize("options", [{}, {"transform": Filter(len), "num_workers": 1}])
def test_an_unused_column_need_not_be_one_that_collates(options, tmp_path):
    rows = [{**row, "spans": row["input_ids"]} for row in samples(4)]
    loader = make_loader(rows, **options)
    trainer, seen = fed(tmp_path, loader, max_steps=4)
    trainer.train()
    assert seen == [[0, 1, 2], [3]] * 2
    with pytest.raises(bk.CollateError, match="spans"):  # Elsewhere the loader is as it was.
        loader.peek()


def test_user_code_may_read_an_unused_column_and_what_it_adds_is_kept(tmp_path):
    def collate_fn(rows):
        assert all(row["text"] == row.get("text") == row.pop("text") for row in rows)
        assert not any(row.get("text") for row in rows)
        return {**collate(rows), "size": [1] * len(rows)}

    def batch_transform(batch):
        return {**batch, "size": [len(text) for text in batch["text"]]}

    for loader in (
        bk.Loader(samples(3), 3, collate_fn=collate_fn),
        make_loader(samples(3), batch_transform=batch_transform),
    ):
        (inputs,) = fed(tmp_path, loader)[0].get_train_dataloader()
        assert set(inputs) == {"input_ids", "attention_mask", "labels", "size"}


def test_pad_last_adds_no_row_to_the_loss(tmp_path):
    loader = make_loader(samples(4), pad_last=True)
    trainer, seen = fed(tmp_path, loader)
    trainer.train()
    assert seen == [[0, 1, 2], [3]] * 2
    assert [batch.size for batch in loader] == [3, 3]


def test_misuse_is_explained(tmp_path):
    trainer = make_trainer(tmp_path, None)
    with pytest.raises(TypeError, match=r"needs a transformers\.Trainer"):
        use_loader(make_loader([]), trainer)
    with pytest.raises(TypeError, match=r"takes a bk\.Loader"):
        use_loader(trainer, samples(3))
    for rows, message in [([(1, 2)], "samples that are dicts"), ([{"x": 1}], "Rename")]:
        use_loader(trainer, bk.Loader(rows))
        with pytest.raises(bk.CollateError, match=message):
            trainer.train()
    trainer.args.auto_find_batch_size = True
    with pytest.raises(ValueError, match="auto_find_batch_size"):
        use_loader(trainer, make_loader([]))
