"""A cut or broken file is a bad row that names its file."""

import io
import struct

import numpy as np
import pytest

import batchkit as bk
from tests.video.videos import H264, HEVC, batches, clip, encode, file_of, full_decode, packets_of

pytestmark = pytest.mark.main_env("av")


def header_first(tmp_path):
    import av

    path = tmp_path / "whole.mp4"
    with (
        av.open(io.BytesIO(file_of("h264"))) as source,
        av.open(path, "w", options={"movflags": "faststart"}) as out,
    ):
        stream = out.add_stream_from_template(source.streams.video[0])
        for packet in filter(lambda packet: packet.size, source.demux()):
            packet.stream = stream
            out.mux(packet)
    return path.read_bytes()


@pytest.mark.parametrize(
    "kind", ["header first", "h264", "fragments", "vp9", "h264 in avi", "a transport stream"]
)
def test_a_cut_file_is_refused_wherever_the_clip_lies(kind, tmp_path):
    data = header_first(tmp_path) if kind == "header first" else file_of(kind)
    place, size = packets_of(data)[30]
    for end in (0, 3, 40, len(data) // 2 + 1, place + size):
        (path := tmp_path / f"{end}.mp4").write_bytes(data[:end])
        with pytest.raises(ValueError, match=rf"the video '.*{end}\.mp4' in .* cut or broken"):
            clip(path, frames=1)


def test_a_file_that_is_cut_near_the_edge_of_a_fragment_or_a_packet_is_refused():
    data, stream = file_of("fragments"), file_of("a transport stream")
    ends = data.rindex(b"moof") - 1, data.rindex(b"mdat") - 4, data.rindex(b"mdat") + 1
    for cut in (*(data[:end] for end in ends), stream[: 101 * 192], stream[: 80 * 204]):
        with pytest.raises(ValueError, match="cut or broken"):
            clip(cut, frames=1)


def test_a_live_recording_that_ends_within_a_packet_is_refused():
    data = file_of("vp9 recorded live")
    with pytest.raises(ValueError, match="cut or broken"):
        clip(data[: packets_of(data)[30][0] + 6], frames=1)


def test_what_a_phone_appends_to_a_file_is_no_damage():
    data = file_of("h264")
    assert np.array_equal(clip(data + b"\x7f\0\0\0SEFH and more"), full_decode(data)[0])


def test_a_bad_video_is_a_bad_row_and_spoils_no_other(tmp_path):
    data = file_of("h264")
    for name, content in {"a": data, "b": data[:2000], "c": b"text", "d": data}.items():
        (tmp_path / f"{name}.mp4").write_bytes(content)
    source, decode = bk.sources.Folder(tmp_path), bk.video.Decode("data", 8, frames=2, crop=1.0)
    with pytest.raises(bk.SampleError, match=r"the video '.*b\.mp4'"):
        batches(source, decode)
    (batch,) = batches(source, decode, max_errors=2)
    assert batch.indices.tolist() == [0, 3]
    assert np.array_equal(batch["data"], [clip(data, 8, frames=2, crop=1.0)] * 2)


@pytest.mark.parametrize("codec", [H264, HEVC])
def test_a_frame_that_needs_a_broken_packet_is_refused(codec):
    data = encode(codec)
    place, size = packets_of(data)[13]  # The frames before it in time refer to it.
    holed = data[: place + 5] + bytes(size - 5) + data[place + size :]
    with pytest.raises(ValueError, match="cut or broken"):
        clip(holed, frames=1, start=14 / 25)
    assert np.array_equal(clip(holed, start=24 / 25), full_decode(data)[0][24:])


def test_frames_that_the_decoder_has_patched_up_are_refused():
    data = encode(("libx264", {"x264-params": "bframes=3:b-adapt=0:slices=2"}))
    place, size = packets_of(data)[1]
    second = place + 4 + int.from_bytes(data[place : place + 4], "big")
    assert second < place + size
    without_a_slice = data[: second + 4] + b"\x0c" + data[second + 5 :]
    for frame in range(1, 6):
        with pytest.raises(ValueError, match="cut or broken"):
            clip(without_a_slice, frames=1, start=frame / 25)


def test_a_time_beyond_the_end_is_refused():
    decode = bk.video.Decode("x", frames=1, start="t")
    assert len(decode({"x": file_of("h264"), "t": 1.99})["x"]) == 1
    with pytest.raises(ValueError, match="ends at 2 seconds, and field 't' says to start at 2"):
        decode({"x": file_of("h264"), "t": 2})


def test_a_file_beyond_the_limits_is_refused_from_its_header():
    data = bytearray(file_of("h264 in avi"))
    struct.pack_into("<I", data, data.index(b"strh") + 40, 10_000_001)
    with pytest.raises(ValueError, match="more than 10,000,000 frames"):
        clip(data, frames=1)
    data = bytearray(file_of("h264"))
    struct.pack_into(">HH", data, data.rindex(b"avc1") + 28, 9000, 8000)
    with pytest.raises(ValueError, match="frames of 9000 by 8000 pixels, and the limit"):
        clip(data, frames=1)


@pytest.mark.parametrize("options", [{"size": 8000}, {"fps": 1e9}])
def test_a_clip_beyond_the_limits_is_refused_before_it_is_made(options):
    with pytest.raises(ValueError, match=r"limits are 4 GiB.*\n.*frames="):
        clip(file_of("h264"), **options)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{}\n#EXT-X-ENDLIST\n"),
        ("a.mp4", "ffconcat version 1.0\nfile other.ts\n"),
    ],
)
def test_a_playlist_opens_no_other_file(name, text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (other := tmp_path / "other.ts").write_bytes(file_of("a transport stream"))
    (path := tmp_path / name).write_text(text.format(other))
    for value in (path, path.read_bytes()):
        with pytest.raises(ValueError, match="is no MP4"):
            clip(value)
    with pytest.raises(ValueError, match="cannot be opened"):
        clip("concat:other.ts")


def test_a_tag_that_is_not_utf_8_is_no_damage():
    data = file_of("h264")
    tagged = data.replace(b"VideoHandler", b"Vid\xe9oHandler")
    assert tagged != data and np.array_equal(clip(tagged, frames=2), clip(data, frames=2))
