"""Actors on a real local Ray."""

import gc
import itertools
import logging
import os
import random
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import batchkit as bk
from batchkit.integrations._ray import _engine as _ray_engine
from batchkit.integrations.ray import Actors
from tests.support import ROOT, Rows, Stream, eventually, everything, indices, run_python

pytestmark = [pytest.mark.cluster, pytest.mark.main_env]


@pytest.fixture(scope="module", autouse=True)
def ray(isolated):
    import ray

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT))
        # On a busy machine Ray is slow to start an actor, and the loader would go on without it.
        patch.setattr(_ray_engine, "_PLACING_SECONDS", 60)
        context = ray.init(
            address="local",
            include_dashboard=False,
            num_cpus=4,
            resources={"seat": 1},
            object_store_memory=200 * 2**20,
        )
        patch.setenv("RAY_ADDRESS", context.address_info["gcs_address"])
        yield ray
        ray.shutdown()


def on_actors(source, batch_size, workers=1, pool=None, **options):
    return bk.Loader(source, batch_size, num_workers=workers, pool=pool or Actors(), **options)


def passes(loader, count=1):
    return [everything(batch) for _ in range(count) for batch in loader]


def have_ended(pids):
    return eventually(lambda: not any(Path(f"/proc/{pid}").exists() for pid in pids))


def case(kind):
    """A source and options. Local functions travel by value, so no actor imports pytest."""

    def noisy(sample):
        return {**sample, "noise": [bk.rng().random(), random.random(), np.random.random()]}

    def lane(number):
        return lambda: ({"i": 1000 * number + i, "own": random.random()} for i in range(150))

    twice = bk.transforms.FlatMap(lambda sample: [sample] * (sample["i"] % 3))
    return {
        "batches": (Rows(400), {"shuffle": True, "transform": noisy}),
        "blocks": (
            Rows(400),
            {"shuffle_window": 50, "transform": twice + bk.transforms.Map(noisy)},
        ),
        "stream": (Stream([{"i": np.arange(3) + i} for i in range(400)]), {"transform": noisy}),
        "lanes": (bk.sources.Interleave([lane(n) for n in range(3)]), {"transform": noisy}),
        "split": (bk.sources.Streams([lane(n) for n in range(3)], lanes=2), {}),
    }[kind]


@pytest.mark.parametrize("kind", ["batches", "blocks", "stream", "lanes", "split"])
def test_stream_is_the_same_as_inline_even_if_an_actor_is_killed(kind, caplog):
    source, options = case(kind)
    with on_actors(source, 8, 2, **options) as loader:
        seen = passes(loader)
        assert "was lost" not in caplog.text
        victim, survivor = loader.worker_pids
        for batch in loader:
            seen.append(everything(batch))
            if batch.step == 1:
                os.kill(victim, signal.SIGKILL)
        assert victim not in loader.worker_pids and survivor in loader.worker_pids
    assert seen == passes(bk.Loader(source, 8, **options), 2)
    assert f"(pid {victim}) was lost" in caplog.text


def test_each_interleaved_stream_is_opened_once_and_stays_in_one_actor(tmp_path):
    def lane(number):
        def read():
            with open(tmp_path / "opened", "a") as file:
                file.write(str(number))
            return ({"lane": number, "pid": os.getpid()} for _ in range(200))

        return read

    with on_actors(bk.sources.Interleave([lane(n) for n in range(3)]), 600, 2) as loader:
        (batch,) = loader
        assert set(batch["pid"]) == set(loader.worker_pids)
    assert len(set(zip(batch["lane"], batch["pid"]))) == 3
    assert sorted((tmp_path / "opened").read_text()) == ["0", "1", "2"]


def test_large_batches_are_writable_and_outlive_the_actors():
    images = np.arange(8 * 2**16, dtype=np.float32).reshape(8, -1)
    with on_actors({"image": images}, 4) as loader:
        batches = list(loader)
    for batch in batches:
        batch["image"] += 1
    assert (np.concatenate([batch["image"] for batch in batches]) == images + 1).all()


def test_memory_maps_and_cached_rows_are_copied_to_the_actors(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(6))
    mapped, cached = np.load(tmp_path / "x.npy", mmap_mode="r"), bk.sources.Cached(Rows(6))
    (tmp_path / "x.npy").unlink()
    with on_actors(Rows(6, lambda i: {"x": mapped[i], **cached[i]}), 6) as loader:
        (batch,) = loader
    assert batch["x"].tolist() == batch["i"].tolist() == [*range(6)]


def test_actors_stay_and_see_a_change_in_the_next_pass(monkeypatch):
    source = Rows(999, lambda i: i)

    def scaled(row):
        return row * int(os.environ.get("SCALE", "1"))

    with on_actors(source, 2, transform=scaled, batches_per_epoch=1) as loader:
        assert [batch.tolist() for batch in loader] == [[0, 1]]
        source.function, pids = lambda i: -i, loader.worker_pids
        assert [batch.tolist() for batch in loader] == [[-2, -3]]
        monkeypatch.setenv("SCALE", "10")
        assert [batch.tolist() for batch in loader] == [[-40, -50]]
        monkeypatch.setattr(Rows, "__getitem__", lambda self, row: 7)
        assert [batch.tolist() for batch in loader] == [[70, 70]]
        assert loader.worker_pids == pids


def test_source_is_pickled_once_for_all_persistent_actors_and_epochs():
    times = []

    class Counted(Rows):
        def __reduce__(self):
            times.append(1)
            return Rows, (self.length,)

    with on_actors(Counted(8), 2, 2, Actors(persistent=True)) as loader:
        assert len(passes(loader, 2)) == 8
    assert len(times) == 1


@pytest.mark.parametrize(
    ("fault", "kind"),
    [(lambda: 1 / 0, bk.SampleError), (lambda: {"i": [1, 2]}, bk.CollateError)],
    ids=["sample", "collate"],
)
def test_error_has_the_type_and_step_that_it_has_inline(fault, kind):
    source = Rows(12, lambda i: fault() if i == 5 else {"i": [i]})
    errors = []
    for loader in (bk.Loader(source, 4), on_actors(source, 4)):
        with loader:
            batches = iter(loader)
            assert next(batches).indices.tolist() == [0, 1, 2, 3]
            with pytest.raises(kind) as caught:
                next(batches)
        errors.append((str(caught.value), getattr(caught.value, "index", None)))
    assert errors[0] == errors[1]


def test_unknown_type_is_never_pickled_and_the_error_says_to_register_it():
    source = Rows(4, lambda i: {"thing": object()})
    with on_actors(source, 2) as loader, pytest.raises(bk.SerdeError) as caught:
        next(iter(loader))
    assert "thing" in str(caught.value) and "bk.serde.register" in str(caught.value)


def test_task_that_keeps_killing_actors_is_named_after_three_restarts(tmp_path):
    def read(row):
        if row == 5:
            with open(tmp_path / "tries", "a") as file:
                file.write("x")
            os.kill(os.getpid(), signal.SIGKILL)
        return {"i": row}

    with on_actors(Rows(12, read), 2, prefetch_factor=4) as loader:
        batches = iter(loader)
        assert indices(itertools.islice(batches, 2)) == [[0, 1], [2, 3]]
        with pytest.raises(bk.WorkerError, match=r"rows 4, 5 was lost.*all 4 tries") as caught:
            next(batches)
    assert caught.value.rows == [4, 5]
    assert (tmp_path / "tries").read_text() == "xxxx"


def test_timeout_names_the_rows_and_does_not_count_the_start():
    class SlowToStart(Rows):
        def __setstate__(self, state):
            time.sleep(2.5)
            vars(self).update(state)

    source = SlowToStart(6, lambda i: time.sleep(100) if i == 3 else {"i": i})
    with on_actors(source, 2, timeout=2) as loader:
        batches = iter(loader)
        assert next(batches).indices.tolist() == [0, 1]
        pids = loader.worker_pids
        with pytest.raises(bk.WorkerError, match="within timeout=2") as caught:
            next(batches)
        assert caught.value.rows == [2, 3]
        assert have_ended(pids)


def test_stuck_task_of_an_abandoned_pass_does_not_fail_the_next(tmp_path):
    def read(row):
        if row == 1 and not (tmp_path / "stuck").exists():
            (tmp_path / "stuck").touch()
            time.sleep(100)
        return {"i": row}

    with on_actors(Rows(3, read), 1, timeout=2) as loader:
        next(iter(loader))
        assert indices(loader) == [[0], [1], [2]]


def test_actors_outlive_a_break_and_end_with_close_or_with_the_loader():
    loader, inline = on_actors(Rows(40), 4, shuffle=True), bk.Loader(Rows(40), 4, shuffle=True)
    assert everything(next(iter(loader))) == everything(next(iter(inline)))
    (first,) = loader.worker_pids
    assert passes(loader) == passes(inline)
    assert loader.worker_pids == [first]
    loader.close()
    assert loader.worker_pids == [] and have_ended([first])
    assert passes(loader) == passes(inline)
    (second,) = loader.worker_pids
    del loader
    gc.collect()
    assert have_ended([second])


@pytest.mark.parametrize(("options", "threads"), [({}, 1), ({"num_cpus": 2}, 2)])
def test_blas_and_torch_get_as_many_threads_as_the_actor_has_cpus(options, threads):
    def read(row):
        import threadpoolctl
        import torch

        pools = [pool["num_threads"] for pool in threadpoolctl.threadpool_info()]
        return {"threads": [torch.get_num_threads(), *pools]}

    pool = Actors(runtime_env={"env_vars": {"OMP_NUM_THREADS": "3"}}, **options)
    with on_actors(Rows(1, read), 1, pool=pool) as loader:
        (batch,) = loader
    assert set(batch["threads"].flat) == {threads}


def test_auto_tries_actors_without_changing_the_stream():
    source = Rows(120, lambda i: time.sleep(0.01) or {"i": i, "pid": os.getpid()})
    with on_actors(source, 1, "auto") as loader:
        batches = list(loader)
    assert [batch["i"].item() for batch in batches] == [*range(120)]
    assert len({batch["pid"].item() for batch in batches}) > 1


def test_number_of_actors_can_change_in_the_middle_of_a_pass():
    source, options = case("lanes")
    seen = []
    with on_actors(source, 8, **options) as loader:
        for batch in loader:
            seen.append(everything(batch))
            if batch.step in (2, 14):
                pids = loader.worker_pids
                loader._runner.engine.workers = 3 - len(pids)
        assert len(pids) == 2 and loader.worker_pids == pids[:1] and have_ended(pids[1:])
    assert seen == passes(bk.Loader(source, 8, **options))


def test_actor_that_lacks_a_module_says_so(tmp_path, monkeypatch):
    (tmp_path / "only_here.py").write_text("def read(row):\n    return row\n")
    monkeypatch.syspath_prepend(tmp_path)
    source = Rows(4, __import__("only_here").read)
    with pytest.raises(bk.WorkerError, match=r"(?s)could not start.*only_here.*same paths"):
        next(iter(on_actors(source, 2)))
    del sys.modules["only_here"]


def test_actors_that_keep_dying_as_they_start_end_in_an_error():
    class Fatal(Rows):
        def __reduce__(self):
            return os._exit, (1,)

    with pytest.raises(bk.WorkerError, match="could not start"):
        next(iter(on_actors(Fatal(4), 2)))


def test_others_do_the_work_of_an_actor_that_finds_no_room(monkeypatch, caplog):
    monkeypatch.setattr(_ray_engine, "_PLACING_SECONDS", 0.5)
    source, options = case("lanes")
    with on_actors(source, 8, 2, Actors(resources={"seat": 1}), **options) as loader:
        assert passes(loader) == passes(bk.Loader(source, 8, **options))
        assert len(loader.worker_pids) == 1
    (warning,) = [record for record in caplog.records if record.name == "batchkit"]
    assert warning.levelno == logging.WARNING
    assert "has not started" in warning.message and "'seat': 1" in warning.message


def test_wait_for_actors_that_can_never_start_ends_if_there_is_a_timeout(monkeypatch, caplog):
    monkeypatch.setattr(_ray_engine, "_PLACING_SECONDS", 0)
    monkeypatch.setattr("batchkit._workers._supervisor._STARTUP_SECONDS", 0)
    loader = on_actors(Rows(4), 2, pool=Actors(num_cpus=64), timeout=0.5)
    with pytest.raises(bk.WorkerError, match=r"(?s)no worker was ready.*num_cpus=64"):
        next(iter(loader))
    assert "the loader waits" in caplog.text


@pytest.mark.parametrize("name", ["name", "max_restarts", "max_concurrency", "no_such_option"])
def test_option_that_cannot_work_is_refused_at_once(name):
    with pytest.raises(ValueError, match=name):
        Actors(**{name: 2})


def test_ray_is_imported_on_use_and_its_absence_is_explained():
    program = """
        import sys

        import batchkit as bk

        assert bk.integrations.ray.__all__ == ["Actors"] and "ray" not in sys.modules
        sys.modules["ray"] = None
        try:
            bk.integrations.ray.Actors()
        except bk.WorkerError as error:
            print(error)
    """
    assert "pip install ray" in run_python(program).stdout


def test_loader_never_starts_ray_and_follows_it_through_a_restart():
    run_python("""
        import numpy as np
        import pytest
        import ray

        import batchkit as bk

        def refused(batches):
            with pytest.raises(RuntimeError, match=r"Call ray.init"):
                list(batches)
            assert not ray.is_initialized()

        data, pool = {"x": np.arange(8)}, bk.integrations.ray.Actors()
        refused(bk.Loader(data, num_workers="auto", pool=pool))
        loader, other = (bk.Loader(data, num_workers=1, pool=pool) for _ in range(2))
        refused(loader)
        ray.init()
        batches = iter(loader)
        next(batches), next(iter(other))
        ray.shutdown()
        refused(batches)
        assert other.worker_pids == []
        other.close()
        assert not ray.is_initialized()
        ray.init()
        assert [batch["x"].item() for batch in batches] == [*range(1, 8)]
    """)


def test_types_of_a_script_come_back_as_the_very_same_classes():
    run_python("""
        import dataclasses

        import ray

        import batchkit as bk

        class Money:
            def __init__(self, cents):
                self.cents = cents

        @dataclasses.dataclass
        class Sale:
            number: int
            price: Money

        bk.serde.register(Money, "money", lambda money: money.cents, Money)
        ray.init()
        sales = (Sale(i, Money(i)) for i in range(3))
        double = lambda sale: Sale(sale.number, Money(2 * sale.price.cents))
        pool = bk.integrations.ray.Actors()
        (batch,) = bk.Loader(sales, 3, transform=double, num_workers=1, pool=pool)
        assert type(batch) is Sale and batch.number.tolist() == [0, 1, 2]
        assert [(type(p), p.cents) for p in batch.price] == [(Money, 0), (Money, 2), (Money, 4)]
    """)


def test_ray_example_in_the_docs_runs(documented, tmp_path):
    run_python(documented["ray"], cwd=tmp_path)
