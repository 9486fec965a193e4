"""Taking the sizes that a file's rows lack from headers, once, whatever the filters."""

import copy
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

import numpy as np

from lit_data.arrays import Array, evenly_spaced
from lit_data.credentials import any_has_secrets
from lit_data.errors import BadSampleError, LitDataError, or_error
from lit_data.progress import progress_bar
from lit_data.readers.images.pillow import pillow_settings
from lit_data.readers.media import Measures
from lit_data.readers.rows import RowFile
from lit_data.readers.tables import Block
from lit_data.sources.base import Source
from lit_data.sources.columns import SIDES, Columns
from lit_data.sources.loose import LooseSource
from lit_data.sources.row_filter import RowFilter
from lit_data.sources.values import number_of
from lit_data.storage.files import Storage
from lit_data.storage.index_cache import current_revision, look_up_all
from lit_data.storage.index_dir import shared_index
from lit_data.storage.packed import PackedIndex, pack_strings

_THREADS = 16  # On a network the wait dominates.
_WATCHED_FILES, _WATCHED_BAD_FILES = 16, 256
_MISSING_BEFORE_GIVING_UP = 1000
_LONGEST_SIDE = 2**31 - 1
_MEASURES = ("heights", "widths", "frame_counts", "rates")
_ERROR_PARTS = ("source", "reason", "detail")

T = TypeVar("T")
Stamps = Sequence[tuple[int, str, str]]
"""Loose files, each as its table's place in `paths`, its name there and its revision.

A whole path would put the secrets of the user's URLs into the index.
"""


def given_sizes(
    source: Source, rows: RowFilter, columns: Columns
) -> tuple[dict[str, Array], Array]:
    """Return the arrays of sizes as far as the table gives them, and which rows to measure."""
    count = len(rows.kept)
    is_video = source.options.kind == "videos"  # No table says how many frames a decoder will find.
    if is_video or source.measures_all:
        sizes: dict[str, Array] = {f"{side}s": np.zeros(count, np.int32) for side in SIDES}
        if is_video:
            sizes |= {"frame_counts": np.zeros(count, np.int32), "rates": np.zeros(count)}
        return sizes | {"ratios": np.zeros(count)}, rows.kept.copy()
    heights, widths = (rows.sides(columns.roles.get(side)) for side in SIDES)
    ratios = heights / widths
    known = ~np.isnan(ratios)
    sizes = {
        name: np.where(known, sides, 0).clip(max=_LONGEST_SIDE).astype(np.int32)
        for name, sides in (("heights", heights), ("widths", widths))
    }
    if "ratio" in columns.roles:
        ratios = np.where(known, ratios, rows.parsed(columns.roles["ratio"], number_of))
    return sizes | {"ratios": ratios}, rows.kept & ~((ratios > 0) & (ratios < np.inf))


class Measured:
    """What `measure_rows` found."""

    def __init__(self, packed: PackedIndex) -> None:
        self.packed = packed

    def stamps(self, file: int) -> Stamps:
        """Return the files that are watched, given their table's present place."""
        return [(file, name, stamp) for name, stamp in self.packed.meta["stamps"].items()]

    def fill_in(
        self, arrays: dict[str, Array], block: Block, lacking: Array
    ) -> dict[int, BadSampleError]:
        """Complete what `given_sizes` returned, and say by row why some could not be measured."""
        packed, rows = self.packed, np.flatnonzero(lacking)
        places = packed["lines"].searchsorted(np.asarray(block.lines)[rows])
        values = packed["values"][places]
        for name, column in zip(_MEASURES, values.T, strict=True):
            if name in arrays:
                arrays[name][rows] = column
        arrays["ratios"][rows] = values[:, 0] / np.maximum(values[:, 1], 1)
        bad = values[:, 0] == 0
        numbers = packed["bad"].searchsorted(places[bad]).tolist()
        errors = (BadSampleError(*(packed.string(p, n) for p in _ERROR_PARTS)) for n in numbers)
        return dict(zip(rows[bad].tolist(), errors, strict=True))


def measure_rows(
    source: Source, file: int, revision: str, table: RowFile, columns: Columns
) -> Measured:
    """Measure those of an opened file's rows that need it, unless that is cached."""
    storage = source.storage
    table = copy.copy(table)  # A pass resets `faults`, and the caller may be in the middle of one.

    def is_current(index: PackedIndex) -> bool:
        return index.meta["of"] == revision and still_current(source, Measured(index).stamps(file))

    asked = source.options.kind, source.options.columns.get("media"), list(columns.roles)
    settings = [
        table.path,
        source.home_of(file),
        asked,
        columns.for_measuring(),
        storage.index_settings,
        source.measures_all,
    ]
    build = partial(_measure, source, file, revision, table, columns)
    return Measured(
        shared_index(storage, "sizes-3", [], build, settings, is_current, revision=revision)
    )


def some_stamps(stamps: Stamps) -> Stamps:
    """Thin out the `stamps` of several indexes, as each setup looks all of them up."""
    return _some(stamps, 2 * _WATCHED_BAD_FILES)


def still_current(source: Source, stamps: Stamps) -> bool:
    """Tell whether none of some loose files has changed since it was measured."""
    if not isinstance(source, LooseSource):
        return True
    paths = [source.location(file).of(name) for file, name, _ in stamps]
    return look_up_all(partial(_stamp, source.storage), paths) == [stamp for *_, stamp in stamps]


def _some(items: Sequence[T], count: int) -> list[T]:
    return [items[n] for n in evenly_spaced(len(items), count)]


def _stamp(storage: Storage, path: str) -> str:
    return current_revision(storage, path) if storage.exists(path) else ""


def _measure(
    source: Source, file: int, revision: str, table: RowFile, columns: Columns
) -> PackedIndex:
    lines, values = [np.empty(0, np.int64)], [np.empty((0, len(Measures._fields)))]
    errors: list[BadSampleError] = []
    examples, bad_names = list[str](), list[str]()
    attempt = partial(or_error, source.measurer(file, columns))
    bar = progress_bar(f"Measuring {source.short_names[file]}", source.options.kind)
    with bar, pillow_settings(source.storage.max_pixels), ThreadPoolExecutor(_THREADS) as pool:
        for block in table.blocks(columns.for_measuring()):
            rows = RowFilter(table, block, Counter(), {})
            names = source.file_names(file, rows, columns)
            shards = source.shards_of(file, rows, columns)[1]
            wanted = np.flatnonzero(given_sizes(source, rows, columns)[1]).tolist()
            jobs = [shards[row] for row in wanted], [names[row] for row in wanted]
            found = list(
                pool.map(attempt, *jobs) if isinstance(source, LooseSource) else map(attempt, *jobs)
            )
            errors += [each for each in found if isinstance(each, BadSampleError)]
            measures = [each if isinstance(each, Measures) else Measures(0, 0) for each in found]
            values.append(np.array(measures).reshape(-1, len(Measures._fields)))
            lines.append(np.asarray(block.lines)[wanted])
            bad_names += [n for n, each in zip(jobs[1], measures, strict=True) if not each.height]
            examples += _some(jobs[1], _WATCHED_FILES)
            bar.update(len(found))
            _require_right_root(errors, sum(map(len, lines)))

    arrays: dict[str, Array] = {"lines": np.concatenate(lines), "values": np.concatenate(values)}
    arrays["bad"] = np.flatnonzero(arrays["values"][:, 0] == 0)
    for part in _ERROR_PARTS:
        arrays |= pack_strings(part, (getattr(error, part) for error in errors))
    stamps: dict[str, str] = {}
    if isinstance(source, LooseSource):  # Its revision does not cover the files that it names.
        watched = _some(examples, _WATCHED_FILES) + _some(bad_names, _WATCHED_BAD_FILES)
        paths = list(map(source.location(file).of, watched))
        stamps = dict(
            zip(watched, look_up_all(partial(_stamp, source.storage), paths), strict=True)
        )
    meta = {"of": revision, "stamps": stamps, "private": any_has_secrets(stamps)}
    return PackedIndex(arrays, meta)


def _require_right_root(errors: Sequence[BadSampleError], tried: int) -> None:
    if len(errors) == tried >= _MISSING_BEFORE_GIVING_UP and errors[0].reason == "missing file":
        raise LitDataError(
            f"None of the first {tried:,} files can be read, such as {errors[0]}. Check the "
            "folder that the paths start from."
        )
