"""``Decode``: from a picture's file to the batch's memory."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from batchkit._collate._columns import Columns, views_of
from batchkit._core._errors import BatchkitError, require
from batchkit._core._tensors import Array
from batchkit._media._decoder import Decoder
from batchkit._media._hugging_face import undecoded
from batchkit._random._rng import rng
from batchkit.transforms._chain import Op, RowsAtHand
from batchkit.transforms._fields import Select

from ._framing import Framing
from ._orientation import stored_cut
from ._picture import CHANNELS, Picture

# Decoding a JPEG file at a reduced scale aliases, so the resizing filter is left to shrink by at
# least this factor. That halves the mean difference from Pillow's result, which for a picture of
# gravel is otherwise 5 levels. Random crops do without it: they are meant to add noise.
_SPARE = 4 / 3


class Decode(Decoder, fixed=True):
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

    _noun = "picture"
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
        super().__init__(field, None)
        if mode not in CHANNELS:
            raise ValueError(f"mode must be 'RGB', 'RGBA' or 'L', not {mode!r}.")
        self._mode = mode
        self._framing = Framing(
            size,
            crop=crop,
            scale=scale,
            ratio=ratio,
            flip=flip,
            channels=CHANNELS[mode],
            mean=mean,
            std=std,
            channels_first=channels_first,
        )

    def __repr__(self) -> str:
        return f"Decode({', '.join([repr(self._field), *self._framing.arguments()])})"

    def _apply(self, sample: Any) -> Any:
        value = self._get(sample)
        with self._naming(sample, value):
            return self._put(sample, self._fill(None, self._open(value), rng))

    def _on_columns(self, columns: Columns, rows: RowsAtHand) -> Columns | None:
        if not (self._framing.fixed_size and isinstance(columns, (dict, tuple))):
            return None  # The pictures may come out in different sizes, or there are no columns.
        values = views_of(self._get(columns))
        out = rows.empty(
            (len(values), *self._framing.shape(self._framing.fixed_size)), self._framing.dtype
        )
        for at, value in enumerate(values):
            self._fill(out[at], self._open(value), functools.partial(rows.rng, at))
        decoded: Columns = self._put(columns, out)
        return decoded

    def _bind(self, dataset: Any, earlier: Sequence[Op], later: Sequence[Op]) -> tuple[Op, Any]:
        # Any other op before this one may expect the Pillow images that Hugging Face gives.
        if all(isinstance(op, (Select, Decode)) for op in earlier):
            dataset = undecoded(dataset, self._field, self._mode)
        return super()._bind(dataset, earlier, later)

    def _open(self, value: Any) -> Picture:
        return _opener()(value, self._mode)

    def _fill(
        self, out: Array | None, picture: Picture, generator: Callable[[], np.random.Generator]
    ) -> Array:
        framing = self._framing
        cut = framing.draw(picture.height, picture.width, generator)
        if out is None:
            out = np.empty(framing.shape(cut.size), framing.dtype)
        stored = stored_cut(cut, picture.orientation)
        spare = 1 if framing.crop == "random" else _SPARE
        pixels, box = picture.pixels(stored.box, stored.size, spare)
        framing.write(pixels, cut, out, picture.orientation, round(stored.box.height / box.height))
        return out


@functools.cache
def _opener() -> Callable[[Any, str], Picture]:
    """Imported late, so that this package can be imported without the extra's libraries."""
    for module in ("simplejpeg", "PIL"):
        require(module, "Decode", BatchkitError, pip="simplejpeg pillow")
    from ._opening import open_picture

    return open_picture
