from collections import Counter
from itertools import islice

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from lit_data import LitDataError
from lit_data.plans.buckets import BucketPlan
from lit_data.plans.evaluation import EvaluationPlan
from lit_data.plans.schedule import Position, Schedule

bucket_sizes = st.lists(st.integers(0, 300), min_size=1, max_size=5).filter(any)
world_sizes = st.integers(1, 6)


def buckets_of(sizes):
    return {str(b): range(sum(sizes[:b]), sum(sizes[: b + 1])) for b in range(len(sizes))}


def steps_from(schedule, position, count):
    ranks = [
        islice(schedule.batch_keys(position, rank), count) for rank in range(schedule.world_size)
    ]
    return list(zip(*ranks, strict=True))


@settings(max_examples=40)
@given(bucket_sizes, st.integers(1, 7), world_sizes)
def test_the_order_of_a_pass_does_not_depend_on_the_world_size(sizes, batch_size, world_size):
    plan = BucketPlan(buckets_of(sizes), batch_size, seed=0)
    total = int(plan.lengths.sum())
    assume(total >= world_size)
    alone = list(islice(Schedule(plan, 1).batch_keys(Position(), 0), total))
    assert Counter(key.group for key in set(alone)) == dict(enumerate(plan.lengths))

    *first_pass, following = steps_from(
        Schedule(plan, world_size), Position(), total // world_size + 1
    )
    assert [key for step in first_pass for key in step] == alone[: total - total % world_size]
    assert {key.pass_index for key in following} == {1}


@settings(max_examples=40)
@given(bucket_sizes, world_sizes, st.booleans(), st.integers(0, 60), st.integers(0, 200))
def test_advancing_at_once_equals_advancing_step_by_step(sizes, world_size, synced, first, more):
    plan = BucketPlan(buckets_of(sizes), 8, seed=0, synced=synced)
    assume(plan.lengths.sum() >= world_size)
    schedule = Schedule(plan, world_size)
    position = schedule.advance(schedule.start(), first)
    for _ in range(more):
        position = schedule.advance(position, 1)
    assert position == schedule.advance(schedule.start(), first + more)


@settings(max_examples=40)
@given(bucket_sizes, st.lists(st.tuples(world_sizes, st.integers(0, 9)), min_size=1, max_size=4))
def test_a_synced_pass_survives_any_changes_of_world_size(sizes, stints):
    plan = BucketPlan(buckets_of(sizes), 1, seed=0, synced=True)
    position, taken = Position(), []
    last_size = stints[-1][0]
    for world_size, count in [*stints, (last_size, sum(sizes) // last_size + len(sizes))]:
        schedule = Schedule(plan, world_size)
        position = schedule.adopt(position)
        steps = steps_from(schedule, position, count)
        assert all(len({key.group for key in step}) == 1 for step in steps)
        taken += [key for step in steps for key in step if key.pass_index == 0]
        position = schedule.advance(position, count)

    for group, length in enumerate(plan.lengths):
        numbers = [key.number for key in taken if key.group == group]
        assert numbers == list(range(len(numbers)))  # None is skipped or repeated...
        assert len(numbers) > length - 6  # ...and only a remainder below one step is left.


def test_buckets_are_spread_over_a_long_pass():
    plan = BucketPlan(buckets_of([9000, 1000]), 1, seed=0)
    groups = [key.group for key in islice(Schedule(plan, 1).batch_keys(Position(), 0), 10_000)]
    assert all(80 <= sum(groups[start : start + 1000]) <= 120 for start in range(0, 10_000, 1000))


def test_a_position_deep_in_a_huge_plan_is_reached_directly():
    plan = BucketPlan({"a": range(10**10), "b": range(10**10, 11 * 10**9)}, 4, seed=0)
    schedule = Schedule(plan, 1024)
    position = schedule.advance(Position(), 10**9)
    records = [
        r for rank in range(0, 1024, 64) for r in plan.records(schedule.batch_key(position, rank))
    ]
    assert len(set(records)) == 64


def test_the_remainder_differs_from_pass_to_pass():
    plan = BucketPlan(buckets_of([11]), 4, seed=0)
    keys = Schedule(plan, 1).batch_keys(Position(), 0)
    passes = [frozenset(r for t in islice(keys, 2) for r in plan.records(t)) for _ in range(8)]
    assert {len(records) for records in passes} == {8}
    assert len(set(passes)) > 4
    assert frozenset.union(*passes) == set(range(11))


def test_fewer_batches_than_ranks_is_an_error_with_the_numbers():
    with pytest.raises(LitDataError, match="3 batches, too few for 4 ranks"):
        Schedule(BucketPlan(buckets_of([7]), 2, seed=0), 4)


@given(bucket_sizes, st.integers(1, 9), st.integers(1, 16))
def test_evaluation_gives_each_record_once_in_equal_steps_if_it_can(sizes, batch_size, world_size):
    assume(sum(sizes) >= world_size)
    buckets = buckets_of(sizes)
    plan = EvaluationPlan(buckets, dict.fromkeys(buckets, batch_size), world_size)
    ranks = [list(plan.batches(rank)) for rank in range(world_size)]
    batches = [batch for rank in ranks for batch in rank]

    assert sorted(record for batch in batches for record in batch) == list(range(sum(sizes)))
    assert all(0 < len(batch) <= batch_size for batch in batches)
    assert all(any(set(batch) <= set(b) for b in buckets.values()) for batch in batches)
    steps = [len(rank) for rank in ranks]
    assert steps == [plan.steps(rank) for rank in range(world_size)]
    assert min(steps) >= 1
    if plan.warnings():
        assert max(steps) - min(steps) == 1
        assert max(steps) * world_size > sum(sizes)
        assert "sync_dist" in plan.warnings()[0]
    else:
        assert len(set(steps)) == 1


def test_fewer_evaluation_samples_than_ranks_is_an_error_with_the_numbers():
    with pytest.raises(LitDataError, match="3 samples, too few for 4 ranks"):
        EvaluationPlan({"all": range(3)}, {"all": 2}, 4)
