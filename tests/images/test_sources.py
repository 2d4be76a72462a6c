import numpy as np
import pytest

import batchkit as bk
from tests.images.pictures import loader, photo, saved

pytestmark = pytest.mark.main_env


@pytest.fixture
def files():
    kinds = ["JPEG", "PNG", "WEBP"] * 2
    return [saved(photo(size=(160 + 8 * n, 120)), kind) for n, kind in enumerate(kinds)]


def pictures(source, field, **options):
    decode = bk.images.Decode(field, 12, crop="random", flip=True)
    return np.concatenate([batch[field] for batch in loader(source, decode, seed=0, **options)])


def right(files):
    return pictures([{"x": data} for data in files], "x")


def test_a_parquet_file_gives_its_pictures_as_bytes_or_as_hugging_face_writes_them(files, tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    table = pa.table({"x": files, "y": [{"bytes": data, "path": "a.jpg"} for data in files]})
    pq.write_table(table, tmp_path / "a.parquet")
    for field in "xy":
        for source in (table, bk.sources.Arrow(tmp_path / "a.parquet")):
            assert np.array_equal(pictures(source, field), right(files))


def test_an_array_of_pictures_is_a_column():
    array = np.random.default_rng(0).integers(0, 256, (6, 20, 30, 3), np.uint8)
    assert np.array_equal(pictures({"x": array}, "x"), right(list(array)))
