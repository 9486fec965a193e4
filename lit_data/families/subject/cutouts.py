"""A subject by itself: on white or on an image from a folder of backgrounds, then augmented."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial

import cv2
import numpy as np

from lit_data.arrays import Array, pixels_of, size_of
from lit_data.datasets.bad_samples import logger
from lit_data.datasets.mixins import ImageReaderMixin
from lit_data.errors import BadSampleError, LitDataError, or_error
from lit_data.families.subject.selection import offset_at
from lit_data.readers.images.decode import IMAGE_EXTENSIONS
from lit_data.storage.changes import Memo, mixed, stamps_of_texts
from lit_data.storage.files import Blob, Storage, join
from lit_data.storage.folders import files_below, states_below
from lit_data.storage.indexes import digest
from lit_data.storage.packed import PackedIndex, pack_strings
from lit_data.storage.pixel_cache import PixelCache
from lit_data.storage.samples import open_sample
from lit_data.storage.stamps import stamp_of
from lit_data.transforms.augmentation import Warp
from lit_data.transforms.geometry import (
    CENTER,
    Place,
    covering_size,
    crop_rect,
    pick,
    resize,
    torch_taps,
)
from lit_data.transforms.masks import fill_outside
from lit_data.transforms.pixels import interleaved
from lit_data.views.caching import cached_array

MAX_DEGREES = 10
DISTORTION = 0.5
SHARE_OF_BACKGROUND = 0.5
_WHITE = 255
_FILES_TRIED = 16
_MAX_ASPECT = 32


@dataclass(frozen=True)
class SubjectDraws:
    """The random choices for one subject image.

    Attributes:
        background: Which background, from 0 to under 1.
        background_crop: Which square of it.
        position: Where the subject lies on that square.
        warp: The flip, rotation and perspective.
        crop: Which square of the warped image, which can be a pixel off square.
    """

    background: float = 0.0
    background_crop: Place = CENTER
    position: Place = CENTER
    warp: Warp = field(default_factory=Warp)
    crop: Place = (0.0, 0.0)

    @classmethod
    def draw(cls, rng: np.random.Generator, augment: bool) -> "SubjectDraws":
        """Draw all choices. Without `augment`, those of the background stay the same."""
        background_crop, position, crop = map(tuple, rng.random((3, 2)).tolist())
        background, warp = rng.random(), Warp.draw(rng, MAX_DEGREES, DISTORTION)
        if not augment:
            return cls(background, background_crop, position)
        return cls(background, background_crop, position, warp, crop)


def on_white(pixels: Array, mask: Array) -> Array:
    """Whiten what is outside a mask, and pad both ends of the shorter side by half the gap."""
    height, width = size_of(pixels)
    rows, columns = max(0, width - height) // 2, max(0, height - width) // 2
    alone, borders = fill_outside(interleaved(pixels), mask, _WHITE), (rows, rows, columns, columns)
    return cv2.copyMakeBorder(alone, *borders, cv2.BORDER_CONSTANT, value=(_WHITE,) * 3)


def on_background(pixels: Array, mask: Array, background: Array, position: Place) -> Array:
    """Scale a box to half the area of a square background, and blend its masked part in."""
    side = len(background)
    scale = math.sqrt(SHARE_OF_BACKGROUND * side * side / mask.size)
    height, width = (min(side, max(1, int(length * scale))) for length in mask.shape)
    top, left = offset_at(position[0], 0, side - height), offset_at(position[1], 0, side - width)

    # As a fourth channel, the mask is resized at no extra cost.
    layers = interleaved(pixels, mask.view(np.uint8) * _WHITE)
    layers = resize(layers, (height, width), "bilinear")
    subject, opacity = cv2.cvtColor(layers, cv2.COLOR_RGBA2RGB), layers[..., 3].astype(np.float32)

    scene = background.copy()
    behind = scene[top : top + height, left : left + width]
    behind[:] = cv2.blendLinear(subject, behind, opacity, _WHITE - opacity)
    return scene


def augmented(image: Array, draws: SubjectDraws, side: int) -> Array:
    """Warp an image, resize its shorter side by nearest neighbour, and crop a square."""
    image = draws.warp.apply(image)
    if size_of(image) == (side, side):
        return image
    height, width = covering_size(size_of(image), (side, side))
    top = offset_at(draws.crop[0], 0, height - side)
    left = offset_at(draws.crop[1], 0, width - side)
    rows, columns = torch_taps(image.shape[0], height), torch_taps(image.shape[1], width)
    return pick(image, rows[top : top + side], columns[left : left + side])


class Backgrounds(ImageReaderMixin):
    """The images in a folder and below it, in the order of their names. Other files are ignored.

    They come up many times in any run, so they have a pixel cache of their own.

    A damaged one is named and the next is taken, unless `strict` is set.
    """

    def __init__(self, storage: Storage, folder: str, side: int, strict: bool) -> None:
        self.storage = storage
        self.folder = folder
        self.side = side
        self.strict = strict
        files = files_below(storage, folder)
        names = [name for name in files if name.rpartition(".")[2].lower() in IMAGE_EXTENSIONS]
        if not names:
            raise LitDataError(f"{folder} holds no images. Check `backgrounds`.")
        self.count = len(names)
        self._pixels = PixelCache(storage, "backgrounds", [folder, side], self.count)
        self.names = PackedIndex(pack_strings("names", names))
        self._damaged: dict[int, BadSampleError] = {}

    @cached_property
    def stamp(self) -> str:
        """A string that changes with any image's content. A node reads each version once."""
        storage, names = self.storage, list(self.names.strings("names"))

        def stamps(places: list[int]) -> Iterator[int]:
            for place in places:
                blob = or_error(storage.read_sample, join(self.folder, names[place]))
                yield 0 if isinstance(blob, BadSampleError) else stamp_of(blob.data)

        revisions = states_below(storage, self.folder, names)["revision"]
        with Memo(storage, "background-stamps-1", self.folder) as memo:
            return digest(memo.values(mixed(stamps_of_texts(names), revisions), stamps))

    def square(self, choice: float, place: Place) -> Array:
        """Return a square of one image, chosen by a number from 0 to under 1."""
        first = int(choice * self.count)
        for step in range(min(_FILES_TRIED, self.count)):
            number = (first + step) % self.count
            if (image := self._usable(number)) is not None:
                return crop_rect(size_of(image), (self.side, self.side), place).cut(image)
        raise LitDataError(
            f"None of the {step + 1} backgrounds tried can be read, such as "
            f"{self._damaged[first]}. Repair or remove them."
        )

    def _usable(self, number: int) -> Array | None:
        if number in self._damaged:
            return None
        try:
            return self._shrunk(number)
        except BadSampleError as error:
            if self.strict:
                raise
            logger.warning("Skipped bad background %s", error)
            self._damaged[number] = BadSampleError(*error.args)  # A traceback would hold pixels.
            return None

    def _shrunk(self, number: int) -> Array:
        path = join(self.folder, self.names.string("names", number))
        blob = open_sample(self.storage, path)
        with self._pixels.for_batch(passes=math.inf, samples=1):
            return cached_array(
                blob, partial(self._shrink, blob), self.side, self.storage.reduced_jpeg
            )

    def _shrink(self, blob: Blob) -> Array:
        image = pixels_of(self.open_image(blob, target=(self.side, self.side)))
        longest = _MAX_ASPECT * min(size_of(image))  # A thin strip would be enlarged to GBs.
        image = image[:longest, :longest]
        return self.resize(image, covering_size(size_of(image), (self.side, self.side)))
