"""Streams under real training loops, which look ahead and save states at their own moments."""

import pytest

import batchkit as bk
from batchkit.sources import Streams

pytestmark = [pytest.mark.main_env, pytest.mark.usefixtures("one_torch_thread")]


def dealt(rows):
    return Streams([rows[first::4] for first in range(4)], lanes=2, shuffle=True)


@pytest.mark.parametrize("options", [{"shuffle_window": 3}, {"batches_per_epoch": 4}])
def test_a_transformers_trainer_resumes_to_the_weights_of_an_unbroken_run(tmp_path, options):
    from batchkit.integrations.transformers import use_loader
    from tests.integrations import transformers_tiny as tiny

    def train(start=None, **saving):
        trainer = tiny.make_trainer(tmp_path, None, max_steps=8, **saving)
        use_loader(trainer, tiny.make_loader(dealt(tiny.samples(14)), **options))
        seen = tiny.watch(trainer)
        trainer.train(start and str(tmp_path / f"checkpoint-{start}"))
        return seen, tiny.weights(trainer)

    seen, weights = train(save_strategy="steps", save_steps=1)
    assert len(seen) == 8
    for step in (3, 7):
        assert train(step) == (seen[step:], weights)


@pytest.mark.filterwarnings("ignore::UserWarning:lightning")
@pytest.mark.parametrize("options", [{"shuffle_window": 3}, {"batches_per_epoch": 3}])
def test_lightning_resumes_to_the_weights_of_an_unbroken_run(tmp_path, options):
    from tests.integrations import lightning_model as lit

    def fit(*callbacks, start=None):
        model = lit.Model()
        model.validation_step = None
        loader = bk.Loader(dealt(lit.POINTS), 4, backend="torch", **options)
        lit.trainer(*callbacks, max_epochs=2).fit(model, loader, ckpt_path=start)
        return model.seen, model.weights()

    seen, weights = fit(lit.checkpoints(tmp_path, filename="{step}", every_n_train_steps=1))
    assert {row for rows in seen for row in rows} == set(range(11))
    for step in (1, 4, 5):
        assert fit(start=tmp_path / f"step={step}.ckpt") == (seen[step:], weights)
