"""Random chains of changes: nothing is repeated in a pass, and only remainders are lost."""

import random
from collections import Counter
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lit_data import MixedDataModule
from tests.changes.support import Ledger, Row, RowData, Rows, ids_in, rows_of, stint

pytestmark = pytest.mark.filterwarnings("ignore:.*of the steps and not")
MOST_RANKS, LARGEST_BATCH = 3, 4
FIXED = 3 * MOST_RANKS * LARGEST_BATCH
"""So many rows never change, which keeps each of three buckets from repeating its records."""
seeds = st.integers(0, 2**32)


class Editor:
    """One source, which changes at random. Removed rows may come back."""

    def __init__(self, rng, prefix="r", synced=None):
        self.rng, self.all = rng, rows_of(160, prefix, buckets=3)
        self.absent = {row.name for row in rng.sample(self.all[FIXED:], 50)}
        self.window = rng.choice([None, "all", 1, 3])
        self.synced = rng.random() < 0.5 if synced is None else synced
        self.size = rng.randint(1, LARGEST_BATCH)

    @property
    def rows(self):
        return [row for row in self.all if row.name not in self.absent]

    def change(self):
        rng, movable = self.rng, range(FIXED, len(self.all))
        for kind in rng.sample(["rows", "order", "buckets", "weights", "window", "size"], 2):
            if kind == "rows":
                self.absent ^= {self.all[n].name for n in rng.sample(movable, 30)}
            elif kind == "order":
                self.all[FIXED:] = rng.sample(self.all[FIXED:], len(movable))
            elif kind == "size":
                self.size = rng.randint(1, LARGEST_BATCH)
            elif kind == "window" and self.window:
                self.window = rng.choice(["all", 1, 3])
            for n in rng.sample(movable, 30):
                if kind == "buckets":
                    self.all[n] = self.all[n]._replace(bucket=rng.randrange(3))
                elif kind == "weights" and self.window:
                    self.all[n] = self.all[n]._replace(weight=rng.randrange(4))

    def make(self):
        return RowData(self.rows, self.window, self.synced, batch_size=self.size)


def steps_to_the_end(editors, ranks):
    return sum(sum(row.weight for row in e.rows) // (e.size * ranks) for e in editors) + 2


@settings(max_examples=30)
@given(seeds)
def test_one_source(seed):
    rng, state, ledger = random.Random(seed), None, Ledger()
    editor = Editor(rng)
    for is_last in [False] * rng.randint(1, 6) + [True]:
        ranks = rng.randint(1, MOST_RANKS)
        steps = steps_to_the_end([editor], ranks) if is_last else rng.randint(1, 9)
        batches, state = stint(editor.make, state, steps, ranks)
        for batch in batches:
            ledger.add(batch["pass"], batch["sample_id"], editor.rows, MOST_RANKS * LARGEST_BATCH)
        if rng.random() < 0.8:
            editor.change()
    assert ledger.latest


def mixture(editors, weights, schedule=None):
    sources = {name: editor.make() for name, editor in editors.items()}
    return MixedDataModule(sources, weights, schedule=schedule)


@settings(max_examples=15)
@given(seeds)
def test_a_mixture_without_weights(seed):
    rng, state = random.Random(seed), None
    editors = {name: Editor(rng, name) for name in "abc"}
    ledgers = {name: Ledger() for name in editors}
    for is_last in [False] * rng.randint(1, 5) + [True]:
        present, ranks = (
            dict(rng.sample(list(editors.items()), rng.randint(2, 3))),
            rng.randint(1, 3),
        )
        steps = steps_to_the_end(present.values(), ranks) + 30 if is_last else rng.randint(1, 2)
        batches, state = stint(partial(mixture, present, None), state, steps, ranks)
        for batch in batches:
            name, most_lost = batch["source"], 2 * MOST_RANKS * LARGEST_BATCH
            ledgers[name].add(batch["pass"], batch["sample_id"], editors[name].rows, most_lost)
        rng.choice(list(editors.values())).change()
    assert all(ledgers[name].latest for name in present)


@settings(max_examples=15)
@given(seeds, st.booleans())
def test_a_mixture_whose_weights_change(seed, has_one_rank):
    rng, state = random.Random(seed), None
    editors = {name: Editor(rng, name, synced=False) for name in "abc"}
    ledgers = {name: Ledger() for name in editors}
    for is_last in [False] * rng.randint(1, 5) + [True]:
        present = dict(rng.sample(list(editors.items()), rng.randint(2, 3)))

        def weights(count=len(present)):  # noqa: B008
            return rng.sample([1, rng.randrange(4), rng.randrange(4)][:count], count)

        ranks, taken = (
            1 if has_one_rank else rng.randint(1, 3),
            state["steps_taken"] if state else 0,
        )
        schedule = {taken + rng.randint(1, 9): weights() for _ in range(rng.randrange(3))}
        make = partial(mixture, present, rng.choice([None, weights()]), schedule)
        steps = steps_to_the_end(present.values(), ranks) + 30 if is_last else rng.randint(1, 9)
        batches, state = stint(make, state, steps, ranks)
        for batch in batches:
            # On several ranks, each pass of the mixture has a remainder of its own.
            name, most_lost = batch["source"], LARGEST_BATCH * has_one_rank
            ledgers[name].add(batch["pass"], batch["sample_id"], editors[name].rows, most_lost)
        rng.choice(list(editors.values())).change()
    assert any(ledger.latest for ledger in ledgers.values())


@pytest.mark.parametrize("window", ["all", 2])
@pytest.mark.parametrize("weight", [0.3, 1.5])
def test_fractional_weights_finish_with_the_draws_of_a_fresh_pass(window, weight):
    rows = [row._replace(weight=weight) for row in rows_of(200)]
    more = [*rows, *(Row(f"new{n}", shard=20, weight=weight) for n in range(40))]
    before, state = stint(partial(RowData, rows, window, batch_size=1), None, 25)
    after, _ = stint(partial(RowData, more, window, batch_size=1), state, 400)
    fresh, _ = stint(partial(RowData, more, window, batch_size=1), None, 800)
    left = ids_in(fresh, only_pass=0)
    for name in ids_in(before):
        if name in left:
            left.remove(name)
    assert sorted(ids_in(after, only_pass=0)) == sorted(left)
    assert ids_in(after, only_pass=1) == ids_in(fresh, only_pass=1)[: len(ids_in(after, 1))]


class Oversampled(Rows):
    def groups(self):
        return {"all": [*range(len(self)), *[0] * 299, 1, 1]}

    def plan(self, batch_size, seed):
        return self.make_plan(batch_size, seed)


class OversampledData(RowData):
    def build_dataset(self, split):
        return Oversampled(self.storage, self.rows, None, False) if split == "train" else None


@pytest.mark.parametrize("steps", [100, 300])
def test_a_record_that_a_group_lists_many_times_finishes_its_count(steps):
    before, state = stint(partial(OversampledData, rows_of(20), batch_size=1), None, steps)
    after, _ = stint(partial(OversampledData, rows_of(30), batch_size=1), state, 331 - steps)
    assert Counter(ids_in(before + after)) == {f"r{n}": 1 for n in range(30)} | {"r0": 300, "r1": 3}
