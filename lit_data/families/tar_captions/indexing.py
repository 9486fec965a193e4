"""Turning shard TSVs into one packed index. Tars are opened only if all files are measured."""

from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cache

import numpy as np

from lit_data.arrays import Array
from lit_data.credentials import without_secrets
from lit_data.errors import BadSampleError, LitDataError
from lit_data.families.tar_captions.buckets import STANDARD_ASPECTS, Aspect, nearest_aspects
from lit_data.families.tar_captions.grouping import CONDITIONS, group_numbers
from lit_data.readers.images.orientation import was_misrecorded
from lit_data.readers.media import stored_and_shown_size
from lit_data.readers.rows import CsvRows
from lit_data.readers.tables import (
    Block,
    Table,
    downloaded_ahead,
    has_value,
    open_table,
    parse_number,
)
from lit_data.sources.manifest import ManifestSource
from lit_data.sources.manifest_file import KEY_COLUMNS
from lit_data.sources.packing import Numbering, RowWriter
from lit_data.sources.row_filter import RowFilter
from lit_data.storage.index_cache import with_progress
from lit_data.storage.packed import PackedIndex

FORCE_COLUMNS = {  # The strength comes first.
    "wind": ("wind_speed", "wind_angle"),
    "point": ("force", "angle", "coordx", "coordy"),
}


@dataclass(frozen=True)
class RowOptions:
    """The DataModule's options that decide which rows and columns are used."""

    image_size: int
    buckets: bool
    edit: bool
    clips: bool


def index_tables(source: ManifestSource, manifest: str, options: RowOptions) -> PackedIndex:
    """Index the rows of a manifest's TSVs, with each one's place in `StoredGrouping`."""
    with closing(RowWriter(source.storage, ["groups", "ratios"])) as writer:
        indexer = _Indexer(source, options, writer)
        files = downloaded_ahead(source.storage, source.paths)
        blocks = ((file, block) for file in files for block in indexer.read(file))
        for file, block in with_progress(blocks, manifest, "blocks"):
            indexer.add(file, block)
        return indexer.finish()


class _Indexer:
    def __init__(self, source: ManifestSource, options: RowOptions, writer: RowWriter) -> None:
        self.source, self.options, self.writer = source, options, writer
        self.aspects = Numbering({aspect: n for n, aspect in enumerate(STANDARD_ASPECTS)})
        self.force_ranges: dict[str, tuple[float, float]] = {}
        self.unused_conditions = False

    def read(self, file: int) -> Iterator[Block]:
        entry = self.source.entries[file]
        with open_table(self.source.storage, entry.table, KEY_COLUMNS) as table:
            if not table.names:
                first = next(table.rows(), (0, []))[1]
                raise LitDataError(
                    f"{entry.table} has no header with the columns {KEY_COLUMNS}. "
                    f"Its first row is {first}. Correct the header."
                )
            yield from table.blocks((*KEY_COLUMNS, *entry.rule.columns), self._columns_of(table))
        if table.misfits:
            reason, detail = "rows with too many or too few cells", "it does not fit the header"
            self.writer.left_out[reason] += len(table.misfits)
            case = f"{entry.table}, line {table.misfits[0]}: {detail}"
            self.writer.faults.setdefault(reason, without_secrets(case))

    def add(self, file: int, block: Block) -> None:
        source, writer, entry = self.source, self.writer, self.source.entries[file]
        table = CsvRows(source.storage, entry.table, KEY_COLUMNS)
        rows = RowFilter(table, block, writer.left_out, writer.faults)
        block.columns["file"] = source.members(file, rows, "file")
        rows.drop(np.asarray(entry.weight == 0), "rows of weight 0")
        rows.drop(rows.filled("visual_file"), "rows with a visual_file")
        conditions = self._conditions(rows)  # First, so that `image_size` moves no force range.
        aspects, ratios = self._aspects(file, rows)
        groups = group_numbers(aspects, conditions, rows.filled("edited_file"))

        unneeded = {"tar", "image_bucket"} - set(entry.rule.columns)
        cells = {
            name: block.columns[name] for name in ("file", *block.columns) if name not in unneeded
        }
        shards, weights = source.shards_of(file, rows), np.array(entry.weight, np.float64)
        writer.add(rows, cells, entry.rule, shards, groups=groups, ratios=ratios, weights=weights)

    def finish(self) -> PackedIndex:
        meta = {
            "aspects": list(self.aspects),
            "force_ranges": self.force_ranges,
            "unused_conditions": self.unused_conditions,
        }
        return self.writer.finish({}, meta)

    def _columns_of(self, table: Table) -> list[str]:
        """Choose the optional columns to read, and check that those that go together do."""
        columns = ["width", "height", *(["image_bucket"] if self.options.buckets else [])]
        if self.options.edit:
            columns += ["edited_file", "edit_instruction", "visual_file"]
            if {"edited_file", "edit_instruction"} & set(table.names):
                table.require(["edited_file", "edit_instruction"])
        if not self.options.clips:
            self.unused_conditions |= bool({"camera_file", "force_caption"} & set(table.names))
            return columns
        if "force_caption" in table.names:
            groups = [names for names in FORCE_COLUMNS.values() if set(names) & set(table.names)]
            whole = [names for names in groups if set(names) <= set(table.names)]
            table.require((whole or groups or [FORCE_COLUMNS["wind"]])[0])
            columns += ["force_caption", *(name for names in whole for name in names)]
        return [*columns, "camera_file"]

    def _conditions(self, rows: RowFilter) -> Array:
        """Return each row's place in `CONDITIONS`, and widen the ranges of the forces."""
        if rows.block.columns.keys().isdisjoint(("camera_file", "force_caption")):
            return np.zeros(len(rows.kept), int)
        present, strengths = {"camera": rows.filled("camera_file")}, {}
        for kind, columns in FORCE_COLUMNS.items():
            numbers = np.stack([rows.parsed(column, parse_number) for column in columns])
            known = ~np.isnan(numbers)
            present[kind], strengths[kind] = known.all(axis=0), numbers[0]
            partial = known.any(axis=0) & ~present[kind]
            rows.drop(partial, "rows with part of a force", f"each of {columns} needs a value")
        several = np.sum(list(present.values()), axis=0) > 1
        rows.drop(several, "rows with several conditions", "give a camera, a wind or a point")
        for kind, values in strengths.items():
            if used := values[present[kind] & rows.kept].tolist():
                used += self.force_ranges.get(kind, ())
                self.force_ranges[kind] = min(used), max(used)
        return np.select([present[kind] for kind in CONDITIONS if kind], range(1, len(CONDITIONS)))

    def _aspects(self, file: int, rows: RowFilter) -> tuple[Array, Array]:
        """Return each row's number in `self.aspects` and its height / width. Drop small rows."""
        widths, heights = rows.sides("width"), rows.sides("height")
        named = rows.parsed("image_bucket", cache(self._aspect_number))
        small = widths * heights < self.options.image_size**2 / 2
        rows.drop(small, "rows under half of image_size squared")
        if not self.options.buckets:
            return np.zeros(len(named), int), heights / widths
        numbers = np.where(np.isnan(named), nearest_aspects(widths, heights), named).astype(int)
        of_buckets = np.array([1 / aspect.ratio for aspect in self.aspects])[numbers]
        ratios = np.where(np.isnan(heights / widths), of_buckets, heights / widths)
        if self.source.measures_all:
            self._follow_shown_shapes(file, rows, numbers, ratios)
        return numbers, ratios

    def _follow_shown_shapes(
        self, file: int, rows: RowFilter, numbers: Array, ratios: Array
    ) -> None:
        """Move the rows whose bucket fits their file only before it is turned or stretched."""
        read, aspects = self.source.member_reader(file), list(self.aspects)
        for row in np.flatnonzero(rows.kept).tolist():
            with suppress(BadSampleError):  # Loading meets it again, and names and counts it.
                blob = read(*(rows.block.columns[name][row] for name in KEY_COLUMNS))
                stored, shown = stored_and_shown_size(blob, self.source.media_kind)
                if was_misrecorded(1 / aspects[int(numbers[row])].ratio, stored, shown):
                    (numbers[row],) = nearest_aspects(*np.array([shown[::-1]]).T)
                    ratios[row] = shown[0] / shown[1]

    def _aspect_number(self, cell: str) -> int | None:
        return self.aspects[Aspect.parse(cell)] if has_value(cell) else None
