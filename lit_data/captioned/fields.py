"""A sample's further images, such as a control image or a mask: the option, and fitting them."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, cast

import numpy as np

from lit_data.arrays import Array, Size, SourceImage, size_of
from lit_data.captioned.buckets import Aspect, cropped
from lit_data.checks import PositiveInt, as_options, checked
from lit_data.datasets.base import Sample
from lit_data.datasets.layout import BatchLayout
from lit_data.datasets.mixins import ImageReaderMixin
from lit_data.errors import LitDataError, note_ambiguity, only, warn
from lit_data.readers.images.decode import JPEG_START, SIDEWAYS, exif_orientation
from lit_data.readers.images.maps import (
    LEAST_PEAK_OF_LEVELS,
    decode_alpha,
    decode_mask,
    is_grey,
    lossy_levels,
)
from lit_data.readers.media import is_still
from lit_data.readers.video.timeline import Clip, Timeline
from lit_data.sources.fields import FieldFiles
from lit_data.sources.source import Source
from lit_data.storage.files import Blob, BlobOrError
from lit_data.storage.locations import without_dots
from lit_data.storage.samples import note_file
from lit_data.transforms.geometry import mirror, same_shape
from lit_data.transforms.pixels import SYMMETRIC, UNIT
from lit_data.views.alignment import aligned, nearest
from lit_data.views.caching import Choose, Fit, Read, cached_array, cached_image
from lit_data.views.on_device import VIEW_DATA
from lit_data.views.pixel_work import View, Views, as_array

FieldKind = Literal["image", "mask", "ids", "reference"]

Crop = Callable[[SourceImage], View]

_ALPHA = "alpha"
_NORMALIZATIONS = {"image": SYMMETRIC, "reference": SYMMETRIC, "mask": UNIT}
_SPARE_FRAMES = 2  # Tools that convert a video may lose or repeat its last frames.


@dataclass(frozen=True)
class Field:
    """A further file of each sample, which becomes a field of the batch.

    Args:
        column: A tar's member such as `mask.png`, a column of files or of paths, or a path from
            the main file's folder such as `../masks/{stem}.*`, where `.*` is any image extension.
            For a mask, `alpha` is the main image's own transparency.
        kind: An `image` has the main one's crop, flip and clip, and is in -1..1. A `mask` has them
            too, with one channel in 0..1. So have `ids`, which are int64, have no channel and are
            never blended. A `reference` is an image in -1..1 that follows none of them.
        size: The side, or the height and width, that a `reference` is cropped and resized to. By
            default it has the main image's.
        optional: A missing file gives zeros, and false in `<name>_valid`. Otherwise it makes a bad
            sample.

    Examples:
        >>> from lit_data import CaptionedDataModule, Field
        >>> from lit_data.testing import write_edit_data
        >>> fields = {"mask": Field("../mask/{stem}.png", kind="mask")}
        >>> data = CaptionedDataModule(write_edit_data("data").folder, fields=fields, buckets=False)
        >>> data.batch_at(0)["mask"].shape
        torch.Size([4, 1, 256, 256])
    """

    column: str
    kind: FieldKind = "image"
    size: int | tuple[int, int] | None = None
    optional: bool = False

    def __post_init__(self) -> None:
        if not (isinstance(self.column, str) and self.column):
            raise LitDataError(
                f"A field needs a member, a column or a template, as text; got {self.column!r}."
            )
        checked("kind", self.kind, FieldKind)
        object.__setattr__(self, "optional", checked("optional", self.optional, bool))
        if self.column == _ALPHA and self.kind != "mask":
            raise LitDataError(
                '`alpha` is the main image\'s own transparency, and needs `kind="mask"`. A column '
                'of that name is "source.alpha".'
            )
        if self.size is None:
            return
        if self.kind != "reference":
            raise LitDataError(
                f"Only a `reference` has a `size`. A field of kind {self.kind!r} has the main "
                "image's, as it is aligned with that."
            )
        size = self.size if isinstance(self.size, tuple | list) else (self.size, self.size)
        object.__setattr__(self, "size", checked("size", size, tuple[PositiveInt, PositiveInt]))


class FieldOptions(dict[str, Field]):
    """A DataModule's `fields`, checked."""

    @classmethod
    def of(cls, given: Mapping[str, Any] | None, taken: Collection[str]) -> "FieldOptions":
        """Check the argument, given the names of the batch's own fields."""
        if not isinstance(given, Mapping | None):
            raise LitDataError(f'`fields` must be such as {{"control": "a.png"}}; got {given!r}.')
        fields = cls({name: _as_field(name, each) for name, each in (given or {}).items()})
        reserved = {*taken, *fields.valid.values(), "source", VIEW_DATA}
        for name in fields:
            if not (isinstance(name, str) and name.isidentifier()):
                raise LitDataError(f"A field's name must be such as depth_map; got {name!r}.")
            if name in reserved:
                whose = "A mixture's batches" if name == "source" else "Batches"
                raise LitDataError(
                    f"{whose} already have `{name}`. Give it another name in `fields`, such as "
                    f'"{name}_image".'
                )
        return fields

    @property
    def columns(self) -> dict[str, str]:
        """What the source is asked for: the column of each field that has a file of its own."""
        return {name: each.column for name, each in self.items() if each.column != _ALPHA}

    @property
    def kinds(self) -> dict[str, str]:
        """Each field's kind."""
        return {name: each.kind for name, each in self.items()}

    @property
    def valid(self) -> dict[str, str]:
        """The field that tells whether each optional one is there."""
        return {name: f"{name}_valid" for name, each in self.items() if each.optional}

    @property
    def unstored(self) -> tuple[str, ...]:
        """Those that a store leaves out as it does images, but that are none to the layout."""
        return tuple(name for name, each in self.items() if each.kind == "ids")

    @property
    def recipe(self) -> dict[str, Any]:
        """What stored features rest on, beside the files."""
        return {
            f"fields.{name}": [each.kind, each.size, *[_ALPHA] * (each.column == _ALPHA)]
            for name, each in self.items()
        }

    def added_to(self, layout: BatchLayout) -> BatchLayout:
        """Return a family's layout with these fields."""
        pixels = {name: each for name, each in layout.pixels.items() if name not in self}
        pixels |= {n: _NORMALIZATIONS[kind] for n, kind in self.kinds.items() if kind != "ids"}
        return replace(layout, pixels=pixels, valid={**layout.valid, **self.valid})

    def refuse_alpha(self) -> None:
        """Fail if a field is the `alpha`, which videos do not give."""
        if names := self.keys() - self.columns.keys():
            raise LitDataError(f"`{min(names)}` cannot be the `alpha` of videos. Give it a file.")


def _as_field(name: str, given: Any) -> Field:
    if isinstance(given, str):
        return Field(given)
    if not (isinstance(given, Field) or (isinstance(given, Mapping) and "column" in given)):
        raise LitDataError(
            f"The field {name!r} must be a string, or such as Field('mask.png', kind='mask'), "
            f"which in YAML is {{column: mask.png, kind: mask}}; got {given!r}."
        )
    return as_options(Field, given)


class ClipReading(NamedTuple):
    """How the main video was read: its dataset's `decode_frames`, and the cache around that.

    Beside the arguments of `cached_clip`, the latter takes all else that its result depends on.
    """

    decode: Callable[[Blob, Choose, Fit], Clip]
    cached: Callable[[Blob, Read, Choose, Fit, object], Clip]


class MainFile(NamedTuple):
    """A sample's own image or video, which its fields follow.

    Attributes:
        blob: The file.
        view: How the image, or each frame, is shown before any flip.
        crop: Crops any image by the rule that gave that view.
        clip: The frames that were read, if it is a video.
        reading: How they were read.
    """

    blob: Blob
    view: View
    crop: Crop | None = None
    clip: Clip | None = None
    reading: ClipReading | None = None

    @property
    def size(self) -> Size:
        """The upright height and width that it was decoded at."""
        return size_of(self.view.source)


class FieldReader(ImageReaderMixin, FieldFiles):
    """Reads each row's fields, and fits them as its main image or video was fitted.

    Args:
        source: The indexed source.
        options: The fields.
        aligns: If false, a file may have any shape and length, and gets its own `MainFile.crop`.

    Attributes:
        needs_full_size: Whether a field follows the main image, whose edges `reduced_jpeg` moves.
    """

    def __init__(self, source: Source, options: FieldOptions, aligns: bool = True) -> None:
        self._valid = options.valid
        super().__init__(source, self._valid)
        self.options, self.aligns, kinds = options, aligns, set(options.kinds.values())
        self.needs_full_size = self.aligns and bool(kinds - {"reference"})

    def fitted(self, blobs: Mapping[str, BlobOrError], main: MainFile, flip: bool) -> Sample:
        """Return a sample's fields, given what `read` returned for its row."""
        sample: Sample = {}
        for name, field in self.options.items():
            if (blob := main.blob if field.column == _ALPHA else blobs.get(name)) is None:
                continue
            if is_absent := self.is_absent(name, blob):
                pixels = _zeros(field, main)
            else:
                pixels = self._pixels(field, self.stamped(name, blob), main)
            if flip and field.kind != "reference":
                pixels = pixels.mirrored() if isinstance(pixels, Views) else mirror(pixels)
            is_ids = field.kind == "ids"
            sample[name] = cast(Array, pixels)[..., 0].astype(np.int64) if is_ids else pixels
            if field.optional:
                sample[self._valid[name]] = not is_absent
        return sample

    def check(self) -> None:
        """Also warn of an aligned field that is the main file itself, in some loose rows."""
        super().check()
        rows = self.source.examples() if self.source.options.fields else []
        for name in self.options.columns if rows else ():
            is_own = (self.files(r)[name] == (without_dots(self.source.path(r)), "") for r in rows)
            if self.options[name].kind != "reference" and all(is_own):
                warn(f"`{name}` is each sample's own file in {self.source}. Check `fields`.")

    @staticmethod
    def stamped(role: str, blob: BlobOrError) -> Blob:
        """Stamp a file that a sample is made of, or raise the error that came in its place."""
        note_file(role, file := only([blob]))
        return file

    def _pixels(self, field: Field, blob: Blob, main: MainFile) -> Views | Array:
        """Return `[..., H, W, C]`, or the views of an image beside an image."""
        if field.kind == "reference":
            size = _size_of(field, main)
            views = cropped(self.open_image(blob, target=size), Aspect(*size[::-1]), size).alone()
            return as_array(views) if main.clip else views
        if main.clip and not is_still(blob):
            return self._frames(field.kind, blob, main, main.clip)
        image = self._open(field, blob, main)
        self._require_shape(blob, size_of(image), main)
        if field.kind == "ids":
            pixels = nearest(main.view, cast(Array, image))[..., None]
        elif field.kind == "image" and not main.clip:
            return self._view(main, image).alone()
        else:
            pixels = as_array(self._view(main, image).alone())
        return pixels[None].repeat(len(main.clip.numbers), axis=0) if main.clip else pixels

    def _open(self, field: Field, blob: Blob, main: MainFile) -> SourceImage:
        """Open a field's image upright, as the main one is."""
        if self.aligns and not main.clip:
            _note_other_rotation(blob, main)
        if field.kind == "image":
            target = None if self.aligns else main.view.size
            return self.open_image(blob, upright=True, target=target)
        if blob.decoding.orientation == "auto":
            blob = blob._replace(decoding=blob.decoding._replace(orientation="upright"))
        if field.kind == "ids":
            if blob.read(0, len(JPEG_START)) == JPEG_START:
                raise blob.fault("not an id map", "a JPEG changes ids; save them as a PNG")
            return self.read_map(blob, "ids")
        is_alpha = field.column == _ALPHA
        decode = decode_alpha if is_alpha else decode_mask
        return cached_image(blob, lambda: decode(blob)[..., None], "mask", is_alpha)

    def _frames(self, kind: FieldKind, blob: Blob, main: MainFile, own: Clip) -> Array:
        """Read the main clip's frames from another video."""
        reading, peaks = cast(ClipReading, main.reading), [0]

        def choose(timeline: Timeline) -> Array:
            return own.numbers.clip(max=timeline.frame_count - 1) if self.aligns else own.numbers

        def fit(frame: Array) -> Array:
            if kind == "ids":
                return nearest(main.view, frame)
            if kind == "mask":
                frame = lossy_levels(frame)[..., None]
                peaks.append(int(frame.max()))
            return as_array(self._view(main, frame).alone())

        def decode(choose: Choose, fit: Fit) -> Clip:
            clip = reading.decode(blob, choose, fit)
            if kind == "ids" and not (clip.is_exact and is_grey(clip.frames)):
                raise blob.fault("not an id map", "save the ids as 8-bit grey, with the codec FFV1")
            if clip.is_exact and 0 < max(peaks) < LEAST_PEAK_OF_LEVELS:
                raise blob.fault("mask of ids", 'save it as white on black, or use `kind="ids"`')
            return clip

        how = kind, self.aligns, main.size, main.view.window
        clip = reading.cached(blob, decode, choose, fit, how)
        self._require_shape(blob, clip.source_size, main)
        count, wanted = clip.timeline.frame_count, own.timeline.frame_count
        if self.aligns and abs(count - wanted) > _SPARE_FRAMES:
            detail = f"it has {count} frames, and {main.blob.name} has {wanted}"
            raise blob.fault("field of another length", detail)
        return clip.frames[..., :1] if kind == "ids" else clip.frames

    def _view(self, main: MainFile, image: SourceImage) -> View:
        return aligned(main.view, image) if self.aligns else cast(Crop, main.crop)(image)

    def _require_shape(self, blob: Blob, size: Size, main: MainFile) -> None:
        if self.aligns and not same_shape(size, own := main.size):
            detail = (
                f"it is {size[1]} x {size[0]}, and {main.blob.name} is {own[1]} x {own[0]}; "
                'resize it to that shape, or if it is not aligned use `kind="reference"`'
            )
            raise blob.fault("field of another shape", detail)


def _size_of(field: Field, main: MainFile) -> Size:
    return cast(Size, field.size or main.view.kept.size)


def _zeros(field: Field, main: MainFile) -> Views | Array:
    size, is_color = _size_of(field, main), field.kind in ("image", "reference")
    if is_color and not main.clip:
        return Views([], size)
    frames = [len(main.clip.numbers)] if main.clip and field.kind != "reference" else []
    return np.zeros((*frames, *size, 3 if is_color else 1), np.uint8)


def _note_other_rotation(blob: Blob, main: MainFile) -> None:
    """Report a field that has no orientation, and fits its image both as stored and upright."""
    own = _orientation_of(main.blob)
    fits_both = own != 1 and (own not in SIDEWAYS or main.size[0] == main.size[1])
    if fits_both and _orientation_of(blob) == 1:
        advice = (
            "Its main image is rotated by its metadata, and it is not. It is taken to fit the "
            'upright image. Look at it with `plot`, and set `LoaderOptions(orientation="upright")` '
            'or `"stored"`.'
        )
        note_ambiguity(blob.name, "field of a rotated image", advice)


def _orientation_of(blob: Blob) -> int:
    """Return the orientation that `auto` applies. A large file's is cached with its pixels."""
    if blob.decoding.orientation != "auto":
        return 1
    if isinstance(blob.content, bytes):
        return exif_orientation(blob)
    return int(cached_array(blob, lambda: np.array([exif_orientation(blob)]), "orientation")[0])
