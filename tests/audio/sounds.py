"""Sound files of every kind, and their full decodes by the libraries themselves."""

import functools
import io

import numpy as np

import batchkit as bk


def signal(seconds, rate, channels, seed=0):
    """A gliding tone in each channel, with bursts of noise, so that no two stretches are alike."""
    time = np.arange(round(seconds * rate))[:, None] / rate
    tones = np.sin(2 * np.pi * time * (200 + 70 * np.arange(channels) + 20 * time))
    noise = np.random.default_rng(seed).standard_normal(tones.shape) * (np.sin(9 * time) > 0)
    return (0.3 * tones + 0.05 * noise).astype(np.float32)


def by_soundfile(samples, rate, format, subtype=None, **options):
    import soundfile

    file = io.BytesIO()
    with soundfile.SoundFile(
        file, "w", rate, samples.shape[1], subtype, format=format, **options
    ) as sound:
        for start in range(0, len(samples), rate):  # libvorbis puts what it is given on the stack.
            sound.write(samples[start : start + rate])
    return file.getvalue()


class Pipe(io.BytesIO):
    def seekable(self):
        return False


def by_pyav(samples, rate, format, codec, bit_rate=None, piped=False, encoder=None, **options):
    import av

    file, layout = (Pipe if piped else io.BytesIO)(), {1: "mono", 2: "stereo"}[samples.shape[1]]
    with av.open(file, "w", format, options) as container:
        stream = container.add_stream(codec, rate, encoder, layout=layout)
        if bit_rate:
            stream.codec_context.bit_rate = bit_rate
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples.T), "fltp", layout)
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


QUICK = {"aac_coder": "fast"}
# The writer, the seconds, the rate, the channels, and the writer's other arguments.
KINDS = {
    "wav": (by_soundfile, 3, 44100, 2, "WAV", {}),
    "wav-24-bits-6-channels": (by_soundfile, 1, 48000, 6, "WAVEX", "PCM_24", {}),
    "wav-float-odd-rate": (by_soundfile, 3, 11027, 1, "WAV", "FLOAT", {}),
    "wav-mu-law": (by_soundfile, 3, 8000, 1, "WAV", "ULAW", {}),
    "wav-adpcm": (by_soundfile, 3, 8000, 2, "WAV", "IMA_ADPCM", {}),
    "wav-gsm": (by_soundfile, 3, 8000, 1, "WAV", "GSM610", {}),
    "wav-piped": (by_pyav, 1, 16000, 1, "wav", "pcm_s16le", {"piped": True}),
    "rf64": (by_soundfile, 1, 16000, 2, "RF64", {}),
    "aiff": (by_soundfile, 1, 22050, 2, "AIFF", {}),
    "sphere": (by_soundfile, 1, 16000, 1, "NIST", {}),
    "flac": (by_soundfile, 3, 44100, 2, "FLAC", {}),
    "flac-24-bits": (by_soundfile, 1, 96000, 3, "FLAC", "PCM_24", {}),
    "flac-piped": (by_pyav, 2, 16000, 1, "flac", "flac", {"piped": True}),
    "mp3": (by_soundfile, 3, 44100, 2, "MP3", {}),
    "mp3-thin": (by_pyav, 3, 24000, 2, "mp3", "libmp3lame", 16000, {}),
    "mp3-8-khz": (by_pyav, 3, 8000, 1, "mp3", "libmp3lame", 8000, {}),
    "mp3-in-wav": (by_pyav, 1, 16000, 1, "wav", "libmp3lame", {}),
    "mp3-no-xing": (
        *(by_pyav, 3, 32000, 1, "mp3", "libmp3lame", 64000),
        {"encoder": {"abr": "1"}, "write_xing": "0"},
    ),
    "vorbis": (by_soundfile, 6, 22050, 2, "OGG", {}),
    "opus": (by_pyav, 4, 48000, 2, "ogg", "libopus", 64000, {}),
    "opus-speech": (by_soundfile, 4, 16000, 1, "OGG", "OPUS", {}),
    "opus-webm": (by_pyav, 1, 48000, 1, "webm", "libopus", {}),
    "aac": (by_pyav, 2, 44100, 2, "mp4", "aac", 64000, {"encoder": QUICK}),
    "aac-bare": (by_pyav, 2, 16000, 1, "adts", "aac", {"encoder": QUICK}),
    "aac-fragments": (
        *(by_pyav, 2, 16000, 1, "mp4", "aac"),
        {"encoder": QUICK, "movflags": "empty_moov", "frag_duration": "500000"},
    ),
    "alac": (by_pyav, 1, 16000, 2, "ipod", "alac", {}),
}


@functools.cache
def file_of(kind):
    write, seconds, rate, channels, *arguments, options = KINDS[kind]
    return write(signal(seconds, rate, channels), rate, *arguments, **options)


def full_decode(kind):
    """(samples, channels) and the rate. FFmpeg decodes what libsndfile cannot, and all MP3."""
    import av
    import soundfile

    data = file_of(kind)
    if not any(word in kind for word in ("mp3", "aac", "alac", "webm", "flac-piped")):
        with soundfile.SoundFile(io.BytesIO(data)) as sound:
            return sound.read(sound.frames, "float32", always_2d=True), sound.samplerate
    with av.open(io.BytesIO(data)) as container:
        floats = av.AudioResampler("fltp")
        frames = [new for old in container.decode(audio=0) for new in floats.resample(old)]
    samples = np.concatenate([frame.to_ndarray().T for frame in frames])
    # FFmpeg leaves the encoder's padding in, though the file says where the sound ends.
    return samples[: 2 * 44100 if kind == "aac" else None], frames[0].rate


def decoded(value, *arguments, **options):
    return bk.audio.Decode("x", *arguments, **options)({"x": value})["x"]


def sounds(source, transform, field, **options):
    fields = {field: bk.Keep(), **options.pop("fields", {})}
    with bk.Loader(source, 2, transform=transform, fields=fields, backend="numpy", **options) as it:
        return [np.array(sound) for batch in it for sound in batch[field]]


def same(first, second):
    return len(first) == len(second) > 0 and all(map(np.array_equal, first, second))
