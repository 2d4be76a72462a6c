"""A Hugging Face Dataset gives the batches that its own rows would."""

import datetime
import pickle

import numpy as np
import pytest

import batchkit as bk
from tests.collate.test_kernel import exactly

pytestmark = pytest.mark.main_env("datasets")


@pytest.fixture(scope="module")
def datasets():
    import datasets

    return datasets


@pytest.fixture(scope="module")
def dataset(datasets):
    value, rows = datasets.Value, range(24)
    columns = {
        "int": (value("int8"), [row - 5 for row in rows]),
        "huge": (value("uint64"), np.array([2**62 * (row == 20) + row for row in rows], "u8")),
        "float": (value("float32"), [row / 3 for row in rows]),
        "half": (value("float16"), [row / 3 for row in rows]),
        "gaps": (value("float64"), [None if row == 9 else row for row in rows]),
        "flag": (value("bool"), [row % 3 == 0 for row in rows]),
        "label": (datasets.ClassLabel(names=["a", "b"]), [row % 2 for row in rows]),
        "text": (value("string"), [None if row == 3 else "é" * row for row in rows]),
        "data": (value("binary"), [b"\0" * row for row in rows]),
        "time": (value("timestamp[s]"), [datetime.datetime(2031, 1, 1 + row) for row in rows]),
        "ids": (datasets.List(value("int32")), [[row] * (row % 4) * (row > 7) for row in rows]),
        "even": (datasets.List(value("uint8")), [[row, 1] for row in rows]),
        "fixed": (datasets.List(value("float32"), 2), [[row / 7, 1] for row in rows]),
        "bits": (datasets.List(value("bool")), [[True] * (row % 2) for row in rows]),
        "words": (datasets.List(value("string")), [["w"] * (row % 2) for row in rows]),
        "boxes": (
            datasets.List(datasets.List(value("int16"), 2)),
            [[[r, 0]] * (r % 3) for r in rows],
        ),
        "grid": (datasets.Array2D((1, 2), "int32"), [[[row, 0]] for row in rows]),
        "meta": ({"id": value("int32")}, [{"id": row} for row in rows]),
    }
    features = datasets.Features({name: kind for name, (kind, _) in columns.items()})
    whole = datasets.Dataset.from_dict({n: c for n, (_, c) in columns.items()}, features)
    return datasets.concatenate_datasets([whole.select(range(at, at + 8)) for at in (0, 8, 16)])


class OwnRows:
    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, row):
        return self.dataset[row]


def outcome(source, **options):
    found = []
    try:
        found += map(exactly, bk.Loader(source, 4, backend="numpy", **options))
    except bk.BatchkitError as error:
        found.append(repr(error))
    return found


@pytest.mark.parametrize(
    "rule", [None, bk.Pad(-1, mask="m"), bk.Pad(0.5), bk.Ragged("at"), bk.Stack("int32"), bk.Keep()]
)
def test_batches_and_errors_are_those_of_its_own_rows(dataset, rule):
    for name in dataset.column_names:
        column = dataset.select_columns(name)
        options = {"fields": None if rule is None else {name: rule}}
        for source in column, column.select([23, 1, 1, 12, 9, 17, 10]):
            assert outcome(source, **options) == outcome(OwnRows(source), **options), name


@pytest.mark.parametrize("rule", [None, bk.Pad(0.5), bk.Ragged("at"), bk.Keep()])
def test_the_torch_format_gives_what_its_own_rows_do(dataset, rule):
    for name in "int", "huge", "float", "gaps", "flag", "text", "ids", "even", "fixed", "bits":
        source = dataset.select([9, 10, 11, 12, 0, 1, 2, 3]).with_format("torch", [name])
        options = {"fields": None if rule is None else {name: rule}}
        assert outcome(source, **options) == outcome(OwnRows(source), **options), name
    assert outcome(source, transform=repr) == outcome(OwnRows(source), transform=repr)


def test_a_transform_gets_its_own_rows(dataset):
    for source in dataset.shuffle(seed=0), dataset.with_format(None, ["ids", "int"]):
        assert outcome(source, transform=repr) == outcome(OwnRows(source), transform=repr)


@pytest.mark.parametrize("form", [None, "torch"])
def test_plain_columns_are_read_without_asking_the_dataset(
    dataset, datasets, monkeypatch, form, pytestconfig
):
    source = pickle.loads(pickle.dumps(bk.sources.Concat([dataset.with_format(form, ["even"])])))
    if form is None or "kernels" not in pytestconfig.getoption("--without"):
        monkeypatch.setattr(datasets.Dataset, "_getitem", None)
    (batch,) = bk.Loader(source, 24, backend="numpy")
    assert batch["even"].dtype == np.int64
    assert batch["even"].tolist() == [[row, 1] for row in range(24)]


@pytest.mark.parametrize("rule", [None, bk.Pad(-1, mask="m"), bk.Ragged("at"), bk.Keep()])
def test_joined_datasets_give_what_their_own_rows_do(dataset, rule):
    for name in dataset.column_names:
        column = dataset.select_columns(name)
        picked = column.select([23, 1, 1, 12, 9, 17, 10])
        parts = [picked, bk.sources.Subset(picked, [6, 0]), column.select(range(11, 20)), column]
        source, options = bk.sources.Concat(parts), {"shuffle": True}
        options["fields"] = None if rule is None else {name: rule}
        assert outcome(source, **options) == outcome(OwnRows(source), **options), name


def test_a_transform_set_later_on_a_joined_dataset_is_seen_and_seeded_alike(datasets):
    def draws(is_read_first):
        first, last = (datasets.Dataset.from_dict({"x": [1, 2]}) for _ in range(2))
        source = last
        for _ in range(4):
            source = bk.sources.Concat([source])
        source, rng = bk.sources.Concat([first, source]), np.random.default_rng()
        if is_read_first:
            assert bk.Loader(source, 4).peek()["x"].tolist() == [1, 2, 1, 2]
        last.set_transform(lambda rows: {"x": rng.integers(9, 10**9, len(rows["x"])).tolist()})
        assert source.__getitems__([0, 2])[1]["x"] >= 9
        return bk.Loader(source, 4).peek()["x"].tolist()

    assert draws(True) == draws(False)
    assert min(draws(True)[2:]) >= 9


@pytest.mark.parametrize("rows", [[3, 0, 0, 2], range(3, -1, -2), range(1, 4)])
def test_the_tokens_of_a_subset_are_those_of_its_rows(datasets, rows):
    whole = datasets.Dataset.from_dict({"input_ids": [[1], [2, 3], [4, 5, 6], [7, 8]]})
    for source in whole, whole.select([2, 3, 1, 0]):
        subset, own = bk.sources.Subset(source, rows), [source[row] for row in rows]
        for make in (
            lambda documents: bk.sources.Tokens(documents, 2, eos=0),
            lambda documents: bk.text.Packed(documents, 4, field="input_ids"),
        ):
            assert outcome(pickle.loads(pickle.dumps(make(subset)))) == outcome(make(own))
            assert outcome(make(subset)) == outcome(make(own))


def test_a_format_set_later_is_seen(dataset):
    source = dataset.select_columns("int")
    loader = bk.Loader(source, 24, backend="numpy")
    source.set_transform(lambda rows: {"twice": [2 * value for value in rows["int"]]})
    assert next(iter(loader))["twice"][:2].tolist() == [-10, -8]


def test_the_splits_of_a_saved_dataset_dict_are_not_joined_in_silence(datasets, tmp_path):
    rows = datasets.Dataset.from_dict({"x": [1]})
    datasets.DatasetDict(train=rows, test=rows).save_to_disk(tmp_path)
    assert len(bk.sources.Arrow(tmp_path / "train")) == 1
    with pytest.raises(bk.SourceError, match=r"several splits: train/.*, test/"):
        bk.sources.Arrow(tmp_path)


def test_a_state_still_loads_after_the_pictures_have_moved(datasets, tmp_path):
    def loader(folder, names=("a/0.png", "b/0.png")):
        paths = datasets.Dataset.from_dict({"image": [f"{folder}/{name}" for name in names]})
        return bk.Loader(bk.sources.Concat([paths.cast_column("image", datasets.Image())]))

    state = loader("/data/old").state_dict()
    loader(tmp_path).load_state_dict(state)
    with pytest.raises(bk.StateError):
        loader(tmp_path, ["a/0.png", "b/1.png"]).load_state_dict(state)
    # What the release that counted the folder saved.
    loader("/data/old").load_state_dict({**state, "version": 1, "source": "d01e54ad0100d88b"})


@pytest.mark.parametrize("shape", [(1, 2), (None, 2)])
def test_an_array_feature_is_read_in_the_torch_format(datasets, shape):
    boxes = [[[1, 2]], [[3, 4]]]
    features = datasets.Features({"box": datasets.Array2D(shape, "int64")})
    source = datasets.Dataset.from_dict({"box": boxes}, features).with_format("torch")
    assert [batch["box"].tolist() for batch in bk.Loader(source, 2)] == [boxes]
