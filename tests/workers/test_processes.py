"""What gets to a worker, and what comes back."""

import dataclasses
import enum
import os
import threading
import time

import numpy as np
import pytest

import batchkit as bk
from tests.support import Rows, Stream, plain, run_python


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_scripts_own_types_cross_in_both_directions_as_themselves(method):
    run_python(f"""
        import collections, dataclasses, enum, numpy as np, batchkit as bk

        SCALE = 1
        Pair = collections.namedtuple("Pair", "left right")
        Colour = enum.Enum("Colour", "RED BLUE")

        @dataclasses.dataclass
        class Box:
            size: int
            def scaled(self):
                return self.size * SCALE

        class Money:
            def __init__(self, cents):
                self.cents = cents

        class Opaque:
            pass

        bk.serde.register(Money, "money", lambda money: money.cents, Money)

        def change(box):
            assert type(box) is Box
            return Pair(Box(box.size + 1), (Colour.BLUE, Money(box.size), Opaque()))

        pool = bk.Processes({method!r}, allow_pickle=True)
        for source in ([Box(1), Box(2)], iter([Box(1), Box(2)])):
            (batch,) = bk.Loader(source, 2, transform=change, num_workers=2, pool=pool)
            colours, money, opaque = batch.right
            assert (type(batch), type(batch.left), colours) == (Pair, Box, [Colour.BLUE] * 2)
            assert [(type(one), one.cents) for one in money] == [(Money, 1), (Money, 2)]
            assert type(opaque[0]) is Opaque
            SCALE = 10
            assert batch.left.scaled().tolist() == [20, 30]
    """)


def test_a_local_class_that_only_a_stream_holds_reaches_a_fresh_worker():
    @dataclasses.dataclass
    class Local:
        x: int
        kind: object

    Kind = enum.Enum("Kind", "A")
    loader = bk.Loader(
        iter([Local(1, Kind.A)]), transform=lambda s: s, num_workers=1, pool=bk.Processes("spawn")
    )
    (batch,) = loader
    assert (type(batch), batch.x.tolist(), batch.kind) == (Local, [1], [Kind.A])


@pytest.mark.parametrize("options", [{}, {"shuffle_window": 2}])
def test_a_value_that_cannot_cross_names_its_field_and_both_ways_out(options):
    source = Rows(4, lambda i: {"meta": {"lock": threading.Lock()}})
    with pytest.raises(bk.SerdeError) as caught:
        list(bk.Loader(source, 2, num_workers=1, **options))
    for words in ("meta.lock", "_thread.lock", "row", "serde.register", "allow_pickle=True"):
        assert words in str(caught.value)
    with pytest.raises(bk.SerdeError, match=r"meta\.lock.*cannot be pickled"):
        list(bk.Loader(source, num_workers=1, pool=bk.Processes(allow_pickle=True), **options))


def test_a_streams_value_that_cannot_cross_names_its_row():
    source = Stream([{"x": 1}, {"x": threading.Lock()}])
    with pytest.raises(bk.SerdeError, match="in row 1, field 'x'"):
        list(bk.Loader(source, transform=dict, num_workers=1))


def test_a_source_that_cannot_reach_a_fresh_worker_says_why():
    lock = threading.Lock()
    with pytest.raises(bk.WorkerError, match=r"cannot be sent to workers.*lock"):
        list(bk.Loader(Rows(1, lambda i: bool(lock)), num_workers=1, pool=bk.Processes("spawn")))


def test_values_of_every_kind_come_back_as_they_do_inline():
    import pandas as pd

    def row(i):
        return {
            "start": pd.Period("2031-02-03 04:00", "15min") + i,
            "text": "\u00e9\ud800" * 40_000,
            "none": None,
            "empty": np.zeros((0, 3), "f2"),
            "when": np.datetime64("2020-01-01") + i,
            "names": np.array(["a", "bc"]),
            "objects": np.array([None, i]),
            7: [{"x": np.int8(i)}, (1.5, b"b")],
            "kept": np.arange(i),
        }

    (inline,), (crossed,) = (
        bk.Loader(Rows(3, row), 3, fields={"kept": bk.Keep()}, num_workers=n) for n in (0, 1)
    )
    assert repr(crossed) == repr(inline)
    assert plain(crossed) == plain(inline)


def test_large_samples_of_a_stream_and_deep_prefetch_do_not_jam_the_sockets():
    stream = ({"x": np.full(100 * (i % 40), i)} for i in range(3000))
    loader = bk.Loader(
        stream, 100, transform=dict, fields={"x": bk.Ragged()}, num_workers=2, prefetch_factor=90
    )
    assert sum(b["x"].sum() for b in loader) == sum(100 * (i % 40) * i for i in range(3000))
    rows = bk.Loader(range(900_000), 3000, num_workers=1, prefetch_factor=300)
    assert (np.concatenate(list(rows)) == np.arange(900_000)).all()


def test_init_runs_in_each_worker_with_its_number():
    pool = bk.Processes(init=lambda number: os.environ.update(NUMBER=str(number)))
    loader = bk.Loader(Rows(4, lambda i: int(os.environ["NUMBER"])), num_workers=2, pool=pool)
    assert {batch.item() for batch in loader} == {0, 1}


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.backend("torch")
def test_torch_and_blas_run_on_one_thread_and_do_not_hang(method):
    run_python(f"""
        import numpy as np, threadpoolctl, torch, batchkit as bk
        torch.set_num_threads(2)
        torch.ones(500, 500) @ torch.ones(500, 500)

        def row(i):
            torch.ones(500, 500) @ torch.ones(500, 500), np.ones((500, 500)) @ np.ones((500, 500))
            pools = threadpoolctl.threadpool_info()
            return [torch.get_num_threads(), *(pool["num_threads"] for pool in pools)]

        (batch,) = bk.Loader([0], transform=row, num_workers=1, pool=bk.Processes({method!r}))
        assert batch.size > 1 and (batch == 1).all(), batch
        assert torch.get_num_threads() == 2
    """)


def test_workers_run_a_framework_that_has_already_run_here_without_hang_or_warning(backend):
    run_python(f"""
        import warnings, numpy as np, batchkit as bk

        def double(i):
            tensor = bk.convert(np.full(3, i, "f4"), {backend!r})
            return tensor + tensor

        double(1)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            (batch,) = bk.Loader([1, 2], 2, transform=double, num_workers=1, backend={backend!r})
        assert bk.convert(batch, "numpy").tolist() == [[2] * 3, [4] * 3]
        assert not caught, caught[0]
    """)


def test_every_worker_forks_from_before_the_first_row_was_read():
    run_python("""
        import os, batchkit as bk

        class Lazy:
            opener = None
            def __len__(self):
                return 30
            def __getitem__(self, row):
                self.opener = self.opener or os.getpid()
                return self.opener == os.getpid()

        loader = bk.Loader(Lazy(), num_workers=1)
        loader.replay(0, 0)
        for step, batch in enumerate(loader):
            assert batch.all()
            if step == 0:
                os.kill(loader.worker_pids[0], 9)
    """)


def test_a_memory_map_reaches_fresh_workers_by_reference(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(40).reshape(10, 4))
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r+")
    source = {"x": mapped[8:2:-2, 1:3]}
    loader = bk.Loader(source, 3, num_workers=1, pool=bk.Processes("spawn"))
    assert plain(list(loader)) == [{"x": [[33, 34], [25, 26], [17, 18]]}]
    mapped[8, 1] = -1
    assert next(iter(loader))["x"][0, 0] == -1


def test_changes_to_a_copy_on_write_map_reach_fresh_workers(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(3))
    mapped = np.load(tmp_path / "x.npy", mmap_mode="c")
    mapped[0] = 9
    assert plain(list(bk.Loader(mapped, 3, num_workers=1, pool=bk.Processes("spawn")))) == [
        [9, 1, 2]
    ]


def test_workers_do_not_share_a_position_in_an_inherited_file(tmp_path):
    (tmp_path / "rows").write_bytes(bytes(range(100)))
    with open(tmp_path / "rows", "rb", buffering=0) as file:

        def read(row):
            file.seek(row)
            time.sleep(0.001)
            return file.read(1)[0]

        loader = bk.Loader(Rows(100, read), 5, num_workers=2, pool=bk.Processes("fork"))
        assert np.concatenate(list(loader)).tolist() == list(range(100))
        assert file.tell() == 0


@pytest.mark.parametrize("workers", [0, 1])
def test_a_result_of_collate_fn_that_is_nested_too_deeply_names_its_rows(workers):
    def nested(samples):
        for _ in range(5000):
            samples = [samples]
        return samples

    with pytest.raises(bk.CollateError, match=r"rows 0, 1 .* nested too deeply"):
        list(bk.Loader(range(2), 2, collate_fn=nested, num_workers=workers))


class Alignment(bk.sources.Source):
    def __len__(self):
        return 8

    def read(self, rows, empty):
        return {"aligned": np.full(len(rows), rows.flags.aligned)}


def test_a_tasks_rows_reach_a_worker_aligned_as_kernels_need_them():
    with bk.Loader(Alignment(), 4, shuffle=True, num_workers=1) as loader:
        assert [batch["aligned"].all() for batch in loader] == [True, True]


def test_fields_that_are_one_array_in_a_worker_arrive_apart_in_every_batch():
    def twice(batch):
        return {"x": batch, "y": batch}

    rows = np.arange(40 * 999).reshape(40, -1)
    with bk.Loader(rows, 1, batch_transform=twice, num_workers=1) as loader:
        for row, batch in zip(rows, loader, strict=True):
            batch["x"][...] = -1
            assert (batch["y"] == row).all()


@pytest.mark.parametrize("size", [1, 300, 100_000])
def test_text_and_bytes_of_any_size_come_back_beside_arrays_and_stay(size):
    rows = [
        {"text": chr(200 + n) * size, "file": bytes([n]) * size, "x": np.full(size, n)}
        for n in range(80)
    ]
    with bk.Loader(rows, 2, num_workers=1) as loader:
        batches = list(loader)
    for name in "text", "file":
        assert [cell for batch in batches for cell in batch[name]] == [row[name] for row in rows]
    assert np.array_equal(np.concatenate([b["x"] for b in batches]), [row["x"] for row in rows])
