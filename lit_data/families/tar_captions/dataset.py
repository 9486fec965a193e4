"""What STARFlow's rows add to a captioned sample: edits, camera rays and forces."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, cast

from typing_extensions import override

from lit_data.arrays import Array
from lit_data.captioned.buckets import AspectBucket
from lit_data.captioned.dataset import CaptionDraws, CaptionedDataset, SampleOptions
from lit_data.captioned.fields import MainFile
from lit_data.datasets.base import Fields, Sample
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
from lit_data.plans.seeding import weighted_choice
from lit_data.readers.tables import parse_number
from lit_data.readers.video.timeline import Clip
from lit_data.sources.derived import FOLDER, folder_of
from lit_data.sources.selection import Selection
from lit_data.sources.source import Row
from lit_data.storage.files import BlobOrError


class TarCaptionDataset(CaptionedDataset):
    """The dataset of `TarCaptionDataModule`."""

    source: StarflowSource
    _aligns_fields = False  # STARFlow crops an edit by itself, whatever its shape.
    _further_draws = 0  # One would change what a user's transform draws.

    def __init__(
        self, selection: Selection, options: SampleOptions, augment: bool, timeout: float
    ) -> None:
        super().__init__(selection, options, augment, timeout)
        self.index_skips = Counter()  # A TSV's broken rows are warned of, and are no bad samples.
        self._checks_buckets &= self.source.has_buckets

    @override
    def feature_identity(self, record: int, fields: Fields) -> Sequence[Any]:
        cells, identity = self.row(record).cells, super().feature_identity(record, fields)
        return *identity, [cells.get(name) or "" for name in STORED_COLUMNS]

    def _caption(self, row: Row, draw: float | None) -> str:
        """Return the cell that is drawn, even if it is empty."""
        texts, weights = self._captions(row)
        return texts[weighted_choice(weights, draw)]

    @override
    def _captions(self, row: Row) -> tuple[list[str], list[float]]:
        names, cells = row.rule.sources, row.cells
        texts = [folder_of(row.media_name) if n == FOLDER else str(cells[n]) for n in names]
        return texts, list(row.rule.weights)

    @override
    def _texts_of(self, row: Row, bucket: AspectBucket) -> list[str]:
        bucket = cast(StarflowBucket, bucket)
        has_force = bucket.condition in FORCE_COLUMNS
        names = ["edit_instruction"] * bucket.is_edit + ["force_caption"] * has_force
        return [row.cells[name] for name in names]

    @override
    def _further_fields(
        self,
        row: Row,
        bucket: AspectBucket,
        draws: CaptionDraws,
        main: MainFile,
        others: Mapping[str, BlobOrError],
    ) -> Sample:
        bucket, clip, fields = cast(StarflowBucket, bucket), main.clip, Sample()
        if bucket.is_edit:
            fields["edit_instruction"] = row.cells["edit_instruction"]
        if (kind := bucket.condition) and clip:
            if kind == "camera":
                condition = self._camera_rays(others["condition"], bucket, clip)
            else:
                condition = self._force_map(row, bucket, kind, len(clip.numbers))
                fields["force_caption"] = row.cells["force_caption"]
            fields["condition"] = mirror_condition(condition, kind) if draws.flip else condition
        return fields

    def _camera_rays(self, file: BlobOrError, bucket: AspectBucket, clip: Clip) -> Array:
        camera = CameraPath.decode(self.fields.stamped("condition", file), clip.numbers)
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
