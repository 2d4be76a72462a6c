import numpy as np
import pytest

import batchkit as bk
from tests.images.pictures import loader, photo, saved
from tests.shards import tar_bytes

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


def test_a_folder_and_a_tar_file_give_their_pictures_whatever_the_extension(files, tmp_path):
    named = {f"{n}.jpg": data for n, data in enumerate(files)}
    (tmp_path / "files").mkdir()
    for name, data in named.items():
        (tmp_path / "files" / name).write_bytes(data)
    (tmp_path / "a.tar").write_bytes(tar_bytes(named.items()))
    folder, tar = bk.sources.Folder(tmp_path / "files"), bk.sources.Tar(tmp_path / "a.tar")
    assert np.array_equal(pictures(folder, "data", num_workers=2), right(files))
    assert np.array_equal(pictures(tar, "jpg"), right(files))

    (tmp_path / "files" / "3.jpg").write_bytes(files[3][:900])
    with pytest.raises(bk.SampleError, match=r"'3\.jpg' in field 'data' is a cut"):
        pictures(folder, "data")


def test_cached_pictures_are_shrunk_once_and_cropped_anew(files, tmp_path):
    rows, shrink = [{"x": data} for data in files], bk.images.Decode("x", 30)
    shrunk = [batch["x"][0] for batch in loader(rows, shrink, 1)]
    cached = bk.sources.Cached(rows, shrink, path=tmp_path / "cache", num_workers=2)
    assert [row["x"].shape for row in cached] == [(30, 40 + 2 * n, 3) for n in range(6)]
    assert np.array_equal(pictures(cached, "x"), right(shrunk))


def hugging_face(values, **options):
    import datasets

    features = datasets.Features({"x": datasets.Image(**options), "n": datasets.Value("int64")})
    return datasets.Dataset.from_dict({"x": values, "n": range(len(values))}, features)


@pytest.mark.parametrize("decode", [False, True])
@pytest.mark.parametrize("holds", ["bytes", "path"])
def test_a_hugging_face_column_is_decoded_from_its_files(files, holds, decode, tmp_path):
    def dataset(files):
        values = []
        for n, data in enumerate(files):
            (path := tmp_path / f"{n}.jpg").write_bytes(data)
            values.append({"bytes": data if holds == "bytes" else None, "path": str(path)})
        return hugging_face(values, decode=decode)

    whole = dataset(files)
    for source in (whole, whole.with_format("numpy")):
        assert np.array_equal(pictures(source, "x"), right(files))
    assert np.array_equal(pictures(whole.select([5, 0]), "x"), right(files[::-5]))
    chain = bk.transforms.Select("x") + bk.images.Decode("x", 12, crop="random", flip=True)
    assert np.array_equal(loader(whole, chain, 6).peek()["x"], right(files))
    assert whole.features["x"].decode == decode
    with pytest.raises(bk.SampleError, match=r"1\.jpg' in field 'x' is a cut or broken PNG"):
        pictures(dataset([files[0], files[1][:900]]), "x")


def test_hugging_face_decodes_where_its_own_pictures_are_needed(files, tmp_path):
    import zipfile

    values = [{"bytes": data, "path": None} for data in files]
    images = list(hugging_face(values)["x"])
    assert np.array_equal(pictures(hugging_face(values).to_iterable_dataset(), "x"), right(images))

    turned = hugging_face(values).with_transform(
        lambda rows: {"x": [x.rotate(180) for x in rows["x"]]}
    )
    assert np.array_equal(pictures(turned, "x"), right([image.rotate(180) for image in images]))

    seen = []
    chain = (lambda row: seen.append(row["x"].size) or row) + bk.images.Decode("x", (4, 4))
    assert len(list(loader(hugging_face(values), chain))) == 2
    assert seen == [image.size for image in images]

    grey = right([image.convert("L") for image in images])
    assert np.array_equal(pictures(hugging_face(values, mode="L"), "x"), grey)

    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("0.jpg", files[0])
    zipped = hugging_face([{"bytes": None, "path": f"zip://0.jpg::{tmp_path}/a.zip"}])
    assert np.array_equal(pictures(zipped, "x"), right(images[:1]))
