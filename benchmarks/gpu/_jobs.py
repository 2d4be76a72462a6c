"""The jobs. Frameworks are imported inside functions, so that a side loads only its own."""

import collections
import itertools
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

import batchkit as bk

from ..jobs import jpeg
from ..same_data import DifferentData
from ._models import jax_sums, resnet18, small_model
from ._timing import Job, Setting

Batches = Iterator[dict[str, Any]]
# A source, the size of its batches, and further options for the loader.
Data = Callable[[Setting], tuple[Any, int, dict[str, Any]]]
LENGTH = 1024


def pictures(setting: Setting) -> tuple[Any, int, dict[str, Any]]:
    count, draw = setting.size(8192, 16), np.random.default_rng(0)
    data = draw.integers(0, 256, (count, 224, 224, 3), "u1")
    return {"data": data, "label": np.arange(count) % 1000}, setting.size(256, 2), {}


def columns(setting: Setting) -> tuple[Any, int, dict[str, Any]]:
    count, draw = setting.size(2_000_000, 256), np.random.default_rng(0)
    table = {f"c{k}": draw.integers(0, 99, count, "i4") for k in range(39)}
    return table, setting.size(4096, 16), {}


def write_tokens(setting: Setting) -> None:
    ids = np.random.default_rng(0).integers(0, 50_000, setting.size(100_000_000, 200_000), "u2")
    ids.tofile(setting.folder / "tokens.bin")


def tokens(setting: Setting) -> tuple[Any, int, dict[str, Any]]:
    file = setting.folder / "tokens.bin"
    return bk.sources.Tokens(file, LENGTH, dtype="uint16", shift=True), 64, {}


def _sentences(setting: Setting) -> tuple[np.ndarray, np.ndarray]:
    draw = np.random.default_rng(0)
    offsets = np.append(0, draw.integers(8, 256, setting.size(200_000, 256)).cumsum())
    return offsets.astype("i4"), draw.integers(0, 30_000, offsets[-1])


def sentences(setting: Setting) -> tuple[Any, int, dict[str, Any]]:
    import pyarrow as pa

    table = pa.table({"ids": pa.ListArray.from_arrays(*_sentences(setting))})
    return table, 32, {"fields": {"ids": bk.Pad()}}


def write_files(setting: Setting) -> None:
    if not (setting.folder / "files").exists():
        jpeg.write_photographs(setting.folder, (500, 375), 96, setting.size(16_384, 8))


def files(setting: Setting) -> tuple[Any, int, dict[str, Any]]:
    decode = bk.images.Decode("data", 224, crop="random", flip=True)
    source = bk.sources.Folder(setting.folder / "files")
    return source, setting.size(256, 2), {"transform": decode}


def _loader(data: Data, workers: int | str, setting: Setting, backend: str, **more: Any) -> Any:
    source, size, options = data(setting)
    count = workers if isinstance(workers, str) else setting.workers(workers)
    options |= {"shuffle": True, "seed": 0, "batches_per_epoch": 10**9, "num_workers": count}
    return bk.Loader(source, size, backend=backend, **options, **more)


def our_side(data: Data, workers: int | str, backend: str, setting: Setting) -> Batches:
    """Its first batches are compared with those that it makes again, one at a time."""
    device = "gpu" if (backend, setting.device) == ("jax", "cuda") else setting.device
    loader = _loader(data, workers, setting, backend, device=device)
    batches = iter(loader)
    for batch in list(itertools.islice(batches, setting.size(24, 2))):
        got, wanted = bk.convert([batch, loader.replay(batch.epoch, batch.step)], "numpy")
        if not all(np.array_equal(got[key], wanted[key]) for key in wanted):
            raise DifferentData(f"step {batch.step} has changed on its way to the device")
    return batches


def ours(data: Data, *workers: int | str, backend: str = "torch") -> dict[str, Any]:
    names = {count: f"up to {count}" if count and count != "auto" else count for count in workers}
    return {
        f"batchkit, workers: {name}": partial(our_side, data, count, backend)
        for count, name in names.items()
    }


def no_loading(data: Data, setting: Setting) -> Batches:
    return itertools.repeat(_loader(data, 0, setting, "torch", device=setting.device).peek())


class Items:
    def __init__(self, count: int, row: Callable[[int], Any]) -> None:
        self.count, self.row = count, row

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, number: int) -> Any:
        return self.row(number)


def _by_torch(setting: Setting, rows: Any, size: int, workers: int, **options: Any) -> Batches:
    """Its sampler has no end, so that the start of an epoch costs it nothing."""
    from torch.utils.data import DataLoader

    draw, device = np.random.default_rng(0), setting.device
    order = (row for _ in itertools.count() for row in draw.permutation(len(rows)).tolist())
    options |= {"num_workers": setting.workers(workers), "pin_memory": device == "cuda"}
    for batch in DataLoader(rows, size, sampler=order, **options):
        yield {key: field.to(device, non_blocking=True) for key, field in batch.items()}


def pictures_by_torch(setting: Setting) -> Batches:
    source, size, _ = pictures(setting)
    rows = Items(len(source["label"]), lambda row: {key: source[key][row] for key in source})
    return _by_torch(setting, rows, size, 12)


def sentences_by_torch(setting: Setting) -> Batches:
    import torch

    offsets, ids = _sentences(setting)
    rows = Items(len(offsets) - 1, lambda i: torch.from_numpy(ids[offsets[i] : offsets[i + 1]]))
    pad = partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
    return _by_torch(setting, rows, 32, 0, collate_fn=lambda some: {"ids": pad(some)})


def files_by_torch(workers: int, setting: Setting) -> Batches:
    rows = jpeg.Files(setting.folder, jpeg.with_pillow)
    return _by_torch(setting, rows, setting.size(256, 2), workers)


def tokens_by_hand(setting: Setting) -> Batches:
    import torch

    tape, draw = np.memmap(setting.folder / "tokens.bin", "u2", "r"), np.random.default_rng(0)
    windows = np.lib.stride_tricks.sliding_window_view(tape, LENGTH + 1)
    while True:
        narrow = torch.from_numpy(windows[draw.integers(0, len(windows), 64)])
        ids = narrow.to(setting.device, non_blocking=True).long()
        yield {"inputs": ids[:, :-1], "targets": ids[:, 1:]}


def columns_by_hand(setting: Setting) -> Batches:
    import torch

    (table, size, _), draw = columns(setting), np.random.default_rng(0)
    while True:
        rows = draw.integers(0, len(table["c0"]), size)
        stacked = np.stack([column.take(rows) for column in table.values()])
        yield dict(zip(table, torch.from_numpy(stacked).to(setting.device)))


def put_on_a_thread(data: Data, setting: Setting) -> Batches:
    import jax

    batches, thread = iter(_loader(data, 4, setting, "numpy")), ThreadPoolExecutor(1)
    device = jax.local_devices(backend="gpu" if setting.device == "cuda" else "cpu")[0]
    ahead: collections.deque[Any] = collections.deque()
    while True:
        ahead.append(thread.submit(lambda: jax.device_put(dict(next(batches)), device)))
        if len(ahead) > 2:
            yield ahead.popleft().result()


def to_jax(by_hand: bool, setting: Setting) -> Batches:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    import jax
    import torch

    tensor = torch.rand(setting.size(8192, 8), 4096, device=setting.device)
    convert = (lambda it: jax.numpy.from_dlpack(it.clone())) if by_hand else None
    convert = convert or partial(bk.convert, backend="jax")
    if not np.array_equal(convert(tensor), tensor.cpu()):
        raise DifferentData("the tensor has changed on its way to JAX")
    while True:
        yield {"converted": convert(tensor).block_until_ready()}


def both_passes(shape: tuple[int, ...], recurs: bool, setting: Setting) -> Batches:
    import torch

    shape = (8, 2, 4) if setting.tiny else shape
    gates, inputs, slopes = (torch.rand(shape, device=setting.device) for _ in range(3))
    leaves = gates.requires_grad_(), inputs.requires_grad_()
    operator = bk.ops.forget_mult if recurs else torch.mul
    while True:
        yield dict(zip("fx", torch.autograd.grad(operator(*leaves), leaves, slopes)))


def _forget_mult(name: str, shape: tuple[int, ...], goal: float | None) -> Job:
    return Job(
        name,
        f"forward and backward, on float32 of shape {shape}",
        {"batchkit": partial(both_passes, shape, True)},
        [("a product and its gradients", goal, partial(both_passes, shape, False))],
        unit="calls",
    )


PILLOW = "torch with Pillow"
PUT = "device_put on a thread, two ahead"
JOBS = [
    Job(
        "pictures",
        "ready pictures of 224 pixels a side, in batches of 256",
        ours(pictures, 0, 12),
        [("torch with pin_memory", 15, pictures_by_torch)],
    ),
    Job(
        "tokens",
        "64 windows of 1,024 tokens from a uint16 file, with their targets",
        ours(tokens, 0, 3),
        [("uint16 by hand, widened on the device", 0.7, tokens_by_hand)],
        write=write_tokens,
    ),
    Job(
        "padded",
        "32 rows of up to 255 ids, padded",
        ours(sentences, 0, 4),
        [("torch without workers", 1.5, sentences_by_torch)],
    ),
    Job(
        "columns",
        "39 columns of 4,096 rows, training a small model",
        ours(columns, 12),
        [("no loading", 0.8, partial(no_loading, columns)), ("by hand", None, columns_by_hand)],
        small_model,
    ),
    Job(
        "jax-pictures",
        "the ready pictures into JAX",
        ours(pictures, 4, backend="jax"),
        [(PUT, 1, partial(put_on_a_thread, pictures))],
        jax_sums,
    ),
    Job(
        "jax-columns",
        "the 39 columns into JAX",
        ours(columns, 4, backend="jax"),
        [(PUT, None, partial(put_on_a_thread, columns))],
        jax_sums,
    ),
    Job(
        "jpeg",
        "JPEG files of 500x375 pixels, each cropped at random to 224 and flipped",
        ours(files, 16, "auto"),
        [(PILLOW, 5, partial(files_by_torch, 16))],
        write=write_files,
    ),
    Job(
        "resnet18",
        "the same files, training ResNet-18 in bfloat16",
        ours(files, 15),
        [
            ("no loading", 0.9, partial(no_loading, files)),
            (PILLOW, None, partial(files_by_torch, 15)),
        ],
        resnet18,
        write_files,
    ),
    Job(
        "convert",
        "134 MB from torch to JAX",
        {"batchkit": partial(to_jax, False)},
        [("DLPack after a clone", 0.5, partial(to_jax, True))],
        unit="calls",
    ),
    _forget_mult("forget-mult-small", (512, 16, 64), None),
    _forget_mult("forget-mult", (2048, 32, 1024), 1 / 3),
]
