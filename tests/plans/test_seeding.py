from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lit_data.plans.seeding import Permutation, cycled_shuffle, hash_key


def test_keys_are_hashed_as_tuples():
    keys = [(0, 1), (1, 0), (1,), ("1",), (0, 0, 1), ("a", "b"), ("ab",), ("a,b",)]
    assert len({hash_key(*key) for key in keys}) == len(keys)
    assert hash_key(np.int64(3), "x") == hash_key(3, "x")


@given(st.integers(0, 3000), st.integers())
def test_a_permutation_holds_each_value_once(size, key):
    assert sorted(Permutation(size, key).take(range(size))) == list(range(size))


def test_a_huge_permutation_needs_no_table():
    values = Permutation(10**15, 0).take([0, 1, 10**15 - 1])
    assert len(set(values)) == 3
    assert values.max() < 10**15


def test_small_permutations_are_uniform():
    orders = Counter(tuple(Permutation(3, key).take(range(3))) for key in range(900))
    assert len(orders) == 6
    assert all(110 < count < 190 for count in orders.values())


def test_neighbouring_positions_are_unrelated():
    values = Permutation(10_000, 0).take(range(10_000))
    assert abs(np.corrcoef(values[:-1], values[1:])[0, 1]) < 0.04
    assert abs(np.corrcoef(values, np.arange(10_000))[0, 1]) < 0.04


def test_a_position_outside_the_range_is_refused():
    with pytest.raises(IndexError):
        Permutation(5, 0).take([5])


def test_each_cycle_is_shuffled_anew():
    first, second = cycled_shuffle(20, range(40), 0).reshape(2, 20).tolist()
    assert sorted(first) == sorted(second) == list(range(20))
    assert first != second
    assert cycled_shuffle(20, range(18, 23), 0).tolist() == first[18:] + second[:3]
