import copy
import logging
import pickle

import numpy as np
import pytest
from gluonts import transform as gt
from gluonts.dataset.common import ListDataset
from gluonts.model.predictor import Predictor

import batchkit as bk
from batchkit.integrations.gluonts import use_batchkit

TORCH = pytest.param("torch", marks=[pytest.mark.main_env, pytest.mark.backend("torch")])
MXNET = pytest.param("mxnet", marks=pytest.mark.backend("mxnet"))


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # Lightning writes its checkpoints there.


def dataset():
    noise = np.random.default_rng(0).normal(size=(6, 60))
    return ListDataset([{"start": "2020-01", "target": 50 + row} for row in noise], "M")


def deepar(framework, **options):
    np.random.seed(0)
    options = {"freq": "M", "prediction_length": 3, "num_layers": 1, "batch_size": 8, **options}
    if framework == "torch":
        import torch
        from gluonts.torch import DeepAREstimator

        torch.manual_seed(0)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = {"max_epochs": 3, "accelerator": "cpu", **quiet}
        return DeepAREstimator(
            hidden_size=4, lr=0.05, num_batches_per_epoch=12, trainer_kwargs=trainer, **options
        )
    import mxnet as mx
    from gluonts.mx import DeepAREstimator, Trainer

    mx.random.seed(0)
    trainer = Trainer(epochs=3, num_batches_per_epoch=12, learning_rate=0.05)
    return DeepAREstimator(num_cells=4, trainer=trainer, **options)


def make_loader(estimator, framework, name, **arguments):
    data = estimator.create_transformation().apply(dataset())
    module = [estimator.create_lightning_module()] if framework == "torch" else []
    return getattr(estimator, f"create_{name}_data_loader")(data, *module, **arguments)


@pytest.mark.parametrize("framework", [TORCH, MXNET])
@pytest.mark.parametrize("workers", [0, 2])
def test_deepar_trains_and_predicts_and_its_predictor_is_plain_gluonts(
    framework, workers, tmp_path, caplog
):
    estimator = use_batchkit(deepar(framework), num_workers=workers)
    made, create = [], estimator.create_training_data_loader

    def note_loader(*args, **kwargs):
        made.append(create(*args, **kwargs))
        return made[-1]

    estimator.create_training_data_loader = note_loader
    predictor = estimator.train(
        dataset(), dataset(), shuffle_buffer_length=16, cache_data=not workers
    )
    [loader] = made
    assert loader.stats().batches == 36
    assert loader.worker_pids == []
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]

    folder = tmp_path / "predictor"
    folder.mkdir()
    predictor.serialize(folder)
    assert not any(b"batchkit" in f.read_bytes() for f in folder.rglob("*") if f.is_file())
    forecasts = list(Predictor.deserialize(folder).predict(dataset()))
    assert [forecast.samples.shape for forecast in forecasts] == [(100, 3)] * 6
    assert np.median([forecast.samples for forecast in forecasts]) == pytest.approx(50, rel=0.25)


@pytest.mark.parametrize("framework", [TORCH, MXNET])
@pytest.mark.parametrize("name", ["training", "validation"])
def test_network_gets_the_batches_that_gluonts_would_give_it(framework, name):
    def first(estimator):
        return next(iter(make_loader(estimator, framework, name)))

    options = {"train_sampler": gt.ValidationSplitSampler(min_future=5)}
    expected = first(deepar(framework, **options))
    got = first(use_batchkit(deepar(framework, **options)))
    assert got.indices.tolist() == [0, 1, 2, 3, 4, 5, 0, 1][: 8 if name == "training" else 6]
    assert list(got) == list(expected)
    for key, value in expected.items():
        assert (type(got[key]), got[key].dtype) == (type(value), value.dtype)
        np.testing.assert_array_equal(*bk.convert([got[key], value], "numpy"))


@pytest.mark.parametrize("framework", [TORCH, MXNET])
def test_later_options_replace_earlier_ones_and_survive_a_copy(framework):
    def rows(estimator):
        return next(iter(make_loader(estimator, framework, "training"))).indices.tolist()

    estimator = use_batchkit(use_batchkit(deepar(framework), seed=1), seed=2)
    expected = rows(use_batchkit(deepar(framework), seed=2))
    assert rows(estimator) == rows(copy.deepcopy(estimator)) == expected
    assert rows(pickle.loads(pickle.dumps(estimator))) == expected
    assert rows(use_batchkit(deepar(framework), seed=1)) != expected


@pytest.mark.parametrize("framework", [TORCH])
def test_error_that_gluonts_swallows_after_a_checkpoint_is_raised(framework, tmp_path):
    class Failing(gt.InstanceSampler):
        def __call__(self, ts):
            if list(tmp_path.rglob("*.ckpt")):
                raise OSError("the disk has gone")
            return np.array([30])

    with pytest.raises(bk.SampleError, match="row 0 failed: OSError: the disk has gone"):
        use_batchkit(deepar(framework, train_sampler=Failing())).train(dataset())


@pytest.mark.parametrize("framework", [TORCH, MXNET])
def test_what_cannot_work_is_refused(framework):
    with pytest.raises(TypeError, match="takes an estimator that has"):
        use_batchkit(object())
    with pytest.raises(TypeError, match="batch_size cannot be passed here"):
        use_batchkit(deepar(framework), batch_size=4)
    with pytest.raises(TypeError, match="workers is not an option"):
        use_batchkit(deepar(framework), workers=2)
    estimator = deepar(framework)
    estimator.create_training_data_loader = lambda *args, **kwargs: []
    with pytest.raises(TypeError, match="none of gluonts' loader functions made"):
        use_batchkit(estimator).train(dataset())


@pytest.mark.main_env
@pytest.mark.backend("torch")
def test_deep_npts_trains_on_batchkit(one_torch_thread):
    from gluonts.torch.model.deep_npts import DeepNPTSEstimator

    estimator = use_batchkit(DeepNPTSEstimator("M", 3, 6, epochs=2, num_batches_per_epoch=3))
    made, create = [], estimator.training_data_loader
    estimator.training_data_loader = lambda *a, **k: made.append(create(*a, **k)) or made[-1]
    forecast = next(iter(estimator.train(dataset()).predict(dataset())))
    assert made[0].stats().batches == 6
    assert np.median(forecast.samples) == pytest.approx(50, rel=0.1)


@pytest.mark.backend("mxnet")
def test_each_member_of_an_ensemble_trains_on_windows_of_its_own():
    from gluonts.mx import NBEATSEnsembleEstimator, Trainer

    trainer = Trainer(epochs=1, num_batches_per_epoch=2, hybridize=False)
    small = {"num_stacks": 1, "widths": [4], "num_block_layers": [1], "trainer": trainer}
    ensemble = use_batchkit(NBEATSEnsembleEstimator("M", 3, [6], ["MAPE"], 2, **small))
    one, other = (
        next(iter(make_loader(each, "mxnet", "training"))) for each in ensemble.estimators
    )
    assert isinstance(one, bk.Batch)
    assert one["past_target"].asnumpy().tolist() != other["past_target"].asnumpy().tolist()
    assert next(iter(ensemble.train(dataset()).predict(dataset()))).mean.shape == (3,)
