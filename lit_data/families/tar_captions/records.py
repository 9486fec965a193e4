"""A manifest's rows as STARFlow reads them: sizes only as written, and buckets by name."""

from collections.abc import Collection
from dataclasses import asdict
from functools import partial

import numpy as np

from lit_data.arrays import Size, evenly_spaced
from lit_data.families.tar_captions.buckets import Aspect
from lit_data.families.tar_captions.grouping import StoredGrouping
from lit_data.families.tar_captions.indexing import RowOptions, index_tables
from lit_data.readers.media import extension_of
from lit_data.sources.base import Row
from lit_data.sources.captions import FOLDER, folder_of
from lit_data.sources.manifest import ManifestSource
from lit_data.sources.options import SourceOptions
from lit_data.sources.probing import probe_source, trusts_sizes
from lit_data.sources.row_filter import parse_side
from lit_data.storage.files import Storage
from lit_data.storage.index_dir import shared_index

_ROWS_TRIED = 64


class CaptionRecords(ManifestSource):
    """The usable rows of a manifest, in the order of its files.

    Attributes:
        grouping: The rows' buckets and kinds of fields.
        force_ranges: The least and the greatest strength of each kind of force.
    """

    names_repeat = False

    def __init__(
        self, storage: Storage, manifest: str, protocol: str | None, options: RowOptions
    ) -> None:
        super().__init__(storage, [manifest], SourceOptions(), protocol)
        self.media_kind = "videos" if options.clips else "images"
        self._index(manifest, options)
        if options.buckets and trusts_sizes(storage) and probe_source(self):
            self.measures_all = True
            self._index(manifest, options)

    def _index(self, manifest: str, options: RowOptions) -> None:
        build = partial(index_tables, self, manifest, options)
        settings = [asdict(options), self.settings(), self.measures_all]
        self.packed = shared_index(self.storage, "tar-captions-5", self.paths, build, settings)
        self.grouping = StoredGrouping(tuple(Aspect(*each) for each in self.packed.meta["aspects"]))
        self.force_ranges: dict[str, tuple[float, float]] = dict(self.packed.meta["force_ranges"])

    def ratio(self, row: Row) -> float:
        """Return the height / width of a row's own bucket, which it may name without a size."""
        return 1 / self.grouping.aspect_of(self.packed["groups"][row.number]).ratio

    def size(self, row: Row) -> Size | None:
        """Return the height and width, if the row gives both."""
        height, width = (parse_side(row.cells.get(side, "")) for side in ("height", "width"))
        return (height, width) if height and width else None

    def caption(self, row: Row, draw: float | None) -> str:
        """Return the cell that is drawn, even if it is empty."""
        source = row.rule.source(draw)
        return folder_of(row.file) if source == FOLDER else str(row.cells[source])

    def notes(self) -> dict[str, str]:
        """Report the tars, the ranges of the forces, and conditions that are not used."""
        notes = {"tars": str(self.shard_count)}
        for kind, (least, greatest) in self.force_ranges.items():
            notes[f"{kind} range"] = f"{least:g} to {greatest:g}"
        if self.packed.meta["unused_conditions"]:
            notes["conditions"] = "not used, as they need `clip`"
        return notes | self._note_on_sizes()

    def has_edits(self) -> bool:
        """Tell whether any row is an edit pair."""
        groups = self.grouping.sample_groups()
        return any(groups[number].is_edit for number in np.unique(self.packed["groups"]))

    def file_like(self, extensions: Collection[str]) -> str | None:
        """Return a member's name that has one of some extensions, from a few rows all over."""
        names = (self.row(number).file for number in evenly_spaced(len(self), _ROWS_TRIED))
        return next((name for name in names if extension_of(name) in extensions), None)
