"""Data that is a list of rows, and runs that go through a checkpoint at each change."""

import json
from collections import Counter, defaultdict
from itertools import chain, islice, repeat
from typing import NamedTuple

import numpy as np

from lit_data import BaseDataModule, BatchLayout, RecordDataset
from lit_data.plans.buckets import BucketPlan
from lit_data.plans.shard_groups import ShardGroups, pack_shard_groups
from lit_data.plans.windows import FullShufflePlan, WindowPlan
from lit_data.storage.packed import PackedIndex


class Row(NamedTuple):
    name: str
    bucket: int = 0
    shard: int = 0
    weight: float = 1


def rows_of(count, prefix="r", buckets=1):
    return [Row(f"{prefix}{n}", n % buckets, n // 10) for n in range(count)]


class Rows(RecordDataset):
    """Each sample says which of its source's passes it is from."""

    def __init__(self, storage, rows, window, synced):
        super().__init__(storage)
        self.rows, self.window, self.synced = rows, window, synced

    def __len__(self):
        return len(self.rows)

    def sample_id(self, record):
        return self.rows[record].name

    def load(self, record, rng):
        return {"draw": rng.random()}

    def groups(self):
        buckets = np.array([row.bucket for row in self.rows])
        return {str(bucket): np.flatnonzero(buckets == bucket) for bucket in range(3)}

    def plan(self, batch_size, seed):
        _, *columns = map(np.array, zip(*self.rows, strict=True))
        parts = ShardGroups(PackedIndex(pack_shard_groups(*columns)), list(self.groups()))
        if self.window is None:
            plan = BucketPlan(self.groups(), batch_size, seed, self.synced)
        elif self.window == "all":
            plan = FullShufflePlan(parts, batch_size, seed, self.synced)
        else:
            plan = WindowPlan(parts, batch_size, seed, synced=self.synced, window=self.window)
        plan.fields = pass_of
        return plan


def pass_of(key):
    return {"pass": key.pass_index}


class RowData(BaseDataModule):
    layout = BatchLayout({}, shared=("pass",))

    def __init__(self, rows, window=None, synced=False, **common):
        super().__init__(**{"batch_size": 2} | common)
        self.rows, self.window, self.synced = [Row(*row) for row in rows], window, synced

    def build_dataset(self, split):
        return Rows(self.storage, self.rows, self.window, self.synced) if split == "train" else None


def endless(loader):
    return chain.from_iterable(repeat(loader))


def stint(make, state, steps, ranks=1):
    """Resume on some ranks. Return their batches in order, each with its pass, and the state."""
    modules = [make() for _ in range(ranks)]
    for rank, data in enumerate(modules):
        data.set_ranks(rank=rank, num_replicas=ranks)
        if state:
            data.load_state_dict(json.loads(json.dumps(state)))
    batches, loaders = [], [endless(data.train_dataloader()) for data in modules]
    for step in islice(zip(*loaders, strict=True), steps):
        batches += [{"pass": modules[0].state_dict()["pass"]} | batch for batch in step]
    return batches, modules[0].state_dict()


def ids_in(batches, only_pass=None):
    chosen = (batch for batch in batches if only_pass in (None, batch["pass"]))
    return [name for batch in chosen for name in batch["sample_id"]]


class Ledger:
    """Follows one source's passes, and fails at a repeat or a loss."""

    def __init__(self):
        self.seen, self.latest, self.rows = defaultdict(Counter), 0, None

    def add(self, pass_index, names, rows, most_lost):
        """`rows` is the data as it is now. Under `most_lost` of a bucket may be left over."""
        by_name = {row.name: row for row in rows}
        assert len({by_name[name].bucket for name in names}) == 1
        for name in names:
            self.seen[pass_index][name] += 1
            assert self.seen[pass_index][name] <= by_name[name].weight, f"{name} is repeated"
        if pass_index > self.latest and most_lost and self.rows:
            assert pass_index == self.latest + 1
            # A pass that was over at a checkpoint stays over, whatever has come since.
            assert min(map(self._most_lost, (rows, self.rows))) < most_lost
        self.latest, self.rows = max(self.latest, pass_index), rows

    def _most_lost(self, rows):
        lost = Counter()
        for row in rows:
            lost[row.bucket] += max(0, row.weight - self.seen[self.latest][row.name])
        return max(lost.values())
