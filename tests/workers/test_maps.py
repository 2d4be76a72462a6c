import numpy as np
import psutil

import batchkit as bk


def test_fresh_workers_read_the_mapped_file_after_another_has_taken_its_name(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(4))
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    np.save(tmp_path / "new.npy", -np.arange(4))
    (tmp_path / "new.npy").replace(tmp_path / "x.npy")
    with bk.Loader(mapped, 4, num_workers=1, pool=bk.Processes("spawn")) as loader:
        assert next(iter(loader)).tolist() == [0, 1, 2, 3]


def test_views_of_a_map_share_one_descriptor_in_fresh_workers_and_none_is_copied(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(300))
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r+")
    windows = np.lib.stride_tricks.sliding_window_view(mapped, 2)
    slices = [mapped[row : row + 2] for row in range(len(windows))]

    def describe(row):
        return slices[row], windows[row], slices[row].flags.writeable, windows.flags.writeable

    pool = bk.Processes("spawn")
    with bk.Loader(range(299), 299, transform=describe, num_workers=1, pool=pool) as loader:
        for first in (0, -1):
            mapped[0] = first
            ((sliced, slid, slices_writable, windows_writable),) = loader
            assert sliced.tolist() == slid.tolist() == windows.tolist()
            assert slices_writable.all()
            assert not windows_writable.any()
        assert psutil.Process(loader.worker_pids[0]).num_fds() < 50
