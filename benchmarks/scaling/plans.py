"""Each kind of plan over made-up records, and a pass of it as many ranks would take it."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise, takewhile

import numpy as np

from lit_data.plans.balanced import BalancedPlan, Pool
from lit_data.plans.base import BatchKey, Plan
from lit_data.plans.buckets import BucketPlan
from lit_data.plans.evaluation import EvaluationPlan
from lit_data.plans.mixture import MixturePlan
from lit_data.plans.schedule import Schedule
from lit_data.plans.shard_groups import ShardGroups, pack_shard_groups
from lit_data.plans.streaming import StreamingPlan
from lit_data.plans.windows import WindowPlan
from lit_data.storage.packed import PackedIndex

BATCH_SIZE, SEED, SHARD_SIZE = 4, 0, 1000
BUCKET_BORDERS = (0, 0.36, 0.69, 1)


def buckets(count: int, synced: bool = False) -> Plan:
    """Three buckets of unequal size."""
    return BucketPlan(_buckets(count), BATCH_SIZE, SEED, synced)


def windows(count: int, synced: bool = False) -> Plan:
    """The same buckets, strewn over shards."""
    groups = np.digitize(np.random.default_rng(SEED).random(count), BUCKET_BORDERS[1:-1])
    index = PackedIndex(pack_shard_groups(groups.astype(np.uint8), np.arange(count) // SHARD_SIZE))
    return WindowPlan(ShardGroups(index, list(_buckets(count))), BATCH_SIZE, SEED, synced=synced)


def streaming(count: int) -> Plan:
    """Shards that each hold what is expected of them."""
    shards = count // SHARD_SIZE
    return StreamingPlan(shards, SHARD_SIZE, lambda tried: (tried[0], SHARD_SIZE), BATCH_SIZE, SEED)


def balanced(count: int) -> Plan:
    """Three categories of one size, so that none has to repeat."""
    size = count // 3
    pools = [Pool(f"{n}", range(n * size, (n + 1) * size)) for n in range(3)]
    return BalancedPlan(pools, BATCH_SIZE, SEED)


def mixture(count: int) -> Plan:
    """Buckets and windows, each with its natural share."""
    half = count // 2
    plans = {"buckets": buckets(half), "windows": windows(half)}
    return MixturePlan(plans, [0, half], {0: ()}, SEED)


TRAINING_PLANS: dict[str, Callable[[int], Plan]] = {
    "buckets": buckets,
    "synced buckets": partial(buckets, synced=True),
    "windows": windows,
    "synced windows": partial(windows, synced=True),
    "streaming": streaming,
    "balanced": balanced,
    "mixture": mixture,
}


def evaluation(count: int, world_size: int) -> EvaluationPlan:
    """The three buckets again."""
    buckets = _buckets(count)
    return EvaluationPlan(buckets, dict.fromkeys(buckets, BATCH_SIZE), world_size)


def keys_of(plan: Plan, world_size: int, rank: int) -> Iterator[BatchKey]:
    """Yield a rank's keys without end, from a schedule of its own as in a real run."""
    schedule = Schedule(plan, world_size)
    return schedule.batch_keys(schedule.start(), rank)


def first_pass(plan: Plan, world_size: int) -> list[list[BatchKey]]:
    """Return every rank's keys of the first pass."""
    return [
        list(takewhile(lambda key: key.pass_index == 0, keys_of(plan, world_size, rank)))
        for rank in range(world_size)
    ]


def _buckets(count: int) -> dict[str, range]:
    borders = [round(count * border) for border in BUCKET_BORDERS]
    return {f"from {start}": range(start, stop) for start, stop in pairwise(borders)}
