"""track_rows in real Trainers."""

import itertools
import runpy
import weakref

import numpy as np
import pytest

import batchkit as bk
from batchkit.integrations.transformers import Record, ToParquet, track_rows
from tests.integrations.transformers_tiny import (
    arguments,
    bert,
    collate,
    make_trainer,
    samples,
    table,
    watch,
    weights,
)
from tests.support import ROOT, indices, run_python

pytestmark = [pytest.mark.main_env, pytest.mark.usefixtures("one_torch_thread")]


def tracked(trainer, embeddings=None):
    records = []
    track_rows(trainer, records.append, embeddings)
    return records


def real_rows(records):
    return sorted(row for record in records for row in record.indices[record.valid].tolist())


def cross_entropy(record):
    chosen = record.logits[np.arange(len(record.labels)), record.labels]
    return np.logaddexp.reduce(record.logits, axis=1) - chosen


CASES = {
    "plain": {},
    "accumulation": {"gradient_accumulation_steps": 3},
    "workers": {"dataloader_num_workers": 2},
    "persistent workers": {"dataloader_num_workers": 1, "dataloader_persistent_workers": True},
    "length grouping": {"train_sampling_strategy": "group_by_length"},
    "rebalancing": {"train_sampling_strategy": "batch_rebalance", "gradient_accumulation_steps": 4},
    "label smoothing": {"label_smoothing_factor": 0.1},
    "recomputation": {"activation_checkpointing": True},
    "bfloat16": {"bf16": True},
}


@pytest.mark.parametrize(
    ("source", "case"), [*((table, case) for case in CASES), (samples, "accumulation")]
)
def test_records_name_the_rows_that_the_model_saw_and_weights_do_not_change(tmp_path, source, case):
    def make():
        options = {"evals": source(7), "eval_strategy": "epoch", **CASES[case]}
        return make_trainer(tmp_path, source(13), **options)

    plain = make()
    plain.train()
    trainer = make()
    seen, records = watch(trainer), tracked(trainer, "bert.encoder.layer.0.output")
    trainer.train()

    assert indices(records) == seen
    assert all(record.labels.tolist() == (record.indices % 3).tolist() for record in records)
    for phase, count in {"train": 13, "eval": 7}.items():
        assert real_rows(r for r in records if r.phase == phase) == sorted([*range(count)] * 2)
    assert weights(trainer) == weights(plain)
    assert trainer.state.log_history[0]["eval_loss"] == plain.state.log_history[0]["eval_loss"]


def test_micro_batches_of_an_accumulation_share_a_step_and_keep_their_own_loss(tmp_path):
    trainer = make_trainer(tmp_path, table(13), gradient_accumulation_steps=2)
    trainer.model_accepts_loss_kwargs = False
    records = tracked(trainer)
    trainer.train()
    assert [record.step for record in records] == [0, 0, 1, 1, 2, 3, 3, 4, 4, 5]
    for record in records:
        assert (record.phase, record.split, record.embeddings) == ("train", "train", None)
        assert record.loss == pytest.approx(cross_entropy(record).mean(), rel=1e-5)


@pytest.mark.parametrize("step", [2, 3, 4])
def test_resumed_run_gives_the_remaining_records_and_the_same_weights(tmp_path, step):
    options = {"gradient_accumulation_steps": 2, "save_strategy": "steps", "save_steps": step}
    whole = make_trainer(tmp_path, table(13), **options)
    all_records = tracked(whole)
    whole.train()
    resumed = make_trainer(tmp_path, table(13), **options)
    seen, records = watch(resumed), tracked(resumed)
    resumed.train(resume_from_checkpoint=str(tmp_path / f"checkpoint-{step}"))
    assert indices(records) == seen == indices(r for r in all_records if r.step >= step)
    assert records[0].step == step
    assert weights(resumed) == weights(whole)


def test_prediction_without_labels_gives_the_logits_and_embeddings_of_each_row(tmp_path):
    trainer = make_trainer(tmp_path, None)
    records = tracked(trainer, trainer.model.bert.pooler)
    output = trainer.predict(table(6).remove_columns("label"))
    assert indices(records) == [[0, 1, 2, 3], [4, 5]]
    assert {(r.phase, r.split, r.loss, r.labels) for r in records} == {
        ("predict", "test", None, None)
    }
    assert np.concatenate([r.logits for r in records]).tolist() == output.predictions.tolist()
    batch = collate(list(table(4).remove_columns(["label", "text"])))
    pooled = trainer.model.bert(**batch).pooler_output.detach()
    np.testing.assert_allclose(records[0].embeddings, pooled.numpy(), atol=1e-6)


def test_several_evaluation_datasets_are_told_apart(tmp_path):
    trainer = make_trainer(tmp_path, None, evals={"a": table(2), "b": table(3)})
    records = tracked(trainer)
    metrics = trainer.evaluate()
    assert [(r.phase, r.split, r.indices.tolist()) for r in records] == [
        ("eval", "eval_a", [0, 1]),
        ("eval", "eval_b", [0, 1, 2]),
    ]
    assert records[1].loss == pytest.approx(metrics["eval_b_loss"])


def test_workers_that_ran_before_tracking_began_are_tracked_too(tmp_path):
    trainer = make_trainer(tmp_path, None, evals=table(5), **CASES["persistent workers"])
    trainer.evaluate()
    records = tracked(trainer)
    trainer.evaluate()
    assert indices(records) == [[0, 1, 2, 3], [4]]
    with pytest.raises(bk.SourceError, match=r"(?s)first dataset again.*predict"):
        trainer.evaluate(table(2))
    trainer.predict(table(2))
    assert indices(records)[-1] == [0, 1]


def test_tokenizer_collator_and_model_init_work(tmp_path):
    import transformers

    vocab = {word: i for i, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"])}
    trainer = transformers.Trainer(
        model_init=lambda: bert(),
        args=transformers.TrainingArguments(str(tmp_path), **arguments(num_train_epochs=1)),
        train_dataset=table(7),
        processing_class=transformers.BertTokenizer(vocab=vocab),
    )
    records = tracked(trainer, trainer.model.bert.pooler)
    trainer.train()
    assert real_rows(records) == [*range(7)]
    assert [record.embeddings.shape for record in records] == [(3, 8), (3, 8), (1, 8)]


def test_arguments_model_and_loaders_that_the_user_asks_for_are_untouched(tmp_path):
    trainer = make_trainer(tmp_path, table(4), evals=table(4))
    before = trainer.args.to_dict()
    records = tracked(trainer, "bert.pooler")
    trainer.train()
    assert trainer.args.to_dict() == before and trainer.args.remove_unused_columns
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in trainer.model.modules())
    for loader in (trainer.get_train_dataloader(), trainer.get_eval_dataloader()):
        batch = next(iter(loader))
        assert set(batch) == {"input_ids", "attention_mask", "labels"}
        trainer.prediction_step(trainer.model, batch, True)
    assert len(records) == 4


def test_the_trainers_callbacks_and_kept_loaders_give_plain_batches(tmp_path):
    import transformers

    class Looks(transformers.TrainerCallback):
        def __init__(self, trainer):
            self.trainer = weakref.proxy(trainer)  # Its workers should end with it.

        def on_train_begin(self, *args, train_dataloader, **kwargs):
            self.look(train_dataloader, self.trainer.get_train_dataloader())

        def on_evaluate(self, *args, eval_dataloader, **kwargs):
            self.look(eval_dataloader, self.trainer.get_eval_dataloader())

        def look(self, *loaders):
            for batch in itertools.chain(*loaders):
                assert set(batch) == {"input_ids", "attention_mask", "labels"}
                self.trainer.prediction_step(self.trainer.model, batch, True)

    def run(track):
        options = {"evals": table(5), "eval_strategy": "epoch", **CASES["persistent workers"]}
        trainer = make_trainer(tmp_path, table(4), **options)
        trainer.add_callback(Looks(trainer))
        records = tracked(trainer) if track else []
        trainer.train()
        return weights(trainer), [record.phase for record in records]

    assert run(True) == (run(False)[0], ["train", "train", "eval", "eval"] * 2)


def test_a_loss_that_is_a_vector_is_not_taken_for_the_logits(tmp_path):
    import torch

    class Model(torch.nn.Embedding):
        def forward(self, input_ids, attention_mask, labels):
            logits = super().forward(input_ids[:, 0])
            return torch.nn.functional.cross_entropy(logits, labels)[None], logits

    trainer = make_trainer(tmp_path, None, model=Model(8, 3))
    records = tracked(trainer)
    output = trainer.predict(table(5))
    assert np.concatenate([r.logits for r in records]).tolist() == output.predictions.tolist()


def test_dropped_trainer_is_freed_at_once(tmp_path):
    trainer = make_trainer(tmp_path, table(3))
    tracked(trainer)
    trainer.train()
    reference = weakref.ref(trainer)
    del trainer
    assert reference() is None


def test_method_assigned_to_the_trainer_beforehand_still_runs(tmp_path):
    trainer = make_trainer(tmp_path, table(3), num_train_epochs=1)
    trainer.compute_loss = lambda model, inputs, **kwargs: model(**inputs).loss * 0 + 7
    records = tracked(trainer)
    trainer.train()
    assert [record.loss for record in records] == [7]


def test_custom_loss_is_reported_and_rows_drawn_twice_are_no_filler(tmp_path):
    import transformers

    class Doubled(transformers.Trainer):
        def _get_train_sampler(self, dataset):
            return [2, 2, 0]

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return 2 * model(**inputs).loss

    trainer = make_trainer(tmp_path, table(3), cls=Doubled, num_train_epochs=1)
    records = tracked(trainer)
    trainer.train()
    assert real_rows(records) == [0, 2, 2]
    assert records[0].loss == pytest.approx(2 * cross_entropy(records[0]).mean(), rel=1e-5)


def test_question_answering_gives_start_and_end_logits_on_the_last_axis(tmp_path):
    trainer = make_trainer(tmp_path, None, model=bert("BertForQuestionAnswering", 2))
    records = tracked(trainer)
    output = trainer.predict(table(3).remove_columns("label"))
    assert records[0].logits.tolist() == np.stack(output.predictions, -1).tolist()


def test_generation_gives_the_logits_of_the_pass_with_labels(tmp_path):
    import torch
    import transformers

    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 1}
    config = transformers.T5Config(vocab_size=16, decoder_start_token_id=0, **sizes)
    model = transformers.T5ForConditionalGeneration(config)
    options = arguments(predict_with_generate=True, generation_max_length=4)
    args = transformers.Seq2SeqTrainingArguments(str(tmp_path), **options)
    trainer = transformers.Seq2SeqTrainer(model, args)
    records = tracked(trainer, "encoder")
    ids = [[2, 3, 4], [5, 6, 7]]
    trainer.predict([{"input_ids": row, "labels": row} for row in ids])
    trainer.predict([{"input_ids": row} for row in ids])
    expected = model(input_ids=torch.tensor(ids), labels=torch.tensor(ids))
    np.testing.assert_allclose(records[0].logits, expected.logits.detach().numpy(), atol=1e-5)
    assert records[0].embeddings.shape == (2, 3, 8)
    assert (records[1].indices.tolist(), records[1].logits) == ([0, 1], None)


def test_parquet_holds_every_record_without_being_closed(tmp_path):
    import pyarrow.parquet as pq

    def run(callback):
        trainer = make_trainer(tmp_path, table(7), evals=table(5), eval_strategy="epoch")
        track_rows(trainer, callback, "bert.encoder")
        trainer.train()
        trainer.predict(table(3).remove_columns("label"))

    records = []
    run(records.append)
    run(ToParquet(tmp_path / "rows"))
    assert pq.read_table(tmp_path / "rows").to_pylist() == [
        {
            **{name: getattr(r, name) for name in ("phase", "split", "step", "rank", "loss")},
            "row": row,
            "valid": True,
            "logits": r.logits[i].tolist(),
            "labels": None if r.labels is None else r.labels[i],
            "embeddings": r.embeddings[i].tolist(),
        }
        for r in records
        for i, row in enumerate(r.indices)
    ]


def test_parquet_is_written_at_each_checkpoint_and_after_a_failure(tmp_path):
    import pyarrow.parquet as pq
    import transformers

    def steps():
        return sorted(set(pq.read_table(tmp_path / "rows")["step"].to_pylist()))

    class Fail(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step == 3:
                assert steps() == [0, 1]
                raise KeyboardInterrupt

    trainer = make_trainer(tmp_path, table(13), save_strategy="steps", save_steps=2)
    trainer.add_callback(Fail())
    track_rows(trainer, ToParquet(tmp_path / "rows"))
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert steps() == [0, 1, 2]


def test_parquet_holds_little_in_memory_and_never_overwrites(tmp_path):
    import pyarrow.parquet as pq

    rows = {"indices": np.arange(2), "valid": np.array([True, False])}
    arrays = {"logits": np.zeros((2, 1 << 21)), "labels": None, "embeddings": None}
    record = Record(phase="eval", split="eval", step=0, rank=0, loss=None, **rows, **arrays)
    for _ in range(2):
        ToParquet(tmp_path)(record)
    assert pq.read_table(tmp_path, columns=["valid"])["valid"].to_pylist() == [True, False] * 2


def test_bad_arguments_are_refused_and_leave_the_trainer_usable(tmp_path):
    trainer = make_trainer(tmp_path, table(3))
    with pytest.raises(TypeError, match=r"needs a transformers\.Trainer"):
        track_rows(trainer.model, print)
    for callback in ([], ToParquet):
        with pytest.raises(TypeError, match="cannot pass records to its callback"):
            track_rows(trainer, callback)
    for embeddings in ("pooler", bert().bert.pooler):
        with pytest.raises(ValueError, match=r"(?s)no module of.*'bert\.pooler'"):
            track_rows(trainer, print, embeddings)
    track_rows(trainer, print)
    with pytest.raises(ValueError, match="already called"):
        track_rows(trainer, print)


def test_streams_and_dispatched_batches_are_refused(tmp_path):
    stream = table(3).to_iterable_dataset()
    with pytest.raises(bk.SourceError, match="train_dataset is a stream"):
        tracked(make_trainer(tmp_path, stream, max_steps=1))
    trainer = make_trainer(tmp_path, table(3), accelerator_config={"dispatch_batches": True})
    tracked(trainer)
    with pytest.raises(bk.SourceError, match="'test' is a stream"):
        trainer.predict(stream)
    with pytest.raises(bk.SourceError, match="dispatch_batches"):
        trainer.train()


def test_changed_hooks_give_an_error_and_no_record(tmp_path):
    import transformers

    class OtherStep(transformers.Trainer):
        def training_step(self, batch):
            raise AssertionError

    class OtherLoader(transformers.Trainer):
        def get_train_dataloader(self):
            return list(super().get_train_dataloader())

    class Rebuilds(transformers.Trainer):
        def get_batch_samples(self, *args):
            batches, count = super().get_batch_samples(*args)
            return [{key: b[key] for key in ("input_ids", "labels")} for b in batches], count

    with pytest.raises(bk.BackendError, match=r"training_step\(model, inputs\)"):
        tracked(make_trainer(tmp_path, table(3), cls=OtherStep))
    for cls, message in {OtherLoader: "it is a list", Rebuilds: "without its row numbers"}.items():
        trainer = make_trainer(tmp_path, table(3), cls=cls)
        records = tracked(trainer)
        with pytest.raises(bk.BatchkitError, match=message):
            trainer.train()
        assert records == []


def test_outputs_that_do_not_match_the_rows_are_refused(tmp_path):
    trainer = make_trainer(tmp_path, table(3), collator=lambda rows: collate(rows[1:]))
    tracked(trainer)
    with pytest.raises(bk.CollateError, match=r"logits have shape \(2, 3\) for rows"):
        trainer.train()
    trainer = make_trainer(tmp_path, table(3))
    tracked(trainer, "bert.encoder.layer")
    with pytest.raises(ValueError, match=r"'bert\.encoder\.layer' gave no tensor"):
        trainer.train()


def test_module_imports_no_framework_and_names_a_missing_one():
    program = """
        import sys
        import batchkit as bk
        from batchkit.integrations.transformers import ToParquet, track_rows

        assert not {"torch", "transformers", "accelerate", "pyarrow"} & set(sys.modules)
        sys.modules["transformers"] = sys.modules["pyarrow"] = None
        for call in (lambda: track_rows(None, print), lambda: ToParquet("rows")):
            try:
                call()
            except bk.BackendError as error:
                print(error)
    """
    output = run_python(program).stdout
    assert "pip install transformers" in output and "pip install pyarrow" in output


def test_example_finds_the_planted_labels(capsys):
    runpy.run_path(str(ROOT / "examples/wrong_labels.py"))["main"]([])
    assert "16 of the 16 rows" in capsys.readouterr().out


def test_parquet_takes_a_tilde_for_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    ToParquet("~/rows")
    assert [path.name for path in tmp_path.iterdir()] == ["rows"]
