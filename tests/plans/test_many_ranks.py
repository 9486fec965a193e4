"""1,024 ranks, simulated on each kind of plan."""

from itertools import chain

import pytest

from benchmarks.scaling.plans import BATCH_SIZE, TRAINING_PLANS, evaluation, first_pass

RANKS = 1024
RECORDS = 14_000  # Three steps and a bit. The smallest bucket fills one.


@pytest.mark.slow
@pytest.mark.parametrize("kind", TRAINING_PLANS)
def test_ranks_take_disjoint_batches_in_equal_numbers(kind):
    plan = TRAINING_PLANS[kind](RECORDS)
    dealt = first_pass(plan, RANKS)

    (steps,) = {len(keys) for keys in dealt}
    groups = plan.lengths if plan.synced else plan.lengths.sum(keepdims=True)
    assert steps == (groups // RANKS).sum() >= 2
    records = [record for key in chain(*dealt) for record in plan.records(key)]
    assert len(set(records)) == len(records) == steps * RANKS * BATCH_SIZE
    assert set(records) <= set(range(RECORDS))
    if plan.synced:
        assert len({tuple(key.group for key in keys) for keys in dealt}) == 1


def test_ranks_evaluate_each_record_once_in_equal_steps():
    plan = evaluation(RECORDS, RANKS)
    dealt = [list(plan.batches(rank)) for rank in range(RANKS)]
    assert {len(batches) for batches in dealt} == {plan.steps(0)}
    assert sorted(chain(*chain(*dealt))) == list(range(RECORDS))
