"""What every source offers a recipe, and what it tells the indexer."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import msgspec
import numpy as np

from lit_data.arrays import Array, Size
from lit_data.datasets.sharded import Window
from lit_data.readers.media import Measures
from lit_data.readers.rows import RowFile
from lit_data.readers.tables import Block
from lit_data.sources.captions import CaptionRule, folder_of
from lit_data.sources.columns import SIDES, Columns
from lit_data.sources.options import SourceOptions
from lit_data.sources.row_filter import RowFilter
from lit_data.sources.values import as_kind
from lit_data.storage.files import Blob, Storage, is_pipe, is_remote
from lit_data.storage.index_cache import revisions
from lit_data.storage.packed import PackedIndex
from lit_data.storage.shard_lists import short_names

FILE = "\0file"
"""The cell that names a row's file, under a name that no user's column has."""

PUBLIC_NAME, ORIGINAL_SIZE = "\1name", ("\1height", "\1width")
"""The cells of `Row.public_name` and `Source.original_size`, in the rows that need them."""


class Row(NamedTuple):
    """One row of a source.

    Attributes:
        number: Its place in the source's arrays.
        shard: Its shard's number.
        file: What its image or video is called there: a path, a member, a key or a number.
        rule: Where its caption comes from.
        cells: The stored columns.
    """

    number: int
    shard: int
    file: str
    rule: CaptionRule
    cells: dict[str, Any]

    @property
    def public_name(self) -> str:
        """Its `file`, without the secrets of a URL."""
        return str(self.cells.get(PUBLIC_NAME, self.file))


class Source(ABC):
    """The usable rows of some files, in their order. It holds no open file.

    `index_source` fills in `packed`. For each row that has `heights`, `widths` (0 if unknown),
    `ratios`, `weights`, `shards`, `lines` and the `hashes` that decide its split, and for videos
    `frame_counts`, `rates`, `starts` and `ends`.

    Attributes:
        paths: The files or folders that it was given.
        measures_all: Whether its files are measured even where its tables give their sizes.
        unused: Counts of the files in its folders that it makes no row of, by reason.
    """

    kind: ClassVar[str]
    """What `summary()` calls it."""

    names_repeat: ClassVar[bool] = False
    """Whether several rows may name one file. Their ids are then numbered."""

    stored: ClassVar[tuple[str, ...]] = ()
    """Which of the columns that it reads for itself stay in the rows' cells."""

    is_sharded: ClassVar[bool] = True
    """Whether its files lie inside others, which cost more to open than to read on in."""

    packed: PackedIndex

    def __init__(self, storage: Storage, paths: Sequence[str], options: SourceOptions) -> None:
        self.storage, self.paths, self.options = storage, paths, options
        self.media_kind, self.measures_all = options.kind, storage.measures_all
        self.unused: dict[str, int] = {}

    def __str__(self) -> str:
        more = len(self.paths) - 1
        return self.short_names[0] + (f" and {more:,} more" if more else "")

    @cached_property
    def short_names(self) -> list[str]:
        """The `paths` without the folder that all share."""
        return short_names(self.paths)

    # For recipes

    def __len__(self) -> int:
        return len(self.packed["shards"])

    def row(self, number: int) -> Row:
        """Return one row."""
        packed = self.packed
        names, *rule = packed.meta["forms"][packed["forms"][number]]
        cells = msgspec.msgpack.decode(packed["cells"][packed.span("cells.starts", number)].data)
        named = dict(zip(names, cells, strict=True))
        return Row(number, int(packed["shards"][number]), cells[0], CaptionRule(*rule), named)

    def sample_id(self, row: Row) -> str:
        """Name a row. The name stays when the data is moved."""
        repeat = self.packed["repeats"][row.number] if self.names_repeat else 0
        return f"{self.name_of(row)}#{repeat + 1}" if repeat else self.name_of(row)

    @abstractmethod
    def name_of(self, row: Row) -> str:
        """Name a row's file."""

    @abstractmethod
    def read(self, row: Row) -> Blob:
        """Return a row's image or video, or raise `BadSampleError`."""

    def read_header(self, row: Row) -> Blob:
        """Return as much of a row's file as tells its size and orientation."""
        return self.read(row)

    @property
    def needs_probe(self) -> bool:
        """Whether the index has anything that only the files themselves can confirm."""
        return bool(self.packed.meta["has_recorded_sizes"])

    @property
    def is_local(self) -> bool:
        """Whether its images or videos lie on this machine's disks."""
        return not any(is_remote(path) or is_pipe(path) for path in self.paths)

    def size(self, row: Row) -> Size | None:
        """Return the height and width that a row's file must have, if they are known."""
        height, width = (int(self.packed[side][row.number]) for side in ("heights", "widths"))
        return (height, width) if height and width else None

    def original_size(self, row: Row) -> Size | None:
        """Return the size that a row's image had before it was resized for the data set."""
        height, width = map(row.cells.get, ORIGINAL_SIZE)
        return (height, width) if height and width else None

    def ratio(self, row: Row) -> float:
        """Return the height / width by which a row was given its bucket."""
        return float(self.packed["ratios"][row.number])

    def smaller_than(self, sizes: Sequence[Size], numbers: Array) -> Array:
        """Tell which rows are lower or narrower than the one of some sizes that each numbers."""
        heights, widths = np.array(sizes, np.int32).T
        is_lower = self.packed["heights"] < heights[numbers]
        return np.asarray(is_lower | (self.packed["widths"] < widths[numbers]))

    def caption(self, row: Row, draw: float | None) -> str:
        """Return a row's caption for a uniform draw in 0..1, or without one the likeliest."""
        return row.rule.caption(row.cells, draw)

    def meta(self, row: Row) -> dict[str, Any]:
        """Return a row's values in the columns of `keep`."""
        kinds = self.packed.meta["kinds"]
        return {name: as_kind(row.cells[f"\0{name}"], kind) for name, kind in kinds.items()}

    def window(self, asked: Window) -> Window:
        """Return how many shards are mixed at a time, given the user's wish."""
        return "all"

    def check_files(self) -> None:  # noqa: B027 (optional)
        """Fail if the rows' files are not where they should be."""

    def fetch_ahead(self, shards: Sequence[int]) -> None:  # noqa: B027 (optional)
        """Hear which shards the plan is drawing from and will draw from next."""

    def indexing_jobs(self) -> Sequence[Callable[[], object]]:
        """Return calls that fill the caches which `read` would fill."""
        return ()

    def notes(self) -> dict[str, str]:
        """Return facts for `summary()`."""
        captions = dict.fromkeys(
            name for _, names, _ in self.packed.meta["forms"] for name in names
        )
        notes = {"source": f"{self.kind}, {self}", "captions": ", ".join(captions) or "none"}
        return notes | self._note_on_sizes()

    def _note_on_sizes(self) -> dict[str, str]:
        is_probed = self.measures_all and not self.storage.measures_all
        return {"sizes": "measured, as some were recorded before a rotation"} if is_probed else {}

    @property
    def left_out(self) -> dict[str, int]:
        """The rows and files that are not used, by reason."""
        return dict(Counter(self.packed.meta["left_out"]) + Counter(self.unused))

    @property
    def faults(self) -> dict[str, str]:
        """The first case of each of those reasons that is a fault in the files."""
        return dict(self.packed.meta["faults"])

    @property
    def bad(self) -> dict[str, int]:
        """The counts of those reasons."""
        return {reason: self.packed.meta["left_out"][reason] for reason in self.faults}

    def bad_cases(self) -> Iterator[tuple[str, str]]:
        """Yield each reason of `faults` with every case of it that the index names."""
        named = dict.fromkeys(self.packed.strings("bad_reasons"))
        yield from (item for item in self.faults.items() if item[0] not in named)
        yield from zip(*map(self.packed.strings, ("bad_reasons", "bad_cases")), strict=True)

    @property
    def shard_count(self) -> int:
        """How many shards have rows."""
        return len(self.packed["shard_homes"])

    def file_of(self, shard: int) -> int:
        """Return the place in `paths` that a shard belongs to."""
        return int(self.packed["shard_homes"][shard])

    def shard_name(self, shard: int) -> str:
        """Return what `shards_of` called a shard."""
        return self.packed.string("shard_names", shard)

    # For the indexer. `file` is a place in `paths`.

    def settings(self) -> Any:
        """Return, as JSON values, what the index depends on beside the options and `revisions`."""
        return self.paths

    def revisions(self) -> list[str]:
        """Return for each path a string that changes when its rows may."""
        return revisions(self.storage, self.paths)

    def contents(self) -> Iterator[tuple[str, str]]:
        """Yield the short name and the path of each file that the rows are read from."""
        return zip(self.short_names, self.paths, strict=True)

    @abstractmethod
    def open_file(self, file: int) -> tuple[RowFile, Columns | None]:
        """Open a file's rows and find their columns. A file without rows needs none."""

    def file_names(self, file: int, rows: RowFilter, columns: Columns) -> list[str]:
        """Return what each row's file is called, and drop the rows that have none."""
        return rows.names(columns.roles["media"])

    def public_names(
        self, file: int, table: RowFile, columns: Columns
    ) -> Callable[[list[str]], list[str]]:
        """Return a function that takes the secrets out of the names of a file's rows."""
        return lambda names: names

    def shards_of(self, file: int, rows: RowFilter, columns: Columns) -> tuple[int, Sequence[str]]:
        """Return the file that a block's shards belong to, and the name of each row's shard."""
        return file, [""] * len(rows.kept)

    def weight_of(self, file: int) -> float:
        """Return what the weights of a file's rows are multiplied by."""
        return 1.0

    def home_of(self, file: int) -> str:
        """Return where the files that a file's rows name are looked for, if that can vary."""
        return ""

    def split_keys(self, file: int, block: Block, names: list[str]) -> Sequence[str]:
        """Return what decides each row's split: its id, less the folders of its shard.

        Those are left out because adding a shard elsewhere may lengthen them.
        """
        shard = self.short_names[file].rpartition("/")[2]
        return [f"{shard}:{name}" for name in names]

    def folders_of(self, file: int, names: list[str]) -> list[str]:
        """Return the name of the folder that each row's file lies in."""
        return list(map(folder_of, names))

    @abstractmethod
    def measurer(self, file: int, columns: Columns) -> Callable[[str, str], Measures]:
        """Return a function from a shard's name and a file's to its measures, for rising rows."""

    def is_slow_to_index(self, table: RowFile, columns: Columns | None) -> bool:
        """Tell by the first file whether several should be measured side by side."""
        has_sides = columns and all(side in columns.roles for side in SIDES)
        return self.options.kind == "videos" or not has_sides or self.measures_all
