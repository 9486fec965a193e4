import sys
from functools import cache

import pytest

from tests.faults.families import FAMILIES


@pytest.fixture(autouse=True)
def _only_on_linux():
    if sys.platform != "linux":
        pytest.skip("these faults are caused and counted by Linux's means")


@pytest.fixture(scope="session")
def written(tmp_path_factory):
    """Given a family's name, return its files and its first epoch when nothing goes wrong."""

    @cache
    def written(name):
        family, folder = FAMILIES[name], tmp_path_factory.mktemp("faults")
        files = family.write(folder / "data", 0)
        return files, family.epoch(files, folder / "cache")

    return written
