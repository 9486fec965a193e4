from collections import Counter
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lit_data.plans.buckets import BucketPlan
from lit_data.plans.mixture import MixturePlan
from lit_data.plans.schedule import Schedule
from tests.plans.test_windows import keys_of, rows, steps_of

SECOND = 10_000
"""The mixture's number for the second source's first record."""


def buckets(*sizes, synced=False):
    groups = {str(n): range(n * 1000, n * 1000 + size) for n, size in enumerate(sizes)}
    return BucketPlan(groups, 2, 1, synced)


def mixture(first, second, weights=(None, None)):
    return MixturePlan({"a": first, "b": second}, [0, SECOND], {0: tuple(filter(None, weights))}, 0)


def batches_of(plan, count):
    schedule = Schedule(plan, 1)
    return [plan.records(t) for t in islice(schedule.batch_keys(schedule.start(), 0), count)]


def test_without_weights_a_pass_is_one_pass_of_each_source():
    plan = mixture(buckets(20, 10), buckets(8, 6, synced=True))
    for pass_index in range(3):
        records = [r for key in keys_of(plan, pass_index) for r in plan.records(key)]
        assert len(records) == len(set(records)) == 44


@settings(max_examples=20)
@given(st.integers(4, 60), st.integers(4, 60), st.floats(0.1, 10))
def test_sources_get_their_shares_and_go_through_their_own_passes(size_a, size_b, ratio):
    first = buckets(size_a, 6)
    plan = mixture(first, buckets(size_b), (ratio, 1))
    length = int(plan.lengths.sum())
    batches = [batch for batch in batches_of(plan, 3 * length) if batch[0] < SECOND]
    assert abs(len(batches) / 3 - length * ratio / (ratio + 1)) <= 1
    assert batches == batches_of(first, len(batches))


@pytest.mark.parametrize("synced", [False, True])
def test_ranks_share_a_source_and_a_bucket_only_if_the_source_asks(synced):
    plan = mixture(buckets(400, 300, synced=synced), buckets(500), (1, 2))
    steps = [[plan.records(t)[0] for t in step] for step in steps_of(plan, world_size=4)]
    assert all(len({record // SECOND for record in step}) == 1 for step in steps)
    assert all(len({record // 1000 for record in step}) == 1 for step in steps) == synced


@settings(max_examples=20)
@given(st.integers(1, 5), st.integers(1, 5), st.integers(0, 12))
def test_another_number_of_ranks_repeats_nothing_and_loses_only_remainders(before, after, steps):
    plan = mixture(buckets(60, 40, synced=True), buckets(50, 30))
    old, new = Schedule(plan, before), Schedule(plan, after)
    taken = [t for r in range(before) for t in islice(old.batch_keys(old.start(), r), steps)]
    position = new.adopt(old.advance(old.start(), steps))
    while (step := [new.batch_key(position, rank) for rank in range(after)])[0].pass_index == 0:
        assert len({key.group for key in step}) == 1
        taken, position = taken + step, new.advance(position, 1)
    counts = Counter(record for key in taken for record in plan.records(key))
    assert max(counts.values()) == 1
    assert len(counts) > 180 - 2 * len(plan.lengths) * max(before, after)


@pytest.mark.parametrize("synced", [False, True])
@pytest.mark.parametrize("weights", [(1, 1), (1, 4)])
def test_a_sharded_source_keeps_its_window(synced, weights):
    data = rows(2400, 24, groups=(0.6, 0.4))
    plan = mixture(data.plan(2, synced=synced), buckets(800), weights)
    window, inside = set(), []
    for key in (t for pass_index in range(2) for t in keys_of(plan, pass_index)):
        if shards := plan.shard_window(key):
            assert all(shard % 2 == 0 for shard in shards)
            window = {shard // 2 for shard in shards}
        if key.number % 5 == 0 and plan.records(key)[0] < SECOND:
            inside += [shard in window for shard in data.shard[plan.records(key)]]
    assert np.mean(inside) > (0.9 if synced else 0.99)


def test_substitutes_stay_in_the_source_and_bucket():
    plan = mixture(buckets(20), buckets(10, 10))
    for key in keys_of(plan):
        records = plan.records(key) + plan.substitutes(key, 0, 5)
        assert len({record // 1000 for record in records}) == 1


def test_warnings_name_the_source():
    plan = mixture(buckets(200, 1), buckets(4), (99, 1))
    repeated, too_few, distorted = plan.warnings(4)
    assert repeated.startswith("Source a: A step needs 2 records")
    assert too_few.startswith("Source b: It makes 2 batches for 4 ranks")
    assert distorted.startswith("Source b: It gets 3.8% of the steps and not 1.0%")
