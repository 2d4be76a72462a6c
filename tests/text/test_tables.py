"""Tokens and Packed read a table's lists where they lie, and must give what its rows would."""

import numpy as np
import pytest

import batchkit as bk
from batchkit.sources import Tokens
from batchkit.text import Packed
from tests.support import everything

pytestmark = pytest.mark.main_env

DOCUMENTS = [list(range(n, n + n * n % 13)) for n in range(40)]


def chunked(documents=DOCUMENTS):
    import pyarrow as pa

    ids = pa.array(documents, pa.list_(pa.uint16()))
    files = [[b"%d" % n] * (0 < len(ids or ()) < 5) for n, ids in enumerate(documents)]
    table = pa.table({"input_ids": ids, "x": ids.cast(pa.large_list(pa.int8())), "files": files})
    return pa.Table.from_batches(table.to_batches(7))


def dataset(documents=DOCUMENTS):
    import datasets

    return datasets.Dataset(chunked(documents))


def doubled(batch):
    return {**batch, "input_ids": [[2 * n for n in ids] for ids in batch["input_ids"]]}


SOURCES = {
    "chunks": chunked,
    "slice": lambda: chunked().slice(9, 25),
    "subset": lambda: bk.sources.Subset(chunked(), range(30, 2, -1)),
    "dataset": dataset,
    "shuffled": lambda: dataset().shuffle(0),
    "without nulls": lambda: dataset([None, *DOCUMENTS]).filter(lambda row: row["x"] is not None),
    "tensors": lambda: dataset().with_format("torch", ["input_ids", "x"], output_all_columns=True),
    "transformed": lambda: dataset().with_transform(doubled),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_a_table_gives_what_a_list_of_its_rows_does(kind):
    source = SOURCES[kind]()
    rows = list(bk.sources.Subset(source, range(len(source))))
    for make in (
        lambda given: Tokens(given, 5, eos=0, shift=True, positions="at"),
        lambda given: Packed(given, 16, field=["input_ids", "x"]),
        lambda given: Packed(given, 5, field=["x", "input_ids"], too_long="split", carry="files"),
    ):
        found, wanted = (bk.Loader(make(given), 4, shuffle=True) for given in (source, rows))
        assert list(map(everything, found)) == list(map(everything, wanted))


def test_a_transform_that_is_set_later_is_heeded():
    source = dataset()
    loaders = bk.Loader(Tokens(source, 5), 99), bk.Loader(Packed(source, 16, field="input_ids"), 99)
    before = [np.asarray(batch["input_ids"]) for loader in loaders for batch in loader]
    source.set_transform(doubled)
    after = [np.asarray(batch["input_ids"]) for loader in loaders for batch in loader]
    assert [ids.tolist() for ids in after] == [(2 * ids).tolist() for ids in before]


@pytest.mark.parametrize("table", [chunked, dataset])
@pytest.mark.parametrize("bad", [None, [1, None]])
def test_a_missing_document_or_token_is_named(table, bad):
    with pytest.raises(bk.SourceError, match="row 40 of the source"):
        Tokens(table([*DOCUMENTS, bad]), 5)


@pytest.mark.main_env("datasets")
@pytest.mark.parametrize("make", [bk.sources.Tokens, bk.text.Packed])
def test_a_transform_that_a_dataset_gets_later_is_run_with_seeds(make):
    import datasets

    def drawn(rows):
        return {"input_ids": [np.random.randint(9, 10**6, 2) for _ in rows["input_ids"]]}

    dataset = datasets.Dataset.from_dict({"input_ids": [[1, 2]] * 4})
    loader = bk.Loader(make(dataset, 4, field="input_ids"), 2, seed=0, backend="numpy")
    assert loader.peek()["input_ids"].tolist() == [[1, 2, 1, 2]] * 2
    dataset.set_transform(drawn)
    first, again = (loader.peek()["input_ids"].tolist() for _ in range(2))
    assert first == again and min(first[0]) >= 9
