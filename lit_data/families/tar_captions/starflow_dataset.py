"""What STARFlow's rows add to a captioned sample: edits, camera rays and forces."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from typing_extensions import override

from lit_data.arrays import Array
from lit_data.datasets.base import Sample
from lit_data.families.tar_captions.conditions import (
    CameraPath,
    mirror_condition,
    point_map,
    share_of_range,
    wind_map,
)
from lit_data.families.tar_captions.dataset import CaptionDraws, CaptionedDataset, Fitted
from lit_data.families.tar_captions.grouping import SampleGroup
from lit_data.families.tar_captions.indexing import FORCE_COLUMNS
from lit_data.families.tar_captions.records import CaptionRecords
from lit_data.readers.tables import parse_number
from lit_data.readers.video.clips import Clip
from lit_data.sources.base import Row
from lit_data.views.description import Views

_SHOWN_COLUMNS = (
    *("edited_file", "edit_instruction", "camera_file", "force_caption"),
    *(*FORCE_COLUMNS["wind"], *FORCE_COLUMNS["point"]),
)


class TarCaptionDataset(CaptionedDataset):
    """The dataset of `TarCaptionDataModule`."""

    source: CaptionRecords

    @override
    def feature_identity(self, record: int) -> Sequence[Any]:
        cells = self.row(record).cells
        return *super().feature_identity(record), [cells.get(name) or "" for name in _SHOWN_COLUMNS]

    def _draw_further(self, draws: CaptionDraws, rng: np.random.Generator) -> CaptionDraws:
        return draws  # A further draw would change what a user's transform draws.

    def _texts_of(self, row: Row, group: SampleGroup) -> list[str]:
        has_force = group.condition in FORCE_COLUMNS
        names = ["edit_instruction"] * group.is_edit + ["force_caption"] * has_force
        return [row.cells[name] for name in names]

    def _further_fields(
        self, row: Row, group: SampleGroup, draws: CaptionDraws, fitted: Fitted
    ) -> Sample:
        fields: Sample = {}
        if group.is_edit:
            fields["edited_image"] = self._edited(row, group, draws, fitted.clip)
            fields["edit_instruction"] = row.cells["edit_instruction"]
        if group.condition and fitted.clip:
            if group.condition == "camera":
                condition = self._camera_rays(row, group, fitted.clip)
            else:
                condition = self._force_map(row, group, group.condition, len(fitted.clip.numbers))
                fields["force_caption"] = row.cells["force_caption"]
            fields["condition"] = (
                mirror_condition(condition, group.condition) if draws.flip else condition
            )
        return fields

    def _edited(
        self, row: Row, group: SampleGroup, draws: CaptionDraws, clip: Clip | None
    ) -> Views | Array:
        blob = self.source.read(row, "edited_file")
        if clip is None:
            return self._fit_image(blob, None, group.aspect, draws.place).pixels
        return self._fit_clip(blob, None, group.aspect, draws.place, lambda _: clip.numbers).pixels

    def _camera_rays(self, row: Row, group: SampleGroup, clip: Clip) -> Array:
        camera = CameraPath.decode(self.source.read(row, "camera_file"), clip.numbers)
        (height, width), cell = self.framing.size(group.aspect), self.framing.multiple
        rows, columns = group.aspect.crop_size(clip.source_size)
        shown = rows / clip.source_size[0], columns / clip.source_size[1]
        return camera.rays((height // cell, width // cell), shown)

    def _force_map(self, row: Row, group: SampleGroup, kind: str, length: int) -> Array:
        force, degrees, *start = (parse_number(row.cells[c]) or 0.0 for c in FORCE_COLUMNS[kind])
        strength = share_of_range(force, *self.source.force_ranges[kind])
        size = self.framing.size(group.aspect)
        if kind == "wind":
            return wind_map(length, size, strength, degrees)
        return point_map(length, size, strength, degrees, (start[0], start[1]))
