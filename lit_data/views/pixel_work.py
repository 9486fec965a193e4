"""A sample's pixel work as data, and how a worker does it.

In place of an image, a dataset's `describe` returns a `Deferred` field, which says what to crop,
resize and flip. A worker renders that in two steps, so that no canvas is written twice:

1. `resized` decodes a sample's images, and leaves of each view just the pixels that it shows.
2. `write` puts one such field straight into the batch's buffer.

Where arrays are needed in place of a batch, as for a user's transform, `rendered` takes both steps
for a sample, and `as_array` for one field. With `device_transforms`, `on_device.py` renders the
same fields instead.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from lit_data.arrays import Array, LazyImage, Rect, Size, SourceImage, pixels_of, size_of
from lit_data.transforms.degradation import DrawnDegradation, degrade
from lit_data.transforms.geometry import (
    CENTER,
    Filter,
    Place,
    covering_size,
    crop_rect,
    fitted_size,
    mirror,
    resize_all,
)
from lit_data.transforms.masks import fill_outside, mask_distances
from lit_data.transforms.pixels import Normalization, write_levels

OUTSIDE_LEVEL = 114
_MOST_STACKED_PIXELS = 2**19


class Segment(NamedTuple):
    """The pixels of an image at which an `[H, W]` int32 map has an id."""

    ids: Array
    own: int


class View(NamedTuple):
    """One way to show a source image. Its steps are taken in the order of its fields.

    Attributes:
        source: The image.
        segment: The source's other pixels become grey, at `OUTSIDE_LEVEL`.
        window: The part of the source that is resized.
        size: The height and width that it is resized to.
        method: The antialiasing filter.
        kept: The part of the resized window that is shown.
        flip: Whether that is mirrored.
        corner: Its top and left on the canvas.
    """

    source: SourceImage
    segment: Segment | None
    window: Rect
    size: Size
    method: Filter
    kept: Rect
    flip: bool = False
    corner: tuple[int, int] = (0, 0)

    @classmethod
    def of(
        cls,
        source: SourceImage,
        size: Size | None = None,
        method: Filter = "bilinear",
        *,
        window: Rect | None = None,
    ) -> "View":
        """Show all of an image or of a window on it, by default at its own size."""
        window = window or Rect(0, 0, *size_of(source))
        size = size or window.size
        return cls(source, None, window, size, method, Rect(0, 0, *size))

    def keeping(self, kept: Rect) -> "View":
        """Show only a part of the resized window."""
        return self._replace(kept=kept)

    def alone(self) -> "Views":
        """Return the field that is this view and nothing else."""
        return Views([self], self.kept.size)


@dataclass(eq=False, slots=True)
class Views:
    """An image field: views on black canvases of one size.

    Attributes:
        views: One for each canvas that is in use.
        canvas: Their height and width.
        slots: How many canvases the field stacks, the used ones first. None gives one, unstacked.
    """

    views: Sequence[View]
    canvas: Size
    slots: int | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one sample of this field in the batch."""
        return (3, *self.canvas) if self.slots is None else (self.slots, 3, *self.canvas)

    def showing(self, views: Sequence[View]) -> "Views":
        """Put other views on the same canvases."""
        return Views(views, self.canvas, self.slots)

    def masked(self, ids: Array, own: Sequence[int]) -> "Views":
        """Show in each view only its own segment of a map of ids."""
        pairs = zip(self.views, own, strict=True)
        return self.showing([view._replace(segment=Segment(ids, each)) for view, each in pairs])

    def mirrored(self) -> "Views":
        """Mirror each canvas left to right."""

        def flipped(view: View) -> View:
            top, left = view.corner
            corner = top, self.canvas[1] - left - view.kept.width
            return view._replace(flip=not view.flip, corner=corner)

        return self.showing(list(map(flipped, self.views)))


@dataclass(eq=False, slots=True)
class Degraded:
    """An image field: a low-quality copy of another that has one image.

    Attributes:
        image: That field.
        drawn: What is done to it.
        noise: What `drawn.draw_noise` gave. It comes along, as devices draw other numbers.
        enlarge: Whether the copy is brought back to the image's size.
    """

    image: Views
    drawn: DrawnDegradation
    noise: Array | None
    enlarge: bool

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one sample of this field in the batch."""
        size = self.image.canvas
        return 3, *(size if self.enlarge else self.drawn.small_size(size))


@dataclass(eq=False, slots=True)
class MaskDistances:
    """A field: what `mask_distances` gives for `[n, H, W]` uint8 masks."""

    masks: Array

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one sample of this field in the batch."""
        return len(self.masks), 2, *self.masks.shape[1:]


Deferred = Views | Degraded | MaskDistances
"""A field that has yet to be rendered."""


def distinct_views(fields: Iterable[Any]) -> list[Views]:
    """List, each once, the `Views` among some fields and those that `Degraded` fields copy."""
    found = (field.image if isinstance(field, Degraded) else field for field in fields)
    return list(dict.fromkeys(field for field in found if isinstance(field, Views)))


def is_encoded(sample: Mapping[str, Any]) -> bool:
    """Tell whether a sample has views and all their sources are still undecoded."""
    views = [view for field in distinct_views(sample.values()) for view in field.views]
    return bool(views) and all(isinstance(v.source, LazyImage) and not v.segment for v in views)


def covering(image: SourceImage, size: Size, method: Filter, place: Place = CENTER) -> View:
    """Resize an image so that it covers a size, and cut off what is left over."""
    whole = covering_size(size_of(image), size)
    return View.of(image, whole, method).keeping(crop_rect(whole, size, place))


def letterboxed(image: SourceImage, side: int, *, centered: bool = False) -> Views:
    """Fit an image bicubically into a square: at its top left, or `centered`."""
    return Views([_fitted(image, Rect(0, 0, *size_of(image)), side, centered)], (side, side))


def letterboxed_crops(image: SourceImage, boxes: Array, side: int, slots: int) -> Views:
    """Fit each integer xyxy box into the middle of a square. Spare `slots` stay empty."""
    windows = (Rect(y0, x0, y1 - y0, x1 - x0) for x0, y0, x1, y1 in boxes.tolist())
    return Views([_fitted(image, window, side, True) for window in windows], (side, side), slots)


def _fitted(image: SourceImage, window: Rect, side: int, centered: bool) -> View:
    height, width = size = fitted_size(window.size, side)
    corner = ((side - height) // 2, (side - width) // 2) if centered else (0, 0)
    return View(image, None, window, size, "bicubic", Rect(0, 0, height, width), False, corner)


def with_views(sample: Mapping[str, Any], new: Mapping[Views, Views]) -> dict[str, Any]:
    """Return a sample in which each of its `distinct_views` is replaced."""
    done = dict(sample)
    for name, field in sample.items():
        if isinstance(field, Views):
            done[name] = new[field]
        elif isinstance(field, Degraded):
            done[name] = replace(field, image=new[field.image])
    return done


def resized(sample: Mapping[str, Any]) -> dict[str, Any]:
    """Take the first step: decode, crop, resize, flip and degrade a sample's images."""
    fields = distinct_views(sample.values())
    # Resize all fields' views in one call, which stacks those of one size.
    views = iter(resize_views([view for field in fields for view in field.views]))
    done = with_views(sample, {f: f.showing(list(islice(views, len(f.views)))) for f in fields})
    for name, field in done.items():
        if isinstance(field, Degraded):
            done[name] = degrade(as_array(field.image), field.drawn, field.noise, field.enlarge)
    return done


def write(field: Views | MaskDistances, normalization: Normalization | None, out: Array) -> None:
    """Take the second step: write a `resized` field into an array of its `shape`."""
    if isinstance(field, MaskDistances):
        mask_distances(field.masks, out)
        return
    canvases = out[None] if field.slots is None else out
    for view, canvas in zip(field.views, canvases, strict=False):
        levels = pixels_of(view.source).transpose(2, 0, 1)
        if view.size != field.canvas:  # Padding bytes is faster than filling margins of floats.
            (top, left), (height, width), shown = view.corner, view.size, levels
            levels = np.zeros(canvas.shape, np.uint8)
            write_levels(None, shown, levels[:, top : top + height, left : left + width])
        write_levels(normalization, levels, canvas)
    canvases[len(field.views) :].view(np.uint8).fill(0)


def rendered(sample: Mapping[str, Any]) -> dict[str, Any]:
    """Take both steps for a sample, and return arrays in place of its `Deferred` fields."""
    done = resized(sample)
    return done | {
        name: finished(field)
        for name, field in done.items()
        if isinstance(field, Views | MaskDistances)
    }


def finished(field: Views | MaskDistances) -> Array:
    """Take the second step for a field that is `resized`, and return it with its channels last."""
    if isinstance(field, MaskDistances):
        return mask_distances(field.masks)
    if field.slots is None and field.views[0].size == field.canvas:
        return pixels_of(field.views[0].source)
    planes = np.empty(field.shape, np.uint8)
    write(field, None, planes)
    return np.moveaxis(planes, -3, -1)


def as_array(field: Views) -> Array:
    """Take both steps for one field, and return it as `[..., H, W, 3]` uint8."""
    return finished(field.showing(resize_views(field.views)))


def resize_views(views: Sequence[View]) -> list[View]:
    """Resize some views. Each result shows the same, and its source is just those pixels."""
    alike = defaultdict(list)
    for number, view in enumerate(views):
        height, width = window_size = view.window.size
        # Small images take half as long to resize together as one by one.
        is_stacked = window_size != view.size and height * width <= _MOST_STACKED_PIXELS
        apart = None if is_stacked else number
        alike[window_size, view.size, view.method, view.kept, apart].append(number)

    done = list(views)
    for (window_size, size, method, kept, _), numbers in alike.items():
        windows = _windows([views[number] for number in numbers])
        if window_size == size:
            parts: Iterable[Array] = map(kept.cut, windows)
        else:
            parts = resize_all(windows, size, method, planar=True, kept=kept)
        whole = Rect(0, 0, kept.height, kept.width)
        for number, part in zip(numbers, parts, strict=True):
            shown, corner = mirror(part) if views[number].flip else part, views[number].corner
            done[number] = View(shown, None, whole, whole.size, method, whole, False, corner)
    return done


def _windows(views: list[View]) -> Array:
    """Stack some views' windows, which have one size."""
    windows = [view.window.cut(pixels_of(view.source)) for view in views]
    if len(views) == 1 and not views[0].segment:
        return windows[0][None]
    stack = np.empty((len(views), *windows[0].shape), np.uint8)
    for view, window, out in zip(views, windows, stack, strict=True):
        if view.segment:
            inside = view.window.cut(view.segment.ids) == view.segment.own
            fill_outside(window, inside, OUTSIDE_LEVEL, out)
        else:
            out[:] = window
    return stack
