"""The rows of a manifest's shard TSVs, and where their tars are."""

from collections.abc import Collection
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from lit_data.arrays import Size, evenly_spaced
from lit_data.families.tar_captions.buckets import Aspect, SampleGroup, all_groups
from lit_data.families.tar_captions.indexing import RowOptions, index_tables
from lit_data.families.tar_captions.manifest import CaptionRule, places_for, read_manifest
from lit_data.families.tar_captions.row_filter import parse_side
from lit_data.plans.shard_groups import ShardGroups
from lit_data.storage.files import Storage, resolve
from lit_data.storage.index_cache import cached_index
from lit_data.storage.locations import require_any

_TARS_TRIED = 4
_ROWS_TRIED = 64


class Row(NamedTuple):
    """One row of a shard TSV: its tar's number, its group, its caption rule and its cells."""

    shard: int
    group: SampleGroup
    rule: CaptionRule
    cells: dict[str, str]

    @property
    def size(self) -> Size | None:
        """The height and width, if the row gives both."""
        height, width = (parse_side(self.cells.get(side, "")) for side in ("height", "width"))
        return (height, width) if height and width else None


class CaptionRecords:
    """The usable rows of a manifest, in the order of its files.

    With an fsspec `protocol`, the tars lie in the manifest's storage buckets.

    Attributes:
        left_out: Counts of the other rows, by reason.
        faults: The first example of each of those reasons that is a fault in the files.
        force_ranges: The least and the greatest strength of each kind of force.
    """

    def __init__(
        self, storage: Storage, manifest: str, protocol: str | None, options: RowOptions
    ) -> None:
        entries = read_manifest(storage, manifest, protocol)
        self.storage = storage
        self.packed = cached_index(
            storage,
            "tar-captions-2",
            [entry.table for entry in entries],
            lambda: index_tables(storage, manifest, entries, options),
            settings=[asdict(options), *map(asdict, entries)],
        )
        meta = self.packed.meta
        self.groups = all_groups([Aspect(*sides) for sides in meta["aspects"]])
        self.shard_groups = ShardGroups(self.packed, [group.name for group in self.groups])
        self.left_out: dict[str, int] = dict(meta["left_out"])
        self.faults: dict[str, str] = meta["faults"]
        self.force_ranges: dict[str, tuple[float, float]] = dict(meta["force_ranges"])
        self._last_homes = [] if protocol else [str(Path.cwd())]
        self._found: dict[int, str] = {}

    def __len__(self) -> int:
        return len(self.packed["shards"])

    @property
    def tar_count(self) -> int:
        """How many tars the rows name."""
        return len(self.packed["tar_homes"])

    def row(self, record: int) -> Row:
        """Return one row."""
        packed = self.packed
        columns, *rule = packed.meta["forms"][packed["forms"][record]]
        cells = msgspec.msgpack.decode(packed["cells"][packed.span("cells.starts", record)].data)
        return Row(
            int(packed["shards"][record]),
            self.groups[packed["groups"][record]],
            CaptionRule(*rule),
            dict(zip(columns, cells, strict=True)),
        )

    def has_edits(self) -> bool:
        """Tell whether any row is an edit pair."""
        return any(self.groups[group].is_edit for group in np.unique(self.packed["groups"]))

    def tar_name(self, shard: int) -> str:
        """Return a tar's name as it is written."""
        return self.packed.string("tars", shard)

    def tar_path(self, shard: int) -> str:
        """Return the first place that has a tar, or else the first that should."""
        if shard not in self._found:
            places = self._places_of(shard)
            existing = filter(self.storage.exists, places if len(places) > 1 else ())
            self._found[shard] = next(existing, places[0])
        return self._found[shard]

    def check_tars(self) -> None:
        """Fail if none of a few tars from all over the manifest exists."""
        if shards := evenly_spaced(self.tar_count, _TARS_TRIED):
            remedy = (
                f"{self.tar_name(0)!r} was looked for at {' or '.join(self._places_of(0))}. Check "
                "the `tar` column, and for object storage `storage` and the bucket column."
            )
            require_any(self.storage, list(map(self.tar_path, shards)), remedy)

    def file_like(self, extensions: Collection[str]) -> str | None:
        """Return a member's name that has one of some extensions, from a few rows all over."""
        names = (self.row(record).cells["file"] for record in evenly_spaced(len(self), _ROWS_TRIED))
        return next((name for name in names if name.rpartition(".")[2].lower() in extensions), None)

    def _places_of(self, shard: int) -> list[str]:
        homes = self.packed.meta["homes"][self.packed["tar_homes"][shard]]
        return list(map(resolve, places_for(self.tar_name(shard), [*homes, *self._last_homes])))
