"""Keys, their matching at a size that takes several shares, and their text."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lit_data.plans import identities
from lit_data.plans.identities import Identities, RecordMatch, keys_of
from lit_data.storage.array_text import as_text, from_text
from lit_data.storage.shard_lists import place_of

names = st.text("ab019./\1é", max_size=20) | st.from_regex(r"[0-9]{14,18}", fullmatch=True)


@given(st.lists(st.integers(0, 2**62 - 1)), st.booleans())
def test_arrays_come_back_from_their_text(values, in_steps):
    assert from_text(as_text(np.array(values, np.uint64), in_steps=in_steps)).tolist() == values


@given(st.lists(names, unique=True))
def test_each_name_has_a_key_of_its_own_whatever_its_neighbours(listed):
    keys = keys_of(listed).tolist()
    assert keys == [keys_of([name]).item() for name in listed]
    assert len(set(keys)) == len(listed)


def test_numbered_names_take_almost_no_room():
    stored = Identities.of_names(f"clip_{n:07}.mp4" for n in range(100_000)).to_dict()
    assert sum(map(len, stored.values())) < 30_000


def test_matching_in_shares(monkeypatch):
    monkeypatch.setattr(identities, "_MATCHED_AT_A_TIME", 100)
    order = np.random.default_rng(0).permutation(3000)
    earlier, present = (Identities.of_names(map(str, own)) for own in (range(2000), order))
    match = RecordMatch.of(earlier, present)
    assert match.rows.tolist() == np.where(order < 2000, order, -1).tolist()


@pytest.mark.parametrize(
    ("path", "place"),
    [
        ("https://me:hush@host/0.tar?sig=hush", "https://host/0.tar"),
        ("pipe:curl -u me:hush 'https://me:hush@host/0.tar?sig=hush'", "pipe: https://host/0.tar"),
    ],
)
def test_no_secret_goes_into_a_hash(path, place):
    assert place_of(path) == place
