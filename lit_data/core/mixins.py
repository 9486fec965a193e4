"""Abilities that datasets share. Each mixin has no `__init__` and inherits no other."""

from collections.abc import Iterable

import numpy as np

from lit_data.arrays import Array, Size
from lit_data.core.dataset import Sample
from lit_data.readers.images import decode_image, decode_panoptic_ids, size_mismatch
from lit_data.readers.storage import Storage
from lit_data.transforms.geometry import mirror


class ImageReaderMixin:
    """Reads picture files. A file that is missing or damaged raises `BadSampleError`."""

    storage: Storage

    def read_image(self, path: str, *, size: Size | None = None, upright: bool = False) -> Array:
        """Return `[H, W, 3]` uint8 RGB.

        Args:
            path: A local path or an fsspec URL.
            size: The annotated height and width, which the picture must have.
            upright: Apply the EXIF orientation. Leave it off where boxes or masks go with it.
        """
        data, limit = self.storage.read_sample(path), self.storage.max_pixels
        return decode_image(data, path, size=size, upright=upright, max_pixels=limit)

    def read_panoptic_ids(self, path: str, size: tuple[int, ...]) -> Array:
        """Return the `[H, W]` segment ids of a COCO panoptic PNG, which must have a given size."""
        ids = decode_panoptic_ids(self.storage.read_sample(path), path, self.storage.max_pixels)
        if ids.shape != size:
            raise size_mismatch(path, ids.shape, size)
        return ids


class PairedTransformMixin:
    """Flips all the maps of a sample on one coin, so that they stay aligned."""

    flip: bool

    def draw_flip(self, rng: np.random.Generator) -> bool:
        """Toss the coin. It is tossed even with `flip` off, so later draws stay the same."""
        return bool(rng.random() < 0.5) and self.flip

    @staticmethod
    def mirrored(sample: Sample, maps: Iterable[str]) -> Sample:
        """Return the sample with those of the named `[..., H, W, C]` maps that it has mirrored."""
        return sample | {name: mirror(sample[name]) for name in maps if name in sample}
