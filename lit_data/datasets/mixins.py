"""Abilities that datasets share. Each mixin has no `__init__` and inherits no other."""

import os
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from lit_data.arrays import Array, Size
from lit_data.datasets.base import Sample
from lit_data.readers.images.decode import decode_image, decode_reduced
from lit_data.readers.tar import TarReader
from lit_data.readers.tar_index import Member
from lit_data.readers.video.clips import Clip, ClipReader, Timeline
from lit_data.storage.files import Blob, Storage
from lit_data.transforms.geometry import mirror


class ImageReaderMixin:
    """Reads image files. A file that is missing or damaged raises `BadSampleError`."""

    storage: Storage

    def read_image(
        self, path: str | Path, *, size: Size | None = None, upright: bool = False
    ) -> Array:
        """Return `[H, W, 3]` uint8 RGB.

        Args:
            path: A local path or an fsspec URL.
            size: The annotated height and width, which the image must have.
            upright: Apply the EXIF orientation. Leave it off where boxes or masks go with it.
        """
        return decode_image(self.storage.read_sample(os.fspath(path)), size=size, upright=upright)

    def read_image_for(self, path: str | Path, target: Size, *, size: Size | None = None) -> Array:
        """Return an upright image that is to be resized. With `reduced_jpeg` it may come smaller.

        Args:
            path: A local path or an fsspec URL.
            target: The height and width that it is needed at.
            size: The annotated height and width, which the file must have.
        """
        return self._decode_image_for(self.storage.read_sample(os.fspath(path)), target, size)

    def _decode_image_for(self, blob: Blob, target: Size, size: Size | None) -> Array:
        if self.storage.reduced_jpeg:
            return decode_reduced(blob, target, size=size)
        return decode_image(blob, size=size, upright=True)


class TarReaderMixin:
    """Reads members of numbered shards. List it before `RecordDataset` among the bases.

    Attributes:
        allow_pipes: Whether `pipe:` shards are run. Only for names that the user typed.
    """

    storage: Storage
    allow_pipes: bool = False

    @cached_property
    def tars(self) -> TarReader:
        """The reader of this dataset's shards."""
        return TarReader(self.storage, allow_pipes=self.allow_pipes)

    def shard_path(self, shard: int) -> str:
        """Return a shard's path or URL. The dataset supplies this."""
        raise NotImplementedError

    def read_member(self, shard: int, member: str | Member) -> Blob:
        """Return a member's content. One that is missing or cut raises `BadSampleError`."""
        return self.tars.read(self.shard_path(shard), member)

    def fetch_ahead(self, shards: Sequence[int]) -> None:
        """Start to download those of the shards that are remote."""
        self.tars.fetch_ahead([self.shard_path(shard) for shard in shards])


class VideoReaderMixin:
    """Decodes clips. A file that is damaged, or is no video, raises `BadSampleError`."""

    clip_reader = ClipReader()

    def decode_clip(
        self, blob: Blob, choose: Callable[[Timeline], Array], fit: Callable[[Array], Array]
    ) -> Clip:
        """Return the frames that `choose` numbers, upright and each passed through `fit`."""
        return self.clip_reader.read(blob, choose, fit)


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
