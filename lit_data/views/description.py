"""What a dataset returns in place of finished pixels."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from lit_data.arrays import Array, LazyImage, Rect, Size, SourceImage, size_of
from lit_data.transforms.degradation import DrawnDegradation
from lit_data.transforms.geometry import CENTER, Place, covering_size, crop_rect, fitted_size
from lit_data.transforms.resizing import Filter

OUTSIDE_LEVEL = 114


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
        """That of a sample's part of the batch."""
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
        """That of a sample's part of the batch."""
        size = self.image.canvas
        return 3, *(size if self.enlarge else self.drawn.small_size(size))


@dataclass(eq=False, slots=True)
class MaskDistances:
    """A field: what `mask_distances` gives for `[n, H, W]` uint8 masks."""

    masks: Array

    @property
    def shape(self) -> tuple[int, ...]:
        """That of a sample's part of the batch."""
        return len(self.masks), 2, *self.masks.shape[1:]


Deferred = Views | Degraded | MaskDistances
"""A field that an executor has yet to render."""


def distinct_views(fields: Iterable[Any]) -> list[Views]:
    """List the `Views` that some fields are or rest on. One that fields share comes once."""
    found = (field.image if isinstance(field, Degraded) else field for field in fields)
    return list(dict.fromkeys(field for field in found if isinstance(field, Views)))


def is_encoded(sample: Mapping[str, Any]) -> bool:
    """Tell whether a sample has views, none of which takes the memory of a decoded image."""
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
    """Fit some integer xyxy boxes likewise, centred in the first of so many squares."""
    windows = (Rect(y0, x0, y1 - y0, x1 - x0) for x0, y0, x1, y1 in boxes.tolist())
    return Views([_fitted(image, window, side, True) for window in windows], (side, side), slots)


def _fitted(image: SourceImage, window: Rect, side: int, centered: bool) -> View:
    height, width = size = fitted_size(window.size, side)
    corner = ((side - height) // 2, (side - width) // 2) if centered else (0, 0)
    return View(image, None, window, size, "bicubic", Rect(0, 0, height, width), False, corner)
