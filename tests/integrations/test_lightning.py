"""A Loader in Lightning's Trainer."""

import pytest

import batchkit as bk
from tests.support import Stream, indices

pytestmark = [pytest.mark.main_env, pytest.mark.filterwarnings("ignore::UserWarning:lightning")]


@pytest.fixture
def lit():
    from tests.integrations import lightning_model

    return lightning_model


@pytest.fixture(params=["bare", "as_dataloader"])
def wrap(request):
    return (lambda x: x) if request.param == "bare" else bk.integrations.torch.as_dataloader


def load(source, **options):
    return bk.Loader(source, 4, backend="torch", **options)


def test_fit_reshuffles_each_epoch_as_a_plain_loop_does(lit, wrap):
    model, plain = lit.Model(), load(lit.POINTS, shuffle=True)
    with load(lit.POINTS, shuffle=True, num_workers=2) as loader:
        lit.trainer(max_epochs=3).fit(model, wrap(loader), wrap(load(lit.POINTS)))
    assert model.seen == indices(plain) + indices(plain) + indices(plain)
    assert model.seen[:3] != model.seen[3:6]


@pytest.mark.parametrize("options", [{}, {"pad_last": True}, {"pad_last": True, "num_workers": 1}])
def test_no_loop_counts_filler_and_a_plain_loop_still_gets_it(lit, wrap, options):
    with load(lit.POINTS, **options) as loader:
        sizes = [batch.size for batch in loader]
        trainer, model = lit.trainer(max_epochs=1), lit.Model()
        trainer.fit(model, wrap(loader), wrap(loader))
        assert trainer.callback_metrics["trained row"].item() == pytest.approx(5)
        for run in (trainer.validate, trainer.test):
            assert run(model, wrap(loader), verbose=False)[0] == lit.TRUE_METRICS
        assert trainer.predict(model, wrap(loader)) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10]]
        assert [batch.size for batch in loader] == sizes
    assert trainer.callbacks == []


def test_a_generator_that_was_peeked_at_loses_no_row_with_its_filler(lit):
    loader = load(iter(lit.POINTS), pad_last=True)
    loader.peek()
    assert lit.trainer().validate(lit.Model(), loader, verbose=False)[0] == lit.TRUE_METRICS


def test_a_batch_weighs_as_much_as_it_has_rows_whatever_its_first_field(lit):
    rows = [{"ids": [0] * (1 + row["i"]), **row} for row in lit.POINTS]
    loaders = [load(source, fields={"ids": bk.Ragged()}) for source in (Stream(rows), rows[:5])]
    first, second = lit.trainer().validate(lit.Model(), loaders, verbose=False)
    assert first["mean row/dataloader_idx_0"] == pytest.approx(5)
    assert second["mean row/dataloader_idx_1"] == pytest.approx(2)


def test_a_batch_is_not_weighed_by_dropped_rows_or_by_those_of_the_next_loader(lit):
    def drop(batch):
        return {"i": batch["i"][batch["i"] > 2]}

    torchs = lit.torch.utils.data.DataLoader(lit.POINTS, 3)
    loaders = [torchs, load(Stream(lit.POINTS)), torchs, load(lit.POINTS, batch_transform=drop)]
    results = lit.trainer().validate(lit.Model(), loaders, verbose=False)
    means = [logged[f"mean row/dataloader_idx_{n}"] for n, logged in enumerate(results)]
    assert means == pytest.approx([5, 5, 5, 6.5])


def test_a_step_that_is_all_filler_moves_no_weight_and_gives_no_result(lit):
    written = []

    class Writer(lit.lightning.pytorch.callbacks.BasePredictionWriter):
        def write_on_batch_end(self, trainer, module, prediction, *_):
            written.append(prediction)

        def write_on_epoch_end(self, trainer, module, predictions, _):
            written.append(predictions)

    class Plain(lit.Model):
        def configure_optimizers(self):
            return lit.torch.optim.SGD(self.parameters(), 0.1)

    def results(even):
        loader = bk.Loader(lit.POINTS[:5], shard=bk.Shard(1, 2, even=even), backend="torch")
        assert len(loader) == 2 + even
        trainer, model = lit.trainer(Writer("batch_and_epoch"), max_epochs=2), Plain()
        trainer.fit(model, loader, loader)
        logged = {name: value.item() for name, value in trainer.callback_metrics.items()}
        return model.weights(), logged, trainer.predict(model, loader)

    assert results(True) == results(False)
    assert written == [[1], [3], [[1], [3]]] * 2


def test_a_step_in_which_all_training_loaders_give_filler_moves_no_weight(lit):
    class Both(lit.Model):
        def training_step(self, batches):
            return sum(map(super().training_step, batches))

        def configure_optimizers(self):
            return lit.torch.optim.SGD(self.parameters(), 0.1)

    def results(even):
        options = {"shard": bk.Shard(1, 2, even=even), "backend": "torch"}
        trainer, model = lit.trainer(max_epochs=1), Both()
        trainer.fit(model, [bk.Loader(lit.POINTS[:5], **options) for _ in range(2)])
        return model.weights()

    assert results(True) == results(False)


def test_predict_sees_every_row_whether_given_a_loader_or_a_hook(lit, wrap):
    class WithHook(lit.Model):
        def predict_dataloader(self):
            return wrap(load(lit.POINTS))

    wanted = indices(load(lit.POINTS))
    assert lit.trainer().predict(lit.Model(), wrap(load(lit.POINTS))) == wanted
    assert lit.trainer().predict(WithHook()) == wanted


LOADERS = {
    "rows": lambda rows: load(rows, shuffle=True),
    "as_dataloader": lambda rows: bk.integrations.torch.as_dataloader(load(rows, shuffle=True)),
    "cycled": lambda rows: load(rows, shuffle=True, batches_per_epoch=3),
    "stream": lambda rows: load(Stream(rows), shuffle_window=5, batches_per_epoch=3),
    "no length": lambda rows: load(Stream(rows), shuffle_window=5),
    "no length, as_dataloader": lambda rows: bk.integrations.torch.as_dataloader(
        load(Stream(rows), shuffle_window=5)
    ),
}
STEP, EPOCH = {"every_n_train_steps": 1}, {"save_on_train_epoch_end": True}
VALIDATION = {"save_on_train_epoch_end": False}


@pytest.mark.parametrize(
    ("kind", "when", "options"),
    [
        *[(kind, when, {"max_epochs": 3}) for kind in LOADERS for when in (STEP, EPOCH)],
        *[
            (kind, when, {"max_steps": 9, **validation})
            for kind in ("rows", "no length")
            for when in (STEP, EPOCH)
            for validation in ({}, {"val_check_interval": 1.0})
        ],
        *[
            ("rows", when, {"max_epochs": 3, "val_check_interval": interval})
            for when in (STEP, EPOCH, VALIDATION)
            for interval in (1, 2, 1.0)
        ],
    ],
    ids=str,
)
def test_every_checkpoint_resumes_to_the_weights_of_an_unbroken_run(
    lit, kind, when, options, tmp_path
):
    def fit(*callbacks, start=None):
        model, train = lit.Model(), LOADERS[kind](lit.POINTS)
        if "val_check_interval" in options:
            validation = load(lit.POINTS)
        else:
            validation = model.validation_step = None
        lit.trainer(*callbacks, **options).fit(model, train, validation, ckpt_path=start)
        return model

    unbroken = fit(lit.checkpoints(tmp_path, filename="{step}", **when))
    plain = LOADERS[kind](lit.POINTS)
    assert unbroken.seen == indices(plain) + indices(plain) + indices(plain)
    saved = sorted(tmp_path.iterdir())
    assert len(saved) >= 3
    for path in saved:
        resumed = fit(start=path)
        assert resumed.seen == unbroken.seen[int(path.stem.removeprefix("step=")) :], path.name
        assert resumed.weights() == unbroken.weights()


def fitted(lit, train, *callbacks, start=None, **options):
    trainer, model = lit.trainer(*callbacks, **options), lit.Model()
    model.validation_step = None
    trainer.fit(model, train, ckpt_path=start)
    return trainer, model


@pytest.mark.parametrize("kind", ["rows", "stream", "no length"])
@pytest.mark.parametrize("until", [{"max_steps": 9}, {"max_epochs": 3}], ids=str)
def test_an_epoch_that_was_cut_short_is_finished_by_the_resume(lit, kind, until, tmp_path):
    _, unbroken = fitted(lit, LOADERS[kind](lit.POINTS), **until)
    for steps in (1, 3, 5):
        at_its_end = lit.checkpoints(tmp_path, filename="{step}", **EPOCH)
        trainer, _ = fitted(lit, LOADERS[kind](lit.POINTS), at_its_end, max_steps=steps)
        trainer.save_checkpoint(tmp_path / "after.ckpt")
        for path in (tmp_path / "after.ckpt", at_its_end.best_model_path):
            _, resumed = fitted(lit, LOADERS[kind](lit.POINTS), start=path, **until)
            assert resumed.seen == unbroken.seen[steps:], (steps, path)
            assert resumed.weights() == unbroken.weights()


def test_a_resume_with_smaller_batches_cuts_no_later_epoch(lit, tmp_path):
    fitted(lit, load(lit.POINTS), max_steps=2)[0].save_checkpoint(tmp_path / "a.ckpt")
    smaller = bk.Loader(lit.POINTS, 2, backend="torch")
    _, model = fitted(lit, smaller, start=tmp_path / "a.ckpt", max_epochs=2)
    assert [row for rows in model.seen for row in rows] == [8, 9, 10, *range(11)]


def test_after_a_cut_epoch_other_data_starts_a_new_one(lit, tmp_path):
    fitted(lit, load(lit.POINTS), max_steps=1)[0].save_checkpoint(tmp_path / "a.ckpt")
    _, model = fitted(lit, load(lit.POINTS[:5]), start=tmp_path / "a.ckpt", max_epochs=2)
    assert model.seen == [[0, 1, 2, 3], [4]]


def test_the_checkpoints_of_a_run_that_resumed_on_an_epochs_last_step_resume_too(lit, tmp_path):
    def seen(start):
        save = lit.checkpoints(tmp_path, filename="{step}", enable_version_counter=False, **STEP)
        return fitted(lit, LOADERS["rows"](lit.POINTS), save, start=start, max_epochs=3)[1].seen

    unbroken = seen(None)
    for step in (3, 4, 6, 8):
        assert seen(tmp_path / f"step={step}.ckpt") == unbroken[step:]


def test_each_pass_over_the_shorter_of_two_loaders_is_a_new_epoch_also_in_a_resume(lit, tmp_path):
    class Both(lit.Model):
        validation_step = None

        def training_step(self, batches):
            self.seen.append([(batch.epoch, batch.step) for batch in batches])
            return self.linear(batches[0]["x"]).sum()

    def seen(*callbacks, start=None):
        model, loaders = Both(), [load(lit.POINTS[:8]), load(lit.POINTS + lit.POINTS[:9])]
        lit.trainer(*callbacks, max_epochs=2).fit(model, loaders, ckpt_path=start)
        return model.seen

    unbroken = seen(lit.checkpoints(tmp_path, filename="{step}", **STEP))
    assert [shorter[0] for shorter, _ in unbroken] == [0, 0, 1, 1, 2, 3, 3, 4, 4, 5]
    for step in (2, 3, 5, 8):
        assert seen(start=tmp_path / f"step={step}.ckpt") == unbroken[step:]


def test_overfit_batches_gives_the_same_batches_in_each_epoch(lit):
    _, model = fitted(lit, LOADERS["as_dataloader"](lit.POINTS), max_epochs=3, overfit_batches=2)
    assert model.seen == model.seen[:2] * 3


def test_a_search_for_the_learning_rate_leaves_the_epochs_whole(lit, tmp_path):
    class Tuned(lit.Model):
        lr, validation_step = 0.1, None

    trainer, model = lit.trainer(max_epochs=2, default_root_dir=tmp_path), Tuned()
    loader, twin = (LOADERS["rows"](lit.POINTS) for _ in range(2))
    lit.lightning.pytorch.tuner.Tuner(trainer).lr_find(model, loader, num_training=4)
    model.seen.clear()
    trainer.fit(model, loader)
    assert model.seen == indices(twin) + indices(twin)


def test_a_private_name_that_lightning_has_moved_is_an_error(lit, monkeypatch):
    loop = lit.lightning.pytorch.loops.fit_loop._FitLoop
    moved = property(lambda self: self.no_such_name, lambda self, value: None)
    monkeypatch.setattr(loop, "_loaded_from_state_dict", moved, raising=False)
    monkeypatch.setattr(loop, "update_restart_stage", lambda self: None)  # Its own reader.
    with pytest.raises(bk.BackendError, match="has no _loaded_from_state_dict"):
        fitted(lit, load(lit.POINTS), max_epochs=1)


def test_where_lightning_rebuilds_a_batch_index_field_carries_the_rows(lit):
    class Rebuilt(lit.Model):
        def predict_step(self, batch):
            return batch["row"].tolist(), hasattr(batch, "indices")

    loader = load(lit.POINTS[:3], index_field="row")
    assert lit.trainer(precision="64-true").predict(Rebuilt(), loader) == [([0, 1, 2], False)]
