"""A delivered batch is the user's for good, and memory stays bounded whatever is kept."""

import gc
import os
from pathlib import Path

import numpy as np
import pytest

import batchkit as bk
from tests.support import Rows, run_python


def numbered(length, size=4096):
    return Rows(length, lambda i: {"x": np.full(size, i, "f4"), "y": i})


def address(array):
    return array.ctypes.data


def in_slot(array):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(edge, 16) for edge in line.split()[0].split("-"))
        if start <= address(array) < end:
            return " rw-s " in line and start
    return False


@pytest.mark.parametrize("count", [0, 2])
def test_kept_batch_is_unchanged_after_its_slot_is_wanted_again(backend, count):
    loader = bk.Loader(numbered(400), 8, backend=backend, num_workers=count)
    kept = list(loader)
    list(loader)
    loader.close()
    for batch in bk.convert(kept, "numpy"):
        assert (batch["x"] == batch.indices[:, None]).all()


@pytest.mark.parametrize("count", [0, 1])
def test_a_view_or_a_pending_result_holds_the_slot(backend, count):
    loader = bk.Loader(numbered(400), 8, backend=backend, num_workers=count)
    kept = [(b["x"][1:2], b["x"] + b["x"]) for b in loader if b.step % 5 == 0]
    for number, (view, total) in enumerate(bk.convert(kept, "numpy")):
        assert (view == 40 * number + 1).all()
        assert (total[7] == 2 * (40 * number + 7)).all()


@pytest.mark.parametrize("count", [0, 2])
def test_memory_is_reused_writable_and_aligned(count):
    loader = bk.Loader(numbered(800, 4099), 8, num_workers=count, prefetch_factor=2)
    addresses = set()
    for batch in loader:
        batch["x"] += 1
        addresses.add(address(batch["x"]))
        assert bool(in_slot(batch["x"])) == bool(count)
    assert len(addresses) < 12
    assert all(start % 64 == 0 for start in addresses)


def test_slots_grow_and_hold_batches_of_any_size():
    sizes = [1, 50_000, 3, 5_000_000, 0, 70_000]
    source = Rows(6, lambda i: {"a": np.full(9, i), "b": np.full(sizes[i], i, "f4"), "c": [i]})
    for step, batch in enumerate(bk.Loader(source, num_workers=1, prefetch_factor=1)):
        assert batch["b"].shape == (1, sizes[step])
        assert all((field == step).all() for field in batch.values())


def test_a_hundred_small_fields_share_one_slot():
    source = Rows(4, lambda i: {f"f{n}": np.full(3, i + n) for n in range(100)})
    (batch,) = bk.Loader(source, 4, num_workers=1)
    assert len({in_slot(field) for field in batch.values()} - {False}) == 1
    assert batch["f99"][:, 0].tolist() == [99, 100, 101, 102]


def test_keeping_indices_or_a_small_field_holds_no_large_slot():
    kept = []
    for batch in bk.Loader(numbered(800, 40_000), 8, num_workers=2):
        kept.append((batch.indices, batch["y"]))
        assert in_slot(batch["x"])
    assert not any(in_slot(array) for array in kept[0])
    assert all((rows == labels).all() for rows, labels in kept)


def test_the_columns_of_a_wide_batch_are_not_copied_out_of_their_slot():
    table = {f"c{k}": np.arange(4096) + k for k in range(20)}
    (batch,) = bk.Loader(table, 4096, num_workers=1)
    assert all(in_slot(batch[key]) and (batch[key] == table[key]).all() for key in table)


def test_the_last_batch_to_go_unmaps_its_slot():
    with bk.Loader(numbered(8), 8, num_workers=1) as loader:
        (batch,) = loader
    start = in_slot(batch["x"])
    del batch
    gc.collect()
    maps = Path("/proc/self/maps").read_text().splitlines()
    assert start
    assert not any(line.startswith(f"{start:x}-") and " rw-s " in line for line in maps)


def test_three_thousand_kept_batches_need_few_descriptors_and_mappings():
    run_python("""
        import os, resource, numpy as np, batchkit as bk
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        kept, counts = [], set()
        for batch in bk.Loader(range(3000), transform=lambda i: np.full(999, i), num_workers=2):
            kept.append(batch)
            counts.add(len(os.listdir("/proc/self/fd")))
        assert len(counts) == 1
        assert 0 < open("/proc/self/maps").read().count(" rw-s ") < 200
        assert (np.concatenate(kept) == np.arange(3000)[:, None]).all()
    """)


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "prefetch_factor": 2}])
def test_memory_stays_flat_over_many_batches(options):
    run_python(f"""
        import numpy as np, psutil, batchkit as bk
        me = psutil.Process()
        used = lambda: sum(p.memory_full_info().uss for p in [me, *me.children(recursive=True)])
        rows = [{{"x": np.zeros(i % 90), "y": i}} for i in range(800)]
        loader = bk.Loader(rows, 8, shuffle=True, fields={{"x": bk.Pad()}}, **{options})
        for epoch in range(200):
            for batch in loader:
                pass
            if epoch == 30:
                before = used()
        assert used() - before < 500_000, used() - before
    """)


def test_a_batch_that_a_forked_child_holds_is_not_written_again():
    run_python("""
        import os, numpy as np, batchkit as bk
        batches = iter(bk.Loader(range(50), transform=lambda i: np.full(999, i), num_workers=1))
        batch = next(batches)
        reader, writer = os.pipe()
        if not os.fork():
            os.read(reader, 1)
            os._exit(int(batch.any()))
        for batch in batches:
            pass
        os.write(writer, b".")
        assert os.wait()[1] == 0
    """)


def test_large_batches_need_no_dev_shm_and_work_without_memfd(tmp_path):
    program = """
        import os, numpy as np, batchkit as bk
        if os.environ["MEMFD"] == "no":
            vars(os).pop("memfd_create", None)
        row = lambda i: np.full(19 << 20, i, "u1")
        for step, batch in enumerate(bk.Loader(range(9), transform=row, num_workers=2)):
            assert batch[0, 0] == batch[0, -1] == step
            maps = open("/proc/self/maps").read()
            assert "/dev/shm" not in maps
        assert not os.listdir(os.environ["TMPDIR"])
        print("memfd:batchkit" in maps)
    """
    for memfd, printed in (("yes", f"{hasattr(os, 'memfd_create')}\n"), ("no", "False\n")):
        assert run_python(program, env={"MEMFD": memfd, "TMPDIR": str(tmp_path)}).stdout == printed


@pytest.mark.parametrize("count", [0, 2])
def test_the_memory_of_one_large_batch_is_given_back(count):
    run_python(f"""
        import numpy as np, psutil, batchkit as bk
        me = psutil.Process()
        used = lambda: sum(p.memory_full_info().pss for p in [me, *me.children(recursive=True)])
        row = lambda i: np.ones(80 << 20 if i in (99, 1300) else 1000, "u1")
        with bk.Loader(range(1301), transform=row, num_workers={count}) as loader:
            for step, batch in enumerate(loader):
                if step == 0:
                    before = used()
                elif step == 99:
                    assert used() > before + 60e6
                elif step == 1150:
                    assert used() < before + 30e6, used() - before
        del batch
        assert used() < before + 30e6
    """)


@pytest.mark.parametrize(
    ("seconds", "rows", "stay"), [(3600, 1500, True), (0, 400, True), (0, 1500, False)]
)
def test_idle_slots_go_only_after_both_some_time_and_many_batches(seconds, rows, stay, monkeypatch):
    monkeypatch.setattr("batchkit._memory._slots._IDLE_SECONDS", seconds)

    def mapped():
        return Path("/proc/self/maps").read_text().count(" rw-s ")

    gc.collect()
    with bk.Loader(numbered(rows), 1, num_workers=1, prefetch_factor=2) as loader:
        batches = iter(loader)
        kept = [next(batches) for _ in range(12)]
        most = mapped()
        del kept
        assert [batch["y"][0] for batch in batches] == list(range(12, rows))
        assert (mapped() > most - 6) == stay


@pytest.mark.parametrize("count", [0, 1])
def test_a_forked_child_that_writes_to_a_batch_leaves_the_parents_as_it_was(count):
    run_python(f"""
        import os, numpy as np, batchkit as bk
        row = lambda i: np.ones(99_999)
        (batch,) = bk.Loader([0], transform=row, num_workers={count})
        if not os.fork():
            whole = batch.all()
            batch *= 0
            os._exit(int(batch.any() or not whole))
        assert os.wait()[1] == 0 and batch.all()
    """)


@pytest.mark.parametrize("options", [{}, {"shuffle_window": 1}], ids=["batches", "blocks"])
def test_large_bytes_come_through_the_slot_whole_however_many_batches_are_kept(options):
    def row(i):
        data = bytes([i]) * (i % 3 * 20_000)
        return {"data": data, "parts": [data, b"", data], "mixed": [data, data, None], "id": i}

    fields = {"parts": bk.Keep(), "mixed": bk.Keep()}
    with bk.Loader(Rows(120, row), 3, num_workers=1, fields=fields, **options) as loader:
        batches = list(loader)
    rows = [dict(zip(batch, values)) for batch in batches for values in zip(*batch.values())]
    assert rows == list(map(row, range(120)))
    assert {type(found["data"]) for found in rows} == {bytes}
