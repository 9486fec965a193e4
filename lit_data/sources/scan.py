"""The indexer: one pass through a source's files that turns their cells into rows."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from functools import cache, lru_cache, partial
from itertools import compress, islice
from typing import Any, ClassVar

import msgspec
import numpy as np

from lit_data.arrays import Array, earlier_equals
from lit_data.credentials import any_has_secrets
from lit_data.datasets.report import IndexReport
from lit_data.errors import BadSampleError, LitDataError, NoDataError
from lit_data.options import LoaderOptions
from lit_data.parallel import run_jobs, thread_map
from lit_data.progress import with_progress
from lit_data.readers.parquet import ParquetRows
from lit_data.readers.rows import RowFile
from lit_data.readers.tables import Block, column_name
from lit_data.readers.text import is_same_caption
from lit_data.sources.cells import (
    BlockRows,
    ValueKind,
    captions_of,
    common_kind,
    kinds_of,
    number_of,
    weight_of,
)
from lit_data.sources.columns import FOLDER, ORIGINAL_SIDES, SIDES, SPLIT, ColumnError, Columns
from lit_data.sources.filters import Filter, OneSplit, extreme_values, split_for_filters
from lit_data.sources.folder import FolderRows
from lit_data.sources.measuring import MeasuredFile, given_sizes, has_rotated_sizes
from lit_data.sources.source import (
    KEPT,
    MEDIA_NAME,
    ORIGINAL_SIZE,
    PUBLIC_NAME,
    LooseSource,
    Source,
)
from lit_data.sources.watching import all_watched, are_unchanged
from lit_data.storage.changes import UNENCODABLE
from lit_data.storage.files import is_remote
from lit_data.storage.indexes import cached_index
from lit_data.storage.packed import BytesColumnWriter, PackedIndex, pack_strings

_FILES_TRIED = 8
_FEW_FILES = 16
_CUT_SLACK, _ROUNDING = 1.0, 0.1  # In seconds.


class Numbering(dict[Any, int]):
    """Numbers its keys in the order in which they are first looked up."""

    def __missing__(self, key: Any) -> int:
        return self.setdefault(key, len(self))


class RowIndexer:
    """Names, measures, filters and captions the rows of a source, and packs them into an index.

    For each row the index has its `cells`, its number in `shards`, the arrays of `row_arrays`, and
    its number in `forms`. A *form* is the names of a row's cells and its caption rule, which many
    rows share. Where they are needed the index also has the `hashes` that decide a row's split, and
    `repeats`, the number of earlier rows that name the same image or video. A folder's has
    each file's `file_revision` and `file_identity`.

    A format with rules of its own overrides two methods: `row_arrays` and `finish`.
    """

    measures_files: ClassVar[bool] = True
    """Whether `row_arrays` reads sizes from the files, which processes may then do beforehand."""

    def __init__(self, source: Source, revisions: Sequence[str]) -> None:
        self.source, self.options, self.revisions = source, source.options, revisions
        self.report, self.count = IndexReport(), 0
        self._cells = BytesColumnWriter(source.storage.cache_dir)
        self._arrays: defaultdict[str, list[Array]] = defaultdict(list)
        self._shards, self._forms = Numbering(), Numbering()
        self._kinds: dict[str, set[ValueKind]] = {name: set() for name in self.options.keep}
        self._extremes: defaultdict[Filter, list[Any]] = defaultdict(list)
        self._all_hashes: list[tuple[Array, Array]] = []  # Each block's, and which are kept.
        self._measured: MeasuredFile | None = None
        self._watching: dict[int, PackedIndex] = {}
        self._one_split = OneSplit()
        self._has_recorded_sizes = self._is_private = False
        self._weight_column: str | None = None

    def add_file(self, file: int, table: RowFile, columns: Columns | None) -> None:
        """Add an opened file's rows, and count those that are left out."""
        if columns:
            self._measured = None
            self._weight_column = columns.roles.get("weight", self._weight_column)
            public = self.source.public_names(file, table, columns)
            blocks: Iterable[Block] = table.blocks(columns.all())
            if len(self.source.paths) <= _FEW_FILES:  # The bar that counts files would hardly move.
                blocks = with_progress(blocks, table.path, "blocks")
            for block in blocks:
                self._add_block(file, BlockRows(table, block, self.report), columns, public)
        self.report.left_out.update(table.left_out)
        for error in table.faults:
            self.report.add_error(error)

    def row_arrays(
        self, file: int, rows: BlockRows, columns: Columns
    ) -> tuple[dict[str, Array], dict[int, BadSampleError]]:
        """Work out the numbers that the index has for each of a block's rows, and drop odd rows.

        Returns:
            The arrays `heights`, `widths` (0 if unknown), `ratios` and `weights`, and for videos
            `frame_counts`, `rates`, `starts` and `ends`. Also, by row, why a file could not be
            measured. That counts as a fault only if no filter drops the row.
        """

        def numbers(role: str, default: float, parse: Callable[[Any], Any] = number_of) -> Array:
            values = rows.parsed(columns.roles.get(role), parse)
            return np.where(np.isnan(values), default, values)

        (arrays, lacking), errors = given_sizes(self.source, rows, columns), {}
        self._has_recorded_sizes |= bool((rows.kept & ~lacking).any())
        if lacking.any():
            if self._measured is None:
                revision = self.revisions[file]
                self._measured = MeasuredFile(self.source, file, revision, rows.table, columns)
                if self.source.is_table:
                    self._watching[file] = self._measured.packed
            errors = self._measured.fill_in(arrays, rows.block, lacking)
        arrays["weights"] = numbers("weight", 1, weight_of) * columns.weight
        rows.drop(arrays["weights"] == 0, "rows of weight 0")
        if self.options.kind == "videos":
            starts, ends = numbers("start", 0), numbers("end", math.inf)
            fault = "they are seconds, and end comes later"
            rows.drop((starts < 0) | (ends <= starts), "rows with a bad start or end", fault)
            if self.source.storage.rules.knows_cut_clips:
                starts, ends = _times_in_file(rows, starts, ends, arrays)
            arrays |= {"starts": starts, "ends": ends}
        return arrays, errors

    def finish(self) -> PackedIndex:
        """Return the index, or say why no row is left."""
        if not self.count:
            raise self._nothing_left()
        return self.pack()

    def pack(self) -> PackedIndex:
        """Return the index of the rows so far."""
        arrays = {name: np.concatenate(self._arrays.pop(name)) for name in list(self._arrays)}
        arrays |= self._cells.arrays("cells") | pack_strings("revisions", self.revisions)
        arrays |= pack_strings("shard_names", (name for _, name in self._shards))
        arrays["shard_homes"] = np.array([home for home, _ in self._shards], np.int32)
        if self._all_hashes:  # Repeats are counted among all rows, so that no filter changes an id.
            hashes, kept = map(np.concatenate, zip(*self._all_hashes, strict=True))
            arrays["repeats"] = earlier_equals(hashes)[kept]
        arrays |= all_watched(self._watching)
        meta = {
            "forms": list(self._forms),
            "kinds": {name: common_kind(kinds) for name, kinds in self._kinds.items()},
            "weight_column": self._weight_column,
            "has_recorded_sizes": self._has_recorded_sizes,
            "private": self._is_private or any(i.is_private for i in self._watching.values()),
        }
        return self.report.pack(arrays, meta)

    def close(self) -> None:
        """Close the file that the cells grow in."""
        self._cells.close()

    def _add_block(
        self, file: int, rows: BlockRows, columns: Columns, public: Callable[[list[str]], list[str]]
    ) -> None:
        """Drop a block's unusable rows, and store the rest. Each counts under its first reason."""
        source = self.source
        paths = source.media_names(file, rows, columns)
        names = public(paths)
        arrays, errors = self.row_arrays(file, rows, columns)
        rows.block = self._with_derived_columns(file, rows.block, columns, names, arrays)
        self._filter(rows)
        self._require_one_split(rows, columns, names)

        cells = {MEDIA_NAME: paths} | ({} if names == paths else {PUBLIC_NAME: names})
        cells |= {n: rows.block.columns[n] for n in columns.stored if n in rows.block.columns}
        cells |= self._original_sizes(rows, columns) | self._captions(rows, columns)
        for row, error in errors.items():
            if rows.kept[row]:
                rows.kept[row] = False
                self.report.add_error(error)
        for name, kinds in self._kinds.items():
            cells[KEPT + name] = values = rows.block.columns[name]
            is_text = rows.table.is_text and name in columns.named
            kinds |= kinds_of(compress(values, rows.kept.tolist()), is_text)

        if isinstance(rows.table, FolderRows):
            states = rows.table.states(rows.block)
            arrays |= {f"file_{name}": states[name] for name in ("revision", "identity")}
        if source.numbers_lines:
            arrays["lines"] = np.asarray(rows.block.lines, np.uint32)
        if self.options.needs_hashes or source.names_repeat:
            hashes = _hashes_of(source.split_keys(file, rows.block, names))
            if self.options.needs_hashes:
                arrays["hashes"] = hashes
            if source.names_repeat:
                self._all_hashes.append((hashes, rows.kept))
        self._store(file, rows, columns, cells, arrays)

    def _store(
        self,
        file: int,
        rows: BlockRows,
        columns: Columns,
        cells: dict[str, list[Any]],
        arrays: dict[str, Array],
    ) -> None:
        """Append the cells and numbers of the rows that are kept, and number their shards."""
        try:
            self._cells.extend(_encoded(cells, rows.kept))
        except UNENCODABLE:
            odd = np.array([not _can_encode(row) for row in zip(*cells.values(), strict=True)])
            rows.drop(odd, "rows with an unusable value", "a name is no text, or a number too long")
            self._cells.extend(_encoded(cells, rows.kept))
        kept, (home, all_shards) = rows.kept.tolist(), self.source.shards_of(file, rows, columns)
        shards = list(compress(all_shards, kept))
        numbers = {name: self._shards[home, name] for name in dict.fromkeys(shards)}
        form = self._forms[tuple(cells), tuple(columns.rule.sources), tuple(columns.rule.weights)]
        self._arrays["shards"].append(np.fromiter(map(numbers.get, shards), np.int32, len(shards)))
        self._arrays["forms"].append(np.full(len(shards), form, np.int32))
        for name, values in arrays.items():
            self._arrays[name].append(values[rows.kept])
        self._is_private |= any_has_secrets([*numbers, *compress(cells[MEDIA_NAME], kept)])
        self.count += len(shards)

    def _with_derived_columns(
        self, file: int, block: Block, columns: Columns, names: list[str], sizes: dict[str, Array]
    ) -> Block:
        """Add columns under the user's spelling, and the sides, `folder` and `split` if wanted."""
        asked = {*columns.rule.sources, *self.options.filter_and_keep_columns}
        added = {name: block.columns[own] for name, own in columns.named.items()}
        added |= {name: [None] * len(names) for name in columns.absent}
        for side in asked.intersection(SIDES) - added.keys():
            added[side] = [length or None for length in sizes[f"{side}s"].tolist()]
        if FOLDER in asked - added.keys():
            added[FOLDER] = self.source.folders_of(file, names)
        if SPLIT in asked - added.keys():
            cells = block.columns.get(columns.roles.get(SPLIT, ""), [None] * len(names))
            added[SPLIT] = list(map(cache(split_for_filters), _texts(cells), _folders_in(names)))
        return Block(block.lines, block.columns | added)

    def _filter(self, rows: BlockRows) -> None:
        self.options.filters.apply(rows)
        if not (self.count or rows.kept.any()):  # Gather values for `_nothing_left` to show.
            for each in self.options.filters.all():
                values = [*self._extremes[each], *rows.block.columns[each.column]]
                self._extremes[each] = extreme_values(values, each.read)

    def _require_one_split(self, rows: BlockRows, columns: Columns, names: list[str]) -> None:
        column = columns.roles.get(SPLIT)
        is_picked = self.options.filters.pick_values_of([SPLIT, column and column_name(column)])
        if self.options.allows_several_splits or is_picked:  # The user has said which are meant.
            return
        values = _texts(rows.block.columns[column]) if column else [None] * len(names)
        pairs = zip(values, _folders_in(names), strict=True)
        self._one_split.add(rows.table.path, compress(pairs, rows.kept.tolist()))

    def _original_sizes(self, rows: BlockRows, columns: Columns) -> dict[str, list[Any]]:
        has_both = all(side in columns.roles for side in ORIGINAL_SIDES)
        if not (has_both and self.source.storage.rules.reads_original_sizes):
            return {}
        unreported = BlockRows(rows.table, rows.block)  # A bad cell here does not drop its row.
        sides = (np.nan_to_num(unreported.sides(columns.roles[side])) for side in ORIGINAL_SIDES)
        lengths = (each.clip(max=2**31).astype(int).tolist() for each in sides)
        return dict(zip(ORIGINAL_SIZE, lengths, strict=True))

    def _captions(self, rows: BlockRows, columns: Columns) -> dict[str, list[Any]]:
        captions = {}
        for name in columns.rule.sources:
            cells = rows.block.columns[name]
            if rows.table.is_text and name in columns.named:  # Its reader has stripped them.
                captions[name] = cells
            elif set(map(type, cells)) == {str}:
                captions[name] = list(map(str.strip, cells))
            else:
                captions[name] = rows.converted(name, captions_of)
        for other, must_agree in columns.other_captions.items():
            (name,) = captions
            captions[name] = _completed(rows, captions[name], (name, other), must_agree)
        if captions and self.options.needs_captions:
            has_one = np.fromiter(map(any, zip(*captions.values(), strict=True)), bool)
            rows.drop(~has_one, "rows without a caption")
        return captions

    def _nothing_left(self) -> LitDataError:
        report = self.report
        if not report.left_out:
            return LitDataError(f"{self.source} has no rows. Check the path.")
        facts = [f"Left out: {dict(report.left_out)}."]
        facts += [f"The first fault is {case}." for case in list(report.first_cases.values())[:1]]
        facts += [
            f"The least and greatest values of {each.column!r} are {values}."
            for each, values in self._extremes.items()
        ]
        remedy = "Check `filters`." if self._extremes else "Check the files, `root` and `frames`."
        kind = NoDataError if report.bad.keys() == {"missing file"} else LitDataError
        return kind(" ".join([f"No row of {self.source} is left.", *facts, remedy]))


def index_source(
    source: Source, workers: int, loader: LoaderOptions, indexer: type[RowIndexer] = RowIndexer
) -> None:
    """Give a source its index. If that is not cached, `workers` processes help to build it.

    Raises:
        LitDataError: If a column is missing, no row is left, or the rows are of several splits.
    """
    source.packed = _index_of(source, workers, loader, indexer)
    if source.storage.rules.limits_crops and source.needs_probe and has_rotated_sizes(source):
        source.measures_all = True
        source.packed = _index_of(source, workers, loader, indexer)


def _index_of(
    source: Source, workers: int, loader: LoaderOptions, indexer: type[RowIndexer]
) -> PackedIndex:
    storage, revisions = source.storage, source.revisions()
    files = range(len(revisions))
    open_file = lru_cache(1)(source.open_file)  # It may read a whole table or walk a folder.

    @cache
    def is_slow() -> bool:
        """Tell by the first file whether indexing has to read the shards themselves."""
        if len(files) < 2 or isinstance(source, LooseSource) or not indexer.measures_files:
            return False  # Threads measure loose files.
        table, columns = open_file(0)
        is_table = table.is_text or isinstance(table, ParquetRows)
        has_sizes = is_table and columns and all(side in columns.roles for side in SIDES)
        return not has_sizes or source.options.kind == "videos" or source.measures_all

    @cache
    def require_columns() -> None:
        _require_columns(open_file(file)[1] for file in files)

    def measure_side_by_side(share: slice) -> None:
        if (workers or storage.index_dir) and is_slow():
            require_columns()
            jobs = [partial(_measure_file, source, *job) for job in enumerate(revisions)]
            run_jobs(f"Indexing {source}", jobs[share], workers, loader.multiprocessing_context)

    def build() -> PackedIndex:
        require_columns()
        opened = thread_map(open_file, files, when=is_remote(source.paths[0]) and not is_slow())
        with closing(indexer(source, revisions)) as rows, closing(opened):
            for file in with_progress(files, source.paths[0], "files"):
                rows.add_file(file, *next(opened))
            open_file.cache_clear()  # Memory peaks in what follows.
            return rows.finish()

    settings = [source.kind, source.settings(), repr(source.options), storage.index_settings]
    return cached_index(
        storage,
        "rows-5",
        build,
        settings=[*settings, storage.rules.version, source.measures_all],
        revision=revisions,
        is_current=partial(are_unchanged, source),
        shared=True,
        build_parts=measure_side_by_side,
    )


def _require_columns(of_files: Iterable[Columns | None]) -> None:
    """Fail if the first files all lack a column. A single one may, as JSON leaves keys out."""
    lacking: dict[str, ColumnError] | None = None
    for columns in filter(None, islice(of_files, _FILES_TRIED)):
        so_far = columns.absent if lacking is None else lacking
        if not (lacking := {name: so_far[name] for name in so_far if name in columns.absent}):
            return
    if lacking:
        raise next(iter(lacking.values()))


def _measure_file(source: Source, file: int, revision: str) -> None:
    """Fill the caches that indexing one file rests on."""
    table, columns = source.open_file(file)
    if columns:
        MeasuredFile(source, file, revision, table, columns)


def _texts(cells: list[Any]) -> list[str]:
    return [cell if isinstance(cell, str) else "" for cell in cells]


def _folders_in(names: list[str]) -> list[str]:
    return [name.rpartition("/")[0] for name in names]


def _completed(
    rows: BlockRows, captions: list[Any], columns: tuple[str, str], must_agree: bool
) -> list[Any]:
    """Fill the gaps among the captions of one column from another."""
    if all(captions) and not must_agree:
        return captions
    unreported = BlockRows(rows.table, rows.block)  # A bad cell here counts as an empty one.
    pairs = list(zip(captions, unreported.converted(columns[1], captions_of), strict=True))
    for row, (own, other) in enumerate(pairs if must_agree else ()):
        if own and other and not is_same_caption(own, [other]):
            raise LitDataError(
                f"{rows.table.where(rows.block, row)} has two captions: {own[:60]!r} and "
                f'{other[:60]!r}. Choose with `columns={{"caption": "{columns[0]}"}}` or '
                f'`columns={{"caption": "{columns[1]}"}}`, or list both to sample from them.'
            )
    return [own or other for own, other in pairs]


def _times_in_file(
    rows: BlockRows, starts: Array, ends: Array, measures: dict[str, Array]
) -> tuple[Array, Array]:
    """Ignore the times of videos that have been cut to them already.

    Such times end after the file does, and the file is about as long as they span. A cut at key
    frames may have made the file longer than that, but then the times also start after its end.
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


def _encoded(cells: Mapping[str, Sequence[Any]], kept: Array) -> list[bytes]:
    rows = compress(zip(*cells.values(), strict=True), kept.tolist())
    return list(map(msgspec.msgpack.Encoder().encode, rows))


def _can_encode(row: Sequence[Any]) -> bool:
    try:
        msgspec.msgpack.encode(row)
    except UNENCODABLE:
        return False
    return True
