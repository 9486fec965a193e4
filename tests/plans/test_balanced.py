from collections import Counter
from itertools import islice

from hypothesis import given
from hypothesis import strategies as st

from lit_data.plans.balanced import BalancedPlan, Pool
from lit_data.plans.base import BatchKey
from lit_data.plans.schedule import Schedule


def pools_of(sizes, **arguments):
    return [
        Pool(str(n), range(100 * n, 100 * n + size), **arguments) for n, size in enumerate(sizes)
    ]


def group_records(plan, group, pass_index=0):
    keys = (BatchKey(pass_index, group, number) for number in range(plan.lengths[group]))
    return [record for key in keys for record in plan.records(key)]


SIZES = st.lists(st.integers(1, 30), min_size=1, max_size=4)


@given(sizes=SIZES, batch_size=st.integers(1, 5), ranks=st.integers(1, 4))
def test_groups_take_strict_turns_on_any_number_of_ranks(sizes, batch_size, ranks):
    schedule = Schedule(BalancedPlan(pools_of(sizes), batch_size, seed=0), ranks)
    rounds = max(1, max(sizes) // batch_size // ranks)
    assert schedule.steps_per_pass == rounds * len(sizes)
    for rank in range(ranks):
        keys = islice(schedule.batch_keys(schedule.start(), rank), schedule.steps_per_pass)
        assert list(keys) == [
            BatchKey(0, group, turn * ranks + rank)
            for turn in range(rounds)
            for group in range(len(sizes))
        ]


def test_a_short_category_is_cycled_and_reshuffled():
    records = group_records(BalancedPlan(pools_of([10, 31]), batch_size=3, seed=0), group=0)
    cycles = [tuple(records[start : start + 10]) for start in (0, 10, 20)]
    assert len(records) == 30
    assert all(sorted(cycle) == list(range(10)) for cycle in cycles)
    assert len(set(cycles)) == 3


@given(length=st.integers(1, 40), size=st.integers(1, 20), batch_size=st.integers(1, 4))
def test_chunks_cover_a_category_with_as_few_as_will_do(length, size, batch_size):
    plan = BalancedPlan(pools_of([length], chunked=True), batch_size, seed=0, size=size)
    records = [
        record for group in range(len(plan.lengths)) for record in group_records(plan, group)
    ]
    assert sorted(records[:length]) == list(range(length))
    assert len(records) - length < plan.group_size


def test_chunks_are_named_and_redrawn():
    pools = [Pool("horse", range(40), chunked=True), Pool("cat", range(40, 44))]
    plan = BalancedPlan(pools, batch_size=2, seed=0, size=20)
    names = [plan.fields(BatchKey(0, group, 0)) for group in range(3)]
    assert names == [{"category": "horse_000"}, {"category": "horse_001"}, {}]
    assert set(group_records(plan, 0, pass_index=0)) != set(group_records(plan, 0, pass_index=1))


def test_more_extras_than_entries_all_come_up_over_the_passes():
    plan = BalancedPlan([Pool("cat", range(4), range(4, 10), extra_entries=2)], 2, seed=0)
    passes = [Counter(group_records(plan, 0, number)) for number in range(20)]
    assert all(len(seen) == 6 and seen.keys() >= set(range(4)) for seen in passes)
    assert set().union(*passes) == set(range(10))


def test_substitutes_keep_to_the_category():
    plan = BalancedPlan(pools_of([6, 3], chunked=True), batch_size=2, seed=0, size=2)
    assert sorted(plan.substitutes(BatchKey(0, 3, 0), slot=0, count=32)) == [100, 101, 102]


def test_the_fingerprint_covers_the_entries():
    plans = [BalancedPlan([Pool("a", range(4), [4], n)], 2, seed=0, size=4) for n in (1, 2)]
    assert plans[0].fingerprint() != plans[1].fingerprint()


def test_only_a_category_under_one_batch_is_warned_of():
    assert BalancedPlan(pools_of([4, 40]), 4, seed=0).warnings(2) == []
    assert "repeated: 0 (3)." in BalancedPlan(pools_of([3, 0, 40]), 4, seed=0).warnings(1)[0]
