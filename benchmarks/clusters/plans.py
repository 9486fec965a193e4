"""The memory and CPU time of a plan over many tars and 40 buckets, apart from its mapped index."""

import tempfile
import time
import tracemalloc
from argparse import Namespace
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from benchmarks.processes import in_fork
from benchmarks.report import Table
from lit_data.plans.base import Plan
from lit_data.plans.schedule import Schedule
from lit_data.plans.shard_groups import ShardGroups, pack_shard_groups
from lit_data.plans.windows import FullShufflePlan, WindowPlan
from lit_data.storage.packed import PackedIndex

BUCKETS, ROWS_A_TAR, BATCH_SIZE, STEPS = 40, 80, 32, 300


def report(options: Namespace) -> None:
    """Print the table."""
    table = Table({"Buckets in a tar": 16, "Window": 7}, ("Peak MB", "Start, s", "Batch, ms"))
    with tempfile.TemporaryDirectory() as scratch:
        for in_a_tar, window in [(1, "default"), (BUCKETS, "default"), (BUCKETS, "all")]:
            path = Path(scratch, f"{in_a_tar} {window}")
            in_fork(partial(_write, path, options.tars, in_a_tar, window))
            peak = in_fork(partial(_peak_mb, path, window))
            start, batch = in_fork(partial(_walk, path, window))
            table.add(str(in_a_tar), window, f"{peak:.0f}", f"{start:.2f}", f"{1000 * batch:.2f}")


def _write(path: Path, tars: int, in_a_tar: int, window: str) -> None:
    shards, rows = np.divmod(np.arange(tars * ROWS_A_TAR), ROWS_A_TAR)
    groups = (shards + rows % in_a_tar) % BUCKETS
    with path.open("wb") as file:  # A full shuffle takes all rows for one shard, as a source does.
        PackedIndex(pack_shard_groups(groups, shards * (window != "all"))).write(file)


def _walk(path: Path, window: str) -> tuple[float, float]:
    """Time the way to a batch in mid-pass, and each of the next. Then visit three more passes."""
    groups = ShardGroups(PackedIndex.open(path), list(map(str, range(BUCKETS))))
    started = time.process_time()
    plan: Plan = (
        FullShufflePlan(groups, BATCH_SIZE, 0, False)
        if window == "all"
        else WindowPlan(groups, BATCH_SIZE, 0)
    )
    plan.fingerprint()
    schedule, times = Schedule(plan, 1), []
    for halves, steps in [(1, 1), (1, STEPS), (3, 1), (5, 1), (7, 1)]:
        position = schedule.advance(schedule.start(), halves * schedule.steps_per_pass // 2)
        for key in islice(schedule.batch_keys(position, 0), steps):
            plan.shard_window(key), plan.records(key)
        times.append(time.process_time())
    return times[0] - started, (times[1] - times[0]) / STEPS


def _peak_mb(path: Path, window: str) -> float:
    tracemalloc.start()
    _walk(path, window)
    return tracemalloc.get_traced_memory()[1] / 1e6
