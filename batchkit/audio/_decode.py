"""``Decode`` and ``durations``: the arguments, and which part of a recording is wanted."""

from __future__ import annotations

import contextlib
import functools
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchkit._collate._columns import Columns, samples_of, views_of
from batchkit._core._checks import true_or_false, whole_number
from batchkit._core._errors import BatchkitError, SampleError, require
from batchkit._core._heap import keep_heap
from batchkit._core._tensors import Array
from batchkit._loader._loader import Loader
from batchkit._media._decoder import Decoder
from batchkit._media._file import BadFile, are_several
from batchkit._media._start import Start
from batchkit._random._rng import rng
from batchkit.sources._combined import held_still, with_leaves
from batchkit.sources._recognise import never_a_stream
from batchkit.sources._undecoded import recordings, with_files
from batchkit.transforms._chain import RowsAtHand
from batchkit.transforms._paths import field_at, keys_to

from ._recording import HIGHEST_RATE, Recording, length_at, segment


class _Sounds(Decoder):
    _noun = "sound"
    _reads_parts = True

    def __init__(self, field: str | int, to: str | None = None) -> None:
        _opener()
        super().__init__(field, to)

    def _open(self, value: Any) -> contextlib.AbstractContextManager[Recording]:
        return _opener()(self._file(value))

    def _heed(self, feature: Any) -> None:
        if type(feature).__name__ == "Audio" and getattr(feature, "stream_index", None):
            raise ValueError(
                f"the column {self._field!r} asks for stream {feature.stream_index} of its files, "
                "and Decode reads a file's main sound.\nIf that is the one, cast the column to "
                "datasets.Audio(). Otherwise save that stream as a file of its own."
            )


class Decode(_Sounds, fixed=True):
    """Replace a field by its sound, or by a segment of it, as float32 on a scale of -1 to 1.

    A segment is that part of the whole sound at ``rate``, from the sample ``round(start * rate)``.
    A file that is too short gives what it has. soxr resamples at its quality "HQ", as for librosa.

    A cut file is refused wherever the segment lies. Changed bytes are found only in the part that
    is decoded, and only if they stop the decoder. More than 2**30 samples at once, over all
    channels, are refused from the header, and so is a rate above 768 kHz.

    >>> import io, batchkit as bk, numpy as np, soundfile
    >>> soundfile.write(file := io.BytesIO(), np.zeros((44_100, 2)), 44_100, format="FLAC")
    >>> decode = bk.audio.Decode("wav;flac", 16_000, seconds=0.5, start="random", to="sound")
    >>> decode({"flac": file.getvalue()})["sound"].shape
    (8000,)

    Args:
        field: The field's name or dotted path, several as in ``"wav;flac"``, or its place in a
            tuple. It holds a file's bytes, a path, a Hugging Face value, or a list of these.
        rate: Samples a second. None takes the ``sampling_rate`` of a Hugging Face column, and
            otherwise keeps each file's own.
        mono: Give the mean of the channels as (samples,), instead of (samples, channels).
        seconds: The length of a segment. None goes to the file's end.
        start: Seconds, ``"random"``, ``"center"``, or the name of a field that holds seconds.
        to: The name of the result's field.
    """

    _prefers_columns = True
    _column_rate: int | None = None

    def __init__(
        self,
        field: str | int,
        rate: int | None = None,
        *,
        mono: bool = True,
        seconds: float | None = None,
        start: float | str = 0.0,
        to: str | None = None,
    ) -> None:
        super().__init__(field, to)
        self._rate = None if rate is None else whole_number("rate", rate, 1)
        if (self._rate or 0) > HIGHEST_RATE:
            raise ValueError(f"rate={rate} is beyond the limit of {HIGHEST_RATE:,} Hz.")
        self._mono = true_or_false("mono", mono)
        is_number = isinstance(seconds, numbers.Real) and not isinstance(seconds, bool)
        if seconds is not None and not (is_number and 0 < seconds < math.inf):
            raise ValueError(f"seconds must be a number above 0, or None, not {seconds!r}.")
        self._seconds = None if seconds is None else float(seconds)
        self._start = Start(start)
        if self._start.is_chosen and seconds is None:
            raise ValueError(f"start={start!r} needs the segment's length, as in seconds=5.")

    def __repr__(self) -> str:
        parts = [repr(self._field), *([str(self._rate)] if self._rate else [])]
        if self._seconds is not None:
            parts.append(f"seconds={self._seconds:g}")
        if self._start.given:
            parts.append(f"start={self._start.given!r}")
        return f"Decode({', '.join(parts)})"

    def _heed(self, feature: Any) -> None:
        super()._heed(feature)
        rate = getattr(feature, "sampling_rate", None)
        if self._rate is None and rate and self._column_rate not in (None, rate):
            raise ValueError(
                f"the columns of {self._field!r} have the sampling rates {self._column_rate} and "
                f"{rate}.\nChoose one, as in Decode({self._field!r}, {rate})."
            )
        self._column_rate = rate or self._column_rate

    def _apply(self, sample: Any) -> Any:
        return self._put(sample, self._each(sample, functools.partial(self._decode, sample, rng)))

    def _on_columns(self, columns: Columns, rows: RowsAtHand) -> Columns | None:
        if self._seconds is None or not isinstance(columns, (dict, tuple)):
            return None
        values, field = views_of(self._get(columns)), self._start.field
        if any(map(are_several, values)):
            return None
        starts = samples_of(field_at(columns, keys_to(columns, field))) if field else values
        sounds = (
            self._decode({field: start}, functools.partial(rows.rng, at), value, None)
            for at, (value, start) in enumerate(zip(values, starts))
        )
        out: Any = None
        for at, sound in enumerate(sounds):
            if out is None:
                out = rows.empty((len(values), *sound.shape), sound.dtype)
            elif sound.shape != out.shape[1:]:
                out = [*out[:at].copy(), sound, *sounds]
                break
            out[at] = sound
        decoded: Columns = self._put(columns, out)
        return decoded

    def _decode(
        self,
        sample: Any,
        generator: Callable[[], np.random.Generator],
        value: Any,
        entry: int | None,
    ) -> Array:
        with self._open(value) as recording:
            carried = value.get("sampling_rate") if isinstance(value, Mapping) else None
            rate = int(self._rate or self._column_rate or carried or recording.rate)
            length = length_at(recording, rate)
            count = length if self._seconds is None else round(self._seconds * rate)
            if self._start.is_chosen:
                first = self._start.among(length - count + 1, generator)
            else:
                first = round(self._start.seconds(sample, entry) * rate)
            if first > length and self._start.field is not None:
                raise BadFile(
                    f"ends at {length / rate:g} seconds, and field {self._start.field!r} says to "
                    f"start at {first / rate:g}.\nCheck that it holds seconds within that file."
                )
            return segment(recording, rate, first, first + count, self._mono)


class _Duration(_Sounds, fixed=True):
    def __repr__(self) -> str:
        return f"durations({self._field!r})"

    def _apply(self, sample: Any) -> float:
        return float(np.sum(self._each(sample, self._seconds)))

    def _seconds(self, value: Any, entry: int | None) -> float:
        with self._open(value) as recording:
            return recording.length / recording.rate


def durations(source: Any, field: str | int, *, num_workers: int = 0) -> NDArray[np.float64]:
    """The seconds of each row's sound, for ``ByLength``. A list of files gives their sum.

    They come from the headers. The frames of an MP3 file without a Xing header are counted, and
    bare AAC, Matroska and fragmented MP4 files are decoded. A bad file is a ``SampleError``.
    """
    rows = held_still(never_a_stream(source, "durations", "Wrap it in bk.sources.Cached."))
    rows = with_leaves(rows, lambda leaf: with_files(leaf, recordings(leaf)))
    if not len(rows):
        return np.zeros(0)
    options: dict[str, Any] = {"num_workers": num_workers, "shard": False, "backend": "numpy"}
    # Small batches, since all but a Folder read whole files for them.
    with Loader(rows, 32, transform=_Duration(field), **options) as loader:
        try:
            return np.concatenate([np.array(batch, np.float64) for batch in loader])
        except SampleError as error:
            # The loader advises max_errors, but every row needs its length.
            cause = str(error).partition("\nTo skip")[0]
            error.args = (f"{cause}\nMend the row, or leave it out with bk.sources.Subset.",)
            raise


@functools.cache
def _opener() -> Callable[[bytes | str], contextlib.AbstractContextManager[Recording]]:
    """Imported late, so that this package can be imported without the extra's libraries."""
    for module in ("soundfile", "soxr"):
        require(module, "Decode", BatchkitError, pip="soundfile soxr")
    from ._opening import recording_in

    keep_heap(2 << 20)  # Paging a segment's temporary arrays in anew is a quarter of a row's time.
    return recording_in
