import os
import subprocess
import sys

import numpy as np
import pytest

import batchkit as bk
from tests.audio.sounds import KINDS, by_soundfile, decoded, file_of, signal, sounds
from tests.support import python_env

pytestmark = pytest.mark.main_env


@pytest.mark.parametrize("kind", [kind for kind in KINDS if "piped" not in kind])
def test_a_cut_file_is_refused_by_its_name_wherever_the_segment_lies(kind, tmp_path):
    data, path = file_of(kind), tmp_path / "cut.bin"
    # Fragments are followed by an index, without which no sound is missing.
    for size in (
        0,
        3,
        30,
        len(data) // 3,
        len(data) // 2 + 1,
        len(data) - 7 - 300 * ("frag" in kind),
    ):
        path.write_bytes(data[:size])
        with pytest.raises(ValueError, match=r"the sound '.*cut\.bin' in field 'x' (is|has no) "):
            decoded(path, seconds=0.01)


def test_a_cut_between_frames_a_hole_and_a_second_stream_are_noticed():
    ogg, mp3, flac, wav = map(file_of, ("vorbis", "mp3-thin", "flac", "wav"))
    page = ogg.index(b"OggS", len(ogg) // 2)
    nan = by_soundfile(np.full((9, 1), np.nan), 8000, "WAV", "FLOAT")
    for data, words in [
        (ogg[:page], "last page is missing"),
        (ogg[:page] + ogg[ogg.index(b"OggS", page + 1) :], "cut or broken Ogg"),
        (ogg + ogg, "several streams"),
        (mp3[: -10 * 48], r"has 11\d of its 12\d frames"),
        (mp3[:2000] + bytes(500) + mp3[2500:], "break off"),
        (mp3[:-1000] + bytes(1000), "of its 12"),
        (mp3 + file_of("mp3"), "change their rate"),
        (flac[:90_000] + bytes(50) + flac[90_050:], "cut or broken FLAC"),
        (wav[:40] + bytes(4) + wav[44:], "never finished"),
        (nan, "NaN"),
        (b"<html>Not found</html>", "it starts with b'<html>"),
        (b"#EXTM3U\n#EXTINF:1,\nother.wav\n", "is not a WAV"),
    ]:
        with pytest.raises(ValueError, match=words):
            decoded(data)


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_header_that_points_outside_its_file_is_refused_with_no_stray_traceback():
    aiff = by_soundfile(np.zeros((400, 1)), 8000, "AIFF")
    with pytest.raises(ValueError, match="cut or broken AIFF"):
        decoded(aiff[:22] + b"\xff" * 34 + aiff[22:])


@pytest.mark.parametrize("kind", ["vorbis", "opus"])
def test_a_segment_near_a_damaged_ogg_page_is_right_or_refused(kind):
    data = file_of(kind)
    page = data.index(b"OggS", len(data) // 2)
    changed = data[: page + 99] + bytes(9) + data[page + 108 :]
    for bad in changed, data[:page] + data[data.index(b"OggS", page + 1) :]:
        for start in np.arange(0, 4, 0.25):
            try:
                found = decoded(bad, start=start, seconds=0.25)
            except ValueError as error:
                assert "cut or broken Ogg" in str(error)
            else:
                assert np.array_equal(found, decoded(data, start=start, seconds=0.25))


@pytest.mark.parametrize("kind", KINDS)
def test_changed_bytes_give_sound_or_a_bad_row_and_leave_nothing_open(kind, tmp_path):
    draw, path, opened = np.random.default_rng(0), tmp_path / "x", os.listdir("/proc/self/fd")
    for reach in 64, 64, 64, 600, 600, None:
        data = np.frombuffer(file_of(kind), np.uint8).copy()
        data[draw.integers(0, reach or len(data), 3)] = draw.integers(0, 256, 3)
        path.write_bytes(data)
        try:
            decoded(path, 8000, seconds=0.1, start=0.5)
        except ValueError as error:
            assert str(error).startswith("the sound ")
    assert len(os.listdir("/proc/self/fd")) <= len(opened)


def test_a_file_beyond_the_limits_is_refused_from_its_header(tmp_path):
    header = file_of("wav")[:40] + (3 << 30).to_bytes(4, "little")
    with open(path := tmp_path / "long.wav", "wb") as file:
        file.write(header)
        file.truncate(len(header) + (3 << 30))
    with pytest.raises(ValueError, match=r"(?s)18,261 seconds in memory.*seconds="):
        decoded(path)
    assert decoded(path, 16000, seconds=1, start=18_000).shape == (16000,)
    with pytest.raises(ValueError, match="the limit is 1,073,741,824"):
        decoded(by_soundfile(signal(2000, 1, 1), 1, "WAV"), 768_000)
    with pytest.raises(ValueError, match="rate of 2,000,000 Hz"):
        decoded(by_soundfile(signal(0.001, 2_000_000, 1), 2_000_000, "WAV"))


def test_bad_rows_can_be_skipped_but_a_file_that_left_its_folder_cannot(tmp_path):
    (tmp_path / "a.wav").write_bytes(file_of("wav"))
    (tmp_path / "b.wav").write_bytes(file_of("wav")[:999])
    folder, decode = bk.sources.Folder(tmp_path), bk.audio.Decode("data", seconds=0.1)
    with pytest.raises(bk.SampleError, match=r"'b\.wav' in field 'data' is a cut") as raised:
        bk.audio.durations(folder, "data")
    assert "Subset" in str(raised.value) and "max_errors" not in str(raised.value)
    assert len(bk.audio.durations(bk.sources.Subset(folder, [0]), "data")) == 1
    assert len(sounds(folder, decode, "data", max_errors=1)) == 1
    (tmp_path / "b.wav").unlink()
    with pytest.raises(bk.SourceError, match=r"b\.wav cannot be read"):
        sounds(folder, decode, "data", max_errors=1)

    os.mkfifo(tmp_path / "pipe")
    values = [tmp_path / "b.wav", tmp_path / "pipe", tmp_path, None, 3, np.zeros(9), file_of("wav")]
    rows = [{"data": value} for value in values]
    assert len(sounds(rows, decode, "data", max_errors=6)) == 1
    with pytest.raises(ValueError, match="is not a local file"):
        decoded(f"file://{tmp_path}/a.wav")


def test_only_aac_and_its_kin_need_pyav_whose_absence_is_no_bad_row(tmp_path):
    for kind in "aac", "mp3-no-xing", "opus":
        (tmp_path / kind).write_bytes(file_of(kind))
    program = """if True:
        import sys; sys.modules["av"] = None
        import batchkit as bk
        rows = [{"x": name} for name in ("mp3-no-xing", "opus", "aac")]
        for batch in bk.Loader(rows, transform=bk.audio.Decode("x"), max_errors=9):
            print("decoded")
    """
    options = {"cwd": tmp_path, "env": python_env(), "capture_output": True, "text": True}
    done = subprocess.run([sys.executable, "-c", program], **options)
    assert done.stdout.count("decoded") == 2
    assert "extra 'video'" in done.stderr and "pip install av" in done.stderr


@pytest.mark.parametrize("kind", ["wav", "aiff", "flac", "vorbis"])
def test_a_tag_in_front_neither_shortens_a_sound_nor_hides_a_cut(kind):
    tagged = b"ID3\3\0\0\0\0\1\0" + bytes(128) + file_of(kind)
    assert np.array_equal(decoded(tagged), decoded(file_of(kind)))
    with pytest.raises(ValueError, match="is a cut"):
        decoded(tagged[: len(tagged) // 2], seconds=0.1)
