"""Reading a sample's further files, such as a mask, once they are indexed."""

from collections.abc import Collection, Mapping, Sequence

from lit_data.errors import BadSampleError, NoDataError, only, warn
from lit_data.sources.source import FieldFile, Row, Source
from lit_data.storage.files import BlobOrError, is_remote
from lit_data.storage.stamps import note_content

_MISSING = ("missing file", "missing member")
_LOCAL_ROWS_TRIED, _REMOTE_ROWS_TRIED = 256, 16


class FieldFiles:
    """Reads the files of some rows' fields, and stamps them for stored features.

    A field's name is also its file's role in `stamped_files`.

    Args:
        source: The indexed source.
        optional: The fields that a row may lack.
    """

    def __init__(self, source: Source, optional: Collection[str] = ()) -> None:
        self.source, self.storage, self.optional = source, source.storage, optional

    def files(self, row: Row) -> Mapping[str, FieldFile | None]:
        """Return where each of a row's fields lies, or None if its cell is empty."""
        return self.source.field_files(row)

    def read(self, rows: Sequence[Row]) -> list[dict[str, BlobOrError]]:
        """Read all fields of some rows. Each shard is opened once."""
        if not any(found := list(map(self.files, rows))):
            return [{}] * len(rows)
        files = list(zip(rows, found, strict=True))
        wanted = [(row, file) for row, own in files for file in own.values() if file]
        blobs = iter(self.source.read_files(wanted))
        return [
            {name: next(blobs) if file else self._lacking(row, name) for name, file in own.items()}
            for row, own in files
        ]

    def is_absent(self, name: str, blob: BlobOrError) -> bool:
        """Tell whether an optional field has no file. If so, that is stamped as an empty one."""
        if name in self.optional and isinstance(blob, BadSampleError) and blob.reason in _MISSING:
            note_content(name, b"")
            return True
        return False

    def read_stamped(self, row: Row, name: str) -> bytes:
        """Return the bytes that a field's stamp is taken of."""
        blob = self.read([row])[0][name]
        return b"" if self.is_absent(name, blob) else only([blob]).data

    def stamped_values(self, row: Row) -> dict[str, str]:
        """Return the names of the fields inside a shard, which its revision does not cover."""
        files = self.source.field_files(row).items()
        return {
            f"{n} name": f.inside.removeprefix(row.media_name) for n, f in files if f and f.inside
        }

    def check(self) -> None:
        """Fail if none of some rows has a field's file, as its name is then wrong."""
        source = self.source
        if not source.options.fields:
            return
        rows = source.examples(_LOCAL_ROWS_TRIED if source.is_local else _REMOTE_ROWS_TRIED)
        found = list(map(source.field_files, rows))
        for name, column in source.options.fields.items():
            files = [file for own in found if (file := own[name])]
            if not rows or any(map(source.has_file, files)):
                continue
            example = f", such as {files[0]}" if files else ""
            problem = f"None of the {len(rows)} rows tried of {source} has its `{name}`{example}."
            if name not in self.optional:
                raise NoDataError(f"{problem} Check {column!r} in `fields`.")
            warn(f"{problem} Check {column!r} in `fields`, unless so few should have one.")

    @property
    def are_remote(self) -> bool:
        """Whether loose files among the fields lie on a server, to go by the first row."""
        has_any = self.source.options.fields and len(self.source)
        files = self.files(self.source.row(0)).values() if has_any else ()
        return any(file and not file.inside and is_remote(file.path) for file in files)

    def _lacking(self, row: Row, name: str) -> BadSampleError:
        return BadSampleError(self.source.row_id(row), _MISSING[0], f"it names no {name}")
