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


def test_validate_weighs_each_batch_by_its_size_and_counts_filler(lit, wrap):
    def mean_row(**options):
        loader = wrap(load(lit.POINTS, **options))
        return lit.trainer().validate(lit.Model(), loader, verbose=False)[0]["mean row"]

    assert mean_row() == pytest.approx(5)
    *_, last = load(lit.POINTS, pad_last=True)
    assert mean_row(pad_last=True) == pytest.approx((55 + last.indices[-1]) / 12)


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


def test_after_a_resume_from_a_last_step_lightning_restarts_epochs_for_any_loader(lit, tmp_path):
    """The limit that the docs give. Once Lightning mends it, they should drop it."""
    import torch

    def steps_from(start):
        model = lit.Model()
        model.training_step = lambda batch: model.linear(batch["x"]).sum()
        save = lit.checkpoints(tmp_path, filename="{step}", enable_version_counter=False, **STEP)
        trainer = lit.trainer(save, max_epochs=2)
        trainer.fit(model, torch.utils.data.DataLoader(lit.POINTS, 4), ckpt_path=start)
        return trainer.global_step

    starts = [None, tmp_path / "step=3.ckpt", tmp_path / "step=4.ckpt"]
    assert list(map(steps_from, starts)) == [6, 6, 7]


def test_where_lightning_rebuilds_a_batch_index_field_carries_the_rows(lit):
    class Rebuilt(lit.Model):
        def predict_step(self, batch):
            return batch["row"].tolist(), hasattr(batch, "indices")

    loader = load(lit.POINTS[:3], pad_last=True, index_field="row")
    assert lit.trainer(precision="64-true").predict(Rebuilt(), loader) == [([0, 1, 2, -1], False)]
