"""The dataset: a row of a shard TSV becomes an image or a clip, with what goes with it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from lit_data.arrays import Array, Size
from lit_data.checks import require_integer
from lit_data.datasets.base import RecordDataset, Sample
from lit_data.datasets.mixins import (
    ImageReaderMixin,
    PairedTransformMixin,
    TarReaderMixin,
    VideoReaderMixin,
)
from lit_data.families.tar_captions.buckets import BucketFraming
from lit_data.families.tar_captions.clips import ClipDraw, ClipOptions
from lit_data.families.tar_captions.conditions import (
    CameraPath,
    mirror_condition,
    point_map,
    share_of_range,
    wind_map,
)
from lit_data.families.tar_captions.indexing import FORCE_COLUMNS
from lit_data.families.tar_captions.records import CaptionRecords, Row
from lit_data.plans.base import Plan
from lit_data.plans.buckets import Groups
from lit_data.plans.windows import WindowPlan
from lit_data.readers.images.decode import size_mismatch
from lit_data.readers.tables import parse_number
from lit_data.readers.video.clips import Clip, Timeline
from lit_data.storage.files import Blob

IMAGES = ("image", "edited_image")


class SampleOptions(NamedTuple):
    """The arguments that read and synthetic samples share. Without a `clip` they are images."""

    framing: BucketFraming
    clip: ClipOptions | None
    flip: bool
    sync_buckets: bool

    @classmethod
    def of(
        cls, image_size: int, multiple: int, buckets: bool, clip: str | None, flip: bool, sync: bool
    ) -> "SampleOptions":
        """Check a DataModule's arguments."""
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
    """

    flip: bool = False
    caption: float | None = None
    clip: ClipDraw | None = None


class TarCaptionDataset(
    TarReaderMixin, ImageReaderMixin, VideoReaderMixin, PairedTransformMixin, RecordDataset
):
    """Reads each row's members from its tar.

    Without `augment` it takes the likeliest caption and the middle clip, and never flips.
    """

    def __init__(
        self,
        records: CaptionRecords,
        options: SampleOptions,
        augment: bool,
        shard_window: int | None,
    ) -> None:
        super().__init__(records.storage)
        self.records = records
        self.framing, self.clip, self.flip, self.sync_buckets = options
        self.augment = augment
        self.shard_window = shard_window
        self.left_out = records.left_out

    def __len__(self) -> int:
        return len(self.records)

    def sample_id(self, record: int) -> str:
        """Return `<tar as written>:<member>`."""
        row = self.records.row(record)
        return f"{self.records.tar_name(row.shard)}:{row.cells['file']}"

    def shard_path(self, shard: int) -> str:
        """Return a tar's path or URL."""
        return self.records.tar_path(shard)

    def groups(self) -> Groups:
        """Return the records by bucket and kind of fields."""
        return self.records.shard_groups.groups()

    def plan(self, batch_size: int, seed: int) -> Plan:
        """Return a plan that follows the weights and moves through a window of tars."""
        groups, synced = self.records.shard_groups, self.sync_buckets
        return WindowPlan(groups, batch_size, seed, synced=synced, window=self.shard_window)

    def faults(self) -> Iterable[tuple[str, str]]:
        """Name the first row of each kind that is at fault."""
        return self.records.faults.items()

    def indexing_jobs(self) -> Sequence[Callable[[], object]]:
        """Return a call for each tar, which lists its members."""
        return [partial(self._index_tar, shard) for shard in range(self.records.tar_count)]

    def load(self, record: int, rng: np.random.Generator) -> Sample:
        """Draw, then read."""
        return self.load_drawn(record, self.draw(rng))

    def draw(self, rng: np.random.Generator) -> CaptionDraws:
        """Draw all that is random about a sample."""
        if not self.augment:
            return CaptionDraws(clip=self.clip.middle() if self.clip else None)
        flip, caption = self.draw_flip(rng), rng.random()
        return CaptionDraws(flip, caption, self.clip.draw(rng) if self.clip else None)

    def load_drawn(self, record: int, draws: CaptionDraws) -> Sample:
        """Read a row's images and condition, choose its caption, and mirror it if so drawn."""
        row = self.records.row(record)
        sample = self._clip_fields(row, draws.clip) if draws.clip else self._image_fields(row)
        sample["caption"] = row.rule.caption(row.cells, draws.caption)
        sample["bucket"] = row.group.aspect.name
        if row.group.is_edit:
            sample["edit_instruction"] = row.cells["edit_instruction"]
        if row.group.condition in FORCE_COLUMNS:
            sample["force_caption"] = row.cells["force_caption"]
        if draws.flip:
            sample = self.mirrored(sample, IMAGES)
            if row.group.condition:
                sample["condition"] = mirror_condition(sample["condition"], row.group.condition)
        return sample

    def _index_tar(self, shard: int) -> None:
        self.tars.index(self.shard_path(shard))

    def _image_fields(self, row: Row) -> Sample:
        sample = {"image": self._image(row, "file", row.size)}
        if row.group.is_edit:
            sample["edited_image"] = self._image(row, "edited_file", None)
        return sample

    def _clip_fields(self, row: Row, draw: ClipDraw) -> Sample:
        video = self._member(row, "file")
        clip = self._clip(row, video, draw.frame_numbers)
        if (size := row.size) and size not in (clip.source_size, clip.source_size[::-1]):
            raise size_mismatch(video.name, clip.source_size, size)
        sample = {
            "image": clip.frames,
            "fps": np.float32(draw.delivered_rate(clip.timeline)),
            "frame_index": clip.numbers,
        }
        if row.group.is_edit:
            edited = self._member(row, "edited_file")
            sample["edited_image"] = self._clip(row, edited, lambda _: clip.numbers).frames
        if row.group.condition == "camera":
            sample["condition"] = self._camera_rays(row, clip)
        elif row.group.condition:
            sample["condition"] = self._force_map(row, row.group.condition, draw.length)
        return sample

    def _image(self, row: Row, column: str, size: Size | None) -> Array:
        target = self.framing.size(row.group.aspect)
        image = self._decode_image_for(self._member(row, column), target, size)
        return self.framing.fit(image, row.group.aspect)

    def _clip(self, row: Row, video: Blob, choose: Callable[[Timeline], Array]) -> Clip:
        return self.decode_clip(video, choose, partial(self.framing.fit, aspect=row.group.aspect))

    def _camera_rays(self, row: Row, clip: Clip) -> Array:
        camera = CameraPath.decode(self._member(row, "camera_file"), clip.numbers)
        (height, width), cell = self.framing.size(row.group.aspect), self.framing.multiple
        rows, columns = row.group.aspect.crop_size(clip.source_size)
        shown = rows / clip.source_size[0], columns / clip.source_size[1]
        return camera.rays((height // cell, width // cell), shown)

    def _force_map(self, row: Row, kind: str, length: int) -> Array:
        force, degrees, *start = (parse_number(row.cells[c]) or 0.0 for c in FORCE_COLUMNS[kind])
        strength = share_of_range(force, *self.records.force_ranges[kind])
        size = self.framing.size(row.group.aspect)
        if kind == "wind":
            return wind_map(length, size, strength, degrees)
        return point_map(length, size, strength, degrees, (start[0], start[1]))

    def _member(self, row: Row, column: str) -> Blob:
        return self.read_member(row.shard, row.cells[column])
