import numpy as np

import batchkit as bk


def test_fresh_workers_read_the_mapped_file_after_another_has_taken_its_name(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(4))
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    np.save(tmp_path / "new.npy", -np.arange(4))
    (tmp_path / "new.npy").replace(tmp_path / "x.npy")
    with bk.Loader(mapped, 4, num_workers=1, pool=bk.Processes("spawn")) as loader:
        assert next(iter(loader)).tolist() == [0, 1, 2, 3]
