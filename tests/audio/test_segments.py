import io

import numpy as np
import pytest

import batchkit as bk
from tests.audio.sounds import (
    KINDS,
    QUICK,
    by_pyav,
    by_soundfile,
    decoded,
    file_of,
    full_decode,
    same,
    signal,
    sounds,
)

pytestmark = pytest.mark.main_env


def assert_close(found, right):
    assert (found.dtype, found.shape) == (np.float32, right.shape)
    assert np.abs(found - right).max(initial=0) < 1e-5


@pytest.mark.parametrize("kind", KINDS)
def test_every_segment_is_that_part_of_a_full_decode(kind, tmp_path, capfd):
    import soxr

    whole, own = full_decode(kind)
    (path := tmp_path / "no-extension").write_bytes(file_of(kind))
    length, draw = len(whole) / own, np.random.default_rng(0)
    assert bk.audio.durations([{"x": path}], "x").tolist() == [length]
    for rate, mono in (None, False), (16000, True), (48000, False):
        right = whole.mean(1) if mono else whole
        right = right if rate in (None, own) else soxr.resample(right, own, rate)
        assert_close(decoded(file_of(kind), rate, mono=mono), right)
        for start in 0, 0.003, *draw.uniform(0, length, 4), length - 0.06, length - 0.001, 99:
            first, count = round(start * (rate or own)), round(0.1 * (rate or own))
            found = decoded(path, rate, mono=mono, start=start, seconds=0.1)
            assert_close(found, right[first : first + count])
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("noise", ["0", "1"])
def test_a_late_segment_of_aac_has_the_noise_that_the_whole_has(noise):
    import av

    encoder = {**QUICK, "aac_pns": noise}
    data = by_pyav(signal(12, 96000, 1), 96000, "mp4", "aac", 48000, encoder=encoder)
    whole = decoded(data)
    for first in 400_000, 520_000, 700_000, 1_045_000:
        found = decoded(data, start=first / 96000, seconds=0.1)
        assert np.array_equal(found, whole[first : first + 9600])
    with av.open(io.BytesIO(data)) as container:
        theirs = np.concatenate([frame.to_ndarray()[0] for frame in container.decode(audio=0)])
    exact = 511 * 1024 if noise == "1" else len(whole)
    assert np.array_equal(whole[:exact], theirs[:exact])


def test_mp3_files_keep_all_their_sound_with_tags_and_when_joined():
    one, data = decoded(file_of("mp3")), file_of("mp3")
    front, back = b"ID3\4\0\0\0\0\1\0" + b"\xff\xfb\x90\0" * 32, b"TAG".ljust(128)
    for tagged in front + data + back, front + bytes(99) + data, data + b"APETAGEX" + bytes(900):
        assert np.array_equal(decoded(tagged), one)
    joined = decoded(2 * (front + data + back))
    assert np.array_equal(joined[: len(one)], one)
    assert_close(joined[-len(one) :][2000:], one[2000:])


def ramp(count):
    return by_soundfile(np.arange(count, dtype=np.float32)[:, None], 10, "WAV", "FLOAT")


def test_a_segment_starts_where_it_is_told_and_a_short_file_gives_what_it_has():
    assert decoded(ramp(9), seconds=0.3, start="center").tolist() == [3, 4, 5]
    assert decoded(ramp(9), start=0.7).tolist() == [7, 8]
    for start in "random", "center", 0:
        assert decoded(ramp(2), seconds=0.3, start=start).tolist() == [0, 1]
    assert decoded(ramp(0), 16000, mono=False).shape == (0, 1)
    drawn = sounds([{"x": ramp(6)}] * 60, bk.audio.Decode("x", seconds=0.3, start="random"), "x")
    assert {tuple(sound) for sound in drawn} == {(n, n + 1, n + 2) for n in range(4)}
    assert [sound[0] for sound in drawn[:10]] == [
        3,
        3,
        1,
        1,
        1,
        3,
        1,
        0,
        1,
        0,
    ]  # They never change.

    decode = bk.audio.Decode("x", seconds=0.2, start="meta.at")
    table = {"x": [ramp(9)] * 2, "meta": {"at": np.array([0.1, 0.6], np.float32)}}
    assert same(sounds(table, decode, "x"), [[1, 2], [6, 7]])
    several = decode({"x": [ramp(9), ramp(5)], "meta": {"at": [0.5, 0.2]}})["x"]
    assert same(several, [[5, 6], [2, 3]])
    with pytest.raises(ValueError, match=r"ends at 0\.9 seconds, and field 'meta\.at' says"):
        decode({"x": ramp(9), "meta": {"at": 600}})
    for wrong in None, -1, np.nan, "0:10":
        with pytest.raises((TypeError, ValueError), match=r"field 'meta\.at' must be"):
            decode({"x": ramp(9), "meta": {"at": wrong}})


@pytest.mark.parametrize("rule", [bk.Pad(-1), bk.Keep(), bk.Ragged()], ids=repr)
@pytest.mark.parametrize("counts", [(9, 8, 7), (9, 2, 8), (2, 9, 9), (0, 0, 0)])
def test_a_batch_is_the_same_whether_rows_are_decoded_together_or_singly(counts, rule):
    rows = [{"x": ramp(count)} for count in counts]
    decode = bk.audio.Decode("x", seconds=0.3, start="random")
    together, singly = (
        bk.Loader(rows, 3, transform=transform, fields={"x": rule}, backend="numpy").peek()
        for transform in (decode, lambda row: decode(row))
    )
    np.testing.assert_equal(dict(together), dict(singly))


def test_workers_decode_although_a_thread_was_opening_a_file_when_they_were_forked():
    import soundfile

    decode = bk.audio.Decode("data", 16000, seconds=0.25)
    rows = [{"data": file_of(next(iter(KINDS)))}]
    options = {"transform": decode, "backend": "numpy"}
    (right,) = bk.Loader(rows, **options)
    with soundfile.SoundFile._sf_error_lock:
        (batch,) = bk.Loader(rows, num_workers=1, timeout=10, **options)
    assert np.array_equal(batch["data"], right["data"])


def test_random_segments_are_the_same_on_any_workers_and_after_a_resume(tmp_path):
    for kind in KINDS:
        (tmp_path / kind).write_bytes(file_of(kind))
    decode = bk.audio.Decode("data", 16000, seconds=0.25, start="random")

    def loader(**options):
        folder = bk.sources.Folder(tmp_path)
        return bk.Loader(folder, 4, shuffle=True, transform=decode, backend="numpy", **options)

    first = loader()
    right = [batch["data"] for batch in first]
    assert right[0].shape == (4, 4000) and not same(right, [batch["data"] for batch in first])
    for pool in bk.Processes(), bk.Threads():
        with loader(num_workers=2, pool=pool) as stopped:
            batches = iter(stopped)
            found = [next(batches)["data"] for _ in range(3)]
            state = stopped.state_dict()
        with loader(num_workers=1) as resumed:
            resumed.load_state_dict(state)
            assert same(found + [batch["data"] for batch in resumed], right)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"rate": 0}, "rate"),
        ({"rate": 10**7}, "limit"),
        ({"seconds": 0}, "seconds"),
        ({"seconds": "5"}, "seconds"),
        ({"start": "random"}, "seconds=5"),
        ({"start": -1}, "start"),
        ({"mono": 2}, "mono"),
        ({"to": 1}, "to must"),
    ],
)
def test_a_wrong_argument_is_refused_at_once(options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        bk.audio.Decode("x", **options)
