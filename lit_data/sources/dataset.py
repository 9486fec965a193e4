"""The base of the datasets whose records are a source's rows."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from lit_data.datasets.base import ViewDataset
from lit_data.plans.base import Plan
from lit_data.plans.buckets import Groups
from lit_data.plans.windows import FullShufflePlan, WindowPlan
from lit_data.sources.base import Row
from lit_data.sources.selection import Selection


class SourceDataset(ViewDataset):
    """Everything but `describe`, which is the recipe's.

    Args:
        selection: The records.
        sync_buckets: Give all ranks the same group at each step.

    Attributes:
        batch_limits: The groups whose batches are smaller than others, by name.
    """

    overlaps_reads = True

    def __init__(self, selection: Selection, sync_buckets: bool) -> None:
        super().__init__(selection.source.storage)
        self.selection, self.source = selection, selection.source
        self.sync_buckets = sync_buckets
        self.batch_limits: Mapping[str, int] = {}
        self.left_out, self.notes = selection.left_out, selection.notes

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

    def groups(self) -> Groups:
        """Return the records by bucket."""
        return self.selection.shard_groups.groups()

    def group_batch_sizes(self, batch_size: int) -> dict[str, int]:
        """Return the sizes, which `batch_limits` may lower."""
        names = self.selection.shard_groups.group_names
        return {name: min(batch_size, self.batch_limits.get(name, batch_size)) for name in names}

    def plan(self, batch_size: int, seed: int) -> Plan:
        """Return a plan that follows the weights, through a window of shards or all at once."""
        groups, window = self.selection.shard_groups, self.selection.window
        size_of = self.group_batch_sizes(batch_size)
        sizes = [size_of[name] for name in groups.group_names]
        if window == "all":
            return FullShufflePlan(groups, sizes, seed, self.sync_buckets)
        return WindowPlan(groups, sizes, seed, synced=self.sync_buckets, window=window)

    def fetch_ahead(self, shards: Sequence[int]) -> None:
        """Pass the window on to the source."""
        self.source.fetch_ahead(shards)

    def faults(self) -> Iterable[tuple[str, str]]:
        """Name the rows that indexing found at fault, with the training side of their source."""
        return () if self.selection.share.is_held_out else self.source.bad_cases()

    def indexing_jobs(self) -> Sequence[Callable[[], object]]:
        """Return the source's jobs."""
        return self.source.indexing_jobs()
