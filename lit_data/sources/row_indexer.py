"""Turning a source's blocks of cells into rows: named, measured, filtered and captioned."""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import compress
from typing import Any

import numpy as np

from lit_data.arrays import Array, earlier_equals
from lit_data.credentials import any_has_secrets
from lit_data.errors import LitDataError
from lit_data.readers.rows import RowFile
from lit_data.readers.tables import Block, column_name
from lit_data.sources.base import FILE, ORIGINAL_SIZE, PUBLIC_NAME, Source
from lit_data.sources.captions import FOLDER, is_same_caption
from lit_data.sources.columns import ORIGINAL_SIDES, SIDES, Columns
from lit_data.sources.filters import Filter, extreme_values
from lit_data.sources.measuring import (
    Measured,
    Stamps,
    given_sizes,
    measure_rows,
    some_stamps,
)
from lit_data.sources.one_split import SPLIT, OneSplit, split_for_filters, value_of
from lit_data.sources.packing import RowWriter
from lit_data.sources.row_filter import RowFilter
from lit_data.sources.values import (
    ValueKind,
    captions_of,
    common_kind,
    kinds_of,
    number_of,
    weight_of,
)
from lit_data.storage.packed import PackedIndex, pack_strings

_CUT_SLACK, _ROUNDING = 1.0, 0.1  # In seconds.


class RowIndexer:
    """Adds the rows of a source's files to a writer, one file after another."""

    def __init__(self, source: Source, writer: RowWriter) -> None:
        self.source, self.options, self.writer = source, source.options, writer
        self.kinds: dict[str, set[ValueKind]] = {name: set() for name in self.options.keep}
        self.seen: defaultdict[Filter, list[Any]] = defaultdict(list)
        self.hashes: list[Array] = []
        self.kept: list[Array] = []
        self.stamps: dict[int, Stamps] = {}
        self.one_split, self.has_recorded_sizes = OneSplit(), False
        self.weight_column: str | None = None

    def add_file(self, file: int, revision: str, table: RowFile, columns: Columns | None) -> None:
        """Add an opened file's rows, and count those that are left out."""
        if columns:
            self.weight_column = columns.roles.get("weight", self.weight_column)
            measured = cache(partial(measure_rows, self.source, file, revision, table, columns))
            public = self.source.public_names(file, table, columns)
            for block in table.blocks(columns.all()):
                rows = RowFilter(table, block, self.writer.left_out, self.writer.faults)
                self._add_block(file, rows, columns, measured, public)
        self.writer.left_out.update(table.left_out)
        for fault in table.faults:
            self.writer.add_fault(fault)

    def finish(self, revisions: Sequence[str]) -> PackedIndex:
        """Return the index, or say why no row is left."""
        if not self.writer.count:
            raise self._nothing_left()
        arrays = pack_strings("revisions", revisions)
        if self.source.names_repeat:  # Counted among all rows, so that no filter changes an id.
            repeats = earlier_equals(np.concatenate(self.hashes))
            arrays["repeats"] = repeats[np.concatenate(self.kept)]
        stamps = some_stamps([each for own in self.stamps.values() for each in own])
        meta: dict[str, Any] = {
            "kinds": {name: common_kind(kinds) for name, kinds in self.kinds.items()},
            "weight_column": self.weight_column,
            "stamps": stamps,
            "has_recorded_sizes": self.has_recorded_sizes,
        }
        if any_has_secrets(name for _, name, _ in stamps):
            meta["private"] = True
        return self.writer.finish(arrays, meta)

    def _add_block(
        self,
        file: int,
        rows: RowFilter,
        columns: Columns,
        measured: Callable[[], Measured],
        public: Callable[[list[str]], list[str]],
    ) -> None:
        source = self.source
        paths = source.file_names(file, rows, columns)
        names = public(paths)
        arrays, lacking = given_sizes(source, rows, columns)
        self.has_recorded_sizes |= bool((rows.kept & ~lacking).any())
        errors = {}
        if lacking.any():
            errors = measured().fill_in(arrays, rows.block, lacking)
            self.stamps[file] = measured().stamps(file)
        rows.block = self._by_asked_names(file, rows.block, columns, names, arrays)
        arrays |= self._numbers(file, rows, columns, arrays)

        self._filter(rows)
        self._require_one_split(rows, columns, names)
        cells = {FILE: paths} | ({} if names == paths else {PUBLIC_NAME: names})
        cells |= {name: rows.block.columns[name] for name in source.stored if name in columns.read}
        cells |= self._original_sizes(rows, columns)
        cells |= self._captions(rows, columns)
        for row, error in errors.items():
            if rows.kept[row]:
                rows.kept[row] = False
                self.writer.add_fault(error)
        for name, kinds in self.kinds.items():
            cells[f"\0{name}"] = values = rows.block.columns[name]
            kept = (value for value, is_kept in zip(values, rows.kept, strict=True) if is_kept)
            kinds |= kinds_of(kept, rows.table.is_text and name in columns.named)

        hashes = _hashes_of(source.split_keys(file, rows.block, names))
        shards = source.shards_of(file, rows, columns)
        arrays["lines"] = np.asarray(rows.block.lines, np.uint32)
        self.writer.add(rows, cells, columns.rule, shards, hashes=hashes, **arrays)
        if source.names_repeat:
            self.hashes.append(hashes)
            self.kept.append(rows.kept)

    def _by_asked_names(
        self, file: int, block: Block, columns: Columns, names: list[str], sizes: dict[str, Array]
    ) -> Block:
        """Add the columns under the user's names for them, and those that are worked out."""
        asked = {*columns.rule.sources, *self.kinds}
        asked |= {each.column for each in self.options.filters.all()}
        added = {name: block.columns[own] for name, own in columns.named.items()}
        added |= {name: [None] * len(names) for name in columns.absent}
        for side in asked.intersection(SIDES):
            added[side] = [length or None for length in sizes[f"{side}s"].tolist()]
        if FOLDER in asked - added.keys():
            added[FOLDER] = self.source.folders_of(file, names)
        if SPLIT in asked - added.keys():
            cells = block.columns.get(columns.roles.get(SPLIT, ""), [None] * len(names))
            added[SPLIT] = list(
                map(cache(split_for_filters), map(value_of, cells), _folders_in(names))
            )
        return Block(block.lines, block.columns | added)

    def _numbers(
        self, file: int, rows: RowFilter, columns: Columns, measures: dict[str, Array]
    ) -> dict[str, Array]:
        """Read the weights, and where each video starts and ends."""

        def numbers(role: str, default: float, parse: Callable[[Any], Any] = number_of) -> Array:
            values = rows.parsed(columns.roles.get(role), parse)
            return np.where(np.isnan(values), default, values)

        weights = numbers("weight", 1, weight_of) * self.source.weight_of(file)
        rows.drop(weights == 0, "rows of weight 0")
        if self.options.kind == "images":
            return {"weights": weights}
        starts, ends = numbers("start", 0), numbers("end", math.inf)
        is_odd = (starts < 0) | (ends <= starts)
        rows.drop(is_odd, "rows with a bad start or end", "they are seconds, and end comes later")
        if self.source.storage.rules.knows_cut_clips:
            starts, ends = _times_in_file(rows, starts, ends, measures)
        return {"weights": weights, "starts": starts, "ends": ends}

    def _original_sizes(self, rows: RowFilter, columns: Columns) -> dict[str, list[Any]]:
        has_both = all(side in columns.roles for side in ORIGINAL_SIDES)
        if not (has_both and self.source.storage.rules.reads_original_sizes):
            return {}
        apart = RowFilter(rows.table, rows.block, Counter(), {})  # A bad cell costs no row.
        sides = (np.nan_to_num(apart.sides(columns.roles[side])) for side in ORIGINAL_SIDES)
        lengths = (each.clip(max=2**31).astype(int).tolist() for each in sides)
        return dict(zip(ORIGINAL_SIZE, lengths, strict=True))

    def _require_one_split(self, rows: RowFilter, columns: Columns, names: list[str]) -> None:
        column, kept = columns.roles.get(SPLIT), rows.kept.tolist()
        wanted = self.options.filters.wanted_in([SPLIT, column and column_name(column)])
        if self.options.allows_several_splits or wanted:  # The user has said which are meant.
            return
        values = map(value_of, rows.block.columns[column]) if column else [None] * len(names)
        self.one_split.add(
            rows.table.path, compress(zip(values, _folders_in(names), strict=True), kept)
        )

    def _filter(self, rows: RowFilter) -> None:
        self.options.filters.apply(rows)
        if not (self.writer.count or rows.kept.any()):  # For the message, if it stays that way.
            for each in self.options.filters.all():
                values = [*self.seen[each], *rows.block.columns[each.column]]
                self.seen[each] = extreme_values(values, each.read)

    def _captions(self, rows: RowFilter, columns: Columns) -> dict[str, list[Any]]:
        captions = {}
        for name in columns.rule.sources:
            cells = rows.block.columns[name]
            is_plain = set(map(type, cells)) == {str}
            captions[name] = (
                list(map(str.strip, cells)) if is_plain else rows.converted(name, captions_of)
            )
        for other, must_agree in columns.other_captions.items():
            (name,) = captions
            captions[name] = _completed(rows, captions[name], (name, other), must_agree)
        if captions and self.options.needs_captions:
            has_one = np.fromiter(map(any, zip(*captions.values(), strict=True)), bool)
            rows.drop(~has_one, "rows without a caption")
        return captions

    def _nothing_left(self) -> LitDataError:
        writer = self.writer
        if not writer.left_out:
            return LitDataError(f"{self.source} has no rows. Check the path.")
        facts = [f"Left out: {dict(writer.left_out)}."]
        facts += [f"The first fault is {case}." for case in list(writer.faults.values())[:1]]
        facts += [
            f"The least and greatest values of {each.column!r} are {values}."
            for each, values in self.seen.items()
        ]
        remedy = "Check `filters`." if self.seen else "Check the files, `root` and `frames`."
        return LitDataError(" ".join([f"No row of {self.source} is left.", *facts, remedy]))


def _folders_in(names: list[str]) -> list[str]:
    return [name.rpartition("/")[0] for name in names]


def _completed(
    rows: RowFilter, captions: list[Any], columns: tuple[str, str], must_agree: bool
) -> list[Any]:
    """Fill the gaps among the captions of one column from another."""
    if all(captions) and not must_agree:
        return captions
    apart = RowFilter(rows.table, rows.block, Counter(), {})  # A bad cell is only no caption.
    pairs = list(zip(captions, apart.converted(columns[1], captions_of), strict=True))
    for row, (own, other) in enumerate(pairs if must_agree else ()):
        if own and other and not is_same_caption(own, [other]):
            raise LitDataError(
                f"{rows.table.where(rows.block, row)} has two captions: {own[:60]!r} and "
                f'{other[:60]!r}. Choose with `columns={{"caption": "{columns[0]}"}}` or '
                f'`columns={{"caption": "{columns[1]}"}}`, or list both to sample from them.'
            )
    return [own or other for own, other in pairs]


def _times_in_file(
    rows: RowFilter, starts: Array, ends: Array, measures: dict[str, Array]
) -> tuple[Array, Array]:
    """Set aside the times that tell where a clip was cut from, and not where to cut it.

    They end after the file does, which is about as long as they span. A cut at key frames may have
    made it longer still, which shows if they also start after it.
    """
    is_measured = measures["rates"] > 0
    seconds = measures["frame_counts"] / np.where(is_measured, measures["rates"], 1)
    spans, starts_after = ends - starts, is_measured & (starts >= seconds)
    is_as_long = abs(seconds - spans) <= np.maximum(_CUT_SLACK, seconds / 10)
    is_cut = np.isfinite(ends) & (
        (is_measured & (ends > seconds + _ROUNDING) & is_as_long)
        | (starts_after & (seconds <= 2 * spans))
    )
    remedy = 'if the clips are cut already, set `columns={"start": None, "end": None}`'
    rows.drop(starts_after & ~is_cut, "rows that start after their video's end", remedy)
    return np.where(is_cut, 0.0, starts), np.where(is_cut, math.inf, ends)


def _hashes_of(keys: Sequence[str]) -> Array:
    """Hash each key. Checkpoints rest on the values, as they decide which rows are trained on."""
    encoded = (key.encode(errors="surrogatepass") for key in keys)
    digests = [hashlib.blake2b(key, digest_size=8).digest() for key in encoded]
    return np.frombuffer(b"".join(digests), "<u8")
