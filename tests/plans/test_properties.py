"""What every kind of plan must do, for any data, number of ranks and place to resume."""

import pickle
from collections import Counter
from itertools import islice
from typing import NamedTuple

from hypothesis import assume, given, settings
from hypothesis import strategies as st

from lit_data.loading.state import LoaderState
from lit_data.plans.balanced import BalancedPlan, Pool
from lit_data.plans.base import Plan
from lit_data.plans.buckets import BucketPlan
from lit_data.plans.mixture import MixturePlan
from lit_data.plans.schedule import Schedule
from lit_data.plans.streaming import StreamingPlan
from tests.plans.test_schedule import buckets_of, steps_from
from tests.plans.test_windows import rows

SOURCE = 10**6
"""How far apart the numbers of two sources' records are."""

sizes = st.lists(st.integers(0, 60), min_size=1, max_size=4).filter(any)
batch_sizes, world_sizes, seeds = st.integers(1, 5), st.integers(1, 5), st.integers(0, 2**40)


class Case(NamedTuple):
    """A plan, and each record's bucket, category or shard."""

    plan: Plan
    group_of: dict


def groups_by_record(groups):
    return {record: name for name, records in groups.items() for record in records}


@st.composite
def bucketed(draw):
    buckets = buckets_of(draw(sizes))
    plan = BucketPlan(buckets, draw(batch_sizes), draw(seeds), draw(st.booleans()))
    return Case(plan, groups_by_record(buckets))


@st.composite
def windowed(draw, weights=((1.0,), (0.5, 1.0, 2.5), (0.0, 0.1, 3.0))):
    groups = draw(st.sampled_from([(1.0,), (0.5, 0.5), (0.8, 0.0, 0.17, 0.03)]))
    count, shards = draw(st.integers(1, 80)), draw(st.integers(1, 30))
    data = rows(count, shards, groups, draw(st.sampled_from(weights)), draw(seeds))
    assume(data.weight.any())
    options = {"synced": draw(st.booleans()), "window": draw(st.none() | st.integers(1, 40))}
    plan = data.plan(draw(batch_sizes), draw(seeds), **options)
    return Case(plan, {r: group for r, group in enumerate(data.group) if data.weight[r]})


@st.composite
def balanced(draw):
    categories = buckets_of(draw(sizes))
    pools = [Pool(name, own, chunked=draw(st.booleans())) for name, own in categories.items()]
    plan = BalancedPlan(pools, draw(batch_sizes), draw(seeds), draw(st.none() | st.integers(4, 40)))
    return Case(plan, groups_by_record(categories))


class Shards(NamedTuple):
    counts: list

    def open_first(self, shards):
        return next((shard, self.counts[shard]) for shard in shards if self.counts[shard])


@st.composite
def streamed(draw):
    counts = draw(st.lists(st.integers(0, 12), min_size=1, max_size=12).filter(any))
    per_visit, window = draw(st.integers(1, 12)), draw(st.none() | st.integers(1, 15))
    open_first, total = Shards(counts).open_first, len(counts)
    plan = StreamingPlan(total, per_visit, open_first, draw(batch_sizes), draw(seeds), window)
    shards = {shard: range(shard, count * total, total) for shard, count in enumerate(counts)}
    return Case(plan, groups_by_record(shards))


sources = bucketed() | windowed() | balanced() | streamed()


@st.composite
def mixed(draw):
    plans, weights, group_of, weighted = {}, [], {}, draw(st.booleans())
    for number, (plan, own) in enumerate(draw(st.lists(sources, min_size=1, max_size=3))):
        plans[str(number)] = plan
        weights.append(draw(st.floats(0.05, 20)) if weighted else None)
        group_of |= {number * SOURCE + record: (number, group) for record, group in own.items()}
    return Case(
        MixturePlan(
            plans, range(0, 3 * SOURCE, SOURCE), {0: tuple(filter(None, weights))}, draw(seeds)
        ),
        group_of,
    )


cases = sources | mixed()


def schedule_of(plan, world_size):
    assume(plan.synced or plan.lengths.sum() >= world_size)
    return Schedule(plan, world_size)


def through_a_checkpoint(position):
    return LoaderState.from_dict(LoaderState(position).to_dict()).position


@settings(max_examples=120)
@given(cases, world_sizes, st.integers(0, 3))
def test_a_pass_deals_out_each_batch_once_in_equal_steps(case, world_size, pass_index):
    plan, group_of = case
    schedule = schedule_of(plan, world_size)
    start = schedule.advance(schedule.start(), pass_index * schedule.steps_per_pass)
    *steps, following = steps_from(schedule, start, schedule.steps_per_pass + 1)
    keys = [key for step in steps for key in step]

    assert {key.pass_index for key in keys} == {pass_index}
    assert {key.pass_index for key in following} == {pass_index + 1}
    assert len(set(keys)) == len(keys)
    taken = Counter(key.group for key in keys)
    left = [length - taken[group] for group, length in enumerate(plan.lengths)]
    if plan.synced:
        assert all(len({key.group for key in step}) == 1 for step in steps)
        assert max(left) < world_size
    else:
        assert min(left) >= 0
        assert sum(left) < world_size
    for key in keys[:: len(keys) // 10 + 1]:
        records = [*plan.records(key), *plan.substitutes(key, 0, 4)]
        assert len({group_of[record] for record in records}) == 1


@settings(max_examples=60)
@given(bucketed() | windowed(weights=[(1.0,)]), world_sizes)
def test_ranks_share_no_record_and_leave_only_remainders(case, world_size):
    plan, group_of = case
    assume(not plan.warnings(world_size))
    schedule = schedule_of(plan, world_size)
    steps = steps_from(schedule, schedule.start(), schedule.steps_per_pass)
    batches = [plan.records(key) for step in steps for key in step]
    served = [record for batch in batches for record in batch]
    batch_size = plan.batching.sizes[0]

    assert {len(batch) for batch in batches} == {batch_size}
    assert len(set(served)) == len(served)
    left = Counter(group for record, group in group_of.items() if record not in served)
    assert max(left.values(), default=0) < batch_size * world_size


@settings(max_examples=80)
@given(cases, world_sizes, st.integers(0, 150))
def test_another_process_resumes_with_the_next_batches(case, world_size, stop):
    unused = pickle.loads(pickle.dumps(case.plan))
    schedule, rank = schedule_of(case.plan, world_size), stop % world_size
    expected = list(islice(schedule.batch_keys(schedule.start(), rank), stop, stop + 4))
    position = through_a_checkpoint(schedule.advance(schedule.start(), stop))

    resumed = Schedule(unused, world_size)
    keys = list(islice(resumed.batch_keys(resumed.adopt(position), rank), 4))
    assert keys == expected
    assert list(map(unused.records, keys)) == list(map(case.plan.records, expected))


@settings(max_examples=60)
@given(cases, st.lists(st.tuples(world_sizes, st.integers(0, 8)), min_size=2, max_size=4))
def test_changes_of_world_size_repeat_and_skip_no_batch(case, stints):
    plan, taken = case.plan, []
    position = schedule_of(plan, stints[0][0]).start()
    for world_size, count in [*stints, (stints[-1][0], int(plan.lengths.sum()))]:
        schedule = schedule_of(plan, world_size)
        position = schedule.adopt(through_a_checkpoint(position))
        taken += [key for step in steps_from(schedule, position, count) for key in step]
        position = schedule.advance(position, count)

    assert len(set(taken)) == len(taken)
    most_ranks = max(world_size for world_size, _ in stints)
    for group, length in enumerate(plan.lengths):
        numbers = [key.number for key in taken if key[:2] == (0, group)]
        assert numbers == list(range(len(numbers)))
        assert length - len(numbers) < most_ranks


@settings(max_examples=40)
@given(st.integers(1, 20), st.integers(1, 4), batch_sizes, st.none() | st.integers(1, 25), seeds)
def test_even_shards_are_streamed_exactly_once(shards, batches, batch_size, window, seed):
    count = batches * batch_size
    open_first = Shards([count] * shards).open_first
    schedule = Schedule(StreamingPlan(shards, count, open_first, batch_size, seed, window), 1)
    steps = steps_from(schedule, schedule.start(), schedule.steps_per_pass)
    served = [record for (key,) in steps for record in schedule.plan.records(key)]
    assert sorted(served) == list(range(shards * count))
