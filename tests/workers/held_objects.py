"""Datasets that hold what real ones hold, read by torch's DataLoader and by batchkit.

As a program, it writes its files to the folder that it is given, and prints as JSON what each way
of loading gave. All libraries share one dataset, so that few processes must import them.
"""

import functools
import io
import json
import os
import shutil
import sqlite3
import sys
import tarfile
import tempfile
import threading
import warnings
import zipfile
from pathlib import Path

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # Or importing it asks PyPI for its latest version.

import albumentations
import h5py
import lmdb
import numpy as np
import polars
import torch
import webdataset
from torch.utils.data import DataLoader, get_worker_info

import batchkit as bk

ROWS = 48
VALUES = np.random.default_rng(0).integers(0, 256, (ROWS, 4, 4, 3), np.uint8)


def write(folder):
    with h5py.File(folder / "rows.h5", "w") as file:
        file.create_dataset("x", data=VALUES, chunks=(1, 4, 4, 3), compression="gzip")
    with lmdb.open(str(folder / "lmdb")) as store, store.begin(write=True) as writer:
        for row, value in enumerate(VALUES):
            writer.put(b"%d" % row, value.tobytes())
    with sqlite3.connect(folder / "rows.db") as base:
        base.execute("create table rows (x blob)")
        base.executemany("insert into rows values (?)", [[value.tobytes()] for value in VALUES])
    base.close()
    with zipfile.ZipFile(folder / "rows.zip", "w") as archive:
        for row, value in enumerate(VALUES):
            archive.writestr(str(row), value.tobytes())
            archive.writestr(f"between{row}", bytes(9000))  # So that no buffer holds two rows.
    for shard in range(2):
        with tarfile.open(folder / f"{shard}.tar", "w") as tar:
            for row in range(shard * ROWS // 2, (shard + 1) * ROWS // 2):
                member = tarfile.TarInfo(f"{row:03}.bin")
                member.size = VALUES[row].nbytes
                tar.addfile(member, io.BytesIO(VALUES[row].tobytes()))


def image(data):
    return np.frombuffer(data, np.uint8).reshape(4, 4, 3).copy()


def open_handles(folder):
    # lmdb refuses to open one folder twice in a process.
    copy = shutil.copytree(folder / "lmdb", Path(tempfile.mkdtemp(dir=folder)) / "lmdb")
    return (
        h5py.File(folder / "rows.h5"),
        lmdb.open(str(copy), readonly=True, lock=False),
        sqlite3.connect(folder / "rows.db"),
        zipfile.ZipFile(folder / "rows.zip"),
    )


class Dataset(torch.utils.data.Dataset):
    def __init__(self, folder, *, opened=False, frame=None):
        self.folder, self.frame = folder, frame
        self.handles = open_handles(folder) if opened else None
        self.augment = albumentations.Compose([albumentations.HorizontalFlip(p=1)], seed=0)
        self.shared = torch.zeros(ROWS).share_memory_()

    def __len__(self):
        return ROWS

    def __getitem__(self, row):
        self.handles = self.handles or open_handles(self.folder)
        file, store, base, archive = self.handles
        with store.begin() as reader:
            stored = reader.get(b"%d" % row)
        (blob,) = base.execute("select x from rows where rowid = ?", [row + 1]).fetchone()
        self.shared[row] = 1
        sample = {
            "h5py": file["x"][row],
            "lmdb": image(stored),
            "sqlite": image(blob),
            "zipfile": image(archive.read(str(row))),
            "albumentations": self.augment(image=VALUES[row])["image"].copy(),
            "torch": torch.ones(1) / (row + 1),
        }
        if self.frame is not None:
            sample["polars"] = self.frame.filter(row=row)["x"].sum()
        return sample


def decoded(sample):
    return {"webdataset": image(sample["bin"])}


def shards(folder):
    return webdataset.WebDataset([str(folder / f"{n}.tar") for n in range(2)], shardshuffle=False)


def columns(loader):
    found = {}
    for batch in loader:
        for name in batch.keys() - {"__key__"}:
            found.setdefault(name, []).extend(batch[name].tolist())
    return found


def rows_by_loader(folder):
    frame = polars.DataFrame({"row": np.arange(9600) % ROWS, "x": np.arange(9600)})
    stream = shards(folder).map(decoded)
    found = {
        "torch": columns(DataLoader(Dataset(folder, frame=frame), 4)) | columns(DataLoader(stream)),
        "torch's workers": columns(DataLoader(Dataset(folder), 4, num_workers=2)),
    }
    forked = {"num_workers": 2, "pool": bk.Processes("fork")}
    for name, dataset, options in (
        ("inline", Dataset(folder, frame=frame), {}),
        ("forked", Dataset(folder), forked),
        ("forked with open handles", Dataset(folder, opened=True), forked),
        # polars does not survive a fork, so the default is to start afresh.
        ("fresh", Dataset(folder, frame=frame), {"num_workers": 2}),
    ):
        load = functools.partial(bk.Loader, batch_size=4, backend="torch", **options)
        found[name] = columns(load(dataset)) | columns(load(shards(folder), transform=decoded))
        found[name]["shared"] = dataset.shared.tolist()
    lock = threading.Lock()
    unpicklable = bk.Loader(range(3), 3, transform=lambda i: lock and frame.height, num_workers=1)
    found["unpicklable"] = next(iter(unpicklable)).tolist()
    return found


def worker_info():
    class Numbered(torch.utils.data.Dataset):
        def __len__(self):
            return 8

        def __getitem__(self, row):
            return {"seen": json.dumps([*self.seen, get_worker_info() is None])}

    def init(number):
        info = get_worker_info()
        info.dataset.seen = number, info.id, info.num_workers, info.seed, torch.initial_seed()

    loader = bk.Loader(Numbered(), num_workers=2, pool=bk.Processes("fork", init))
    return [json.loads(text) for text in sorted({batch["seen"][0] for batch in loader})]


def augmented(reseed):
    compose = albumentations.Compose([albumentations.GaussNoise(p=1)], seed=1)

    def transform(row):
        if reseed:
            compose.set_random_seed(int(bk.rng().integers(2**32)))
        return compose(image=VALUES[0])["image"]

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        images = list(bk.Loader(range(16), transform=transform, num_workers=2))
    texts = [str(one.message) for one in caught if one.category is UserWarning]
    return {"distinct": len({one.tobytes() for one in images}), "warnings": texts}


if __name__ == "__main__":
    torch.set_default_dtype(torch.float64)
    write(Path(sys.argv[1]))
    report = {"info": worker_info(), "held": augmented(False), "reseeded": augmented(True)}
    print(json.dumps(report | rows_by_loader(Path(sys.argv[1]))))
