"""A source: numbered rows, each with a caption, further cells and an image or a video.

The indexer in `scan.py` asks a source for its rows, and datasets then read them. A row's image or
video lies loose (`LooseSource`), in a tar (`TarSource`) or inside Parquet (`ParquetSource`).
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any, ClassVar, NamedTuple

import msgspec
import numpy as np
from typing_extensions import override

from lit_data.arrays import Array, Size, by_groups, evenly_spaced
from lit_data.datasets.mixins import TarReaderMixin
from lit_data.datasets.report import IndexReport
from lit_data.datasets.sharded import Window
from lit_data.errors import BadSampleError, only, or_error
from lit_data.plans.identities import Identities, folders_and_names, numbered
from lit_data.plans.seeding import weighted_choice
from lit_data.readers.media import Measures, extension_of, measure_file, media_kind, read_header
from lit_data.readers.rows import RowFile
from lit_data.readers.tables import Block
from lit_data.readers.tar import Member, plain_name
from lit_data.sources.cells import NAME, OWN_ID, PATH, BlockRows, as_kind, as_list, stem_of
from lit_data.sources.columns import Columns
from lit_data.sources.options import ANY_EXTENSION, CaptionRule, SourceOptions
from lit_data.storage.changes import file_states, stamps_of_texts
from lit_data.storage.files import Blob, BlobOrError, Location, Storage, is_pipe, is_remote, join
from lit_data.storage.indexes import revisions
from lit_data.storage.locations import require_any, without_dots
from lit_data.storage.packed import PackedIndex
from lit_data.storage.samples import open_sample
from lit_data.storage.shard_lists import is_gzipped, place_of, short_names, without_query

# The names of the indexer's own cells in a row. Their first characters are in no user's column.
MEDIA_NAME, PUBLIC_NAME, ORIGINAL_SIZE = "\0file", "\1name", ("\1height", "\1width")
GIVEN_ID, LABEL = "\1id", "\1label"
KEPT = "\2"
"""The prefix of a cell from `keep`. It tells that cell from a caption in the same column."""

FIELD = "\3"
"""The prefix of the cell that says where a field's file lies."""

INSIDE = "\0"
"""Begins such a cell if it names a member or a column of the row's shard, and no loose file."""

OF_THE_OTHER_KIND = {
    "images": "videos, which need `frames`",
    "videos": "images, as `frames` is set",
}
"""Why rows are left out, by the kind of file that is wanted."""

Measurer = Callable[[str, str], Measures]
"""Measures a row's image or video, given its shard's name and its own. Rows come in order."""

_FILES_TRIED = 16
_ROW_ARRAYS = ("forms", "shards", "heights", "widths", "ratios")
_decode_cells = msgspec.msgpack.Decoder().decode


class Row(NamedTuple):
    """One row of a source.

    Attributes:
        number: Its place in the source's arrays.
        shard: Its shard's number.
        media_name: What its image or video is called there: a path, a member, a key or a number.
        rule: Which cells its caption comes from.
        cells: Its values in the caption's columns and in those of `Columns.stored`, by name; in the
            columns of `keep`, by `KEPT` + name; and its fields' files, by `FIELD` + name. The index
            has no other column.
        size: The height and width that its image or video must have, if they are known.
        ratio: The height / width by which it was given its bucket.
    """

    number: int
    shard: int
    media_name: str
    rule: CaptionRule
    cells: dict[str, Any]
    size: Size | None
    ratio: float

    @property
    def public_name(self) -> str:
        """Its `media_name`, without the secrets of a URL."""
        return str(self.cells.get(PUBLIC_NAME, self.media_name))

    @property
    def lasting_name(self) -> str:
        """Its id if a column gives one, which outlasts repacking, or else its `public_name`."""
        return str(self.cells.get(GIVEN_ID) or self.public_name)

    @property
    def original_size(self) -> Size | None:
        """The size that its image had before it was resized for the data set, if that is given."""
        height, width = self.cells.get(ORIGINAL_SIZE[0]), self.cells.get(ORIGINAL_SIZE[1])
        return (height, width) if height and width else None

    def captions(self, *, shared: bool = True) -> tuple[list[str], list[float]]:
        """Return its captions and their weights. Several in one cell have `shared` its weight."""
        texts, weights = [], []
        for column, weight in zip(self.rule.sources, self.rule.weights, strict=True):
            listed = as_list(self.cells[column])
            texts += listed
            weights += [weight / len(listed) if shared else weight for _ in listed]
        weights = weights if any(weights) else [1.0] * len(texts)  # Only stand-ins are left.
        return (texts, weights) if texts else ([""], [1.0])

    def caption(self, draw: float | None) -> str:
        """Draw one of its captions, as `weighted_choice` does."""
        if len(sources := self.rule.sources) == 1 and type(text := self.cells[sources[0]]) is str:
            return text
        texts, weights = self.captions(shared=draw is not None)
        return str(texts[weighted_choice(weights, draw)])


class FieldFile(NamedTuple):
    """Where one of a row's further files lies: at a `path`, or `inside` the shard there."""

    path: str
    inside: str = ""

    def __str__(self) -> str:
        return f"{self.path}:{self.inside}" if self.inside else self.path


class Source(ABC):
    """The usable rows of some files, in their order. It holds no open file.

    To add a format, set `kind`, implement the five abstract methods that come first, and have
    `finding.py` recognise it. A subclass of `LooseSource` needs only `open_file` and `location`.
    All other methods have defaults.

    In every signature, `file` is a place in `paths`. A *shard* is a part of the data that is cheap
    to read together, such as a tar or a row group. By default each file is one shard.

    Attributes:
        paths: The tables, shards or folders that it was given.
        packed: The index, which `index_source` sets. `RowIndexer` lists its arrays.
        measures_all: Whether images are measured even where the tables give their sizes.
        may_lack_files: Whether the user accepts any share of missing files.
    """

    kind: ClassVar[str]
    """What `summary()` calls it."""

    names_repeat: ClassVar[bool] = False
    """Whether several rows may name one image or video. Their ids are then numbered."""

    numbers_lines: ClassVar[bool] = False
    """Whether ids go by a row's line. The index then has `lines`."""

    is_table: ClassVar[bool] = False
    """Whether its `paths` only name the images or videos, which `revisions` then leaves out."""

    lists_every_file: ClassVar[bool] = False
    """Whether each image or video makes a row, even one that is meant as another's field."""

    packed: PackedIndex

    def __init__(self, storage: Storage, paths: Sequence[str], options: SourceOptions) -> None:
        self.storage, self.paths, self.options = storage, paths, options
        self.measures_all, self.may_lack_files = storage.measures_all, False

    def __str__(self) -> str:
        more = len(self.paths) - 1
        return self.short_names[0] + (f" and {more:,} more" if more else "")

    @cached_property
    def short_names(self) -> list[str]:
        """The `paths` without the folder that all share."""
        return short_names(self.paths)

    # Every format implements these.

    @abstractmethod
    def open_file(self, file: int) -> tuple[RowFile, Columns | None]:
        """Open a file's rows and find their columns. A file without rows needs none."""

    @abstractmethod
    def media_names(self, file: int, rows: BlockRows, columns: Columns) -> list[str]:
        """Return what each row's image or video is called, and drop the rows that have none."""

    @abstractmethod
    def measurer(self, file: int) -> Measurer:
        """Return the function that measures the images or videos of a file's rows."""

    @abstractmethod
    def id_of(self, shard: int, name: str) -> str:
        """Make a sample id of a row's shard and its `public_name`."""

    @abstractmethod
    def read_shard(self, shard: int, rows: list[Row]) -> list[BlobOrError]:
        """Return the images or videos of some rows of one shard, which should be opened once.

        A row whose file is at fault gets its `BadSampleError`.
        """

    # A format may override these, which indexing calls.

    def settings(self) -> Any:
        """Return, as JSON values, what the index depends on beside the options and `revisions`."""
        return self.paths

    def revisions(self) -> list[str]:
        """Return for each path a string that changes when its rows may."""
        return revisions(self.storage, self.paths)

    def contents(self) -> Iterator[tuple[str, str]]:
        """Yield the short name and the path of each table, for a store's `Inventory`."""
        return zip(self.short_names, self.paths, strict=True)

    def shards_of(self, file: int, rows: BlockRows, columns: Columns) -> tuple[int, Sequence[str]]:
        """Return the file that a block's shards belong to, and the name of each row's shard."""
        return file, [""] * len(rows.kept)

    def public_names(
        self, file: int, table: RowFile, columns: Columns
    ) -> Callable[[list[str]], list[str]]:
        """Return a function that takes the secrets out of a file's `media_names`."""
        return lambda names: names

    def split_keys(self, file: int, block: Block, names: list[str]) -> Sequence[str]:
        """Return the text whose hash decides whether each row is held out for validation.

        It is the row's id without its shard's folders, which adding a shard elsewhere may change.
        """
        shard = self.short_names[file].rpartition("/")[2]
        return [f"{shard}:{name}" for name in names]

    @property
    def split_keys_move(self) -> bool:
        """Whether a row's may change when other rows or files come or go."""
        return any(map(is_pipe, self.paths))

    def ids_of(self, file: int, block: Block, names: list[str]) -> Sequence[str]:
        """Return what `row_id` will, but for the numbers of repeats."""
        return [f"{self.short_names[file]}:{name}" for name in names]

    def containers_of(
        self, file: int, block: Block, names: list[str]
    ) -> tuple[Sequence[str], Sequence[str]]:
        """Split each of `ids_of` into its shard or folder, and its name there."""
        return [self.short_names[file]] * len(names), names

    def describe_container(self, file: int, container: str) -> tuple[str, str]:
        """Return the name of one of those, and a place that no other source's has."""
        return container, place_of(self.paths[file])

    def stamp_of_numbers(self, file: int) -> int:
        """If a file's rows have only their numbers for names, hash the file. Otherwise return 0."""
        return 0

    def paths_of(self, file: int, columns: Columns, rows: BlockRows) -> list[str]:
        """Return where each row's image or video lies, for `folder`, `stem` and joins."""
        return [name.replace("\\", "/") for name in rows.cells(NAME)]

    def files_of(self, file: int, rows: BlockRows) -> Iterable[str]:
        """Return a text for each row's image or video that no other file has, in any split."""
        if not self.is_table:
            return (f"{self.paths[file]}:{name}" for name in rows.cells(NAME))
        home = self.home_of(file)
        return (home + each for each in self.ids_of(file, rows.block, rows.cells(NAME)))

    def home_of(self, file: int) -> str:
        """Say where a file's images or videos are looked for. It keys the cache of their sizes."""
        return ""

    def revisions_of(self, files: Iterable[int], names: Iterable[str]) -> Array:
        """If it `is_table`, look up the loose files or the tars that some of its tables name."""
        raise NotImplementedError

    # These serve the probe, which reads a few images at setup to confirm the index.

    @property
    def needs_probe(self) -> bool:
        """Whether the index holds anything to confirm, such as sizes from a table."""
        return bool(self.packed.meta["has_recorded_sizes"])

    @property
    def is_local(self) -> bool:
        """Whether its images or videos lie on this machine's disks."""
        return not any(map(is_remote, self.paths))

    def read_header(self, row: Row) -> Blob:
        """Return as much of a row's image or video as tells its size and orientation."""
        return self.read(row)

    # A format may override these, which datasets call.

    def path(self, row: Row) -> str:
        """Return the shard or the loose file that `read` reads from."""
        return self.paths[self.file_of(row.shard)]

    def location(self, file: int) -> Location:
        """Return where the paths of loose files in one of the source's own `paths` start from."""
        return Location(self.options.root or without_query(self.paths[file]).rpartition("/")[0])

    def read_inside(self, shard: int, wanted: list[tuple[Row, str]]) -> list[BlobOrError]:
        """Do as `read_shard` does for some rows' other files, each by its `FieldFile.inside`."""
        raise NotImplementedError

    def has_file(self, file: FieldFile) -> bool:
        """Tell whether a field's file may be there, without reading it."""
        return bool(file.inside) or self.storage.exists(file.path)

    def examples(self, count: int = _FILES_TRIED) -> list[Row]:
        """Return a few rows, enough to tell a wrong name. They take only one shard to read."""
        first = self.rows(range(min(len(self), count)))
        return [row for row in first if row.shard == first[0].shard]

    @cached_property
    def waits_for_servers(self) -> bool:
        """Whether a row may take a request of its own. A batch's rows are then read apart."""
        return not self.is_local

    def window(self, asked: Window) -> Window:
        """Return how many shards are mixed at a time, given the user's `shard_window`."""
        return "all"

    def check_files(self) -> None:  # noqa: B027 (optional)
        """Fail if the rows' images or videos are not where they should be."""

    def fetch_ahead(self, shards: Sequence[int]) -> None:  # noqa: B027 (optional)
        """Start to download the shards that the plan is drawing from and will draw from next."""

    def indexing_jobs(self) -> Sequence[Callable[[], object]]:
        """Return calls that fill the caches which `read` would fill."""
        return ()

    def notes(self) -> dict[str, str]:
        """Return facts for `summary()`."""
        captions = dict.fromkeys(n for _, names, _ in self.packed.meta["forms"] for n in names)
        notes = {"source": f"{self.kind}, {self}", "captions": ", ".join(captions) or "none"}
        for each in self.packed.meta["joins"]:
            counts = f"{each['unmatched']:,} of {each['rows']:,} rows are unmatched"
            notes[f"joined with {each['name']}"] = f"by {each['by']}; {counts}"
        return notes

    def row_id(self, row: Row) -> str:
        """Name a row. The name stays when the data is moved."""
        cells = row.cells
        name = cells.get(GIVEN_ID) or self.id_of(row.shard, cells.get(PUBLIC_NAME, row.media_name))
        repeat = self.packed["repeats"][row.number] if self.ids_repeat else 0
        name = f"{name}#{repeat + 1}" if repeat else name
        part = self.packed["parts"][row.number] if self.options.split_videos else 0
        return f"{name}@{part + 1}" if part else name

    # The rest reads the index and the files.

    @cached_property
    def ids_repeat(self) -> bool:
        """Whether several rows may have one id. The later ones are then numbered."""
        return self.names_repeat or bool(self.options.columns.get("id"))

    def scan(
        self,
        file: int,
        table: RowFile,
        columns: Columns,
        keys: Iterable[str],
        report: IndexReport | None = None,
        seen: Counter[int] | None = None,
    ) -> Iterator[tuple[BlockRows, list[str]]]:
        """Yield the blocks of an opened file, with some of its columns and their `media_names`.

        `seen` counts the ids of the earlier rows, if a join needs them.
        """
        public, seen = self.public_names(file, table, columns), Counter() if seen is None else seen

        def own_ids(rows: BlockRows) -> list[str]:
            ids = list(self.ids_of(file, rows.block, rows.cells(NAME)))
            for row, stamp in enumerate(stamps_of_texts(ids).tolist() if self.names_repeat else ()):
                seen[stamp] += 1
                ids[row] += f"#{seen[stamp]}" if seen[stamp] > 1 else ""
            return ids

        for rows in columns.blocks(table, keys, report):
            names = self.media_names(file, rows, columns)
            rows.derived[NAME] = partial(lambda own, _: public(own), names)
            rows.derived |= {PATH: partial(self.paths_of, file, columns), OWN_ID: own_ids}
            yield rows, names

    def read_all(self, rows: list[Row]) -> list[BlobOrError]:
        """Do as `read_shard` does, for the rows of a batch."""
        return by_groups(self.read_shard, [row.shard for row in rows], rows)

    def read(self, row: Row) -> Blob:
        """Read one row's file, or raise `BadSampleError`."""
        return only(self.read_shard(row.shard, [row]))

    def field_files(self, row: Row) -> dict[str, FieldFile | None]:
        """Return where each of a row's fields lies, or None if its cell is empty."""
        files: dict[str, FieldFile | None] = {}
        for name in self.options.fields:
            if not (cell := row.cells[FIELD + name]):
                files[name] = None
            elif cell.startswith(INSIDE):
                files[name] = FieldFile(self.path(row), cell[1:])
            else:
                files[name] = FieldFile(self.loose_path(self.file_of(row.shard), cell))
        return files

    def loose_path(self, file: int, written: str) -> str:
        """Return where a field's path in one of the source's own `paths` leads."""
        return without_dots(self.location(file).of(written))

    def read_files(self, files: list[tuple[Row, FieldFile]]) -> list[BlobOrError]:
        """Do as `read_all` does, for some rows' other files."""

        def read(shard: int | None, own: list[tuple[Row, FieldFile]]) -> list[BlobOrError]:
            if shard is None:
                return [or_error(self._open_loose, file.path) for _, file in own]
            return self.read_inside(shard, [(row, file.inside) for row, file in own])

        return by_groups(read, [row.shard if file.inside else None for row, file in files], files)

    def _open_loose(self, path: str) -> Blob:
        return open_sample(self.storage, path, in_parts=self.options.kind == "videos")

    def __len__(self) -> int:
        return len(self.packed["shards"])

    def identities(self, *, numbers_repeats: bool = True) -> Identities:
        """List all rows as a later run can know them. Unless numbered, a file's share one key."""
        packed, rows = self.packed, Identities.from_arrays(self.packed)
        counts = [packed[n] if n in packed else np.empty(0, int) for n in ("repeats", "parts")]
        if numbers_repeats and self.numbers_lines and not self.ids_repeat:
            return rows.with_repeats_numbered()  # Several lines may name one image.
        if numbers_repeats and any(own.any() for own in counts):
            return replace(rows, keys=numbered(rows.keys, *counts))
        return rows

    def rows(self, numbers: Sequence[int] | Array) -> list[Row]:
        """Return a batch of rows."""
        if not len(numbers):  # An index without rows lacks the arrays.
            return []
        packed, forms, places = self.packed, self._forms, np.asarray(numbers, np.intp)
        columns = (packed[name][places].tolist() for name in _ROW_ARRAYS)
        decoded = map(_decode_cells, packed.take("cells", places))
        rows = []
        for number, values, form, shard, height, width, ratio in zip(
            places.tolist(), decoded, *columns, strict=True
        ):
            names, rule = forms[form]
            cells = dict(zip(names, values, strict=True))
            size = (height, width) if height and width else None
            rows.append(Row(number, shard, cells[MEDIA_NAME], rule, cells, size, ratio))
        return rows

    def row(self, number: int) -> Row:
        """Return one row."""
        return self.rows([number])[0]

    def meta(self, row: Row) -> dict[str, Any]:
        """Return a row's values in the columns of `keep`."""
        if not (kinds := self.packed.meta["kinds"]):
            return {}
        return {name: as_kind(row.cells[KEPT + name], kind) for name, kind in kinds.items()}

    @cached_property
    def report(self) -> IndexReport:
        """What indexing left out."""
        return IndexReport.unpack(self.packed)

    @property
    def shard_count(self) -> int:
        """How many shards have rows."""
        return len(self.packed["shard_homes"])

    def file_of(self, shard: int) -> int:
        """Return the place in `paths` that a shard belongs to."""
        return int(self.packed["shard_homes"][shard])

    @cached_property
    def _forms(self) -> list[tuple[list[str], CaptionRule]]:
        """The names of each kind of row's cells, and its caption rule."""
        return [(names, CaptionRule(*rule)) for names, *rule in self.packed.meta["forms"]]


class LooseSource(Source):
    """A source whose rows name their images or videos by path."""

    of_either_kind: ClassVar[frozenset[str]] = frozenset()
    """The extensions of files that are images or videos, whichever is wanted."""

    @abstractmethod
    @override
    def location(self, file: int) -> Location: ...

    @override
    def path(self, row: Row) -> str:
        return self.location(self.file_of(row.shard)).of(row.media_name)

    def relative_path(self, file: int, name: str) -> str:
        """Return a path as it is written, below its table's folder if tables lie in several."""
        folder = "" if self.options.root else self.short_names[file].rpartition("/")[0]
        return join(folder, name) if folder else name

    def examples(self, count: int = _FILES_TRIED) -> list[Row]:
        """Return a few rows from all over."""
        return self.rows(evenly_spaced(len(self), count))

    @override
    def read_shard(self, shard: int, rows: list[Row]) -> list[BlobOrError]:
        return [or_error(self._read_file, row) for row in rows]

    def _read_file(self, row: Row) -> Blob:
        return self._open_loose(self.path(row))

    @override
    def read_header(self, row: Row) -> Blob:
        return read_header(self.storage, self.path(row))

    @override
    def check_files(self) -> None:
        paths = list(map(self.path, self.examples()))
        require_any(self.storage, paths, "Check the folder that the paths start from.")

    def media_names(self, file: int, rows: BlockRows, columns: Columns) -> list[str]:
        """Return the paths, and drop the videos among images or the images among videos."""
        names = self._paths_in(file, rows, columns.roles["media"])
        kind, either = self.options.kind, self.of_either_kind
        is_other = [
            media_kind(n) not in (kind, None) and extension_of(n) not in either for n in names
        ]
        rows.drop(np.array(is_other), OF_THE_OTHER_KIND[kind])
        return names

    def split_keys(self, file: int, block: Block, names: list[str]) -> Sequence[str]:
        """Return the paths, so that all rows of one file share a split."""
        return [self.relative_path(file, name) for name in names]

    @property
    @override
    def split_keys_move(self) -> bool:
        return not self.numbers_lines and not (self.is_table and self.options.root)

    @override
    def ids_of(self, file: int, block: Block, names: list[str]) -> Sequence[str]:
        return self.split_keys(file, block, names)

    @override
    def containers_of(
        self, file: int, block: Block, names: list[str]
    ) -> tuple[Sequence[str], Sequence[str]]:
        return folders_and_names(self.split_keys(file, block, names))

    @override
    def describe_container(self, file: int, container: str) -> tuple[str, str]:
        # Ids begin with the file's folder only if the data lies in several.
        below = join(container, "").removeprefix(self.relative_path(file, "")) if container else ""
        return container, place_of(self.location(file).of(below + "."))

    @override
    def paths_of(self, file: int, columns: Columns, rows: BlockRows) -> list[str]:
        if self.storage.rules.reads_published_forms:
            return list(map(self.location(file).of, rows.cells(NAME)))
        return [self.relative_path(file, name) for name in rows.cells(NAME)]

    @override
    def files_of(self, file: int, rows: BlockRows) -> Iterable[str]:
        return rows.cells(PATH)

    @override
    def home_of(self, file: int) -> str:
        return str(self.location(file))

    @override
    def revisions_of(self, files: Iterable[int], names: Iterable[str]) -> Array:
        location = cache(self.location)
        paths = [location(file).of(name) for file, name in zip(files, names, strict=True)]
        return np.asarray(file_states(self.storage, paths)["revision"])

    @override
    def measurer(self, file: int) -> Measurer:
        location = self.location(file)
        return lambda _, name: measure_file(self.storage, location.of(name), self.options.kind)

    @property
    @override
    def is_local(self) -> bool:
        return not any(is_remote(self.path(row)) for row in self.examples())

    @override
    def id_of(self, shard: int, name: str) -> str:
        return self.relative_path(self.file_of(shard), name)

    def _paths_in(self, file: int, rows: BlockRows, column: str) -> list[str]:
        return rows.names(column, exact=True)


class TarSource(TarReaderMixin, Source):
    """A source whose shards are tars. Subclasses also say where each lies and what it is called."""

    @abstractmethod
    @override
    def shard_path(self, shard: int) -> str: ...

    @abstractmethod
    def shard_name(self, shard: int) -> str:
        """Return a tar's name in sample ids, which stays when the data is moved."""

    @property
    def is_read_whole(self) -> bool:
        """Whether some of the tars have to be unpacked or piped."""
        names = map(self.shard_name, range(self.shard_count))
        return any(map(is_gzipped, names)) or any(map(is_pipe, self.paths))

    @override
    def path(self, row: Row) -> str:
        return self.shard_path(row.shard)

    def location(self, file: int) -> Location:
        """Take the tar for a folder, so that `../` leads to the files beside it."""
        return Location(without_query(self.paths[file]))

    @override
    def read_inside(self, shard: int, wanted: list[tuple[Row, str]]) -> list[BlobOrError]:
        tar = self.shard_path(shard)
        members = self._members(tar, [name for _, name in wanted])
        for place, (row, name) in enumerate(wanted):
            if name == stem_of(row.media_name) + ANY_EXTENSION:
                remedy = "`.*` fits the sample's own file too; name the extension"
                members[place] = BadSampleError(f"{tar}:{name}", "several members", remedy)
        return self._tars.read_all(tar, members)

    @override
    def has_file(self, file: FieldFile) -> bool:
        if not file.inside:
            return super().has_file(file)
        (member,) = self._members(file.path, [file.inside], warn=False)
        return isinstance(member, Member) or member.reason != "missing member"

    @cached_property
    @override
    def waits_for_servers(self) -> bool:
        return any(map(is_remote, self.paths))

    def window(self, asked: Window) -> Window:
        """Keep to the default window if tars are read whole."""
        return None if asked == "all" and self.is_read_whole else asked

    def indexing_jobs(self) -> Sequence[Callable[[], object]]:
        """Return a call for each tar, which lists its members."""
        return [partial(self._index_tar, shard) for shard in range(self.shard_count)]

    @property
    @override
    def is_local(self) -> bool:
        return not (is_remote(tar := self.shard_path(0)) or is_pipe(tar))

    @override
    def id_of(self, shard: int, name: str) -> str:
        return f"{self.shard_name(shard)}:{name}"

    def _members(
        self, tar: str, names: list[str], warn: bool = True
    ) -> list[Member | BadSampleError]:
        """Find members whose extensions may be in another case, or be `.*`."""
        found, kinds = self._tars.find_all(tar, names, warn=warn), ("images", self.options.kind)
        places = [place for place, each in enumerate(found) if not isinstance(each, Member)]
        parts = [plain_name(names[place]).rpartition(".") for place in places]
        keys = [key for key, _, _ in parts]
        alike = self._tars.index(tar, warn=False).members_of(keys) if places else []
        for place, (_, _, own), members in zip(places, parts, alike, strict=True):
            wanted = [e for e in members if media_kind(f".{e}") in kinds] if own == "*" else [own]
            fitting = [members[e.lower()] for e in wanted if e.lower() in members]
            if len(fitting) > 1:
                remedy = f"it may be any of {wanted}; keep one, or name the extension"
                found[place] = BadSampleError(f"{tar}:{names[place]}", "several members", remedy)
            elif fitting:
                found[place] = fitting[0]
        return found

    def _index_tar(self, shard: int) -> None:
        self._tars.index(self.shard_path(shard))
