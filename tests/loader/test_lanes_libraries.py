"""Streams of Hugging Face and torch iterable datasets."""

import itertools
import json
import random
import re
import threading
from types import SimpleNamespace

import numpy as np
import pytest

import batchkit as bk
from batchkit.sources import Interleave, Streams

pytestmark = pytest.mark.main_env


def load(source, batch_size=4, **options):
    return bk.Loader(source, batch_size, backend="numpy", **options)


def values(batches):
    return [row for batch in batches for row in batch["row"].tolist()]


def torch_dataset(rows, **attributes):
    """``rows(dataset, worker)`` gives the numbers."""
    from torch.utils.data import IterableDataset, get_worker_info

    class Numbers(IterableDataset):
        def __iter__(self):
            return ({"row": row} for row in rows(self, get_worker_info()))

    dataset = Numbers()
    vars(dataset).update(attributes)
    return dataset


def by_worker(dataset, worker):
    return range(worker.id, 100, worker.num_workers)


@pytest.fixture
def hub(tmp_path):
    """120 rows in 6 Parquet files, streamed."""
    import datasets
    import pyarrow as pa
    from pyarrow import parquet

    paths = [str(tmp_path / f"{n}.parquet") for n in range(6)]
    for n, path in enumerate(paths):
        parquet.write_table(pa.table({"row": range(20 * n, 20 * n + 20)}), path)
    return datasets.IterableDataset.from_parquet(paths, cache_dir=str(tmp_path / "cache"))


def test_a_torch_dataset_gives_the_batches_of_a_dataloader_with_a_worker_for_each_lane(any_pool):
    from torch.utils.data import DataLoader, get_worker_info

    dataset = torch_dataset(by_worker)
    with load(Streams(dataset, lanes=2), 8, **any_pool) as loader:
        assert values(loader) == values(DataLoader(dataset, 8, num_workers=2))
    assert get_worker_info() is None


def test_get_worker_info_names_the_lane_among_all_ranks_whenever_a_row_is_read(any_pool):
    from torch.utils.data import get_worker_info

    def rows(dataset, _):
        for _ in range(6):
            info = get_worker_info()
            assert info.dataset is dataset
            yield [info.id, info.num_workers, info.seed - info.id]

    source = Streams(torch_dataset(rows), lanes=4)
    with load(source, 3, shard=bk.Shard(1, 2, even=False), **any_pool) as loader:
        first, second = np.array(values(loader)), np.array(values(loader))
    assert first[:, :2].tolist() == ([[1, 4]] * 3 + [[3, 4]] * 3) * 2
    assert len(set(first[:, 2])) == 1 and first[0, 2] != second[0, 2]


def test_each_lane_has_its_own_copy_of_a_torch_dataset(any_pool):
    def rows(dataset, worker):
        dataset.rng.shuffle(dataset.files)
        dataset.own = dataset.files[worker.id :: worker.num_workers]
        while dataset.own:
            yield dataset.own.pop()

    dataset = torch_dataset(rows, files=list(range(200)), rng=random.Random(0))
    with load(Streams(dataset, lanes=4), **any_pool) as loader:
        first, second = values(loader), values(loader)
    assert sorted(first) == sorted(second) == dataset.files == list(range(200)) and first != second


@pytest.mark.parametrize("batch_size", [1, 64])
@pytest.mark.parametrize("world", [1, 4])
@pytest.mark.parametrize("rows", [5, 100])
def test_lanes_that_open_with_identical_rows_are_an_error(batch_size, world, rows, workers):
    source = Streams(torch_dataset(lambda _, worker: range(rows + 0 * worker.id)), lanes=4)
    with (
        load(source, batch_size, shard=bk.Shard(0, world, even=False), **workers) as loader,
        pytest.raises(bk.SourceError, match=r"lanes . and . .* Numbers does not split itself"),
    ):
        list(itertools.islice(loader, 2))


@pytest.mark.parametrize("rows", [lambda *_: [0] * 9, lambda *_: random.sample(range(9), 9)])
def test_a_torch_dataset_that_never_asks_for_its_worker_is_refused_with_two_ways_out(rows, workers):
    dataset = torch_dataset(rows)
    with (
        load(Streams(dataset, lanes=2), **workers) as loader,
        pytest.raises(bk.SourceError, match=r"(?s)does not split itself.*lanes=1.*\[dataset\] \*"),
    ):
        next(iter(loader))
    assert len(values(load(Streams(dataset, lanes=1)))) == 9
    assert len(values(load(Streams([dataset] * 2)))) == 18


def test_lanes_whose_rows_agree_only_in_their_labels_are_not_taken_for_the_same():
    from PIL import Image

    def pictures(numbers):
        return ((Image.new("L", (2, 2), n), at % 2) for at, n in enumerate(numbers))

    def read(rows):
        source = Streams(torch_dataset(rows), lanes=2)
        return values(load(source, transform=lambda row: {"row": row["row"][1]}))

    assert len(read(lambda *both: pictures(by_worker(*both)))) == 100
    assert len(read(lambda *both: ((object(), n // 2 % 2) for n in by_worker(*both)))) == 100
    with pytest.raises(bk.SourceError, match="does not split itself"):
        read(lambda _, worker: pictures(range(50 + 0 * worker.id)))


def test_a_torch_dataset_that_is_its_own_iterator_is_started_once_in_each_lane():
    from torch.utils.data import IterableDataset, get_worker_info

    class Numbers(IterableDataset):
        def __iter__(self):
            self.rows = iter(by_worker(self, get_worker_info()))
            return self

        def __next__(self):
            return {"row": next(self.rows)}

    assert sorted(values(load(Streams(Numbers(), lanes=2)))) == list(range(100))


def test_a_torch_dataset_may_leave_lanes_without_rows():
    dataset = torch_dataset(lambda _, worker: range(4) if worker.id == 5 else ())
    assert values(load(Streams(dataset), batches_per_epoch=3)) == [0, 1, 2, 3] * 3


def test_a_hugging_face_stream_is_split_by_its_shards(hub, tmp_path, workers):
    source = Streams(hub.map(lambda row: {"row": -row["row"]}), lanes=2)
    for other in (1, 3, 5):
        (tmp_path / f"{other}.parquet").unlink()
    with load(source, shard=bk.Shard(0, 2, even=False), **workers) as loader:
        batches = list(loader)
    assert values(batches) == [-row for row in range(120) if row // 20 % 2 == 0]
    assert [part.tolist() for part in source.locate(batches[-1].indices[-1:])] == [[4], [19]]


def test_a_hugging_face_stream_with_a_shuffle_buffer_resumes_with_every_row_once(hub, workers):
    def rank(number, world):
        source = Streams(hub.shuffle(seed=1, buffer_size=9), lanes=6, shuffle=True)
        loader = load(source, shard=bk.Shard(number, world, even=False), **workers)
        loader.set_epoch(2)
        return loader

    seen, states = [], []
    for number in range(2):
        with rank(number, 2) as loader:
            seen += values(itertools.islice(loader, 5))
            states.append(loader.state_dict())
    for number in range(3):
        with rank(number, 3) as loader:
            loader.load_state_dict(json.loads(json.dumps(states)))
            loader.set_epoch(2)
            seen += values(loader)
    assert sorted(seen) == list(range(120)) != seen


def test_a_hugging_face_shuffle_hears_the_epoch(hub):
    loader = load(Streams(hub.shuffle(seed=1, buffer_size=9), lanes=1))
    first, second = values(loader), values(loader)
    assert first != second and sorted(first) == sorted(second)


def test_a_shuffled_shard_gives_its_own_rows_without_the_threads_that_datasets_waits_for(
    hub, monkeypatch
):
    monkeypatch.setattr("datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN", 0)
    before = set(threading.enumerate())

    def alone(row):
        started = set(threading.enumerate()) - before
        return {"threads": sum("Executor" in thread.name for thread in started)}

    shuffled = hub.shuffle(seed=1, buffer_size=9).map(alone)
    (batch,) = load(Streams(shuffled, lanes=1), 120)
    assert not batch["threads"].any()
    assert values([batch]) == [row["row"] for n in range(6) for row in shuffled.shard(6, n)]


def numbers(dataset):
    return [row["row"] for row in dataset]


def test_a_stage_that_does_not_work_row_by_row_is_refused_by_name():
    from datasets import concatenate_datasets, interleave_datasets

    hub = in_memory()
    refused = {
        "skip()": hub.skip(6).map(dict),
        "take()": concatenate_datasets([hub, hub.take(6)]),
        "map(with_indices=True)": hub.map(lambda _, at: {"row": -at}, with_indices=True),
        "filter(with_indices=True)": hub.filter(lambda _, at: at % 7, with_indices=True),
        "add_column()": hub.add_column("label", range(60)),
        "drop_last_batch": hub.map(dict, batched=True, batch_size=7, drop_last_batch=True),
        "batch_size=None": hub.map(dict, batched=True, batch_size=None),
        "interleave_datasets()": interleave_datasets([hub, hub], [0.9, 0.1], seed=0),
        "unknown stage StepExamplesIterable": hub._step(2, 0),
        "repeat(None)": hub.repeat(None),
    }
    for name, dataset in refused.items():
        with pytest.raises(bk.SourceError, match=re.escape(name)):
            Streams(dataset)
        assert values([load(dataset).peek()]) == numbers(itertools.islice(dataset, 4))
    wrapper = torch_dataset(lambda self, _: numbers(self.inner), inner=hub.skip(6))
    with pytest.raises(bk.SourceError, match="skip"):
        list(load(Streams(wrapper)))


def test_stages_that_work_row_by_row_or_on_one_shard_give_the_datasets_own_rows():
    from datasets import Value, concatenate_datasets, interleave_datasets

    hub = in_memory()
    odd = hub.filter(lambda row: row["row"] % 2).rename_column("row", "x").rename_column("x", "row")
    for dataset in (
        odd.select_columns("row").cast_column("row", Value("int32")).repeat(2),
        hub.with_format("numpy").map(dict, batched=True, batch_size=7),
        concatenate_datasets([hub.shard(4, 0).skip(3), odd]),
        interleave_datasets([hub, odd], stopping_strategy="all_exhausted_without_replacement"),
    ):
        loader = load(Streams(dataset, lanes=2))
        assert sorted(values(loader)) == sorted(values(loader)) == sorted(numbers(dataset))


def in_memory(first=0):
    from datasets import Dataset

    return Dataset.from_dict({"row": range(first, first + 60)}).to_iterable_dataset(num_shards=4)


def counted():
    """Datasets that would choose other rows in another epoch."""
    from datasets import concatenate_datasets

    yield in_memory().shuffle(seed=1, buffer_size=9).skip(20)
    yield in_memory().shuffle(seed=1, buffer_size=9).take(20).map(dict)
    yield concatenate_datasets([in_memory().skip(20), in_memory(100)])
    yield in_memory().filter(lambda _, at: at < 20, with_indices=True)


ROUTES = {
    "plain": lambda dataset: dataset,
    "interleave": lambda dataset: Interleave([dataset]),
    "streams": lambda dataset: Streams([dataset]),
    "function": lambda dataset: Streams([lambda: dataset]),
}


@pytest.mark.parametrize("route", ROUTES)
def test_no_epoch_moves_rows_across_a_take_or_a_skip(route, workers):
    for dataset in counted():
        wanted = sorted(numbers(dataset))
        with load(ROUTES[route](dataset), transform=dict, **workers) as loader:
            assert [sorted(values(loader)) for _ in range(3)] == [wanted] * 3


@pytest.mark.parametrize("route", ROUTES)
def test_a_state_of_version_2_finishes_its_epoch_with_the_rows_that_it_had(route, workers):
    dataset = next(counted())
    kept = numbers(dataset)
    with load(ROUTES[route](dataset), **workers) as loader:
        loader.load_state_dict({**loader.state_dict(), "version": 2, "epoch": 2})
        then, later = values(loader), values(loader)
    dataset.set_epoch(2)
    assert then == numbers(dataset) != later == kept


def test_a_take_keeps_its_rows_in_a_mix_with_a_torch_dataset():
    taken = in_memory().shuffle(seed=1, buffer_size=9).take(20)
    source = Streams([[taken], torch_dataset(lambda *_: [-1])], lanes=1, weights=[1, 1])
    assert set(values(load(source, batches_per_epoch=30))) == {-1, *numbers(taken)}


@pytest.mark.parametrize("route", ROUTES)
def test_a_shuffle_after_a_skip_is_new_in_each_epoch(route):
    loader = load(ROUTES[route](in_memory().skip(20).shuffle(seed=1, buffer_size=9)))
    first, second = values(loader), values(loader)
    assert first != second and sorted(first) == sorted(second) == [*range(20, 60)]


def test_ranks_refuse_a_shuffle_of_the_shards_that_has_no_seed():
    source = Streams(in_memory().shuffle())
    assert len(values(load(source))) == 60
    with pytest.raises(bk.SourceError, match="same seed="):
        load(source, shard=bk.Shard(0, 2, even=False))


def test_all_splits_at_once_are_refused_with_their_names(hub):
    from datasets import IterableDatasetDict

    with pytest.raises(TypeError, match=r"splits \['train', 'test'\]"):
        Streams(IterableDatasetDict(train=hub, test=hub))


def test_a_webdataset_resumes_if_its_shuffle_is_seeded_and_else_is_refused(tmp_path):
    import webdataset

    for shard in range(4):
        with webdataset.TarWriter(str(tmp_path / f"{shard}.tar")) as tar:
            for row in range(30 * shard, 30 * shard + 30):
                tar.write({"__key__": str(row), "cls": row})

    def resumed(**seed):
        dataset = webdataset.WebDataset(f"{tmp_path}/{{0..3}}.tar", shardshuffle=False)
        dataset = dataset.shuffle(100, **seed).decode().rename(row="cls")
        loader = load(Streams(dataset, lanes=4))
        seen = values(itertools.islice(loader, 9))
        loader.load_state_dict(loader.state_dict())
        return seen + values(loader)

    assert sorted(rows := resumed(seed=1)) == list(range(120)) != rows
    with pytest.raises(bk.StateError, match="seed its generator"):
        resumed()


def test_corpora_of_all_three_forms_are_mixed(hub, any_pool):
    listed = [[{"row": 1000 + n}] for n in range(2)]
    negative = torch_dataset(lambda _, worker: range(-1 - worker.id, -999, -worker.num_workers))
    source = Streams([hub, negative, listed], lanes=2, weights=[2, 1, 1])
    with load(source, 8, batches_per_epoch=30, **any_pool) as loader:
        rows = values(loader)
    assert sorted(row for row in rows if row < 1000) == list(range(-60, 120))


def test_a_hugging_face_stream_that_is_split_by_rank_already_is_refused(hub):
    from datasets.distributed import split_dataset_by_node

    share = split_dataset_by_node(hub, 0, 2)
    with pytest.raises(bk.SourceError, match="split_dataset_by_node"):
        Streams(share)
    wrapper = torch_dataset(lambda self, _: numbers(self.inner), inner=share)
    for streams in ([share] * 2, [lambda: share] * 2, wrapper):
        with pytest.raises(bk.BatchkitError, match="split_dataset_by_node"):
            list(load(Streams(streams), shard=bk.Shard(0, 2, even=False)))
    assert sorted(values(load(Streams(wrapper, lanes=2)))) == sorted(numbers(share))


def test_a_plain_iterable_dataset_whose_workers_would_stay_idle_gets_a_warning(hub, caplog):
    dataset = torch_dataset(lambda *_: range(3))
    load(dataset)
    load(dataset, num_workers=2, transform=dict)
    load(Streams(dataset), num_workers=2)
    assert not caplog.records
    for given, name in ((dataset, "Numbers"), (hub, "IterableDataset")):
        load(given, num_workers=2)
        assert name in caplog.messages[-1] and "bk.sources.Streams(" in caplog.messages[-1]


@pytest.mark.parametrize(("then", "now"), [(1, 2), (2, 4), (4, 1), (2, 2)])
def test_a_trainers_checkpoint_resumes_on_another_number_of_processes(tmp_path, then, now):
    from batchkit.integrations._transformers import _checkpoints

    def processes(world):
        source = Streams([[{"row": 100 * n + row} for row in range(99)] for n in range(4)], lanes=4)
        for rank in range(world):
            args = {"world_size": world, "process_index": rank, "gradient_accumulation_steps": 1}
            loader = load(source, shard=bk.Shard(rank, world), batches_per_epoch=8)
            yield loader, SimpleNamespace(**args)

    seen = []
    for loader, args in processes(then):
        seen += values(itertools.islice(loader, 4))
        _checkpoints.save(tmp_path, loader.state_dict(), loader, args)
    for loader, args in processes(now):
        _checkpoints.load(tmp_path, loader, args)
        seen += values(loader)
    assert sorted(seen) == [100 * n + row for n in range(4) for row in range(4 * (then + now))]
