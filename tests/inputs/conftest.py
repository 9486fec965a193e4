from itertools import count

import pytest


@pytest.fixture
def fresh(tmp_path):
    """Returns a new folder at each call, for a clean data set and its variants."""
    numbers = count()
    return lambda: tmp_path / str(next(numbers))
