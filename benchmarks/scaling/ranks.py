"""Many ranks, simulated on each kind of plan with no files and no pixels.

Steps, Repeated, Seen: over one whole pass by all ranks, the least and most steps of a rank, the
                       records that come up twice, and the share that comes up.
First ms, Step ms:     on a far larger plan, the CPU time that one rank takes to find the records of
                       its first batch and of each later one: when alone / as one of many.
"""

import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from statistics import median

from benchmarks.processes import in_fork
from benchmarks.report import Table
from benchmarks.scaling.plans import (
    BATCH_SIZE,
    SHARD_SIZE,
    TRAINING_PLANS,
    evaluation,
    first_pass,
    keys_of,
)
from lit_data.plans.base import Plan

Batches = Callable[[int, int], Iterator[list[int]]]
"""Given the number of ranks and a rank, yields the records of that rank's batches."""

_CHECKED_STEPS, _TIMED_STEPS, _STEPS_OF_LARGE_PLAN = 10, 100, 1000


def report(options: Namespace) -> None:
    """Print a row for each kind of plan."""
    ranks = options.ranks
    small = max(SHARD_SIZE, ranks * BATCH_SIZE * _CHECKED_STEPS)
    large = ranks * BATCH_SIZE * _STEPS_OF_LARGE_PLAN
    costs = [f"{name} ms, 1 / {ranks:,} ranks" for name in ("First", "Step")]
    print(f"\nA pass has {small:,} records, and the timed plan has {large:,}.")
    table = Table({"Plan": 14}, ("   Steps", "Repeated", "  Seen", *costs))
    for name, build in TRAINING_PLANS.items():
        plan = build(small)
        dealt = [[plan.records(key) for key in own] for own in first_pass(plan, ranks)]
        table.add(name, *_tally(dealt, small), *_costs(partial(_batches, build(large)), options))
    cut = evaluation(small, ranks)
    dealt = [list(cut.batches(rank)) for rank in range(ranks)]
    times = _costs(lambda world_size, rank: evaluation(large, world_size).batches(rank), options)
    table.add("evaluation", *_tally(dealt, small), *times)


def _batches(plan: Plan, world_size: int, rank: int) -> Iterator[list[int]]:
    return map(plan.records, keys_of(plan, world_size, rank))


def _tally(dealt: list[list[list[int]]], count: int) -> tuple[str, str, str]:
    steps = [len(batches) for batches in dealt]
    records = [record for batches in dealt for batch in batches for record in batch]
    seen = len(set(records))
    return f"{min(steps)} to {max(steps)}", f"{len(records) - seen}", f"{seen / count:.1%}"


def _costs(batches: Batches, options: Namespace) -> list[str]:
    def typical(world_size: int) -> list[float]:
        turns = [in_fork(partial(_cost, batches, world_size)) for _ in range(options.rounds)]
        return [median(figures) for figures in zip(*turns, strict=True)]

    pairs = zip(typical(1), typical(options.ranks), strict=True)
    return [f"{alone:.2f} / {among_many:.2f}" for alone, among_many in pairs]


def _cost(batches: Batches, world_size: int) -> tuple[float, float]:
    """Return the CPU ms of the last rank's first batch, and of each later one."""
    started = time.process_time()
    own = batches(world_size, world_size - 1)
    next(own)
    first = time.process_time()
    steps = len(list(islice(own, _TIMED_STEPS)))
    return 1000 * (first - started), 1000 * (time.process_time() - first) / steps
