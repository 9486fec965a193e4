"""The base of the datasets whose records are a source's rows."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from typing_extensions import override

from lit_data.datasets.sharded import ShardedDataset
from lit_data.sources.base import Row
from lit_data.sources.selection import Selection
from lit_data.storage.packed import PackedIndex


class SourceDataset(ShardedDataset):
    """Everything but `describe`, which is the recipe's.

    Args:
        selection: The records.
        sync_buckets: Give all ranks the same group at each step.
    """

    def __init__(self, selection: Selection, sync_buckets: bool) -> None:
        source = selection.source
        super().__init__(source.storage, selection.shard_groups, selection.window, sync_buckets)
        self.selection, self.source = selection, source
        self.left_out, self.notes = selection.left_out, selection.notes
        self.index_skips = selection.source.__dict__.setdefault(
            "skips", Counter(source.bad)
        )  # TEMPORARY

    def __len__(self) -> int:
        return len(self.selection.packed["rows"])

    def row(self, record: int) -> Row:
        """Return a record's row."""
        return self.source.row(int(self.selection.packed["rows"][record]))

    def group_number(self, record: int) -> int:
        """Return the place of a record's group among the recipe's."""
        return int(self.selection.packed["groups"][record])

    def sample_id(self, record: int) -> str:
        """Name a record as its source does."""
        return self.source.sample_id(self.row(record))

    def fetch_ahead(self, shards: Sequence[int]) -> None:
        """Pass the window on to the source."""
        self.source.fetch_ahead(shards)

    def faults(self) -> Iterable[tuple[str, str]]:
        """Name the rows that indexing found at fault, with the training side of their source."""
        return () if self.selection.share.is_held_out else self.source.bad_cases()

    def indexing_jobs(self) -> Sequence[Callable[[], object]]:
        """Return the source's jobs."""
        return self.source.indexing_jobs()

    @override
    def feature_identity(self, record: int) -> Sequence[Any]:
        row = self.row(record)
        captions = [row.cells.get(name) for name in row.rule.sources]
        return row.public_name, self.source.size(row), captions, row.rule.weights

    @override
    def identity_indexes(self) -> Sequence[PackedIndex]:
        return self.source.packed, self.selection.packed
