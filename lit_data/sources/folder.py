"""Folders of images or videos, with a caption file beside each."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import compress
from typing import Any

import numpy as np
from typing_extensions import override

from lit_data.arrays import Array, evenly_spaced
from lit_data.errors import BadSampleError, or_error
from lit_data.features.store import is_of_a_store
from lit_data.parallel import thread_map
from lit_data.readers.media import media_kind
from lit_data.readers.rows import BLOCK_ROWS, Record, RowFile, decode_json_member
from lit_data.readers.tables import Block
from lit_data.readers.text import caption_file_of, caption_files, decode_caption
from lit_data.sources.cells import NAME, BlockRows
from lit_data.sources.columns import ColumnError, ColumnFinder, Columns
from lit_data.sources.derived import partitions_of
from lit_data.sources.options import SIDES, USUAL_NAMES, CaptionRule, SourceOptions, usual_columns
from lit_data.sources.source import LooseSource, Row
from lit_data.storage.changes import Memo, has_revision, is_as_indexed, mixed, stamps_of_texts
from lit_data.storage.files import Blob, Location, Storage, changed_during_run, is_remote, join
from lit_data.storage.folders import files_below, list_folder, revision_of_files, states_below
from lit_data.storage.remote import is_http

_FILE = "file"
_REMOTE_THREADS = _READS_PER_LOOK_UP = 16
_JSON_FILES_TRIED = 256


class FolderSource(LooseSource):
    """A row is a file below one of some folders. Its columns come from the files beside it.

    `chosen` has the names that a glob matched, for each folder that it picked files from.
    """

    kind = "folder"
    lists_every_file = True

    def __init__(
        self,
        storage: Storage,
        paths: Sequence[str],
        options: SourceOptions,
        chosen: Mapping[str, Sequence[str]],
    ) -> None:
        super().__init__(storage, paths, options)
        # One string for each folder is much cheaper than a list to send to workers.
        self.chosen = {folder: "\0".join(names) for folder, names in chosen.items()}

    @override
    def location(self, file: int) -> Location:
        return Location(self.paths[file])

    def relative_path(self, file: int, name: str) -> str:
        """Return a path below its folder, or among several below the one that holds all."""
        return f"{self.short_names[file]}/{name}" if len(self.paths) > 1 else name

    @override
    def paths_of(self, file: int, columns: Columns, rows: BlockRows) -> list[str]:
        if not self.storage.rules.reads_published_forms:
            return super().paths_of(file, columns, rows)
        start = join(self.paths[file], "")  # A listing has no absolute paths, which spares time.
        return [start + name for name in rows.cells(NAME)]

    @override
    def settings(self) -> Any:
        return [self.paths, self.chosen]

    def home_of(self, file: int) -> str:
        """Return the names that a glob picked, as they decide which files are measured."""
        return self.chosen.get(self.paths[file], "")

    def revisions(self) -> list[str]:
        """Cover every file, as captions are edited in place."""
        return [revision_of_files(self.storage, path, self._files_in(path)) for path in self.paths]

    def _read_file(self, row: Row) -> Blob:
        """Read a row's file, and fail if it is no longer the one that its caption was read with."""
        blob, packed = super()._read_file(row), self.packed
        state = int(packed["file_revision"][row.number]), int(packed["file_identity"][row.number])
        is_same = is_as_indexed(blob, *state)
        # An object store's answer tells only the size, so now and then it is asked for more.
        if not (blob.status or row.number % _READS_PER_LOOK_UP or is_http(blob.name)):
            is_same = is_same and has_revision(self.storage, blob.name, state[0])
        if not is_same:
            raise changed_during_run(blob.name)
        return blob

    def open_file(self, file: int) -> tuple[RowFile, Columns | None]:
        """List a folder, and find the columns that the files beside its images provide."""
        folder = self.paths[file]
        table = FolderRows(self.storage, folder, self._files_in(folder), self._chosen_in(folder))
        kinds, options = table.caption_kinds, self.options
        rule = CaptionRule(kinds[:1]) if kinds else None
        if not self.storage.rules.follows_sidecars:  # The JSON is then read only if it must be.
            with suppress(ColumnError):
                columns = ColumnFinder(table, options).columns({"media": _FILE}, rule)
                if not columns.absent:
                    return table, columns
        keys = table.add_json_keys()
        # A `weight` in the JSON is too likely to be something else.
        own = [name for name in table.names if name.lower() != "weight" or name not in keys]
        finder = ColumnFinder(table, options, own)
        columns = finder.columns({"media": _FILE}, rule)
        if options.caption or not kinds:
            return table, columns
        # As in a tar, a `caption` in the JSON counts only for an image without a caption file.
        in_json = [key for key in usual_columns(keys, "caption") if key not in kinds]
        others = dict.fromkeys(kinds[1:], True)
        if len(in_json) == 1 and len(table.caption_files()) < len(table.media):
            others[in_json[0]] = False
        return table, columns._replace(other_captions=others)

    def _chosen_in(self, folder: str) -> list[str] | None:
        return self.chosen[folder].split("\0") if folder in self.chosen else None

    def _files_in(self, folder: str) -> list[str]:
        if folder in self.chosen:
            return list_folder(self.storage, folder).files
        return [name for name in files_below(self.storage, folder) if not is_of_a_store(name)]


class FolderRows(RowFile):
    """The images and videos among a folder's `files`, or the `chosen` ones."""

    name_columns = (_FILE,)

    def __init__(
        self, storage: Storage, path: str, files: Sequence[str], chosen: Sequence[str] | None = None
    ) -> None:
        super().__init__(storage, path)
        kinds = list(map(media_kind, files))
        self.media = list(compress(files, kinds) if chosen is None else filter(media_kind, chosen))
        others = [name for name, kind in zip(files, kinds, strict=True) if not kind]
        stems = {*self.media, *(name.rpartition(".")[0] for name in self.media)}
        beside = {name: ending for name in others if (ending := _ending_of(name, stems))}
        endings = defaultdict[str, list[str]](list)
        for name, ending in beside.items():
            endings[ending].append(name)
        self._beside = {
            e: caption_files(endings[e], f".{e}") for e in sorted(endings.keys() - {_FILE})
        }
        self._files, self._json_keys = files, list[str]()
        if chosen is None and len(others) > len(beside):
            self.left_out["files of other kinds"] = len(others) - len(beside)

    @property
    def names(self) -> list[str]:
        """`file`, the extensions of the files beside the images or videos, and any JSON keys."""
        extensions = (each for each in self._beside if "." not in each)
        return list(dict.fromkeys([_FILE, *extensions, *self._json_keys]))

    @property
    def further_names(self) -> list[str]:
        """The longer endings of such files, as that of `a.short.txt`."""
        return [each for each in self._beside if "." in each]

    @property
    def partitions(self) -> set[str]:
        """Those in the paths of the images or videos."""
        folders = {self.path, *(name.rpartition("/")[0] for name in self.media if "=" in name)}
        return {name for folder in folders for name in partitions_of(folder)}

    @property
    def caption_kinds(self) -> list[str]:
        """The extensions of the caption files, with `txt` first."""
        kinds = (each for each in self._beside if each in USUAL_NAMES["caption"])
        return sorted(kinds, key=lambda each: each != "txt")

    def caption_files(self) -> dict[str, str]:
        """Return a caption file for each image or video that has one."""
        kinds = [self._beside[kind] for kind in reversed(self.caption_kinds)]
        pairs = ((name, caption_file_of(name, files)) for files in kinds for name in self.media)
        return {name: file for name, file in pairs if file}

    def read_text(self, name: str) -> str:
        """Return the text of one of the folder's files."""
        return decode_caption(self.storage.read_sample(join(self.path, name)))

    def add_json_keys(self) -> list[str]:
        """Make columns of the keys that some of the `.json` files have. Sizes stay measured."""
        some = (self.media[n] for n in evenly_spaced(len(self.media), _JSON_FILES_TRIED))
        found = (or_error(self._json_of, name) for name in some)
        keys = (key for record in found if isinstance(record, dict) for key in record)
        self._json_keys = [key for key in dict.fromkeys(keys) if key not in SIDES]
        return self._json_keys

    def blocks(self, names: Sequence[str]) -> Iterator[Block]:
        """Yield the files, each with what is in those beside it. Only changed ones are read."""
        self.faults, names = [], list(dict.fromkeys([_FILE, *names]))
        settings = [self.path, names, list(self._beside), self.storage.index_settings]
        with Memo(self.storage, "folder-rows-1", settings) as memo:
            for start in range(0, len(self.media), BLOCK_ROWS):
                found = self._rows(names, self.media[start : start + BLOCK_ROWS], memo)
                self.faults += [row for row in found if isinstance(row, BadSampleError)]
                if rows := {n: row for n, row in enumerate(found, start) if isinstance(row, list)}:
                    columns = map(list, zip(*rows.values(), strict=True))
                    yield Block(list(rows), dict(zip(names, columns, strict=True)))

    def states(self, block: Block) -> Array:
        """Return the `FILE_STATE` of each of a block's images or videos."""
        return self._states_of(block.columns[_FILE])

    def where(self, block: Block, row: int) -> str:
        """Return a file's path."""
        return join(self.path, block.columns[_FILE][row])

    @cached_property
    def _states(self) -> tuple[dict[str | None, int], Array]:
        """Each file's place, and the states. The last one stands for a file that is not there."""
        states = states_below(self.storage, self.path, self._files)
        places: dict[str | None, int] = {name: place for place, name in enumerate(self._files)}
        return places, np.append(states, np.zeros(1, states.dtype))

    def _states_of(self, names: Iterable[str | None]) -> Array:
        places, states = self._states
        return np.asarray(states[[places.get(name, -1) for name in names]])

    def _rows(self, columns: Sequence[str], names: list[str], memo: Memo) -> list[Any]:
        """Return each file's cells, or why they cannot be read."""
        if set(columns) == {_FILE}:
            return [[name] * len(columns) for name in names]

        def read(places: list[int]) -> Iterator[Any]:
            row, some = partial(or_error, self._row, columns), (names[n] for n in places)
            return thread_map(row, some, _REMOTE_THREADS, when=is_remote(self.path) or None)

        revisions = (
            self._states_of(caption_file_of(name, files) for name in names)["revision"]
            for extension, files in self._beside.items()
            if extension in (*columns, "json")
        )
        return memo.values(mixed(stamps_of_texts(names), *revisions), read)

    def _row(self, columns: Sequence[str], name: str) -> list[Any]:
        texts = [column for column in columns if column in self._beside]
        record = self._json_of(name) if len(texts) + 1 < len(columns) else {}
        for column in texts:
            blob = self._read_beside(name, column)
            record[column] = blob and decode_caption(blob)
        return list(map((record | {_FILE: name}).get, columns))

    def _json_of(self, name: str) -> Record:
        return decode_json_member(blob) if (blob := self._read_beside(name, "json")) else {}

    def _read_beside(self, name: str, extension: str) -> Blob | None:
        other = caption_file_of(name, self._beside.get(extension, {}))
        return self.storage.read_sample(join(self.path, other)) if other else None


def _ending_of(name: str, stems: Collection[str]) -> str | None:
    """Return what a file's name adds to one of some stems, such as `txt` or `short.txt`."""
    start = name.rpartition(".")[0]
    start = start if start in stems else start.rpartition(".")[0]
    ending = name[len(start) + 1 :].lower()
    return ending if start in stems and "/" not in ending else None
