"""``Decode``: from a picture's file to the batch's memory."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from batchkit._collate._columns import Columns, views_of
from batchkit._core._checks import true_or_false, whole_number
from batchkit._core._errors import BatchkitError, require
from batchkit._core._tensors import Array
from batchkit._random._rng import rng
from batchkit.transforms._chain import Op, RowsAtHand
from batchkit.transforms._fields import Select
from batchkit.transforms._paths import field_at, keys_to, with_field

from ._boxes import RANDOM_BOX_DRAWS, Box, centred_box, random_box
from ._hugging_face import undecoded
from ._orientation import as_stored
from ._picture import CHANNELS, MOST_PIXELS, BadPicture, Picture, check_size
from ._resample import resample

# Decoding a JPEG file at a reduced scale aliases, so the resizing filter is left to shrink by at
# least this factor. That halves the mean difference from Pillow's result, which for a picture of
# gravel is otherwise 5 levels. Random crops do without it: they are meant to add noise.
_SPARE = 4 / 3


class Decode(Op, fixed=True):
    """Replace a field by its picture: decoded, cropped, resized, flipped and normalised.

    Resizing uses Pillow's antialiased bilinear filter, on each channel by itself. A JPEG file is
    first decoded at a half, a quarter or an eighth of its size, if that leaves the result's own
    size for a random crop, or a third more each way otherwise. A centre crop is within 3 of 255
    levels of Pillow's, on average. A mode without alpha drops the alpha channel without blending,
    and colour profiles are ignored.

    JPEG files may be baseline or progressive, of 8 bits, in grey, colour or CMYK. One with a rare
    chroma subsampling, such as 4:1:0, is decoded by Pillow at its full size, and a hole in its
    middle is not noticed. Of 16 bits in a PNG file or an array, the upper 8 are kept. Of an
    animation or a file with several pages, the first picture is taken.

    A cut file is refused wherever the crop lies. JPEG files have no checksum, so changed bytes are
    found only if they stop the decoder before the crop's last row. A picture of more than 120
    million pixels is refused from its header, and so is a JPEG file of more than 500 scans.

    >>> import batchkit as bk, numpy as np
    >>> rows = [{"image": np.zeros((30, 40 + n, 3), np.uint8), "label": n} for n in range(4)]
    >>> decode = bk.images.Decode("image", 16, crop="random", flip=True, channels_first=True)
    >>> next(iter(bk.Loader(rows, 4, transform=decode, backend="numpy")))["image"].shape
    (4, 3, 16, 16)

    Args:
        field: The field's name or dotted path, or its place in a tuple. It holds a file's bytes,
            an array of pixels, a Pillow image, or a value of a Hugging Face ``Image`` column.
        size: A side, or (height, width). With no ``crop``, a side is that of the shorter side, and
            the aspect is kept. None keeps each picture's size.
        crop: None for the whole picture, ``"center"`` for the largest centred box of the result's
            shape, a fraction of that box's sides such as 0.875, or ``"random"``.
        scale: The least and the most of the picture's area that a random crop takes.
        ratio: The least and the most width over height of a random crop.
        flip: Whether to mirror half of the pictures from left to right, at random.
        mode: ``"RGB"``, ``"RGBA"``, or ``"L"`` for one grey channel.
        mean: What to subtract, on a scale of 0 to 1: one number, or one for each channel. With
            ``mean`` or ``std`` the result is float32, and otherwise it is uint8.
        std: What to divide by then, on the same scale.
        channels_first: Give (channels, height, width) instead of (height, width, channels).
    """

    _prefers_columns = True

    def __init__(
        self,
        field: str | int,
        size: int | tuple[int, int] | None = None,
        *,
        crop: Literal["center", "random"] | float | None = None,
        scale: tuple[float, float] = (0.08, 1),
        ratio: tuple[float, float] = (3 / 4, 4 / 3),
        flip: bool = False,
        mode: Literal["RGB", "RGBA", "L"] = "RGB",
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
        channels_first: bool = False,
    ) -> None:
        _opener()
        if not isinstance(field, (str, int)):
            raise TypeError(
                f"field must be one field's name, or its place in a tuple, not {field!r}.\n"
                "Use one Decode for each field. Give bare pictures a name, as in {'image': data}."
            )
        if mode not in CHANNELS:
            raise ValueError(f"mode must be 'RGB', 'RGBA' or 'L', not {mode!r}.")
        if not isinstance(flip, (bool, np.bool_)):
            raise TypeError(f"flip must be True, for half of the pictures, or False, not {flip!r}.")
        self._field = field
        self._size = _checked_size(size, crop)
        self._crop = _checked_crop(crop)
        self._scale = _checked_range("scale", scale, most=1)
        self._ratio = _checked_range("ratio", ratio, most=MOST_PIXELS)
        self._flip = flip
        self._mode = mode
        self._levels = _levels(mean, std, CHANNELS[mode])
        self._dtype = np.dtype("uint8" if self._levels is None else "float32")
        self._channels_first = true_or_false("channels_first", channels_first)

    def __repr__(self) -> str:
        parts = [repr(self._field)]
        if self._size is not None:
            parts.append(str(self._size))
        if self._crop is not None:
            parts.append(f"crop={'center' if self._crop == 1 else self._crop!r}")
        if self._flip:
            parts.append("flip=True")
        return f"Decode({', '.join(parts)})"

    def _apply(self, sample: Any) -> Any:
        value = _get(sample, self._field)
        try:
            picture = self._open(value)
            out = np.empty(self._shape(*self._size_of(picture)), self._dtype)
            self._fill(out, picture, rng)
        except BadPicture as error:
            raise ValueError(f"{self._name(sample, value)} {error}") from error.__cause__
        return _put(sample, self._field, out)

    def _on_columns(self, columns: Columns, rows: RowsAtHand) -> Columns | None:
        if not (isinstance(self._size, tuple) and isinstance(columns, (dict, tuple))):
            return None  # The pictures may come out in different sizes, or there are no columns.
        values = views_of(_get(columns, self._field))
        out = rows.empty((len(values), *self._shape(*self._size)), self._dtype)
        for at, value in enumerate(values):
            self._fill(out[at], self._open(value), functools.partial(rows.rng, at))
        decoded: Columns = _put(columns, self._field, out)
        return decoded

    def _bind(self, dataset: Any, earlier: Sequence[Op]) -> tuple[Op, Any]:
        # Any other op before this one may expect the Pillow images that Hugging Face gives.
        if all(isinstance(op, (Select, Decode)) for op in earlier):
            dataset = undecoded(dataset, self._field, self._mode)
        return self, dataset

    def _open(self, value: Any) -> Picture:
        return _opener()(value, self._mode)

    def _shape(self, height: int, width: int) -> tuple[int, int, int]:
        channels = CHANNELS[self._mode]
        return (channels, height, width) if self._channels_first else (height, width, channels)

    def _size_of(self, picture: Picture) -> tuple[int, int]:
        if isinstance(self._size, tuple):
            return self._size
        zoom = 1 if self._size is None else self._size / min(picture.height, picture.width)
        size = round(picture.height * zoom), round(picture.width * zoom)
        check_size(*size, verb="would become")
        return size

    def _fill(
        self, out: Array, picture: Picture, generator: Callable[[], np.random.Generator]
    ) -> None:
        height, width, crop = picture.height, picture.width, self._crop
        if self._channels_first:
            out = out.transpose(1, 2, 0)
        draws = []  # Those of the box, and then one for the flip.
        if self._flip or crop == "random":
            draws = generator().random(RANDOM_BOX_DRAWS + 1).tolist()
        if crop is None:
            box = Box(0, 0, height, width)
        elif isinstance(crop, float):
            box = centred_box(height, width, out.shape[:2], crop)
        else:
            box = random_box(height, width, self._scale, self._ratio, draws)
        if self._flip and draws[-1] < 0.5:
            out = out[:, ::-1]
        if picture.orientation != 1:
            box, out = as_stored(box, out, height, width, picture.orientation)
        pixels, box = picture.pixels(box, out.shape[:2], 1 if crop == "random" else _SPARE)
        resample(pixels, box, out, self._levels)

    def _name(self, sample: Any, value: Any) -> str:
        """The picture, by its file if the sample says which that is."""
        places = (value, "path"), (sample, "path"), (sample, "__key__")
        names = [holder.get(key) for holder, key in places if isinstance(holder, Mapping)]
        names.append(getattr(value, "filename", None) or None)  # A Pillow image's.
        name = next((f" {str(name)!r}" for name in names if name is not None), "")
        return f"the picture{name} in field {self._field!r}"


@functools.cache
def _opener() -> Callable[[Any, str], Picture]:
    """Imported late, so that this package can be imported without the extra's libraries."""
    for module in ("simplejpeg", "PIL"):
        require(module, "Decode", BatchkitError, pip="simplejpeg pillow")
    from ._opening import open_picture

    return open_picture


def _get(sample: Any, field: Any) -> Any:
    if isinstance(sample, (tuple, list)) and isinstance(field, int):
        return sample[field]
    return field_at(sample, keys_to(sample, field))


def _put(sample: Any, field: Any, value: Array) -> Any:
    if not isinstance(sample, (tuple, list)):
        return with_field(sample, keys_to(sample, field), value)
    items = list(sample)
    items[field] = value
    return getattr(sample, "_make", type(sample))(items)


def _checked_size(size: Any, crop: Any) -> int | tuple[int, int] | None:
    """(height, width) if all pictures get that size; else the shorter side, or None."""
    if size is None:
        if crop is not None:
            raise ValueError(f"crop={crop!r} needs a size, as in Decode(field, 224, crop=...).")
        return None
    is_side = np.ndim(size) == 0
    sides = [size, size] if is_side else list(size)
    if len(sides) != 2:
        raise ValueError(f"size must be a side or (height, width), not {size!r}.")
    height, width = (whole_number("size", side, 1) for side in sides)
    if height * width > MOST_PIXELS:
        raise ValueError(f"size={size!r} is beyond the limit of {MOST_PIXELS:,} pixels.")
    return height if crop is None and is_side else (height, width)


def _checked_crop(crop: Any) -> Literal["random"] | float | None:
    if isinstance(crop, numbers.Real) and not isinstance(crop, bool) and 0 < float(crop) <= 1:
        return float(crop)
    if crop not in (None, "center", "random"):
        raise ValueError(
            "crop must be None, 'center', 'random', or a fraction above 0 and at most 1 such as "
            f"0.875, not {crop!r}."
        )
    return 1.0 if crop == "center" else "random" if crop else None


def _checked_range(name: str, value: Any, most: float) -> tuple[float, float]:
    if np.shape(value) != (2,) or not 0 < value[0] <= value[1] <= most:
        raise ValueError(
            f"{name} must be (least, most), with 0 < least <= most <= {most:,}, not {value!r}."
        )
    return float(value[0]), float(value[1])


def _levels(mean: Any, std: Any, channels: int) -> Array | None:
    """For each channel, what a byte is multiplied by, and what is then added to it."""
    if mean is None and std is None:
        return None
    means = np.asarray(0 if mean is None else mean, np.float64).ravel()
    stds = np.asarray(1 if std is None else std, np.float64).ravel()
    for name, values in (("mean", means), ("std", stds)):
        if len(values) not in (1, channels):
            raise ValueError(
                f"{name} must be one number, or one for each of the mode's {channels} channels, "
                f"not {values.tolist()}."
            )
        if not ((values >= 0) & (values <= 1)).all():
            raise ValueError(
                f"{name} is on a scale of 0 to 1, and {values.tolist()} is not.\n"
                "Divide figures on a scale of 0 to 255 by 255."
            )
    if not stds.all():
        raise ValueError(f"std must be above 0, not {stds.tolist()}.")
    levels = np.empty((2, channels), np.float32)
    levels[0], levels[1] = 1 / (255 * stds), -means / stds
    return levels
