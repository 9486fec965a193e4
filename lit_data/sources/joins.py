"""The tables that are joined to a source, and finding their rows by a key."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, cast

import msgspec
import numpy as np

from lit_data.arrays import Array, places_in_sorted
from lit_data.credentials import bare_url, unsigned
from lit_data.errors import LitDataError, NoDataError
from lit_data.readers.media import extension_of, media_kind
from lit_data.readers.rows import CaptionLines, FileList, RowFile
from lit_data.readers.tables import column_name, open_lines, parse_texts
from lit_data.readers.tar import plain_name
from lit_data.sources.cells import CellForm, form_of, name_of, stem_of
from lit_data.sources.derived import has_nested
from lit_data.sources.formats import TABLE_FORMATS, format_by_name, format_of, open_rows
from lit_data.storage.changes import UNENCODABLE, stamps_of_texts
from lit_data.storage.files import Storage, join
from lit_data.storage.folders import files_below, is_folder
from lit_data.storage.indexes import cached_index, digest, revisions
from lit_data.storage.packed import BytesColumnWriter, PackedIndex
from lit_data.storage.shard_lists import matches, once_each, short_names

LINE = "\0line"
"""Stands for the key of a list of captions, whose rows go by their lines."""

Spelling = Literal["exact", "path", "stem"]
"""How keys are compared: as they are, as the ends of paths, or as those without an extension."""

_ROWS_TRIED = 32
_decode = msgspec.msgpack.Decoder().decode


@dataclass(frozen=True)
class Join:
    """Tables that have the same columns, and count as one.

    Attributes:
        paths: The tables.
        storage: The DataModule's `storage`.
        header_has: The columns by which the header of a CSV is known.
        revision: A string that changes with the tables.
        names: Their columns.
        form: How their cells are written.
        of_files: The columns whose first cells are the names of images or videos.
        class_names: For the columns that have them, the names that their numbers stand for.
        by_line: Whether it is a list of captions that has no key.
    """

    paths: tuple[str, ...]
    storage: Storage = field(repr=False)
    header_has: Sequence[str] = field(repr=False)
    revision: str = field(repr=False)
    names: Sequence[str] = field(repr=False)
    form: CellForm = field(repr=False)
    of_files: Sequence[str] = field(repr=False)
    class_names: Mapping[str, Sequence[str]] = field(repr=False)
    by_line: bool = field(repr=False)
    _known: dict[Any, Any] = field(default_factory=dict, repr=False, compare=False)

    def __str__(self) -> str:
        more = len(self.paths) - 1
        return short_names(self.paths)[0] + (f" and {more:,} more" if more else "")

    def index(self, key: str, spelling: Spelling, names: Sequence[str]) -> PackedIndex:
        """Return what `index_keys` makes of one column, with each row's `cells` in some others."""
        storage, asked = self.storage, (key, spelling, *names)
        if asked not in self._known:
            build = partial(self._indexed, key, spelling, names)
            reading = [self.header_has, storage.index_settings, storage.rules.version]
            self._known[asked] = cached_index(
                storage,
                "join-1",
                build,
                settings=[self.paths, reading, asked],
                revision=self.revision,
            )
        return cast(PackedIndex, self._known[asked])

    def close(self) -> None:
        """Let go of the indexes, which loading does not need."""
        self._known.clear()

    def columns(self, index: PackedIndex, count: int, places: Array) -> list[list[Any]]:
        """Return an index's `count` columns at some places. Several rows of a key give lists."""
        hashes, matched = index["hashes"], np.flatnonzero(places >= 0)
        starts, rows = places[matched], list[Any]([[None] * count] * len(places))
        firsts = map(_decode, index.take_copies("cells", index["rows"][starts]))
        for row, cells in zip(matched.tolist(), firsts, strict=True):
            rows[row] = cells
        is_repeated = hashes.take(starts + 1, mode="wrap") == hashes[starts]
        for row, start in zip(matched[is_repeated], starts[is_repeated], strict=True):
            own = index["rows"][start : hashes.searchsorted(hashes[start], "right")]
            several = zip(*map(_decode, index.take("cells", own)), strict=True)
            is_text = self.form == "text"
            rows[row] = [merged(map(_with_list, each) if is_text else each) for each in several]
        return [[cells[n] for cells in rows] for n in range(count)]

    def has_nested(self, name: str, keys: tuple[str, ...]) -> bool:
        """Tell whether any cell of a column has some nested keys."""
        if (name, keys) not in self._known:
            self._known[name, keys] = any(has_nested(each, name, keys) for each in self._tables())
        return bool(self._known[name, keys])

    def _indexed(self, key: str, spelling: Spelling, names: Sequence[str]) -> PackedIndex:
        faults: list[tuple[str, str, str]] = []

        def keys() -> Iterator[list[Any]]:
            for table in self._tables():
                for block in table.blocks([name for name in (key, *names) if name != LINE]):
                    writer.extend(self._encoded([block.columns[name] for name in names]))
                    yield list(block.lines) if key == LINE else block.columns[key]
                faults.extend((each.source, each.reason, each.detail) for each in table.faults)

        with closing(BytesColumnWriter(self.storage.cache_dir)) as writer:
            arrays, meta = index_keys(keys(), spelling)
            meta |= {"faults": faults, "private": True}
            return PackedIndex(arrays | writer.arrays("cells"), meta)

    def _tables(self) -> Iterator[RowFile]:
        return (_open(self.storage, path, self.header_has) for path in self.paths)

    def _encoded(self, columns: list[list[Any]]) -> list[bytes]:
        try:
            return list(map(msgspec.msgpack.Encoder().encode, zip(*columns, strict=True)))
        except UNENCODABLE as error:
            raise LitDataError(
                f"{self} has an unusable value: {error}. Save it as text."
            ) from error


def open_joins(
    storage: Storage, patterns: Sequence[str], header_has: Sequence[str]
) -> tuple[Join, ...]:
    """Find the tables that the user named, and group them by their columns."""
    found = (path for pattern in patterns for path in _tables_at(storage, pattern))
    paths = once_each(list(found), "joined tables")
    by_path = dict(zip(paths, revisions(storage, paths), strict=True))

    def describe() -> PackedIndex:
        return PackedIndex({}, {"tables": [_facts_of(storage, path, header_has) for path in paths]})

    key = [paths, header_has, storage.index_settings, storage.rules.version]
    index = cached_index(
        storage, "join-tables-1", describe, settings=key, revision=by_path, shared=True
    )
    facts, groups = dict(zip(paths, index.meta["tables"], strict=True)), defaultdict(list)
    for path in filter(facts.get, paths):
        own = facts[path]
        groups[digest([sorted(own["names"]), own["form"], own["class_names"]])].append(path)
    if not groups:
        raise LitDataError(f"{paths[0]} has no rows to join. Check `join`.")
    return tuple(
        Join(tuple(own), storage, header_has, digest([by_path[p] for p in own]), **facts[own[0]])
        for own in groups.values()
    )


def index_keys(
    blocks: Iterable[list[Any]], spelling: Spelling
) -> tuple[dict[str, Array], dict[str, Any]]:
    """Return the parts of an index: some keys' sorted `hashes`, their `rows` and their `depths`."""
    hashes, depths, example = [np.empty(0, np.uint64)], set[int](), ""
    for cells in blocks:
        keys = _spelt(_key_texts(cells), spelling)
        hashes.append(stamps_of_texts(keys))
        depths |= {key.count("/") for key in keys} if "/" in "".join(keys) else {0}
        example = example or bare_url(keys[0])
    order = (every := np.concatenate(hashes)).argsort(kind="stable")
    arrays = {"hashes": every[order], "rows": order}
    return arrays, {"depths": sorted(depths, reverse=True), "example": example}


def find_keys(index: PackedIndex, cells: list[Any], spelling: Spelling) -> Array:
    """Return each key's first place in what `index_keys` made, or -1.

    Of a path the longest end that is there counts. A number may have lost its leading zeros.
    """
    hashes, keys = index["hashes"], _spelt(_key_texts(cells), spelling)
    ways: list[Callable[[str], str]] = [partial(_end_of, depth) for depth in index.meta["depths"]]
    ways = ways if spelling != "exact" and "/" in "".join(keys) else [str]
    ways += [] if spelling == "exact" else [_unpadded]
    places, lacking = np.full(len(keys), -1), np.flatnonzero(np.fromiter(map(bool, keys), bool))
    for way in ways if len(hashes) else ():
        wanted = stamps_of_texts(map(way, map(keys.__getitem__, lacking.tolist())))
        order = wanted.argsort()  # In order, the search stays in the processor's cache.
        wanted, lacking = wanted[order], lacking[order]
        found = places_in_sorted(hashes, wanted)
        is_there = found >= 0
        places[lacking[is_there]], lacking = found[is_there], lacking[~is_there]
    return places


def merged(values: Iterable[Any]) -> Any:
    """Return the one value that several rows have, or a list of those that differ."""
    distinct: list[Any] = []
    for value in values:
        if value not in (None, "") and value == value and value not in distinct:
            distinct.append(value)
    if len(distinct) < 2:
        return next(iter(distinct), None)
    return [item for each in distinct for item in (each if isinstance(each, list) else [each])]


def _with_list(cell: str) -> Any:
    return parse_texts(cell) or cell


def _key_texts(cells: list[Any]) -> list[str]:
    if set(map(type, cells)) == {str}:
        return list(map(str.strip, cells))
    return [
        (isinstance(cell, str | int | float) and name_of(cell)) or "" for cell in map(_plain, cells)
    ]


def _plain(cell: Any) -> Any:
    """Spell a key such as a UUID as text. A list or an object is no key."""
    return cell if isinstance(cell, str | int | float | list | dict | None) else str(cell)


def _spelt(keys: list[str], spelling: Spelling) -> list[str]:
    text = "".join(keys)
    if spelling == "exact":
        return list(map(unsigned, keys)) if "?" in text else keys
    if not text.isascii() or "/" in text or "\\" in text:
        keys = [plain_name(bare_url(key)) for key in keys]
    return list(map(stem_of, keys)) if spelling == "stem" and "." in text else keys


def _end_of(depth: int, path: str) -> str:
    return "/".join(path.rsplit("/", depth + 1)[-depth - 1 :])


def _unpadded(path: str) -> str:
    name = path.rpartition("/")[2]
    return name.lstrip("0") or "0" if name.isdecimal() else name


def _tables_at(storage: Storage, pattern: str) -> list[str]:
    paths = matches(storage, pattern, lambda _: ())
    may_be_folder = len(paths) == 1 and format_by_name(paths[0]) in (None, "parquet")
    if may_be_folder and is_folder(storage, paths[0]):
        paths = [join(paths[0], name) for name in files_below(storage, paths[0])]
        paths = [path for path in paths if format_by_name(path) in TABLE_FORMATS]
        if not paths:
            raise NoDataError(f"{pattern} holds no Parquet, JSONL, CSV or TSV file. Check `join`.")
    return [path for path in paths if format_by_name(path) in TABLE_FORMATS] or paths


def _open(storage: Storage, path: str, header_has: Collection[str]) -> RowFile:
    """Open a table. A `.txt` whose first line has no key and no file lists captions."""
    if extension_of(path) == "txt" and not FileList.of(storage, path):
        with open_lines(storage, path) as lines:
            first = (lines.peek() or "").lstrip()
        cells = [column_name(cell.strip(' "')) for cell in re.split("[\t;,|]", first)]
        if not first.startswith("{") and set(cells).isdisjoint(map(column_name, header_has)):
            return CaptionLines(storage, path)
    if format_of(storage, path) not in TABLE_FORMATS:
        raise LitDataError(f"{path} is no Parquet, JSON, JSONL, CSV or TSV table. Check `join`.")
    return open_rows(storage, path, header_has)


def _facts_of(storage: Storage, path: str, header_has: Collection[str]) -> dict[str, Any] | None:
    """Return a table's values for `Join`, or None if it has no rows."""
    table = _open(storage, path, header_has)
    if not (first := table.first_cells(_ROWS_TRIED)):
        if table.faults:
            raise LitDataError(f"No row of a joined table can be read, such as {table.faults[0]}.")
        return None
    return {
        "names": table.names,
        "form": "name" if isinstance(table, CaptionLines) else form_of(table),
        "of_files": [name for name, cells in first.items() if _are_files(cells)],
        "class_names": {n: classes for n in table.names if (classes := table.class_names(n))},
        "by_line": isinstance(table, CaptionLines),
    }


def _are_files(cells: list[Any]) -> bool:
    kinds = [isinstance(cell, str) and bool(media_kind(cell)) for cell in cells if cell]
    return 2 * sum(kinds) > len(kinds)
