"""STARFlow's manifest: a list of shard TSVs, whose rows name members of tars."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cache, cached_property
from itertools import dropwhile, islice
from pathlib import Path
from typing import Any

from typing_extensions import override

from lit_data.arrays import Array, evenly_spaced
from lit_data.credentials import PublicNames, any_has_secrets, bare_url
from lit_data.errors import LitDataError
from lit_data.parallel import thread_map
from lit_data.readers.media import measure
from lit_data.readers.rows import CsvRows, RowFile
from lit_data.readers.tables import Block, open_table
from lit_data.readers.tar import TarIndex
from lit_data.sources.cells import BlockRows, weight_of
from lit_data.sources.columns import ColumnFinder, Columns
from lit_data.sources.options import CaptionRule, SourceOptions
from lit_data.sources.source import Measurer, Row, TarSource
from lit_data.storage.changes import shard_revisions
from lit_data.storage.files import Blob, BlobOrError, Storage, is_remote, join, resolve
from lit_data.storage.locations import require_any

KEY_COLUMNS = ("tar", "file")

_TABLE_SUFFIXES = (".tsv", ".csv", ".tab", ".txt")
_NAME_OF_A_TAR = re.compile(r"[^/]\.tar(\.[^./]+)?$")
_MAX_ROWS = 10**6
_TARS_TRIED = 4


@dataclass(frozen=True)
class ManifestEntry:
    """One shard TSV.

    Attributes:
        table: Its path.
        homes: The folders or URLs in which its tars are looked for, in order.
        rule: Its caption rule.
        weight: How often each of its rows comes up in a pass.
    """

    table: str
    homes: tuple[str, ...]
    rule: CaptionRule = field(default_factory=CaptionRule)
    weight: float = 1.0


class ManifestSource(TarSource):
    """The rows of some manifests' shard TSVs, which are its `paths`.

    With an fsspec `protocol`, the tars lie in the manifests' storage buckets.
    """

    kind = "STARFlow manifest"
    names_repeat = is_table = True

    def __init__(
        self,
        storage: Storage,
        manifests: Sequence[str],
        options: SourceOptions,
        protocol: str | None = None,
    ) -> None:
        entries = [entry for path in manifests for entry in _read_manifest(storage, path, protocol)]
        super().__init__(storage, [entry.table for entry in entries], options)
        self.entries = [replace(e, homes=(options.root,)) if options.root else e for e in entries]
        self._first_with = {e.homes: n for n, e in reversed(list(enumerate(self.entries)))}
        self._last_homes = [] if protocol or options.root else [str(Path.cwd())]
        self._found: dict[int, str] = {}

    @override
    def read_shard(self, shard: int, rows: list[Row]) -> list[BlobOrError]:
        tar = self.shard_path(shard)
        return self._tars.read_all(tar, self._tars.find_all(tar, [row.media_name for row in rows]))

    @cached_property
    @override
    def waits_for_servers(self) -> bool:
        homes = (home for entry in self.entries for home in entry.homes)
        return any(map(is_remote, (*homes, *self.packed.strings("shard_names"))))

    def shard_name(self, shard: int) -> str:
        """Return a tar's name as it is written, without the secrets of a URL."""
        name = self._as_written(shard)
        return name if self._public(name) == name else self._public_names(name)

    def shard_path(self, shard: int) -> str:
        """Return the first place that has a tar, or else the first that should."""
        if shard not in self._found:
            self._found[shard] = self.find_tar(self.file_of(shard), self._as_written(shard))
        return self._found[shard]

    def tars(self) -> list[tuple[int, str]]:
        """Return the arguments of `find_tar` for each tar, or nothing if a name has a secret."""
        tars = [(self.file_of(n), self._as_written(n)) for n in range(self.shard_count)]
        return [] if any_has_secrets(name for _, name in tars) else tars

    def find_tar(self, file: int, name: str) -> str:
        """Do as `shard_path` does for a name in a TSV, without the index."""
        places = self._places_of(file, name)
        return next(filter(self.storage.exists, places if len(places) > 1 else ()), places[0])

    def check_files(self) -> None:
        """Fail if none of a few tars from all over the manifest exists."""
        if shards := evenly_spaced(self.shard_count, _TARS_TRIED):
            places = self._places_of(self.file_of(0), self._as_written(0))
            remedy = (
                f"{self.shard_name(0)!r} was looked for at {' or '.join(places)}. Check "
                "the `tar` column, and for object storage `storage` and the bucket column."
            )
            require_any(self.storage, list(map(self.shard_path, shards)), remedy)

    @override
    def settings(self) -> Any:
        return list(map(asdict, self.entries))

    def contents(self) -> Iterator[tuple[str, str]]:
        """Name each TSV with what its manifest says of its rows."""
        for (name, path), entry in zip(super().contents(), self.entries, strict=True):
            yield f"{name} {entry.weight} {entry.rule}", path

    @override
    def open_file(self, file: int) -> tuple[RowFile, Columns | None]:
        entry = self.entries[file]
        table = CsvRows(self.storage, entry.table, ["tar"])
        finder = ColumnFinder(table, self.options)
        media = finder.media() if "media" in self.options.columns else finder.require("file")
        roles = {"media": media, "tar": finder.require("tar")}
        return table, finder.columns(roles, entry.rule)._replace(weight=entry.weight)

    @override
    def home_of(self, file: int) -> str:
        return str(self.entries[file].homes)

    def media_names(self, file: int, rows: BlockRows, columns: Columns) -> list[str]:
        """Return the members, and drop the rows that name no tar or no member."""

        @cache
        def index_of(name: str) -> TarIndex | None:
            with suppress(LitDataError):  # Loading says what is wrong with it.
                if name and not is_remote(tar := self.find_tar(file, name)):
                    return self._tars.index(tar, warn=False)
            return None

        def exists(row: int, member: str) -> bool:
            return (index := index_of(tars[row])) is not None and bool(index.find(member))

        tars, column = rows.names("tar"), columns.roles["media"]
        return rows.as_written(column, rows.names(column), exists)

    def shards_of(self, file: int, rows: BlockRows, columns: Columns) -> tuple[int, Sequence[str]]:
        """Name the tars. TSVs that look for them in the same places share them."""
        return self._first_with[self.entries[file].homes], rows.block.columns["tar"]

    def split_keys(self, file: int, block: Block, names: list[str]) -> Sequence[str]:
        """Return the ids."""
        tars = map(cache(self._public), block.columns["tar"])
        return list(map(":".join, zip(tars, names, strict=True)))

    ids_of = split_keys

    @override
    def containers_of(
        self, file: int, block: Block, names: list[str]
    ) -> tuple[Sequence[str], Sequence[str]]:
        return list(map(cache(self._public), block.columns["tar"])), names

    @override
    def describe_container(self, file: int, container: str) -> tuple[str, str]:
        return container, container

    @override
    def revisions_of(self, files: Iterable[int], names: Iterable[str]) -> Array:
        return shard_revisions(self.storage, list(map(self.find_tar, files, names)))

    @override
    def measurer(self, file: int) -> Measurer:
        read = self.member_reader(file)
        return lambda tar, name: measure(read(tar, name), self.options.kind)

    def member_reader(self, file: int) -> Callable[[str, str], Blob]:
        """Return a function that reads a member by a TSV's `tar` and `file`, without the index."""
        find = cache(lambda tar: self.find_tar(file, tar))
        return lambda tar, name: self._tars.read(find(tar), name)

    def _as_written(self, shard: int) -> str:
        return self.packed.string("shard_names", shard)

    def _public(self, tar: str) -> str:
        return bare_url(tar) if self.storage.rules.has_public_ids else tar

    @cached_property
    def _public_names(self) -> PublicNames:
        return PublicNames(list(self.packed.strings("shard_names")))

    def _places_of(self, file: int, name: str) -> list[str]:
        return list(map(resolve, _places_for(name, [*self.entries[file].homes, *self._last_homes])))


def names_a_table(cells: list[str]) -> bool:
    """Tell whether a row's first cell names a shard TSV, as a manifest's rows do."""
    return cells[0].lower().removesuffix(".gz").endswith(_TABLE_SUFFIXES)


def _read_manifest(storage: Storage, path: str, protocol: str | None) -> list[ManifestEntry]:
    """Return a manifest's entries. A shard TSV counts as a manifest that lists only itself."""
    if path.lower().endswith((".tar", ".tar.gz", ".tgz")):
        raise LitDataError(
            f"{path} is a tar, not a manifest. Give a TSV that describes its members, "
            "with the columns tar, file and caption."
        )
    with open_table(storage, path, KEY_COLUMNS) as table:
        if table.names:
            return [ManifestEntry(path, _homes(path, path, protocol, ""))]
        lines = table.rows()
        rows = list(_below_header(path, islice(lines, _MAX_ROWS)))
        if next(lines, None):
            raise LitDataError(
                f"{path} has over {_MAX_ROWS:,} rows, the limit for a manifest. If it is a shard "
                f"TSV, give it a header with the columns {KEY_COLUMNS}."
            )
    remote = any(is_remote(join(path, cells[0])) for _, cells in rows)
    entries = list(thread_map(lambda row: _entry(storage, path, *row, protocol), rows, when=remote))
    if not entries:
        raise LitDataError(
            f"{path} lists no shard TSVs. Add a row below its header. If it has only "
            f"one column, the names must end in one of {_TABLE_SUFFIXES}."
        )
    return entries


def _places_for(name: str, homes: Sequence[str]) -> list[str]:
    """Return the distinct paths that a name may stand for, in order."""
    name = str(Path(name).expanduser()) if name.startswith("~/") else name.replace("\\", "/")
    return list(dict.fromkeys(join(home, name.removeprefix("./")) for home in homes))


def _below_header(
    path: str, rows: Iterable[tuple[int, list[str]]]
) -> Iterable[tuple[int, list[str]]]:
    """Pass over titles and the header, whose names are free. Without a header, lose no row."""
    stripped = ((line, [cell.strip() for cell in cells]) for line, cells in rows)
    remaining = dropwhile(lambda row: not (any(row[1][1:]) or names_a_table(row[1])), stripped)
    header: list[str] = []
    for place, (line, cells) in enumerate(remaining):
        is_entry = names_a_table(cells)
        if place == 0 and not is_entry:
            header = cells
        elif not is_entry and any(map(_NAME_OF_A_TAR.search, cells)):
            raise LitDataError(
                f"{path} looks like a shard TSV, which needs the columns {KEY_COLUMNS}. "
                f"Its columns are {header or 'not named'}. Correct its header."
            )
        elif cells != header:
            yield line, cells


def _entry(
    storage: Storage, path: str, line: int, cells: list[str], protocol: str | None
) -> ManifestEntry:
    name, bucket, rule, weight_text = (*cells, "", "", "")[:4]
    where = f"{path}, line {line}"
    try:
        caption_rule, weight = CaptionRule.parse(rule), weight_of(weight_text)
    except ValueError as error:
        raise LitDataError(
            f"{where}: {error}. The columns are shard TSV, bucket, caption rule and weight."
        ) from error
    tried = _places_for(name, [_folder_of(path), str(Path.cwd())]) if name else []
    table = next(filter(storage.exists, tried), None)
    if table is None:
        raise LitDataError(
            f"{where}: found no shard TSV {name!r}. Tried {tried}. Correct the path."
        )
    homes = _homes(path, table, protocol, bucket)
    return ManifestEntry(table, homes, caption_rule, weight)


def _homes(manifest: str, table: str, protocol: str | None, bucket: str) -> tuple[str, ...]:
    if protocol is None:
        return _folder_of(manifest), _folder_of(table)
    return (f"{protocol}://{bucket.removeprefix(f'{protocol}://')}",)


def _folder_of(path: str) -> str:
    return path.rpartition("/")[0]
