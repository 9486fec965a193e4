"""STARFlow's manifest: TSVs whose rows name members of tars."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from lit_data.arrays import evenly_spaced
from lit_data.credentials import PublicNames, bare_url
from lit_data.errors import LitDataError
from lit_data.readers.media import Measures, measure
from lit_data.readers.rows import CsvRows, RowFile
from lit_data.readers.tables import Block
from lit_data.readers.tar_index import TarIndex
from lit_data.sources.base import Row
from lit_data.sources.columns import ColumnFinder, Columns
from lit_data.sources.manifest_file import places_for, read_manifest
from lit_data.sources.options import SourceOptions
from lit_data.sources.row_filter import RowFilter
from lit_data.sources.tars import TarSource
from lit_data.storage.files import Blob, Storage, is_remote, resolve
from lit_data.storage.locations import require_any

_TARS_TRIED = 4


class ManifestSource(TarSource):
    """The rows of some manifests' shard TSVs, which are its `paths`.

    With an fsspec `protocol`, the tars lie in the manifests' storage buckets.
    """

    kind = "STARFlow manifest"
    names_repeat = True

    def __init__(
        self,
        storage: Storage,
        manifests: Sequence[str],
        options: SourceOptions,
        protocol: str | None = None,
    ) -> None:
        entries = [entry for path in manifests for entry in read_manifest(storage, path, protocol)]
        super().__init__(storage, [entry.table for entry in entries], options)
        self.entries = [replace(e, homes=(options.root,)) if options.root else e for e in entries]
        self._first_with = {e.homes: n for n, e in reversed(list(enumerate(self.entries)))}
        self._last_homes = [] if protocol or options.root else [str(Path.cwd())]
        self._found: dict[int, str] = {}

    def read(self, row: Row, column: str | None = None) -> Blob:
        """Return a row's file, or the member that another of its cells names."""
        return self.tars.read(self.tar_path(row.shard), row.cells[column] if column else row.file)

    def tar_name(self, shard: int) -> str:
        """Return a tar's name as it is written, without the secrets of a URL."""
        name = self.shard_name(shard)
        return name if self._public(name) == name else self._public_names(name)

    def tar_path(self, shard: int) -> str:
        """Return the first place that has a tar, or else the first that should."""
        if shard not in self._found:
            self._found[shard] = self._find_tar(self.file_of(shard), self.shard_name(shard))
        return self._found[shard]

    def check_files(self) -> None:
        """Fail if none of a few tars from all over the manifest exists."""
        if shards := evenly_spaced(self.shard_count, _TARS_TRIED):
            places = self._places_of(self.file_of(0), self.shard_name(0))
            remedy = (
                f"{self.tar_name(0)!r} was looked for at {' or '.join(places)}. Check "
                "the `tar` column, and for object storage `storage` and the bucket column."
            )
            require_any(self.storage, list(map(self.tar_path, shards)), remedy)

    def settings(self) -> Any:
        """Return what the manifests say."""
        return list(map(asdict, self.entries))

    def contents(self) -> Iterator[tuple[str, str]]:
        """Name each TSV with what its manifest says of its rows."""
        for (name, path), entry in zip(super().contents(), self.entries, strict=True):
            yield f"{name} {entry.weight} {entry.rule}", path

    def open_file(self, file: int) -> tuple[RowFile, Columns | None]:
        """Open a shard TSV."""
        table = CsvRows(self.storage, self.paths[file], ["tar"])
        finder = ColumnFinder(table, self.options)
        media = finder.require(self.options.columns.get("media") or "file")
        roles = {"media": media, "tar": finder.require("tar")}
        return table, finder.columns(roles, self.entries[file].rule)

    def weight_of(self, file: int) -> float:
        """Return the manifest's weight of a TSV."""
        return self.entries[file].weight

    def home_of(self, file: int) -> str:
        """Return the folders in which a TSV's tars are looked for."""
        return str(self.entries[file].homes)

    def file_names(self, file: int, rows: RowFilter, columns: Columns) -> list[str]:
        """Return the members."""
        return self.members(file, rows, columns.roles["media"])

    def members(self, file: int, rows: RowFilter, column: str) -> list[str]:
        """Return a column of members, and drop the rows that name no tar or no member."""

        @cache
        def index_of(name: str) -> TarIndex | None:
            with suppress(LitDataError):  # Loading says what is wrong with it.
                if name and not is_remote(tar := self._find_tar(file, name)):
                    return self.tars.index(tar, warn=False)
            return None

        def exists(row: int, member: str) -> bool:
            return (index := index_of(tars[row])) is not None and bool(index.find(member))

        tars = rows.names("tar")
        return rows.as_written(column, rows.names(column), exists)

    def shards_of(
        self, file: int, rows: RowFilter, columns: Columns | None = None
    ) -> tuple[int, Sequence[str]]:
        """Name the tars. TSVs that look for them in the same places share them."""
        return self._first_with[self.entries[file].homes], rows.block.columns["tar"]

    def split_keys(self, file: int, block: Block, names: list[str]) -> Sequence[str]:
        """Return the ids."""
        return list(
            map(":".join, zip(map(cache(self._public), block.columns["tar"]), names, strict=True))
        )

    def measurer(self, file: int, columns: Columns) -> Callable[[str, str], Measures]:
        """Measure a member of a tar."""
        read = self.member_reader(file)
        return lambda tar, name: measure(read(tar, name), self.options.kind)

    def member_reader(self, file: int) -> Callable[[str, str], Blob]:
        """Return a function from a TSV's `tar` and `file` to that member, before any index."""
        find = cache(lambda tar: self._find_tar(file, tar))
        return lambda tar, name: self.tars.read(find(tar), name)

    def _public(self, tar: str) -> str:
        return bare_url(tar) if self.storage.rules.has_public_ids else tar

    @cached_property
    def _public_names(self) -> PublicNames:
        return PublicNames(list(self.packed.strings("shard_names")))

    def _find_tar(self, file: int, name: str) -> str:
        places = self._places_of(file, name)
        return next(filter(self.storage.exists, places if len(places) > 1 else ()), places[0])

    def _places_of(self, file: int, name: str) -> list[str]:
        return list(map(resolve, places_for(name, [*self.entries[file].homes, *self._last_homes])))
