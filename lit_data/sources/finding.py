"""From paths, folders, globs and URLs to the source that reads them."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import islice

from lit_data.errors import LitDataError, NoDataError
from lit_data.readers.media import extension_of
from lit_data.readers.parquet import ParquetRows
from lit_data.readers.tables import open_table
from lit_data.sources.base import Source
from lit_data.sources.columns import USUAL_NAMES, ColumnError, ColumnFinder
from lit_data.sources.folder import FolderRows, FolderSource
from lit_data.sources.folder_checks import ambiguous, require_one_split, require_one_table_each
from lit_data.sources.formats import Format, format_by_name, format_of, head_of
from lit_data.sources.loose import (
    InfinitySource,
    TableSource,
    first_records,
    has_image_path,
    open_rows,
)
from lit_data.sources.manifest import ManifestSource
from lit_data.sources.manifest_file import KEY_COLUMNS, names_a_table
from lit_data.sources.options import SourceOptions
from lit_data.sources.parquet import ParquetSource
from lit_data.sources.webdataset import WebDatasetSource
from lit_data.storage.files import Storage, is_remote, join
from lit_data.storage.folders import files_below, is_folder
from lit_data.storage.remote_options import is_http
from lit_data.storage.shard_lists import matches, once_each, without_query

_TABLES: tuple[Format, ...] = ("parquet", "jsonl", "csv")
_IMAGEFOLDER_TABLES = ("metadata.jsonl", "metadata.csv", "metadata.parquet")
_INFINITY_KEYS = ("h_div_w", "long_caption")
_ROWS_TRIED = 8
_WHAT_OPENS = (
    "Give WebDataset tars, Parquet files, a CSV, TSV or JSONL table of files, a STARFlow manifest, "
    "or a folder of images or videos."
)

_Found = tuple[type[Source], str]


def find_source(storage: Storage, patterns: Sequence[str], options: SourceOptions) -> Source:
    """Return the source of some files, not yet indexed.

    Raises:
        LitDataError: If the files are of an unknown kind, or of several.
    """
    found: list[_Found] = []
    chosen: defaultdict[str, list[str]] = defaultdict(list)
    finder = _Finder(storage, patterns, options)
    paths = [path for pattern in patterns for path in finder.data_among(matches(storage, pattern))]
    for path in once_each(paths, "files"):
        if format_by_name(path) == "media":
            folder, _, name = path.rpartition("/")
            chosen[folder].append(name)
        elif finder.is_folder(path):
            found += finder.in_folder(path.removesuffix("/"))
        else:
            found += finder.of_file(path)
    found += [(FolderSource, folder) for folder in chosen]

    if not found:
        raise LitDataError(f"{paths[0]} has no rows. Check the path.")
    kinds = dict(reversed(found))
    if len(kinds) > 1:
        listed = " and ".join(f"{path} ({kind.kind})" for kind, path in kinds.items())
        raise LitDataError(
            f"The data is of several kinds: {listed}. Give one kind; `MixedDataModule` joins them."
        )
    kind, paths = found[0][0], list(dict.fromkeys(path for _, path in found))
    if kind is FolderSource:
        return FolderSource(storage, paths, options, chosen)
    return kind(storage, paths, options)


class _Finder:
    """Opens the first file of each format, and takes the others to be like it."""

    def __init__(self, storage: Storage, patterns: Sequence[str], options: SourceOptions) -> None:
        self.storage, self.patterns, self.options = storage, patterns, options
        self._kinds: dict[Format, type[Source]] = {"tar": WebDatasetSource}

    def data_among(self, paths: list[str]) -> list[str]:
        """Pass over what a glob has caught beside the data, such as captions or a README."""
        return [path for path in paths if format_by_name(path) or self.is_folder(path)] or paths

    def is_folder(self, path: str) -> bool:
        """Tell a folder, even Spark's `name.parquet`, but ask a server only where it is likely."""
        has_extension = is_remote(path) and extension_of(without_query(path))
        is_likely = not has_extension or (path in self.patterns and not is_http(path))
        return (
            is_likely
            and format_by_name(path) in (None, "parquet")
            and is_folder(self.storage, path)
        )

    def of_file(self, path: str) -> list[_Found]:
        """Return a file with its kind, or nothing if it is empty and shows none."""
        form = format_of(self.storage, path)
        if form == "unknown":
            raise LitDataError(
                f"{path} is of an unknown kind: it starts with "
                f"{head_of(self.storage, path)[:16]!r}. {_WHAT_OPENS}"
            )
        if form not in self._kinds:
            if form == "parquet" and not ParquetRows(self.storage, path).names:
                return []
            self._kinds[form] = self._kind_of_table(path, form)
        return [(self._kinds[form], path)]

    def in_folder(self, folder: str) -> list[_Found]:
        names = files_below(self.storage, folder)
        by_format: defaultdict[Format | None, list[str]] = defaultdict(list)
        for name in names:
            by_format[format_by_name(name)].append(name)
        if data := self._data_files(folder, names, by_format):
            require_one_split(folder, data)
            return [each for name in data for each in self.of_file(join(folder, name))]
        if not by_format["media"]:
            kinds = Counter(f".{extension_of(name)}" for name in names).most_common(10)
            raise NoDataError(
                f"{folder} holds no known kind of data, only {dict(kinds)}. {_WHAT_OPENS}"
            )
        require_one_split(folder, {name.rpartition("/")[0] for name in by_format["media"]})
        return [(FolderSource, folder)]

    def _data_files(
        self, folder: str, names: list[str], by_format: Mapping[Format | None, list[str]]
    ) -> list[str]:
        """Return a folder's shards or tables, or none if its images or videos stand alone."""
        described = [name for name in names if name.rpartition("/")[2] in _IMAGEFOLDER_TABLES]
        if described and (by_format["media"] or not by_format["tar"]):
            require_one_table_each(folder, described, by_format["media"])
            return described
        if by_format["tar"]:
            return ["manifest.tsv"] if "manifest.tsv" in by_format["csv"] else by_format["tar"]
        inside = by_format["parquet"]
        first = (ParquetRows(self.storage, join(folder, name)) for name in inside)
        if any(table.columns_with_bytes() for table in islice(first, 2)):  # One may be empty.
            return inside
        forms = [form for form in _TABLES if by_format[form]]
        if by_format["media"]:  # A table beside them may be about something else.
            forms = [f for f in forms if self._lists_files(join(folder, by_format[f][0]))]
        tables = [name for form in forms for name in by_format[form]]
        beside = FolderRows(self.storage, folder, names).names if tables else []
        has_captions = not set(USUAL_NAMES["caption"]).isdisjoint(beside)
        if len(forms) + has_captions > 1:
            raise ambiguous(folder, f"{tables[:5]}{' and caption files' * has_captions}")
        return tables

    def _lists_files(self, path: str) -> bool:
        table = open_rows(self.storage, path, self.options)
        with suppress(ColumnError):
            return bool(ColumnFinder(table, self.options).media())
        return False

    def _kind_of_table(self, path: str, form: Format) -> type[Source]:
        if form == "parquet":
            table = ParquetRows(self.storage, path)
            finder, inside = ColumnFinder(table, self.options), table.columns_with_bytes()
            if "media" in self.options.columns:
                return ParquetSource if finder.media() in inside else TableSource
            # A binary column of another name, beside the paths, may hold embeddings.
            lists_files = not finder.for_role("media", inside) and finder.for_role("media")
            return ParquetSource if inside and not lists_files else TableSource
        if form == "jsonl":
            is_infinity = has_image_path(first_records(self.storage, path), _INFINITY_KEYS)
            return InfinitySource if is_infinity else TableSource
        with open_table(self.storage, path, KEY_COLUMNS) as rows:
            first = [] if rows.names else list(islice(rows.rows(), _ROWS_TRIED))
        is_manifest = rows.names or any(names_a_table([cells[0].strip()]) for _, cells in first)
        return ManifestSource if is_manifest else TableSource
