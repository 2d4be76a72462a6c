"""``Decode``: from a picture's file to the batch's memory."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, cast

import numpy as np

from batchkit._collate._columns import Columns, views_of
from batchkit._core._checks import true_or_false, whole_number
from batchkit._core._entries import Entries
from batchkit._core._errors import BatchkitError, require
from batchkit._core._tensors import Array
from batchkit._media._decoder import Decoder
from batchkit._media._file import BadFile, are_several
from batchkit._random._rng import rng
from batchkit.sources._combined import with_leaves
from batchkit.sources._undecoded import recordings, undecoded, with_files
from batchkit.transforms._chain import Op, RowsAtHand
from batchkit.transforms._fields import Select

from ._annotations import Annotations, Field, nearest, value_in, with_value
from ._boxes import Cut
from ._framing import Framing
from ._orientation import upright
from ._picture import CHANNELS, check_size

# Decoding a JPEG file at a reduced scale aliases, so the resizing filter is left to shrink by at
# least this factor. That halves the mean difference from Pillow's result, which for a picture of
# gravel is otherwise 5 levels. Random crops do without it: they are meant to add noise.
_SPARE = {"bilinear": 4 / 3, "bicubic": 2}

Generator = Callable[[], np.random.Generator]


class Decode(Decoder, fixed=True):
    """Replace a field by its picture: decoded, cropped, resized, flipped and normalised.

    Resizing uses Pillow's antialiased filters, on each channel by itself. A JPEG file is first
    decoded at a half, a quarter or an eighth of its size, if that leaves the result's own size for
    a random crop, or otherwise a third more each way, and twice as much if bicubic. A centre
    crop is within 3 of 255 levels of Pillow's, on average. Colour profiles are ignored.

    A file may have any format that Pillow decodes by itself, which leaves out EPS and WMF. JPEG
    files must have 8 bits. Colour of 16 bits is kept from PNG and TIFF files. Of an animation or a
    file with several pages, the first picture is taken.

    A cut file is refused wherever the crop lies. JPEG files have no checksum, so changed bytes are
    found only if they stop the decoder before the crop's last row. A picture of more than 120
    million pixels is refused from its header, and so is a JPEG file of more than 500 scans.

    >>> import batchkit as bk, numpy as np
    >>> rows = [{"image": np.zeros((30, 40 + n, 3), np.uint8), "label": n} for n in range(4)]
    >>> decode = bk.images.Decode("image", 16, crop="random", flip=True, channels_first=True)
    >>> next(iter(bk.Loader(rows, 4, transform=decode, backend="numpy")))["image"].shape
    (4, 3, 16, 16)

    Args:
        field: The field's name or dotted path, or its place in a tuple. ``"jpg;png"`` takes the
            first of these that a row has. It holds a file's bytes, a path, an array of pixels, a
            Pillow image, a value of a Hugging Face ``Image`` column, or a list of these.
        size: A side, or (height, width). With no ``crop``, a side is that of the shorter side, and
            the aspect is kept. None keeps each picture's size.
        crop: None for the whole picture, ``"center"`` for the largest centred box of the result's
            shape, a fraction of that box's sides such as 0.875, or ``"random"``.
        scale: The least and the most of the picture's area that a random crop takes.
        ratio: The least and the most width over height of a random crop.
        flip: Whether to mirror half of the pictures from left to right, at random.
        mode: ``"RGB"``, ``"RGBA"``, ``"L"`` for one grey channel, or ``"P"`` to treat the field
            as a mask.
        mean: What to subtract, on a scale of 0 to 1: one number, or one for each channel. With
            ``mean`` or ``std`` the result is float32, which keeps 16 bits. Otherwise it is uint8.
        std: What to divide by then, on the same scale.
        channels_first: Give (channels, height, width) instead of (height, width, channels).
        masks: Fields that follow the crop and the flip by nearest neighbour, and keep their values
            and dtype. Each is (height, width), with perhaps channels after them, and perhaps a
            number of masks before them. In a tuple, a field is a place or a path such as
            ``"1.masks"``.
        boxes: A field of (n, 4) pixels, as left, top, right and bottom. They follow the picture as
            float32 and are clipped to it. One that is left empty is dropped.
        per_box: Fields with an entry for each box, which is dropped with its box.
        exif: Whether to set upright a picture whose file says that it is stored turned. None does
            so unless there are masks or boxes, and then refuses such a file.
        to: The result's name, in place of ``field``. A later ``Decode`` still finds the file,
            and one that follows at once shares the decoding, unless either has masks or boxes.
        views: How many crops to take of one decoding. They lie on a new first axis, and so do
            their masks. ``boxes`` and ``per_box`` hold a list with an entry for each view.
        interpolation: ``"bilinear"`` or ``"bicubic"``.
        background: What transparency is blended on, unless the mode is ``"RGBA"``: a colour's
            name, or one or three integers up to 255. None drops the alpha channel.
    """

    _noun = "picture"
    _prefers_columns = True
    # Of neighbours in a chain that can share a decoding, the last does the work of all.
    _waits = False
    _waiting: tuple[Decode, ...] = ()

    def __init__(
        self,
        field: str | int,
        size: int | tuple[int, int] | None = None,
        *,
        crop: Literal["center", "random"] | float | None = None,
        scale: tuple[float, float] = (0.08, 1),
        ratio: tuple[float, float] = (3 / 4, 4 / 3),
        flip: bool = False,
        mode: Literal["RGB", "RGBA", "L", "P"] = "RGB",
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
        channels_first: bool = False,
        masks: str | int | Sequence[str | int] = (),
        boxes: str | int | None = None,
        per_box: str | int | Sequence[str | int] = (),
        exif: bool | None = None,
        to: str | None = None,
        views: int | None = None,
        interpolation: Literal["bilinear", "bicubic"] = "bilinear",
        background: str | int | Sequence[int] | None = "white",
    ) -> None:
        for module in ("simplejpeg", "PIL"):
            require(module, "Decode", BatchkitError, pip="simplejpeg pillow")
        # The package itself can be imported without those libraries.
        from ._colours import Colours
        from ._opening import Opener

        super().__init__(field, to)
        if mode not in (*CHANNELS, "P"):
            raise ValueError(f"mode must be 'RGB', 'RGBA', 'L' or 'P', not {mode!r}.")
        if mode == "P" and not (mean is None and std is None and interpolation == "bilinear"):
            raise ValueError(
                "mode='P' keeps the values, so it takes no mean, std or interpolation."
            )
        self._mode = mode
        self._framing = Framing(
            size,
            crop=crop,
            scale=scale,
            ratio=ratio,
            flip=flip,
            channels=CHANNELS.get(mode, 1),
            mean=mean,
            std=std,
            channels_first=channels_first,
            interpolation=interpolation,
        )
        self._spare = 1 if crop == "random" else _SPARE[interpolation]
        self._views = None if views is None else whole_number("views", views, 1)
        self._annotations = Annotations(masks, boxes, per_box, channels_first)
        if taken := {field, to, *self._names} & set(self._annotations.fields):
            raise ValueError(
                f"{taken.pop()!r} is the picture, so leave it out of masks, boxes and per_box.\n"
                "For a mask alone, pass mode='P'."
            )
        if exif is not None or not self._annotations.fields:
            exif = exif is None or true_or_false("exif", exif)
        self._exif = exif
        self._opener = Opener(Colours(mode, background, self._framing.dtype.kind == "f"), exif)

    def __repr__(self) -> str:
        return f"Decode({', '.join([repr(self._field), *self._framing.arguments()])})"

    def _apply(self, sample: Any) -> Any:
        if self._waits:
            return sample
        drawn = {field: value_in(sample, field) for field in self._annotations.fields}

        def decode(value: Any, entry: int | None) -> tuple[Array, ...]:
            if entry and drawn:
                raise BadFile(
                    "is one of several, so it is unclear which the masks or boxes belong to.\n"
                    "Give each picture its own row, with FlatMap."
                )
            outs, cuts = self._decode(value, rng)
            if drawn:
                drawn.update(self._follow(drawn, cuts))
            return outs

        made = self._each(sample, decode)
        for field, value in drawn.items():
            sample = with_value(sample, field, value)
        for at, op in enumerate((*self._waiting, self)):
            is_list = isinstance(made, list)
            sample = op._put(sample, op._joined([x[at] for x in made]) if is_list else made[at])
        return sample

    def _on_columns(self, columns: Columns, rows: RowsAtHand) -> Columns | None:
        if self._waits:
            return columns
        ops = (*self._waiting, self)
        shapes = [op._shape(size) for op in ops if (size := op._framing.fixed_size)]
        if len(shapes) < len(ops) or self._mode == "P" or not isinstance(columns, (dict, tuple)):
            return None  # The results may differ in size or dtype, or there are no columns.
        values = views_of(self._get(columns))
        if any(map(are_several, values)):
            return None
        drawn = {name: list(views_of(value_in(columns, name))) for name in self._annotations.fields}
        outs = [rows.empty((len(values), *shape), self._framing.dtype) for shape in shapes]
        for at, (value, places) in enumerate(zip(values, zip(*outs))):
            _, cuts = self._decode(value, functools.partial(rows.rng, at), places)
            if drawn:
                for name, moved in self._follow({n: v[at] for n, v in drawn.items()}, cuts).items():
                    drawn[name][at] = moved
        for name, column in drawn.items():
            columns = with_value(columns, name, column)
        for op, out in zip(ops, outs):
            columns = op._put(columns, out)
        return columns

    def _decode(
        self, value: Any, generator: Generator, outs: tuple[Array, ...] = ()
    ) -> tuple[tuple[Array, ...], list[Cut]]:
        """The results of the waiting ops and of this one, and this one's cuts."""
        if self._mode == "P":
            mask = self._open_mask(value)
            if mask.ndim not in (2, 3):
                raise BadFile(
                    f"has the shape {mask.shape}.\nGive (height, width), and any channels."
                )
            check_size(*mask.shape[:2])
            cuts = self._draw(mask.shape[:2], generator)
            each = [nearest(mask, cut, 0, self._framing.channels_first) for cut in cuts]
            return (np.stack(each) if self._views else each[0],), cuts
        picture, ops = self._opener.picture(value, self._file), (*self._waiting, self)
        turn, whole = picture.orientation, upright(picture.stored_size, picture.orientation)
        drawn: list[Cut] = []
        made: list[Array] = []
        places: list[tuple[Framing, Array]] = []
        for at, op in enumerate(ops):
            drawn += (cuts := op._draw(whole, generator))
            out = outs[at] if outs else np.empty(op._shape(cuts[0].size), op._framing.dtype)
            made.append(out)
            places += [(op._framing, view) for view in out] if op._views else [(op._framing, out)]
        pixels, by = picture.pixels(drawn, self._spare)
        for cut, (framing, place) in zip(drawn, places):
            framing.write(pixels, cut, place, turn, by)
        return tuple(made), cuts

    def _draw(self, size: Sequence[int], generator: Generator) -> list[Cut]:
        if self._views is None:
            return [self._framing.draw(size[0], size[1], generator)]
        return [self._framing.draw(size[0], size[1], generator) for _ in range(self._views)]

    def _follow(self, drawn: dict[Field, Any], cuts: list[Cut]) -> dict[Field, Any]:
        results = self._annotations.follow(drawn, cuts, self._open_mask)
        return self._annotations.of_views(results) if self._views else results[0]

    def _open_mask(self, value: Any) -> Array:
        return self._opener.mask(value, self._file)

    def _shape(self, size: tuple[int, int]) -> tuple[int, ...]:
        shape = self._framing.shape(size)
        return (self._views, *shape) if self._views else shape

    def _joined(self, results: list[Array]) -> Any:
        """The results of a list of files: one array if they are sure to be alike."""
        size = self._framing.fixed_size
        if size is None or self._mode == "P":
            return Entries(results)
        return (
            np.stack(results) if results else np.empty((0, *self._shape(size)), self._framing.dtype)
        )

    def _bind(self, dataset: Any, earlier: Sequence[Op], later: Sequence[Op]) -> tuple[Op, Any]:
        for other in later:
            if isinstance(other, Decode) and self._to and set(other._names) & set(self._names):
                for field in set(other._annotations.fields) & set(self._annotations.fields):
                    raise ValueError(
                        f"two Decodes of {self._field!r} would both move the field {field!r}.\n"
                        "Copy it in a transform before them, and give each Decode its own."
                    )
        # Any other op before this one may expect the Pillow images that Hugging Face gives.
        if all(isinstance(op, (Select, Decoder)) for op in earlier):
            for field in self._names:
                dataset = undecoded(dataset, field, self._mode)
        bound, dataset = super()._bind(dataset, earlier, later)
        op, before = cast(Decode, bound), earlier[-1] if earlier else None
        op._waits = bool(later) and self._shares_with(later[0])
        if isinstance(before, Decode) and before._waits:
            op._waiting = (*before._waiting, before)
            op._spare = max(op._spare, before._spare)
        if not self._exif:
            takes_files = not any(other._user_code for other in earlier)
            dataset = with_leaves(dataset, lambda leaf: op._with_stored_pictures(leaf, takes_files))
        return op, dataset

    def _shares_with(self, after: Op) -> bool:
        return (
            isinstance(after, Decode)
            and (after._field, after._opener) == (self._field, self._opener)
            and self._to not in (None, *self._names)
            and self._mode != "P"
            and not (self._annotations.fields or after._annotations.fields)
        )

    def _with_stored_pictures(self, source: Any, takes_files: bool) -> Any:
        """Hugging Face sets a picture upright as it decodes it, and drops the tag that said so."""
        modes = dict.fromkeys(self._annotations.masks, "P") | dict.fromkeys(self._names, self._mode)
        columns = [
            name
            for name, features in recordings(source, ("Image",)).items()
            if name in modes and all(feature.mode in (None, modes[name]) for feature in features)
        ]
        if takes_files and columns:
            self._fetches, source = True, with_files(source, columns, ("Image",))
        known = recordings(source, ("Image", "Value"), transformed=True)
        # A picture that is no column was renamed or made on the way, and may come from any.
        heads = {name: str(name).partition(".")[0] for name in modes}
        is_column = any(name in known or heads[name] in known for name in self._names)
        columns = [name for name in known if not is_column or name in (*heads, *heads.values())]
        return with_files(source, columns, ("Image",), self._opener.as_stored)
