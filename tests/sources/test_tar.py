import bz2
import gzip
import io
import json
import lzma
import pickle
import subprocess
import tarfile

import msgpack
import numpy as np
import pytest

import batchkit as bk
from tests.shards import tar_bytes

ROWS = [{"__key__": f"k{i}", "bin": bytes([i]) * (300 * i), "cls": i} for i in range(6)]
MEMBERS = [
    (f"{row['__key__']}.{field}", data)
    for row in ROWS
    for field, data in [("bin", row["bin"]), ("cls", b"%d\n" % row["cls"])]
]


def shard(tmp_path, data, name="a.tar"):
    (tmp_path / name).write_bytes(data if isinstance(data, bytes) else tar_bytes(data))
    return tmp_path / name


def saved(array, **options):
    np.save(file := io.BytesIO(), array, **options)
    return file.getvalue()


@pytest.mark.parametrize("pack", [bytes, gzip.compress, bz2.compress, lzma.compress])
def test_plain_and_compressed_shards_give_the_same_rows_and_fingerprint(tmp_path, pack):
    plain = bk.sources.Tar(shard(tmp_path, MEMBERS, "plain"))
    source = bk.sources.Tar(shard(tmp_path, pack(tar_bytes(MEMBERS))))
    assert list(source) == list(pickle.loads(pickle.dumps(source))) == ROWS
    assert source.__getitems__([5, -6, 5]) == [ROWS[5], ROWS[0], ROWS[5]]
    assert source.fingerprint() == plain.fingerprint()
    other = bk.sources.Tar(shard(tmp_path, [*MEMBERS[:-1], ("k5.cls", b"7\n")], "other"))
    assert other.fingerprint() != plain.fingerprint()


@pytest.mark.main_env
@pytest.mark.parametrize("suffix", ["tar", "tar.gz"])
def test_shards_that_webdataset_wrote_give_the_rows_that_it_reads(tmp_path, suffix):
    import webdataset

    for number in range(3):
        with webdataset.TarWriter(f"{tmp_path}/{number:03}.{suffix}") as writer:
            for i in range(4):
                key = f"é/{'long' * 40 * (i % 2)}{number}_{i}"
                sample = {"txt": "ü\n" * i, "cls": i, "json": {"a": [i, None]}, "raw": b"\0" * i}
                writer.write({"__key__": key, **sample, "x.npy": np.arange(i), "msgpack": [i]})
    path = f"{tmp_path}/{{000..002}}.{suffix}"
    theirs = list(webdataset.WebDataset(path, shardshuffle=False).decode())
    ours = list(bk.sources.Tar(path))
    assert len(ours) == len(theirs) == 12
    for mine, other in zip(ours, theirs):
        assert mine.keys() == other.keys() - {"__url__", "__local_path__"}
        other["msgpack"] = msgpack.unpackb(other["msgpack"])
        np.testing.assert_equal(mine, {field: other[field] for field in mine})


@pytest.mark.parametrize("options", ["--format=gnu", "--format=posix", "--format=ustar", "-z"])
def test_shards_that_gnu_tar_wrote_give_their_files(tmp_path, options):
    folder = tmp_path / "in" / ("deep" * 20) / ("er.dot" * 8)
    folder.mkdir(parents=True)
    for name, data in [*MEMBERS, ("._k0.bin", b"from macOS")]:
        (folder / name).write_bytes(data)
    command = ["tar", options, "--sort=name", "-cf", tmp_path / "a.tar", "-C", tmp_path, "in"]
    subprocess.run(command, check=True)
    inside = folder.relative_to(tmp_path)
    expected = [{**row, "__key__": f"{inside}/{row['__key__']}"} for row in ROWS]
    assert list(bk.sources.Tar(tmp_path)) == expected


def test_members_are_decoded_by_their_last_extension_and_never_unpickled(tmp_path):
    members = {
        "txt": "\ufeffé\r\n".encode(),
        "meta.JSON": b'{"x": NaN, "n": 18446744073709551616}',
        "msgpack": msgpack.packb({1: b"x"}),
        "seg.npy": saved(np.eye(2, dtype="f4")),
        "pkl": pickle.dumps(1),
        "json.gz": b"\x1f\x8b",
    }
    source = bk.sources.Tar(shard(tmp_path, [(f"a.{k}", v) for k, v in members.items()]))
    decoded = {"txt": "é\r\n", "msgpack": {1: b"x"}, "seg.npy": np.eye(2)}
    decoded["meta.json"] = json.loads(members.pop("meta.JSON"))
    np.testing.assert_equal(source[0], {"__key__": "a", **members, **decoded})


@pytest.mark.parametrize(
    "name, data",
    [
        ("b.npy", saved(np.array([{}]), allow_pickle=True)),
        ("b.npy", saved(np.zeros(9)).replace(b"(9,), }" + b" " * 14, b"(900000000000000,), }")),
        ("b.json", b"[" * 5000),
        ("b.txt", b"caf\xe9"),
        ("b.cls", b"cat"),
        ("b.msgpack", b"\x92\1"),
    ],
    ids=lambda value: str(value)[:8],
)
def test_member_that_cannot_be_decoded_fails_its_own_row_only(tmp_path, name, data):
    source = bk.sources.Tar(shard(tmp_path, [("a.cls", b"1"), (name, data), ("c.cls", b"2")]))
    with pytest.raises(bk.SourceError, match=rf"a\.tar, row 1: '{name}' cannot be decoded"):
        source[1]
    [batch] = bk.Loader(source, 3, max_errors=1, backend="numpy")
    assert batch["cls"].tolist() == [1, 2]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_shard_that_is_cut_anywhere_is_refused_by_name(tmp_path, pack):
    whole = tar_bytes(MEMBERS[:4])
    with tarfile.open(fileobj=io.BytesIO(whole)) as reference:
        end = reference.getmembers()[-1].offset_data + 512
    for cut in [*range(0, end + 1, 256), end + 511]:
        with pytest.raises(bk.SourceError, match=r"a\.tar: the file is damaged or cut short"):
            bk.sources.Tar(shard(tmp_path, pack(whole[:cut])))


def test_damaged_header_and_other_content_are_refused_by_name(tmp_path):
    damaged = tar_bytes(MEMBERS).replace(b"k3.cls", b"k4.cls")
    with pytest.raises(bk.SourceError, match=r"a\.tar: .*no valid header at byte"):
        bk.sources.Tar(shard(tmp_path, damaged))
    with pytest.raises(bk.SourceError, match=r"a\.tar is not a tar file.*words"):
        bk.sources.Tar(shard(tmp_path, b"words " * 100))
    with pytest.raises(bk.SourceError, match=r"a\.tar: .*reading gzip"):
        bk.sources.Tar(shard(tmp_path, gzip.compress(tar_bytes(MEMBERS))[:-3]))


def test_archives_joined_with_cat_and_repeated_keys_lose_no_row(tmp_path):
    joined = tar_bytes(MEMBERS) + tar_bytes(MEMBERS[-2:]) + tar_bytes(MEMBERS)
    assert list(bk.sources.Tar(shard(tmp_path, joined))) == [*ROWS, ROWS[-1], *ROWS]


def test_what_would_lose_or_split_a_sample_is_refused_with_the_way_out(tmp_path):
    with pytest.raises(bk.SourceError, match=r"(?s)'k0' do not follow.*--sort=name"):
        bk.sources.Tar(shard(tmp_path, MEMBERS[::2] + MEMBERS[1::2]))
    (tmp_path / "1.txt").write_text("one")
    (tmp_path / "2.txt").hardlink_to(tmp_path / "1.txt")
    (tmp_path / "README").write_text("about")
    command = ["tar", "-cf", "a.tar", "1.txt", "2.txt", "README"]
    subprocess.run(command, cwd=tmp_path, check=True)
    with pytest.raises(bk.SourceError, match=r"(?s)'2.txt' is a link.*--hard-dereference"):
        bk.sources.Tar(tmp_path)
    subprocess.run([*command, "--hard-dereference"], cwd=tmp_path, check=True)
    assert [row["txt"] for row in bk.sources.Tar(tmp_path)] == ["one", "one"]
    with pytest.raises(bk.SourceError, match="'k1' has no extension"):
        bk.sources.Tar(shard(tmp_path, [*MEMBERS[:2], ("k1", b"")]))


@pytest.mark.parametrize(
    "keys",
    [
        *(["a", "take 2.0 (live)", "b"], ["a", "Mr.B"], ["x.y.org", "a"]),
        *(["0.5s", "1.0s", "1.5s"], ["im.1", "im.2", "im.3"]),
    ],
)
def test_dots_in_keys_are_refused_as_such(tmp_path, keys):
    members = [(f"{key}.{field}", b"1") for key in keys for field in ("jpg", "cls")]
    with pytest.raises(bk.SourceError, match=r"a\.tar: .* a dot in its key"):
        bk.sources.Tar(shard(tmp_path, members))


@pytest.mark.parametrize(
    "names",
    [
        "a.0.jpg a.1.jpg b.0.jpg",
        "a.3.jpg a.cls b.7.jpg b.cls",
        "a.left.jpg a.right.jpg b.right.jpg",
        "a.seg.png a.cls b.seg.png",
        "a.jpg b.png",
    ],
)
def test_fields_may_have_dots_and_differ_between_rows(tmp_path, names):
    assert len(bk.sources.Tar(shard(tmp_path, [(name, b"1") for name in names.split()]))) == 2


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("start, stop", [(0, 99), (30, 99), (30.5, 99), (10, 11), (10, 30)])
def test_members_that_are_zeroed_are_not_taken_for_the_end(tmp_path, pack, start, stop):
    data = bytearray(tar_bytes([(f"{n}.bin", b"x" * 3000) for n in range(60)]))
    span = slice(int(start * 3584), stop * 3584)
    data[span] = bytes(len(data[span]))
    with pytest.raises(bk.SourceError, match=r"a\.tar: .*zeros stand in place of members"):
        bk.sources.Tar(shard(tmp_path, pack(bytes(data))))


def test_the_padding_of_any_usual_record_size_is_no_damage(tmp_path):
    (tmp_path / "a.cls").write_text("1")
    commands = [["tar", f"-b{blocks}", "-cf-", "a.cls"] for blocks in (1, 20, 2048, 8, 128, 10)]
    joined = b"".join(subprocess.check_output(command, cwd=tmp_path) for command in commands)
    assert len(bk.sources.Tar(shard(tmp_path, joined))) == 6


def test_a_member_past_the_limit_is_refused_by_its_header(tmp_path):
    member = tarfile.TarInfo("a.bin")
    member.size = 2**32 + 1
    with pytest.raises(bk.SourceError, match=r"'a\.bin' is larger than the limit of 4096 MiB"):
        bk.sources.Tar(shard(tmp_path, member.tobuf()))


def test_files_are_chosen_by_name_and_rows_are_located(tmp_path):
    (tmp_path / "sub").mkdir()
    names = ["08.tar", "09.tar", "10.tar", "sub/x.tgz"]
    for name in [*names, ".hidden.tar", "10.tar.part", "notes.txt"]:
        shard(tmp_path, MEMBERS, name)
    source = bk.sources.Tar(tmp_path)
    paths, rows = source.locate([0, 7, 23])
    assert paths == [str(tmp_path / names[number]) for number in (0, 1, 3)]
    assert rows.tolist() == [0, 1, 5]
    for path, files in {"{08..10}.tar": 3, "*": 4, "*.part": 1, "**/*.tgz": 1}.items():
        assert len(bk.sources.Tar(tmp_path / path)) == 6 * files
    for path, fault in {"{08..11}.tar": "11.tar", "{9..1}": "0 files", "n*": "notes.txt"}.items():
        with pytest.raises(bk.SourceError, match=fault):
            bk.sources.Tar(tmp_path / path)


def test_oldest_format_and_sizes_in_extended_headers_are_read(tmp_path):
    for name, data in MEMBERS:
        (tmp_path / name).write_bytes(data)
    subprocess.run(["tar", "--format=v7", "-cf", "a.tar", *dict(MEMBERS)], cwd=tmp_path, check=True)
    assert list(bk.sources.Tar(tmp_path)) == ROWS
    member = tarfile.TarInfo("a.bin")
    member.pax_headers = {"size": "3"}
    data = member.tobuf(tarfile.PAX_FORMAT) + b"abc".ljust(1536, b"\0")
    assert list(bk.sources.Tar(shard(tmp_path, data))) == [{"__key__": "a", "bin": b"abc"}]
