"""Draw arrays as small images."""

from __future__ import annotations

import base64
import io
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from datafetch.analysis.signals.images.boxes import ORDERS, box_rows, is_filler, stated_order
from datafetch.render import words
from datafetch.render.report.normalisations import Norms
from datafetch.render.report.parts import Drawable, channels_last, frames_of
from datafetch.values.arrays import is_image

SIDE = 128
NAN_COLOUR = (255, 0, 255)
BOX_COLOUR = (0, 255, 0)
_CLASS_COLOURS = np.array(
    [(230, 60, 60), (40, 130, 240), (250, 200, 30), (30, 190, 140), (250, 130, 30), (150, 90, 220), (60, 220, 240)]
)
_HEAT = np.array([(20, 15, 70), (45, 90, 150), (35, 160, 140), (140, 210, 80), (255, 240, 120)])
_FRAMES_SHOWN = 4


class Picture(NamedTuple):
    """A thumbnail, with captions that say how to read it."""

    image: Image.Image
    captions: tuple[str, ...] = ()
    exact: bool = False  # it holds marks that JPEG would smear

    def uri(self) -> str:
        file, kind = io.BytesIO(), "png" if self.exact else "jpeg"
        self.image.save(file, kind, **({} if self.exact else {"quality": 85, "subsampling": 0}))
        return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


def picture_of(
    part: Drawable, norms: Norms = (), masks: Sequence[Drawable] = (), boxes: Sequence[Drawable] = (), side: int = SIDE
) -> Picture:
    """Draw an image, with its masks and boxes at their own coordinates, so that a mismatch shows."""
    if is_image(part.leaf) and part.leaf.mode not in ("L", "RGB", "RGBA", "F") and not part.leaf.mode.startswith("I"):
        pixels = np.asarray(part.leaf.convert("RGBA"))
    else:
        pixels = np.atleast_3d(part.numbers) if is_image(part.leaf) else channels_last(part.numbers)
    rgb, caption = _true_colour(pixels, norms)
    captions = [caption]
    for mask in masks:
        classes = _classes(mask.numbers)
        _tint(rgb, classes)
        differs = f", but it is {words.shape(classes.shape)}" if classes.shape != rgb.shape[:2] else ""
        captions.append(f"{mask.name or 'mask'} drawn over it{differs}")
    picture = _finished(rgb, ~np.isfinite(pixels).all(axis=2), side, captions)
    for one in boxes:
        if caption := _draw_boxes(picture.image, one, rgb.shape[:2]):
            picture = picture._replace(captions=(*picture.captions, caption))
    return picture


def mask_picture(part: Drawable, side: int) -> Picture:
    classes = _classes(part.numbers)
    rgb = np.zeros((*classes.shape, 3), np.uint8)
    _tint(rgb, classes, 1.0)
    image = Image.fromarray(rgb).resize(_fitted(rgb, side), Image.Resampling.NEAREST)
    return Picture(image, (words.count(len(np.unique(classes)), "value"),), exact=True)


def frames_picture(part: Drawable, norms: Norms, masks: Sequence[Drawable], side: int) -> Picture:
    frames = frames_of(part.numbers)
    count = min(_FRAMES_SHOWN, len(frames))
    chosen = [(2 * at + 1) * len(frames) // (2 * count) for at in range(count)]
    rgb, caption = _true_colour(frames[chosen], norms)
    for mask in masks:
        classes = frames_of(mask.numbers) if mask.numbers.ndim > 2 else mask.numbers[None, ..., None]
        for frame, at in zip(rgb, chosen, strict=True):
            _tint(frame, _classes(classes[min(at, len(classes) - 1), ..., 0]))
    tiles = [
        _finished(one, ~np.isfinite(frames[at]).all(axis=2), side // 2, []) for one, at in zip(rgb, chosen, strict=True)
    ]
    captions = (f"slices {', '.join(map(str, chosen))} of {len(frames)}", caption)
    return contact_sheet(tiles, 2, captions)


def heat_map(part: Drawable, side: int) -> Picture:
    matrix = part.numbers.reshape(-1, part.numbers.shape[-1]).astype(np.float64)
    scaled, low, high = _rescaled(matrix)
    stops = np.linspace(0, 1, len(_HEAT))
    rgb = np.stack([np.interp(scaled, stops, channel) for channel in _HEAT.T], axis=2).astype(np.uint8)
    # A spectrogram may be a hundred times as long as it is high.
    size = tuple(max(one, side // 2) for one in _fitted(rgb, side))
    return _finished(rgb, ~np.isfinite(matrix), side, [f"heat map of {words.span(low, high)}"], (size[0], size[1]))


def contact_sheet(pictures: Sequence[Picture], columns: int, captions: Sequence[str]) -> Picture:
    width, height = (max(one.image.size[axis] for one in pictures) + 2 for axis in (0, 1))
    columns = min(columns, len(pictures))
    sheet = Image.new("RGB", (width * columns - 2, height * math.ceil(len(pictures) / columns) - 2), (128, 128, 128))
    for at, one in enumerate(pictures):
        sheet.paste(one.image, (at % columns * width, at // columns * height))
    said = dict.fromkeys(filter(None, (*captions, *(caption for one in pictures for caption in one.captions))))
    ranges = [caption for caption in said if caption.startswith(("rescaled", "heat map"))]
    said = {
        "each rescaled to its own range" if len(ranges) > 1 and caption in ranges else caption: None for caption in said
    }
    return Picture(sheet, tuple(said), any(one.exact for one in pictures))


def _true_colour(pixels: np.ndarray, norms: Norms) -> tuple[np.ndarray, str]:
    """The pixels as RGB bytes, and a caption that says how they were converted."""
    unit, caption = (pixels / np.float32(255), "") if pixels.dtype == np.uint8 else _unit_range(pixels, norms)
    unit = np.clip(np.nan_to_num(unit), 0, 1)
    if unit.shape[-1] == 4:
        rows, columns = np.indices(unit.shape[-3:-1]) // max(1, max(unit.shape[-3:-1]) // 16)
        chequer = (0.6 + 0.2 * ((rows + columns) % 2))[..., None]
        unit = unit[..., :3] * unit[..., 3:] + chequer * (1 - unit[..., 3:])
        caption = ", ".join(filter(None, (caption, "fourth channel as alpha")))
    rgb = unit if unit.shape[-1] == 3 else np.repeat(unit[..., :1], 3, axis=-1)
    return np.rint(rgb * 255).astype(np.uint8), caption


def _unit_range(pixels: np.ndarray, norms: Norms) -> tuple[np.ndarray, str]:
    with np.errstate(all="ignore"):
        numbers: np.ndarray = pixels.astype(np.float64 if pixels.itemsize > 4 else np.float32)
        if norms and all(len(one) in (1, pixels.shape[-1]) for norm in norms for one in (norm.mean, norm.std)):
            undone = numbers
            for norm in reversed(norms):
                undone = undone * norm.std + norm.mean
            # Noise or erasing after the normalisation may leave a few pixels outside the range.
            if top := _natural_top(undone, 5):
                return undone / top, f"{' and '.join(norm.op for norm in norms)} undone"
        top = None if pixels.dtype == np.uint16 else _natural_top(numbers, 0)
        if top:
            return numbers / top, "" if top == 1 else "read as 0..255"
        scaled, low, high = _rescaled(numbers)
    return scaled, f"rescaled from {words.span(low, high)}"


def _natural_top(numbers: np.ndarray, slack: float) -> float | None:
    """1 or 255, if all but `slack` percent at each end lie between 0 and that."""
    finite = numbers[np.isfinite(numbers)]
    low, high = np.percentile(finite, (slack, 100 - slack)) if finite.size else (0, 0)
    margin = 0.1 if slack else 0.01
    # Numbers that reach only 2 or 3 are not dark bytes, but something else.
    return 1.0 if -margin <= low <= high <= 1 + margin else 255.0 if -margin <= low and 16 < high < 256 else None


def _rescaled(numbers: np.ndarray) -> tuple[np.ndarray, float, float]:
    finite = numbers[np.isfinite(numbers)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    with np.errstate(all="ignore"):
        return np.clip(np.nan_to_num((numbers - low) / ((high - low) or 1)), 0, 1), low, high


def _classes(mask: np.ndarray) -> np.ndarray:
    """A mask of any layout as one plane of class ids."""
    while mask.ndim > 3:
        mask = mask[0]
    if mask.ndim == 3:
        layers = np.moveaxis(mask, 2, 0) if mask.shape[2] <= 4 < mask.shape[0] else mask
        if len(layers) > 1 and layers.max() > 1:
            return _classes(layers[len(layers) // 2])
        mask = layers[0] if len(layers) == 1 else np.where(layers.any(axis=0), layers.argmax(axis=0) + 1, 0)
    mask = np.nan_to_num(np.atleast_2d(mask).astype(np.float64), posinf=0, neginf=0)
    return np.asarray(np.rint(mask * 255 if 0 < mask.max() < 1 else mask), np.int64)


def _tint(rgb: np.ndarray, classes: np.ndarray, strength: float = 0.45) -> None:
    classes = classes[: rgb.shape[0], : rgb.shape[1]]
    region, marked = rgb[: classes.shape[0], : classes.shape[1]], classes != 0
    colours = _CLASS_COLOURS[(classes[marked] - 1) % len(_CLASS_COLOURS)]
    region[marked] = region[marked] * (1 - strength) + colours * strength


def _fitted(rgb: np.ndarray, side: int) -> tuple[int, int]:
    scale = side / max(rgb.shape[:2])
    return max(1, round(rgb.shape[1] * scale)), max(1, round(rgb.shape[0] * scale))


def _finished(
    rgb: np.ndarray, not_finite: np.ndarray, side: int, captions: list[str], size: tuple[int, int] | None = None
) -> Picture:
    size, is_small = size or _fitted(rgb, side), max(rgb.shape[:2]) <= side // 2
    image = Image.fromarray(rgb).resize(size, Image.Resampling.NEAREST if is_small else Image.Resampling.BILINEAR)
    if not_finite.any():
        # By area, so that a single bad pixel survives the shrinking.
        marks = np.asarray(Image.fromarray(not_finite.astype(np.float32)).resize(size, Image.Resampling.BOX)) > 0
        image.paste(NAN_COLOUR, mask=Image.fromarray(marks))
        captions.append("NaN and inf in magenta")
    return Picture(image, tuple(filter(None, captions)), is_small or bool(not_finite.any()))


def _draw_boxes(image: Image.Image, part: Drawable, size: tuple[int, ...]) -> str:
    form, rows = part.box_format, box_rows(part.numbers)[:200]
    if form is None:
        return ""
    if form.order not in ORDERS:
        return f"{form.order} boxes are not drawn"
    boxes = form.corners(rows[~is_filler(rows)], (size[1], size[0])).reshape(-1, 2, 2)
    draw = ImageDraw.Draw(image)
    for corners in np.clip(np.sort(boxes, axis=1) * image.size / size[::-1], -1e4, 1e4):
        draw.rectangle(corners.reshape(-1).tolist(), outline=BOX_COLOUR, width=2)
    return f"{part.name or 'boxes'} {'as' if stated_order(part.leaf) else 'taken to be'} {form}"
