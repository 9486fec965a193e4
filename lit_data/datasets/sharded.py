"""The base of the datasets whose records lie in shards and have weights."""

from collections.abc import Mapping
from typing import Literal

from typing_extensions import override

from lit_data.datasets.base import ViewDataset
from lit_data.plans.base import Plan
from lit_data.plans.buckets import Groups
from lit_data.plans.shard_groups import ShardGroups
from lit_data.plans.windows import FullShufflePlan, WindowPlan
from lit_data.storage.files import Storage

Window = int | Literal["all"] | None
"""How many shards are mixed at a time. None is the default for their number."""


class ShardedDataset(ViewDataset):
    """Supplies `groups` and `plan`, from an index of each record's group, shard and weight.

    Args:
        storage: The DataModule's `storage`.
        shard_groups: The records by group, shard and weight.
        window: How many shards are mixed at a time.
        sync_buckets: Give all ranks the same group at each step.

    Attributes:
        batch_limits: The groups whose batches are smaller than others, by name.
    """

    overlaps_reads = True

    def __init__(
        self, storage: Storage, shard_groups: ShardGroups, window: Window, sync_buckets: bool
    ) -> None:
        super().__init__(storage)
        self.shard_groups, self.window, self.sync_buckets = shard_groups, window, sync_buckets
        self.batch_limits: Mapping[str, int] = {}

    @override
    def groups(self) -> Groups:
        return self.shard_groups.groups()

    def group_batch_sizes(self, batch_size: int) -> dict[str, int]:
        """Return the sizes, which `batch_limits` may lower."""
        names = self.shard_groups.group_names
        return {name: min(batch_size, self.batch_limits.get(name, batch_size)) for name in names}

    def plan(self, batch_size: int, seed: int) -> Plan:
        """Return a plan that follows the weights, through a window of shards or all at once."""
        groups, sizes = self.shard_groups, list(self.group_batch_sizes(batch_size).values())
        if self.window == "all":
            return FullShufflePlan(groups, sizes, seed, self.sync_buckets)
        return WindowPlan(groups, sizes, seed, synced=self.sync_buckets, window=self.window)
