"""Broken and unusual rows keep their numbers, their ids and their place in a run."""

import json

import numpy as np
import pytest

from tests.compatibility import fixtures, odd_data, odd_rows
from tests.compatibility.odd_rows import CASES
from tests.compatibility.test_checkpoints import holds

pytestmark = pytest.mark.filterwarnings("ignore::lit_data.errors.LitDataWarning")
RELEASED, CHANGED = map(fixtures.read, odd_rows.RECORDED.values())


@pytest.fixture(scope="module", autouse=True)
def _data(folder):
    odd_data.write_all(folder)


def check(present, recorded):
    for part, value in json.loads(json.dumps(present)).items():
        if part == "looks":
            np.testing.assert_allclose(np.hstack(value), np.hstack(recorded[part]), atol=0.04)
        elif part == "state":
            assert holds(value, recorded[part])
        else:
            assert value == recorded[part], part


@pytest.mark.parametrize("name", CASES)
def test_a_released_run_goes_on_with_the_same_records_and_batches(name):
    data = CASES[name]()
    data.load_state_dict(RELEASED[name]["state"])
    check(odd_rows.contents_of(data) | odd_rows.rest_of(data), RELEASED[name])


@pytest.mark.parametrize("name", CASES)
def test_a_new_run_has_the_recorded_records_state_and_batches(name):
    present, recorded = odd_rows.record(CASES[name]), RELEASED[name] | CHANGED[name]
    assert present.keys() == recorded.keys()
    check(present, recorded)
