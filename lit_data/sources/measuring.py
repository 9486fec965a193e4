"""Taking the sizes that a file's rows lack from headers, once, whatever the filters."""

from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from lit_data.arrays import Array, evenly_spaced
from lit_data.errors import BadSampleError, LitDataError, or_error
from lit_data.progress import progress_bar
from lit_data.readers.images.decode import pillow_settings
from lit_data.readers.media import Measures
from lit_data.readers.rows import RowFile
from lit_data.readers.tables import Block
from lit_data.sources.base import Source
from lit_data.sources.columns import SIDES, Columns
from lit_data.sources.row_filter import RowFilter
from lit_data.sources.values import number_of
from lit_data.storage.files import Storage
from lit_data.storage.index_cache import cached_index
from lit_data.storage.packed import PackedIndex, pack_strings

_THREADS = 16  # On a network the wait dominates.
_WATCHED_FILES = 32
_MISSING_BEFORE_GIVING_UP = 1000
_LONGEST_SIDE = 2**31 - 1
_ERROR_PARTS = ("source", "reason", "detail")


def given_sizes(
    source: Source, rows: RowFilter, columns: Columns
) -> tuple[dict[str, Array], Array]:
    """Return the arrays of sizes as far as the table gives them, and which rows to measure."""
    count = len(rows.kept)
    if source.options.kind == "videos":  # No table says how many frames a decoder will find.
        sizes = {name: np.zeros(count, np.int32) for name in ("heights", "widths", "frame_counts")}
        return sizes | {"ratios": np.zeros(count), "rates": np.zeros(count)}, rows.kept.copy()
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

    def fill_in(
        self, arrays: dict[str, Array], block: Block, lacking: Array
    ) -> dict[int, BadSampleError]:
        """Complete what `given_sizes` returned, and say by row why some could not be measured."""
        packed, rows = self.packed, np.flatnonzero(lacking)
        places = packed["lines"].searchsorted(np.asarray(block.lines)[rows])
        values = packed["values"][places]
        for name, column in zip(
            ("heights", "widths", "frame_counts", "rates"), values.T, strict=True
        ):
            if name in arrays:
                arrays[name][rows] = column
        arrays["ratios"][rows] = values[:, 0] / np.maximum(values[:, 1], 1)
        bad = values[:, 0] == 0
        numbers = packed["bad"].searchsorted(places[bad]).tolist()
        errors = (BadSampleError(*(packed.string(p, n) for p in _ERROR_PARTS)) for n in numbers)
        return dict(zip(rows[bad].tolist(), errors, strict=True))


def measure_rows(source: Source, file: int, revision: str) -> Measured | None:
    """Measure those of a file's rows that need it, unless that is cached or it has no rows."""
    storage, (table, columns) = source.storage, source.open_file(file)
    if columns is None:
        return None

    def is_current(index: PackedIndex) -> bool:
        return index.meta["of"] == revision and still_current(storage, index)

    media = source.options.columns.get("media")
    roles = {role: columns.roles.get(role) for role in ("media", "ratio", *SIDES)}
    limits = storage.max_pixels, storage.max_line_length, storage.max_member_size
    settings = [table.path, source.home_of(file), source.options.kind, media, roles, limits]
    build = partial(_measure, source, file, revision, table, columns)
    return Measured(cached_index(storage, "sizes-1", [], build, settings, is_current))


def stamps_of(storage: Storage, paths: Sequence[str]) -> dict[str, str]:
    """Note the state of a few of the loose files that could not be read, for `still_current`."""
    return {paths[n]: _stamp(storage, paths[n]) for n in evenly_spaced(len(paths), _WATCHED_FILES)}


def still_current(storage: Storage, index: PackedIndex) -> bool:
    """Tell whether none of the files in an index's `stamps` has been added or repaired since."""
    return all(_stamp(storage, path) == stamp for path, stamp in index.meta["stamps"].items())


def _stamp(storage: Storage, path: str) -> str:
    return storage.revision(path) if storage.exists(path) else ""


def _measure(
    source: Source, file: int, revision: str, table: RowFile, columns: Columns
) -> PackedIndex:
    lines, values = [np.empty(0, np.int64)], [np.empty((0, len(Measures._fields)))]
    errors: list[BadSampleError] = []
    attempt = partial(or_error, source.measurer(file, columns))
    bar = progress_bar(f"Measuring {source.short_names[file]}", source.options.kind)
    with bar, pillow_settings(source.storage.max_pixels), ThreadPoolExecutor(_THREADS) as pool:
        for block in table.blocks(columns.for_measuring()):
            rows = RowFilter(table, block, Counter(), {})
            names, shards = (
                source.file_names(rows, columns),
                source.shards_of(file, rows, columns)[1],
            )
            wanted = np.flatnonzero(given_sizes(source, rows, columns)[1]).tolist()
            jobs = [shards[row] for row in wanted], [names[row] for row in wanted]
            found = list(pool.map(attempt, *jobs) if source.is_loose else map(attempt, *jobs))
            errors += [each for each in found if isinstance(each, BadSampleError)]
            measures = [each if isinstance(each, Measures) else Measures(0, 0) for each in found]
            values.append(np.array(measures).reshape(-1, len(Measures._fields)))
            lines.append(np.asarray(block.lines)[wanted])
            bar.update(len(found))
            _require_right_root(errors, sum(map(len, lines)))

    arrays: dict[str, Array] = {"lines": np.concatenate(lines), "values": np.concatenate(values)}
    arrays["bad"] = np.flatnonzero(arrays["values"][:, 0] == 0)
    for part in _ERROR_PARTS:
        arrays |= pack_strings(part, (getattr(error, part) for error in errors))
    unread = [error.source for error in errors] if source.is_loose else []
    return PackedIndex(arrays, {"of": revision, "stamps": stamps_of(source.storage, unread)})


def _require_right_root(errors: Sequence[BadSampleError], tried: int) -> None:
    if len(errors) == tried >= _MISSING_BEFORE_GIVING_UP and errors[0].reason == "missing file":
        raise LitDataError(
            f"None of the first {tried:,} files can be read, such as {errors[0]}. Check the "
            "folder that the paths start from."
        )
