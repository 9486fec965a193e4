"""What STARFlow's rows add to a captioned sample: edits, camera rays and forces."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from typing_extensions import override

from lit_data.arrays import Array
from lit_data.captioned.buckets import AspectBucket
from lit_data.captioned.dataset import CaptionDraws, CaptionedDataset, Fitted, SampleOptions
from lit_data.datasets.base import Sample
from lit_data.families.tar_captions.conditions import (
    CameraPath,
    mirror_condition,
    point_map,
    share_of_range,
    wind_map,
)
from lit_data.families.tar_captions.records import (
    FORCE_COLUMNS,
    STORED_COLUMNS,
    StarflowBucket,
    StarflowSource,
)
from lit_data.readers.tables import parse_number
from lit_data.readers.video.timeline import Clip
from lit_data.sources.columns import FOLDER
from lit_data.sources.selection import Selection
from lit_data.sources.source import Row, folder_of, weighted_choice


class TarCaptionDataset(CaptionedDataset):
    """The dataset of `TarCaptionDataModule`."""

    source: StarflowSource

    def __init__(
        self, selection: Selection, options: SampleOptions, augment: bool, timeout: float
    ) -> None:
        super().__init__(selection, options, augment, timeout)
        self.index_skips = Counter()  # A TSV's broken rows are warned of, and are no bad samples.
        self._checks_buckets &= self.source.has_buckets

    @override
    def feature_identity(self, record: int) -> Sequence[Any]:
        cells = self.row(record).cells
        return *super().feature_identity(record), [cells.get(n) or "" for n in STORED_COLUMNS]

    @override
    def _draw_further(self, draws: CaptionDraws, rng: np.random.Generator) -> CaptionDraws:
        return draws  # A further draw would change what a user's transform draws.

    def _caption(self, row: Row, draw: float | None) -> str:
        """Return the cell that is drawn, even if it is empty."""
        column = row.rule.sources[weighted_choice(row.rule.weights, draw)]
        return folder_of(row.media_name) if column == FOLDER else str(row.cells[column])

    @override
    def _texts_of(self, row: Row, bucket: AspectBucket) -> list[str]:
        bucket = cast(StarflowBucket, bucket)
        has_force = bucket.condition in FORCE_COLUMNS
        names = ["edit_instruction"] * bucket.is_edit + ["force_caption"] * has_force
        return [row.cells[name] for name in names]

    @override
    def _further_fields(
        self, row: Row, bucket: AspectBucket, draws: CaptionDraws, fitted: Fitted
    ) -> Sample:
        bucket, clip, fields = cast(StarflowBucket, bucket), fitted.clip, Sample()
        if bucket.is_edit:
            edited = self.source.read(row, "edited_file")
            same_frames = (lambda _: clip.numbers) if clip else None
            fields["edited_image"] = self.fit(edited, bucket, draws.place, same_frames).pixels
            fields["edit_instruction"] = row.cells["edit_instruction"]
        if (kind := bucket.condition) and clip:
            if kind == "camera":
                condition = self._camera_rays(row, bucket, clip)
            else:
                condition = self._force_map(row, bucket, kind, len(clip.numbers))
                fields["force_caption"] = row.cells["force_caption"]
            fields["condition"] = mirror_condition(condition, kind) if draws.flip else condition
        return fields

    def _camera_rays(self, row: Row, bucket: AspectBucket, clip: Clip) -> Array:
        camera = CameraPath.decode(self.source.read(row, "camera_file"), clip.numbers)
        (height, width), cell = bucket.size, self.options.multiple
        rows, columns = bucket.crop.crop_size(clip.source_size)
        shown = rows / clip.source_size[0], columns / clip.source_size[1]
        return camera.rays((height // cell, width // cell), shown)

    def _force_map(self, row: Row, bucket: AspectBucket, kind: str, length: int) -> Array:
        force, degrees, *start = (parse_number(row.cells[c]) or 0.0 for c in FORCE_COLUMNS[kind])
        strength = share_of_range(force, *self.source.force_ranges[kind])
        if kind == "wind":
            return wind_map(length, bucket.size, strength, degrees)
        return point_map(length, bucket.size, strength, degrees, (start[0], start[1]))
