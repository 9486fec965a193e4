"""The part of a video that a row stands for: its times, in whatever way a table gives them."""

import copy
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from statistics import fmean
from typing import Any

import numpy as np
from typing_extensions import override

from lit_data.arrays import Array
from lit_data.errors import BadSampleError
from lit_data.readers.rows import RowFile
from lit_data.readers.tables import Block, column_name, parse_list, parse_texts
from lit_data.sources.cells import BlockRows, number_of

_FORMS = (
    *("{}_timestamp", "{}_seconds", "{}_second", "{}_secs", "{}_sec", "{}_s", "{}time", "time_{}"),
    *("t_{}", "clip_{}", "clip_{}_time", "{}_ms", "{}_frame", "{}frame", "frame_{}"),
    *("{}_frame_index", "{}_frame_idx"),
)
TIME_NAMES = {
    role: [form.format(word) for word in words for form in ("{}", "{}_time", *_FORMS)]
    for role, words in {"start": ("start", "begin"), "end": ("end", "stop")}.items()
}
"""The names of a table's times, in the order in which they are tried. Seconds come first."""

_LISTS_OF_TIMES = ("timestamp", "timestamps", "clips")
_MILLISECONDS = {"ms", "msec", "millis", "milliseconds"}
_FRAMES = {"frame", "frames", "startframe", "beginframe", "endframe", "stopframe"}
_SECONDS = {"time", "timestamp", "s", "sec", "secs", "second", "seconds"}
_CLOCK = re.compile(r"(?:(?:0 days )?(\d+):)?(\d+):([0-5]?\d(?:[.,]\d+)?)")
_CUT_SLACK, _ROUNDING = 1.0, 0.1  # In seconds.
_MOST_PARTS = 10**5
_CLIP_BITS, _ROWS_TRIED, _ROWS_COMPARED = 20, 16, 256


def clip_times(
    rows: BlockRows, roles: Mapping[str, str], measures: Mapping[str, Array]
) -> dict[str, Array]:
    """Return the `starts` and `ends` of a block's rows in seconds, and drop those with odd ones."""
    rules, rates = rows.table.storage.rules, np.where(measures["rates"] > 0, measures["rates"], 1)

    def seconds(role: str, default: float) -> Array:
        if not rules.reads_published_forms:
            values = rows.parsed(roles.get(role), number_of)
        else:
            values = rows.parsed(roles.get(role), _seconds_of)
            words = set(re.findall("[a-z]+", roles.get(role, "").lower()))
            values[(values == -1) & (role == "end")] = np.nan  # It stands for the video's end.
            if words & _MILLISECONDS:
                values /= 1000
            elif words & _FRAMES and not words & _SECONDS:
                values /= rates
        return np.where(np.isnan(values), default, values)

    starts, ends = seconds("start", 0), seconds("end", math.inf)
    fault = "neither is negative, and end comes later"
    rows.drop((starts < 0) | (ends <= starts), "rows with a bad start or end", fault)
    if rules.knows_cut_clips:
        is_cut = _are_cut(rows, starts, ends, measures["frame_counts"] / rates)
        starts, ends = np.where(is_cut, 0.0, starts), np.where(is_cut, math.inf, ends)
    return {"starts": starts, "ends": ends}


def _are_cut(rows: BlockRows, starts: Array, ends: Array, seconds: Array) -> Array:
    """Tell which videos have been cut to their times already, and drop those that start too late.

    Such times end after the file does, and the file is about as long as they span. A cut at key
    frames may have made the file longer than that, but then the times also start after its end.
    """
    is_measured = seconds > 0
    spans, starts_after = ends - starts, is_measured & (starts >= seconds)
    is_as_long = abs(seconds - spans) <= np.maximum(_CUT_SLACK, seconds / 10)
    is_cut = np.isfinite(ends) & (
        (is_measured & (ends > seconds + _ROUNDING) & is_as_long)
        | (starts_after & (seconds <= 2 * spans))
    )
    remedy = 'if the clips are cut already, set `columns={"start": None, "end": None}`'
    rows.drop(starts_after & ~is_cut, "rows that start after their video's end", remedy)
    return np.asarray(is_cut)


def part_counts(rows: BlockRows, arrays: Mapping[str, Array], seconds: float) -> Array:
    """Count the parts of so many seconds that each row's video makes. The last may be shorter."""
    rates = np.where(arrays["rates"] > 0, arrays["rates"], 1)
    last_frame = np.minimum(arrays["ends"], arrays["frame_counts"] / rates) - 0.5 / rates
    counts = np.ceil((last_frame - arrays["starts"]) / seconds).clip(min=1)
    fault = f"it would make over {_MOST_PARTS:,}; raise `split_videos`"
    rows.drop(counts > _MOST_PARTS, "videos with too many parts", fault)
    return np.asarray(counts.clip(max=_MOST_PARTS), np.int32)


def part_times(arrays: Mapping[str, Array], counts: Array, seconds: float) -> dict[str, Array]:
    """Return the `starts`, the `ends` and the numbers of the `parts`, once rows are repeated."""
    parts = np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
    starts, ends = (arrays["starts"] + each * seconds for each in (parts, parts + 1))
    is_last = parts == counts.repeat(counts) - 1
    ends = np.where(is_last, arrays["ends"], ends)
    return {"starts": starts, "ends": ends, "parts": parts.astype(np.int32)}


def are_times(cells: Sequence[Any]) -> bool:
    """Tell whether most of some cells can be read as times, or are empty."""
    count = 0
    for cell in cells:
        with suppress(ValueError):
            _seconds_of(cell)
            count += 1
    return 2 * count > len(cells)


def _seconds_of(cell: Any) -> float | None:
    """Read a number, or a clock time such as `1:02:03.5` or `02:03`, or raise `ValueError`."""
    if clock := _CLOCK.fullmatch(str(cell).strip()):
        hours, minutes, seconds = clock.groups("0")
        return int(hours) * 3600 + int(minutes) * 60 + float(seconds.replace(",", "."))
    return number_of(cell)


class ClipRows(RowFile):
    """A table whose column `times` lists each video's clips, as Panda-70M's does.

    Each clip becomes a row with a `start` and an `end`, and has its own item of each list that
    has as many items as there are clips. A row without times stays a whole video.
    """

    def __init__(self, table: RowFile, times: str) -> None:
        super().__init__(table.storage, table.path)
        self._table, self._times = table, times

    @classmethod
    def around(cls, table: RowFile) -> RowFile:
        """Return a table by its clips if it has such a column, and otherwise as it is."""
        names = {column_name(name): name for name in table.names}
        if names.keys().isdisjoint(TIME_NAMES["start"]):
            for name in filter(None, map(names.get, _LISTS_OF_TIMES)):
                cells = table.first_cells(_ROWS_TRIED, [name]).get(name, ())
                filled = [_clips_in(cell) for cell in cells if cell]
                if filled and all(clips and are_times(clips[0]) for clips in filled):
                    return cls(table, name)
        return table

    @property
    @override
    def names(self) -> list[str]:
        return list(dict.fromkeys([*self._table.names, "start", "end"]))

    @override
    def class_names(self, name: str) -> list[str] | None:
        return self._table.class_names(name)

    @override
    def blocks(self, names: Sequence[str]) -> Iterator[Block]:
        table, faults = copy.copy(self._table), []
        own = [name for name in names if name not in ("start", "end")]
        by_clip: list[bool] = []
        for block in table.blocks(list(dict.fromkeys([*own, self._times]))):
            times = [
                _clips_in(cell) if cell else [[None, None]] for cell in block.columns[self._times]
            ]
            by_clip = by_clip or [_is_by_clip(block.columns[name], times) for name in own]
            rows: dict[int, list[Any]] = {}
            for row, line in enumerate(block.lines):
                cells = [block.columns[name][row] for name in own]
                if clips := _split_up(cells, by_clip, times[row]):
                    rows |= dict(enumerate(clips, line << _CLIP_BITS))
                else:
                    detail = f"{self._times} needs pairs of times, and each list an item for each"
                    where = table.where(block, row)
                    faults.append(BadSampleError(where, "rows with odd clips", detail))
            if rows:
                columns = map(list, zip(*rows.values(), strict=True))
                yield Block(list(rows), dict(zip([*own, "start", "end"], columns, strict=True)))
        self.faults, self.left_out = table.faults + faults, table.left_out

    @override
    def where(self, block: Block, row: int) -> str:
        return self._table.where(Block([block.lines[row] >> _CLIP_BITS], {}), 0)


def _as_list(cell: Any) -> list[Any] | None:
    return parse_list(cell) if isinstance(cell, str) else cell if isinstance(cell, list) else None


def _clips_in(cell: Any) -> list[list[Any]]:
    """Return the pairs of times in a cell. One pair by itself is one clip."""
    items = _as_list(cell) or []
    clips = items if all(isinstance(item, list) for item in items) else [items]
    return clips if all(len(clip) == 2 for clip in clips) else []


def _is_by_clip(cells: list[Any], times: list[list[Any]]) -> bool:
    """Tell whether at least half of a column's first cells have an item for each of their clips."""
    pairs = zip(cells[:_ROWS_COMPARED], times, strict=False)
    return fmean(len(_as_list(cell) or ()) == len(clips) for cell, clips in pairs) >= 0.5


def _split_up(cells: list[Any], by_clip: list[bool], clips: list[list[Any]]) -> list[list[Any]]:
    """Return the cells of each of a row's clips, followed by its times. Nothing if they differ."""
    lists = [
        _as_list(cell) if is_split else None for cell, is_split in zip(cells, by_clip, strict=True)
    ]
    if any(own is not None and len(own) != len(clips) for own in lists):
        return []
    wholes = [parse_texts(cell) or cell if isinstance(cell, str) else cell for cell in cells]
    return [
        [*(own[n] if own else whole for own, whole in zip(lists, wholes, strict=True)), *clip]
        for n, clip in enumerate(clips)
    ]
