"""The dataset: a row of any source becomes an image or a clip in its bucket, with its caption."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self, cast

import numpy as np
from typing_extensions import override

from lit_data.arrays import Array, Size, size_of
from lit_data.checks import require_integer
from lit_data.datasets.base import Sample
from lit_data.datasets.mixins import PairedTransformMixin
from lit_data.families.tar_captions.buckets import Aspect, BucketFraming
from lit_data.families.tar_captions.grouping import CaptionGrouping, SampleGroup
from lit_data.readers.images.decode import lazy_image_for, size_mismatch
from lit_data.readers.images.orientation import (
    require_upright_bucket,
)
from lit_data.readers.video.clips import Clip, ClipReader, installed_backend
from lit_data.readers.video.draws import ClipDraw, ClipOptions
from lit_data.readers.video.timeline import Timeline
from lit_data.sources.base import Row
from lit_data.sources.captions import may_mirror
from lit_data.sources.dataset import SourceDataset
from lit_data.sources.probing import trusts_sizes
from lit_data.sources.selection import Selection
from lit_data.storage.files import Blob
from lit_data.transforms.geometry import CENTER, Place
from lit_data.transforms.tokens import FixedLengthTokenizer
from lit_data.views.description import Views
from lit_data.views.in_worker import as_array

IMAGES = ("image", "edited_image")


class SampleOptions(NamedTuple):
    """What is made of each row. Without a `clip` the samples are images."""

    framing: BucketFraming
    clip: ClipOptions | None
    flip: bool
    sync_buckets: bool
    random_crop: bool = False
    caption_dropout: float = 0.0
    tokenizer: FixedLengthTokenizer | None = None
    clip_reader: ClipReader = ClipReader()

    @classmethod
    def of(
        cls, image_size: int, multiple: int, buckets: bool, clip: str | None, flip: bool, sync: bool
    ) -> "SampleOptions":
        """Check the arguments that all of the family's DataModules have."""
        multiple = require_integer("multiple", multiple, least=1)
        image_size = require_integer("image_size", image_size, least=multiple)
        clips = None if clip is None else ClipOptions.parse(clip)
        return cls(BucketFraming(image_size, multiple, bool(buckets)), clips, flip, sync)


@dataclass(frozen=True)
class CaptionDraws:
    """All that is random about a sample.

    Attributes:
        flip: Whether all its images and its condition are mirrored.
        caption: A uniform draw for the caption rule, or None for the likeliest caption.
        clip: Its clip, or None for an image.
        place: Where its crop lies.
        drop_caption: Whether its caption is left empty.
    """

    flip: bool = False
    caption: float | None = None
    clip: ClipDraw | None = None
    place: Place = CENTER
    drop_caption: bool = False


class Fitted(NamedTuple):
    """An image or a clip at its bucket's size, and the upright size that it was decoded at."""

    pixels: Views | Array
    source_size: Size
    clip: Clip | None = None


class CaptionedDataset(PairedTransformMixin, SourceDataset):
    """Without `augment` it takes the likeliest caption, the middle crop and clip, and no flip."""

    def __init__(self, selection: Selection, options: SampleOptions, augment: bool) -> None:
        super().__init__(selection, options.sync_buckets)
        self.options, self.framing, self.flip = options, options.framing, options.flip
        self.augment = augment
        self.sample_groups = cast(CaptionGrouping, selection.grouping).sample_groups()
        has_choice = (
            len({group.aspect for group in self.sample_groups}) > 1 and self.framing.buckets
        )
        self._checks_buckets = has_choice and trusts_sizes(self.storage)
        if options.clip:
            self.notes["video backend"] = installed_backend(options.clip_reader.backend)

    @property
    def has_views(self) -> bool:
        """Whether the samples are images."""
        return super().has_views and not self.options.clip

    def describe(self, record: int, rng: np.random.Generator) -> Sample:
        """Draw, then read."""
        return self.describe_drawn(record, self.draw(rng))

    def draw(self, rng: np.random.Generator) -> CaptionDraws:
        """Draw all that is random about a sample."""
        clip = self.options.clip
        if not self.augment:
            return CaptionDraws(clip=clip.middle() if clip else None)
        flip, caption = self.draw_flip(rng), rng.random()
        return self._draw_further(
            CaptionDraws(flip, caption, clip.draw(rng) if clip else None), rng
        )

    def describe_drawn(self, record: int, draws: CaptionDraws) -> Sample:
        """Read and fit a row's image or clip, choose its caption, and mirror it if so drawn."""
        row, group = self.row(record), self.sample_groups[self.group_number(record)]
        blob, size = self.source.read(row), self.source.size(row)
        caption = self.source.caption(row, draws.caption)
        if draws.flip and not may_mirror(self.storage.rules, caption, *self._texts_of(row, group)):
            draws = replace(draws, flip=False)
        if draws.clip:
            draw = self._clip_of(row, group, draws.clip)
            fitted = self._fit_clip(blob, size, group.aspect, draws.place, draw.frame_numbers)
        else:
            fitted = self._fit_image(blob, size, group.aspect, draws.place)
        if self._checks_buckets:
            ratios = self.source.ratio(row), 1 / group.aspect.ratio
            stored = fitted.clip and fitted.clip.stored_size
            require_upright_bucket(blob, fitted.source_size, ratios, stored)
        sample: Sample = {"image": fitted.pixels}
        if fitted.clip:
            sample["fps"] = np.float32(draw.delivered_rate(fitted.clip.timeline))
            sample["frame_index"] = fitted.clip.numbers
            if self.options.clip and self.options.clip.draws_rate:
                sample["requested_fps"] = np.float32(draw.rate)
        sample["caption"] = "" if draws.drop_caption else caption
        sample["bucket"] = group.aspect.name
        if tokenizer := self.options.tokenizer:
            sample["tokens"], sample["token_mask"] = tokenizer(sample["caption"])
        sample |= self._further_fields(row, group, draws, fitted)
        return self.mirrored(sample, IMAGES) if draws.flip else sample

    @override
    def without_caption_dropout(self) -> Self:
        whole = copy.copy(self)
        whole.options = self.options._replace(caption_dropout=0.0)
        return whole

    @override
    def feature_identity(self, record: int) -> Sequence[Any]:
        identity = super().feature_identity(record)
        if not self.sample_groups[self.group_number(record)].frames:
            return identity
        return *identity, self._span_of(self.row(record))

    def _draw_further(self, draws: CaptionDraws, rng: np.random.Generator) -> CaptionDraws:
        """Make every draw, used or not, so that one option never changes another's outcome."""
        top, left, coin = rng.random(3).tolist()
        place = (top, left) if self.options.random_crop else CENTER
        return replace(draws, place=place, drop_caption=coin < self.options.caption_dropout)

    def _clip_of(self, row: Row, group: SampleGroup, draw: ClipDraw) -> ClipDraw:
        return replace(draw, length=group.frames, span=self._span_of(row)) if group.frames else draw

    def _span_of(self, row: Row) -> tuple[float, float]:
        packed = self.source.packed
        return float(packed["starts"][row.number]), float(packed["ends"][row.number])

    def _further_fields(
        self, row: Row, group: SampleGroup, draws: CaptionDraws, fitted: Fitted
    ) -> Sample:
        """Return what SDXL conditions on, what was drawn, and the kept columns."""
        height, width = decoded = fitted.source_size
        # The recorded size comes before the decoded one, which `reduced_jpeg` makes smaller.
        rows, columns = self.source.original_size(row) or self.source.size(row) or decoded
        is_sideways = (rows - columns) * (height - width) < 0
        offsets = self.framing.resized_offsets(decoded, group.aspect, draws.place, draws.flip)
        fields = {
            "original_size": np.array(
                (columns, rows) if is_sideways else (rows, columns), np.int64
            ),
            "crop_top_left": np.array(offsets, np.int64),
            "flipped": draws.flip,
            "caption_dropped": draws.drop_caption,
        }
        return fields | {"meta": meta} if (meta := self.source.meta(row)) else fields

    def _texts_of(self, row: Row, group: SampleGroup) -> list[str]:
        """Return the texts of a sample beside its caption."""
        return []

    def _fit_image(self, blob: Blob, size: Size | None, aspect: Aspect, place: Place) -> Fitted:
        image = lazy_image_for(self.storage, blob, self.framing.size(aspect), size)
        return Fitted(self.framing.fit(image, aspect, place).alone(), size_of(image))

    def _fit_clip(
        self,
        blob: Blob,
        size: Size | None,
        aspect: Aspect,
        place: Place,
        choose: Callable[[Timeline], Array],
    ) -> Fitted:
        def fit(frame: Array) -> Array:  # At once, as a clip's whole frames are too large to keep.
            return as_array(self.framing.fit(frame, aspect, place).alone())

        clip = self.options.clip_reader.read(blob, choose, fit)
        known = clip.source_size, clip.stored_size
        if size and size not in known and size[::-1] not in known:
            raise size_mismatch(blob.name, clip.source_size, size)
        return Fitted(clip.frames, clip.source_size, clip)
