"""STARFlow's manifest: which shard TSVs there are, where their tars lie, and how they are used."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import dropwhile, islice
from pathlib import Path

from lit_data.errors import LitDataError
from lit_data.readers.tables import open_table
from lit_data.sources.captions import CaptionRule
from lit_data.sources.values import weight_of
from lit_data.storage.files import Storage, is_remote, join
from lit_data.storage.overlap import in_threads

KEY_COLUMNS = ("tar", "file")

_TABLE_SUFFIXES = (".tsv", ".csv", ".tab", ".txt")
_NAME_OF_A_TAR = re.compile(r"[^/]\.tar(\.[^./]+)?$")
_MAX_ROWS = 10**6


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


def read_manifest(storage: Storage, path: str, protocol: str | None) -> list[ManifestEntry]:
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
    mapped = in_threads if any(is_remote(join(path, cells[0])) for _, cells in rows) else map
    entries = list(mapped(lambda row: _entry(storage, path, row[0], row[1], protocol), rows))
    if not entries:
        raise LitDataError(
            f"{path} lists no shard TSVs. Add a row below its header. If it has only "
            f"one column, the names must end in one of {_TABLE_SUFFIXES}."
        )
    return entries


def places_for(name: str, homes: Sequence[str]) -> list[str]:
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


def names_a_table(cells: list[str]) -> bool:
    """Tell whether a row is one of a manifest."""
    return cells[0].lower().removesuffix(".gz").endswith(_TABLE_SUFFIXES)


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
    tried = places_for(name, [_folder_of(path), str(Path.cwd())]) if name else []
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
