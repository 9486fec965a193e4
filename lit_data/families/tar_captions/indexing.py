"""Turning shard TSVs into one packed index. No tar is opened for it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from itertools import compress
from typing import Any

import msgspec
import numpy as np

from lit_data.arrays import Array
from lit_data.errors import LitDataError
from lit_data.families.tar_captions.buckets import (
    CONDITIONS,
    STANDARD_ASPECTS,
    Aspect,
    group_numbers,
    nearest_aspects,
)
from lit_data.families.tar_captions.manifest import KEY_COLUMNS, ManifestEntry
from lit_data.families.tar_captions.row_filter import RowFilter
from lit_data.plans.shard_groups import pack_shard_groups
from lit_data.readers.tables import Block, Table, has_value, open_table, parse_number
from lit_data.storage.files import Storage
from lit_data.storage.index_cache import with_progress
from lit_data.storage.packed import BytesColumnWriter, PackedIndex, pack_strings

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


def index_tables(
    storage: Storage, manifest: str, entries: Sequence[ManifestEntry], options: RowOptions
) -> PackedIndex:
    """Index the rows of a manifest's TSVs. `CaptionRecords` knows the result's layout."""
    with closing(BytesColumnWriter(storage.cache_dir)) as cell_writer:
        indexer = _Indexer(options, cell_writer)
        blocks = ((entry, block) for entry in entries for block in indexer.read(storage, entry))
        for entry, block in with_progress(blocks, manifest, "blocks"):
            indexer.add(entry, block)
        return indexer.finish()


class _Numbering(dict[Any, int]):
    """Numbers its keys in the order in which they are first looked up."""

    def __missing__(self, key: Any) -> int:
        return self.setdefault(key, len(self))


class _Indexer:
    def __init__(self, options: RowOptions, cell_writer: BytesColumnWriter) -> None:
        self.options = options
        self.cell_writer = cell_writer
        self.left_out, self.faults = Counter[str](), dict[str, str]()
        self.aspects = _Numbering({aspect: n for n, aspect in enumerate(STANDARD_ASPECTS)})
        self.tars, self.homes, self.forms = _Numbering(), _Numbering(), _Numbering()
        self.force_ranges: dict[str, tuple[float, float]] = {}
        self.unused_conditions = False
        self.parts: dict[str, list[Array]] = {
            name: [np.empty(0, np.int32)] for name in ("groups", "shards", "forms", "weights")
        }

    def read(self, storage: Storage, entry: ManifestEntry) -> Iterator[Block]:
        with open_table(storage, entry.table, KEY_COLUMNS) as table:
            if not table.names:
                first = next(table.rows(), (0, []))[1]
                raise LitDataError(
                    f"{entry.table} has no header with the columns {KEY_COLUMNS}. "
                    f"Its first row is {first}. Correct the header."
                )
            yield from table.blocks((*KEY_COLUMNS, *entry.rule.columns), self._columns_of(table))
        if table.misfits:
            reason, detail = "rows with too many or too few cells", "it does not fit the header"
            self.left_out[reason] += len(table.misfits)
            self.faults.setdefault(reason, f"{entry.table}, line {table.misfits[0]}: {detail}")

    def add(self, entry: ManifestEntry, block: Block) -> None:
        rows = RowFilter(entry.table, block, self.left_out, self.faults)
        for column in KEY_COLUMNS:
            if not all(cells := block.columns[column]):
                empty = np.array([not cell for cell in cells])
                rows.drop(empty, f"rows without a {column}", f"{column} is empty")
        rows.drop(np.asarray(entry.weight == 0), "rows of weight 0")
        rows.drop(rows.filled("visual_file"), "rows with a visual_file")
        conditions = self._conditions(rows)  # First, so that `image_size` moves no force range.
        groups = group_numbers(self._aspects(rows), conditions, rows.filled("edited_file"))
        self._store(entry, block, rows.kept, groups)

    def finish(self) -> PackedIndex:
        arrays = {name: np.concatenate(self.parts.pop(name)) for name in list(self.parts)}
        arrays |= pack_shard_groups(arrays["groups"], arrays["shards"], arrays.pop("weights"))
        arrays |= self.cell_writer.arrays("cells")
        arrays |= pack_strings("tars", (name for _, name in self.tars))
        arrays["tar_homes"] = np.array([homes for homes, _ in self.tars], np.int32)
        meta = {
            "aspects": list(self.aspects),
            "homes": list(self.homes),
            "forms": list(self.forms),
            "force_ranges": self.force_ranges,
            "unused_conditions": self.unused_conditions,
            "left_out": self.left_out,
            "faults": self.faults,
        }
        return PackedIndex(arrays, meta)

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

    def _aspects(self, rows: RowFilter) -> Array:
        """Return each row's number in `self.aspects`, and drop the small ones."""
        widths, heights = rows.sides("width"), rows.sides("height")
        named = rows.parsed("image_bucket", cache(self._aspect_number))
        small = widths * heights < self.options.image_size**2 / 2
        rows.drop(small, "rows under half of image_size squared")
        if not self.options.buckets:
            return np.zeros(len(named), int)
        return np.where(np.isnan(named), nearest_aspects(widths, heights), named)

    def _aspect_number(self, cell: str) -> int | None:
        return self.aspects[Aspect.parse(cell)] if has_value(cell) else None

    def _store(self, entry: ManifestEntry, block: Block, kept: Array, groups: Array) -> None:
        is_kept, count = kept.tolist(), int(kept.sum())
        needed = {*entry.rule.columns, *block.columns.keys() - {"tar", "image_bucket"}}
        stored = tuple(name for name in block.columns if name in needed)
        rows = compress(zip(*(block.columns[name] for name in stored), strict=True), is_kept)
        self.cell_writer.extend(list(map(msgspec.msgpack.Encoder().encode, rows)))

        names, homes = list(compress(block.columns["tar"], is_kept)), self.homes[entry.homes]
        shard_of = {name: self.tars[homes, name] for name in dict.fromkeys(names)}
        form = self.forms[stored, tuple(entry.rule.sources), tuple(entry.rule.weights)]
        self.parts["shards"].append(np.fromiter(map(shard_of.__getitem__, names), np.int32, count))
        self.parts["groups"].append(groups[kept])
        self.parts["forms"].append(np.full(count, form, np.int32))
        self.parts["weights"].append(np.broadcast_to(entry.weight, count))
