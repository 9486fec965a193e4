import math
import pickle
import tracemalloc
from collections import Counter
from dataclasses import replace
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lit_data.plans.base import BatchKey
from lit_data.plans.schedule import Position, Schedule
from lit_data.plans.shard_groups import ShardGroups, pack_shard_groups
from lit_data.plans.windows import WindowPlan
from lit_data.storage.packed import PackedIndex


class Rows(NamedTuple):
    group: np.ndarray
    shard: np.ndarray
    weight: np.ndarray

    def plan(self, batch_size, seed=0, **options):
        runs = ShardGroups(PackedIndex(pack_shard_groups(*self)), list("abcd"))
        return WindowPlan(runs, batch_size, seed, **options)


def rows(count, shards, groups=(1.0,), weights=(1.0,), seed=0):
    rng = np.random.default_rng(seed)
    shard = rng.integers(shards, size=count)
    return Rows(rng.choice(len(groups), count, p=groups), shard, rng.choice(weights, count))


def any_rows(weights=(1.0,)):
    groups = st.sampled_from([(1.0,), (0.5, 0.5), (0.8, 0.0, 0.17, 0.03)])
    sizes = st.integers(20, 150), st.integers(1, 60)
    return st.builds(rows, *sizes, groups, st.just(weights), st.integers(0, 99))


windows = st.sampled_from([None, 1, 3, 20, 1000])


def in_format_1(plan):
    """Visit each shard once, whatever its weight."""
    return plan.rebatched(replace(plan.batching, spreads_weights=False))


def steps_of(plan, pass_index=0, world_size=1):
    schedule = Schedule(plan, world_size)
    start = schedule.adopt(Position(pass_index))
    ranks = [schedule.batch_keys(start, rank) for rank in range(world_size)]
    return list(islice(zip(*ranks, strict=True), schedule.steps_per_pass))


def keys_of(plan, pass_index=0):
    return [key for (key,) in steps_of(plan, pass_index)]


def visits(plan, pass_index=0):
    return Counter(r for key in keys_of(plan, pass_index) for r in plan.records(key))


@settings(max_examples=25)
@given(any_rows(), st.integers(1, 6), windows, st.integers(0, 5))
def test_a_pass_holds_each_record_once_in_batches_of_one_group(data, size, window, pass_index):
    plan, counts = data.plan(size, window=window), Counter()
    for key in keys_of(plan, pass_index):
        counts.update(records := plan.records(key))
        assert data.group[records].tolist() == [key.group] * size
    for group in plan.shard_groups.groups().values():
        seen = [counts[record] for record in group.tolist()]
        if len(group) < size:
            assert min(seen) >= 1
        else:
            assert (max(seen), seen.count(0)) == (1, len(group) % size)


@settings(max_examples=25)
@given(any_rows((0.0, 0.3, 0.5, 1.0, 1.5, 2.0)), windows, st.integers(0, 99))
def test_a_record_comes_up_as_often_as_its_weight_says(data, window, pass_index):
    plan = data.plan(1, window=window)
    counts = visits(plan, pass_index)
    for group in np.flatnonzero(plan.counts):
        records = np.flatnonzero(data.group == group).tolist()
        assert all(counts[r] <= math.ceil(data.weight[r]) for r in records)
        # Each of the three fractional weights may round its total down.
        assert sum(max(0, math.floor(data.weight[r]) - counts[r]) for r in records) <= 3
        assert 0 <= data.weight[records].sum() - sum(counts[r] for r in records) + 1e-9 < 3


def test_half_a_weight_gives_a_different_half_each_pass():
    plan = rows(200, 10, weights=(0.5,)).plan(4)
    halves = [frozenset(visits(plan, pass_index)) for pass_index in range(4)]
    assert [len(half) for half in halves] == [100] * 4
    assert len(set(halves)) == 4
    assert halves[0] | halves[1] == halves[2] | halves[3] == set(range(200))


def test_weights_hold_exactly_over_a_few_passes():
    weight = np.repeat([0.25, 1.5, 2.0, 0.0], 20)
    plan = rows(80, 9)._replace(weight=weight).plan(1)
    total = sum((visits(plan, pass_index) for pass_index in range(4)), Counter())
    assert [total[record] for record in range(80)] == (4 * weight).tolist()


def test_the_remainder_and_the_order_change_with_the_pass_and_the_seed():
    data = rows(103, 20)
    left_out = {frozenset(range(103) - visits(data.plan(10), p).keys()) for p in range(4)}
    assert len(left_out) == 4
    assert list(visits(data.plan(10))) != list(visits(data.plan(10, seed=1)))


@settings(max_examples=25)
@given(any_rows((0.5, 1.0, 2.0)), st.integers(1, 4), windows)
def test_the_window_never_returns_to_a_shard_and_no_batch_reaches_ahead_of_it(data, size, window):
    plan, met, behind = in_format_1(data.plan(size, window=window)), set(), set()
    for key in keys_of(plan):
        shards = set(plan.shard_window(key))
        assert not shards & behind
        met.update(shards, data.shard[plan.records(key)])
        behind = met - shards


def test_a_shard_is_announced_before_it_is_needed_and_batches_mix_shards():
    data = rows(4000, 40)
    plan = data.plan(8)
    keys = keys_of(plan)
    assert max(len(plan.shard_window(key)) for key in keys) == 40 // 8 + 1
    for before, key in pairwise(keys):
        assert set(data.shard[plan.records(key)]) <= {*plan.shard_window(before)}
    assert np.mean([len(set(data.shard[plan.records(t)])) for t in keys]) > 3.5


def test_rows_that_lie_side_by_side_are_spread_over_their_shards_stay():
    plan = WindowPlan(ShardGroups.of_counts([200] * 20), 10, 0, window=10)
    step_of = {r: step for step, t in enumerate(keys_of(plan)) for r in plan.records(t)}
    steps = np.array([step_of[record] for record in range(4000)]).reshape(20, 200)
    assert np.median([abs(np.corrcoef(range(200), shard)[0, 1]) for shard in steps]) < 0.15


@pytest.mark.parametrize("world_size", [2, 5])
def test_synced_ranks_share_a_group_and_stay_behind_the_window(world_size):
    data = rows(3000, 40, groups=(0.8, 0.17, 0.03))
    plan, entered, counts = data.plan(4, synced=True), set(), Counter()
    for step in steps_of(plan, world_size=world_size):
        assert len({key.group for key in step}) == 1
        entered.update(*map(plan.shard_window, step))
        records = [record for key in step for record in plan.records(key)]
        assert len(set(data.shard[records]) - entered) <= 1  # The next may not be announced yet.
        counts.update(records)
    assert max(counts.values()) == 1
    assert len(counts) > 3000 - 3 * 4 * world_size


def test_a_group_too_small_for_a_step_is_repeated_with_a_warning():
    data = rows(60, 4)._replace(group=np.repeat([0, 1, 2], [52, 5, 3]))
    plan = data.plan(4, synced=True)
    assert "repeated: c (3)." in plan.warnings(1)[0]
    assert "repeated: b (5), c (3)." in plan.warnings(2)[0]
    keys = [key for step in steps_of(plan, world_size=2) for key in step]
    assert {r for t in keys if t.group for r in plan.records(t)} == set(range(52, 60))


@settings(max_examples=15)
@given(any_rows((0.0, 1.0, 2.0)), windows)
def test_substitutes_are_distinct_records_of_the_group_and_the_window_comes_first(data, window):
    plan = data.plan(2, window=window)
    for key in keys_of(plan)[::7]:
        usable = np.flatnonzero((data.group == key.group) & (data.weight > 0))
        found = plan.substitutes(key, 1, 8)
        assert len(set(found)) == len(found) == min(8, len(usable))
        assert set(found) <= set(usable)
        in_use = plan.shard_window(key)[: plan.window.width * plan.window.block_size]
        if len(plan.shard_window(key)) > len(in_use):
            near = min(8, np.isin(data.shard[usable], in_use).sum())
            assert set(data.shard[found[:near]]) <= set(in_use)


def test_a_batch_depends_on_its_key_alone():
    plan = rows(300, 30, (0.5, 0.5), (0.5, 2.0)).plan(3)
    keys = [key for pass_index in range(5) for key in keys_of(plan, pass_index)[::9]]
    batches = [plan.records(key) for key in keys]
    copy = pickle.loads(pickle.dumps(plan))
    assert [copy.records(key) for key in reversed(keys)] == batches[::-1]


def test_the_order_that_checkpoints_rely_on_is_fixed():
    plan = WindowPlan(ShardGroups.of_counts([10] * 30), 4, 0)
    assert [plan.records(BatchKey(1, 0, number)) for number in (0, 40)] == [
        [148, 38, 95, 144],
        [199, 19, 169, 16],
    ]


def test_the_fingerprint_follows_the_window_the_shards_and_the_weights():
    data = rows(100, 20)
    plans = [
        data.plan(4),
        data.plan(4, window=5),
        data.plan(4, synced=True),
        data._replace(shard=np.arange(100) % 20).plan(4),
        data._replace(weight=np.full(100, 1.01)).plan(4),
    ]
    assert len({plan.fingerprint() for plan in plans}) == len(plans)
    assert data.plan(4).fingerprint() == plans[0].fingerprint()


def test_counts_need_no_array_the_size_of_the_data():
    runs = ShardGroups.of_counts([10**6, 0] * 500)
    plan = WindowPlan(runs, 4, 0)
    assert runs.groups() == {"all": range(500 * 10**6)}
    assert len(set(plan.records(BatchKey(3, 0, 10**8)))) == 4
    assert all(shard % 2 == 0 for shard in plan.shard_window(BatchKey(3, 0, 10**8)))
    assert len(pickle.dumps(plan)) < 50_000


def test_a_heavy_shard_is_spread_over_the_pass_and_its_records_do_not_come_in_bursts():
    shard = np.arange(400 * 50) // 50
    data = Rows(np.zeros_like(shard), shard, np.where(shard == 7, 40.0, 1.0))
    shares, steps = {}, {}
    for name, plan in {"now": data.plan(32), "format 1": in_format_1(data.plan(32))}.items():
        batches = [plan.records(key) for key in keys_of(plan)]
        shares[name] = (data.shard[batches] == 7).mean(axis=1)
        steps[name] = [step for step, batch in enumerate(batches) if 7 * 50 in batch]
        counts = Counter(record for batch in batches for record in batch)
        assert all(count <= data.weight[record] for record, count in counts.items())
        assert counts.total() > data.weight.sum() - 32
    assert (shares["format 1"] == 0).mean() > 0.85
    # Its share is 9%, and by chance alone 5% of the batches would lack it.
    assert (shares["now"] == 0).mean() < 0.1
    assert all(0.06 < tenth.mean() < 0.12 for tenth in np.array_split(shares["now"], 10))
    assert max(np.diff(steps["now"])) < 0.1 * len(shares["now"])


@pytest.mark.parametrize("weights", [(1.0,), (3.0,), (1.0, 1.5)])
def test_even_weights_keep_the_order_of_format_1(weights):
    plan = rows(600, 30, (0.5, 0.5), weights).plan(4)
    former = in_format_1(plan)
    assert list(map(plan.records, keys_of(plan))) == list(map(former.records, keys_of(former)))


@pytest.mark.parametrize("window", [None, 1, 40])
def test_a_pass_of_many_stretches_holds_each_draw_once(window, monkeypatch):
    monkeypatch.setattr("lit_data.plans.windows._VISITS_PER_STRETCH", 64)
    data = rows(300, 200, (0.9, 0.09, 0.01), (1.0, 1.0, 1.0, 5.0))
    counts = visits(data.plan(1, window=window))
    assert [counts[record] for record in range(300)] == data.weight.tolist()


def test_memory_grows_with_the_shards_and_not_with_shards_times_buckets():
    shard = np.arange(15_000)
    groups = ShardGroups(
        PackedIndex(pack_shard_groups(shard % 200, shard)), list(map(str, range(200)))
    )
    tracemalloc.start()
    plan = WindowPlan(groups, 4, 0)
    plan.records(next(Schedule(plan, 1).batch_keys(Position(0, 1500), 0)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200 * 15_000 * 8 / 3
