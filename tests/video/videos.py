"""Tiny video files of every kind, and their full decodes by PyAV alone."""

import functools
import io
import struct
from fractions import Fraction

import numpy as np

import batchkit as bk

COUNT, HEIGHT, WIDTH, RATE = 50, 64, 72, 25
X264 = "keyint=12:min-keyint=12:scenecut=0:bframes=3:b-adapt=0"
X265 = "keyint=12:min-keyint=12:scenecut=0:bframes=3:b-adapt=0:log-level=none:pools=none"
TICK = 12800 // RATE  # A frame, in the time base of an MP4 file.
H264 = "libx264", {"x264-params": X264}
H264_OPEN = "libx264", {"x264-params": f"{X264}:open-gop=1"}
HEVC = "libx265", {"x265-params": f"{X265}:open-gop=0"}
HEVC_OPEN = "libx265", {"x265-params": f"{X265}:open-gop=1"}
VP9 = "libvpx-vp9", {"g": "20", "cpu-used": "5", "auto-alt-ref": "1", "lag-in-frames": "16"}
AV1 = "libsvtav1", {"g": "17", "preset": "12", "svtav1-params": "lp=1"}
UNEVEN = np.cumsum([0, *np.random.default_rng(0).choice([1, 1, 2, 7], COUNT - 1)]).tolist()


def encode(
    codec=H264,
    container="mp4",
    *,
    stamps=range(COUNT),
    size=(HEIGHT, WIDTH),
    pixels="yuv420p",
    turn=None,
    sound=False,
    seed=0,
    rate=RATE,
    **options,
):
    """Blocks of colour that drift, so that no two frames are alike."""
    import av

    height, width = size
    blocks = np.random.default_rng(seed).integers(0, 256, (height // 8 + 1, 64, 3), np.uint8)
    scene = blocks.repeat(8, 0).repeat(8, 1)[:height]
    file = io.BytesIO()
    with av.open(file, "w", container, options=options) as out:
        if sound:
            audio = out.add_stream("aac", 8000, layout="mono")
        stream = out.add_stream(codec[0], rate, dict(codec[1]))
        encoder = stream.codec_context
        encoder.height, encoder.width, encoder.pix_fmt = height, width, pixels
        encoder.thread_count = 1
        if turn:
            stream.set_display_rotation(*turn)
        for number, stamp in enumerate(stamps):
            picture = np.ascontiguousarray(np.roll(scene, -number, 1)[:, :width])
            frame = av.VideoFrame.from_ndarray(picture).reformat(format=pixels, threads=1)
            frame.pts, frame.time_base = stamp, Fraction(1, rate)
            out.mux(stream.encode(frame))
            if sound:
                silence = av.AudioFrame.from_ndarray(np.zeros((1, 320), "f4"), "fltp", "mono")
                silence.sample_rate, silence.pts = 8000, 320 * number
                out.mux(audio.encode(silence))
        out.mux(stream.encode())
    return file.getvalue()


def copied(data, container, first=0, change=None):
    """The packets from one on, as `ffmpeg -c copy` cuts a file."""
    import av

    file = io.BytesIO()
    with av.open(io.BytesIO(data)) as source, av.open(file, "w", container) as out:
        stream = out.add_stream_from_template(source.streams.video[0])
        for packet in [packet for packet in source.demux(video=0) if packet.size][first:]:
            if change:
                change(packet)
            packet.stream = stream
            out.mux(packet)
    return file.getvalue()


def unstamp(packet):
    """As copying from a bare stream does."""
    packet.pts = packet.dts = packet.dts + 2 * TICK


def call_a_key(packet):
    packet.is_keyframe |= packet.dts // TICK % 5 == 0


def appended(in_band):
    """Two recordings in one MP4 file. The second's settings are in its packets, or beside them."""
    import av
    from av.packet import PacketSideData, packet_sidedata_type_from_literal

    other = f"{X264}:crf=35:repeat-headers={int(in_band)}"
    file, parts = io.BytesIO(), [file_of("h264"), encode(("libx264", {"x264-params": other}))]
    with av.open(file, "w", "mp4") as out:
        for part, data in enumerate(parts):
            with av.open(io.BytesIO(data)) as source:
                track = source.streams.video[0]
                if not part:
                    stream = out.add_stream_from_template(track)
                for number, packet in enumerate(p for p in source.demux() if p.size):
                    if part and not number and not in_band:
                        settings = track.codec_context.extradata
                        kind = packet_sidedata_type_from_literal("new_extradata")
                        (side := PacketSideData(kind, len(settings))).update(settings)
                        packet.set_sidedata(side)
                    shift = part * COUNT * TICK
                    packet.pts, packet.dts = packet.pts + shift, packet.dts + shift
                    packet.stream = stream
                    out.mux(packet)
    return file.getvalue()


def with_a_hidden_frame(data):
    """A VP8 file in which one frame is only for others to refer to."""
    place, _ = packets_of(data)[15]
    assert data[place + 4] & 16  # A block's header has four bytes.
    return data[: place + 4] + bytes([data[place + 4] & ~16]) + data[place + 5 :]


def packets_of(data):
    import av

    with av.open(io.BytesIO(data)) as file:
        return [(packet.pos, packet.size) for packet in file.demux(video=0) if packet.size]


def edited(data, *spans):
    """An MP4 file whose edit list shows these spans of frames, each a first one and a count."""
    moov = data.rindex(b"moov")
    at = data.index(b"elst", moov)
    (delay,) = struct.unpack_from(">i", data, at + 16)
    entries = [(count * 1000 // RATE, delay + first * TICK, 1 << 16) for first, count in spans]
    table = struct.pack(">I", len(spans)) + b"".join(struct.pack(">Iii", *e) for e in entries)
    result = bytearray(data[: at + 8] + table + data[at + 24 :])
    for box in (b"moov", b"trak", b"edts", b"elst"):
        place = data.index(box, moov) - 4
        (length,) = struct.unpack_from(">I", data, place)
        struct.pack_into(">I", result, place, length + len(table) - 16)
    return bytes(result)


KINDS = {
    "h264": encode,
    "h264 with open groups": lambda: encode(H264_OPEN),
    "h264 refreshed gradually": lambda: encode(
        ("libx264", {"x264-params": "keyint=12:intra-refresh=1:bframes=0"})
    ),
    "h264 of 10 bits": lambda: encode(pixels="yuv420p10le"),
    "h264 of an odd size": lambda: encode(size=(35, 51), pixels="yuv444p"),
    "h264 interlaced": lambda: encode(("libx264", {"x264-params": f"{X264}:tff=1"})),
    "h264 in other colours": lambda: encode(
        ("libx264", {"x264-params": f"{X264}:colormatrix=bt709:fullrange=on"})
    ),
    "hevc": lambda: encode(HEVC),
    "hevc with open groups": lambda: encode(HEVC_OPEN),
    "hevc in temporal layers": lambda: encode(
        ("libx265", {"x265-params": f"{X265}:bframes=7:temporal-layers=3"}), "matroska"
    ),
    "vp9": lambda: encode(VP9, "webm"),
    "vp9 recorded live": lambda: encode(VP9, "webm", live="1"),
    "av1": lambda: encode(AV1),
    "av1 in matroska": lambda: encode(AV1, "matroska"),
    "a variable rate": lambda: encode(stamps=UNEVEN),
    "a variable rate in matroska": lambda: encode(H264_OPEN, "matroska", stamps=UNEVEN),
    "a late start": lambda: encode(stamps=range(100, 100 + COUNT)),
    "an early start": lambda: encode(stamps=range(-5, COUNT - 5)),
    "an edit list": lambda: edited(file_of("h264"), (7, 30)),
    "two edits": lambda: edited(file_of("h264"), (27, 12), (5, 26)),
    "no edit list": lambda: encode(use_editlist="0"),
    "fragments": lambda: encode(movflags="frag_keyframe+empty_moov", sound=True),
    "fragments for streaming": lambda: encode(H264_OPEN, movflags="frag_keyframe+dash"),
    "sound first": lambda: encode(sound=True),
    "a transport stream": lambda: encode(H264_OPEN, "mpegts", sound=True),
    "two joined": lambda: encode(H264, "mpegts") + encode(H264, "mpegts", seed=1),
    "new settings in the packets": lambda: appended(in_band=True),
    "new settings in the header": lambda: appended(in_band=False),
    "copied from an open group": lambda: copied(file_of("h264 with open groups"), "matroska", 9),
    "hevc copied from an open group": lambda: copied(file_of("hevc with open groups"), "mp4", 9),
    "copied from within a group": lambda: copied(file_of("h264"), "mpegts", 5),
    "h264 stamped as it came": lambda: copied(file_of("h264"), "mp4", change=unstamp),
    "hevc stamped as it came": lambda: copied(file_of("hevc"), "matroska", change=unstamp),
    "false keys": lambda: copied(file_of("h264"), "mp4", change=call_a_key),
    "false keys without b-frames": lambda: copied(
        encode(("libx264", {"g": "24", "bf": "0"})), "mp4", change=call_a_key
    ),
    "negative offsets": lambda: encode(H264_OPEN, movflags="negative_cts_offsets"),
    "h264 in avi": lambda: encode(H264, "avi"),
    "mpeg4": lambda: encode(("mpeg4", {"g": "12", "bf": "2"})),
    "mpeg4 in avi": lambda: encode(("mpeg4", {"g": "12", "bf": "2"}), "avi"),
    "vp8": lambda: encode(("libvpx", {"g": "12"}), "webm"),
    "vp8 with a hidden frame": lambda: with_a_hidden_frame(file_of("vp8")),
    "mjpeg": lambda: encode(("mjpeg", {}), "avi", pixels="yuvj420p"),
}


@functools.cache
def file_of(kind):
    return KINDS[kind]()


@functools.cache
def full_decode(data):
    """Every frame from the first to the last, and its seconds after the first."""
    import av

    with av.open(io.BytesIO(data)) as file:
        file.streams.video[0].codec_context.thread_count = 1
        frames = list(file.decode(video=0))
        pixels = np.stack([frame.to_ndarray(format="rgb24", threads=1) for frame in frames])
    return pixels, np.array([frame.time - frames[0].time for frame in frames])


def clip(file, size=None, **options):
    return bk.video.Decode("x", size, **options)({"x": file})["x"]


def batches(source, decode, batch_size=4, **options):
    with bk.Loader(source, batch_size, transform=decode, backend="numpy", **options) as loader:
        return list(loader)
