import shutil

import pytest

from tests.families.quadruped.support import write_small
from tests.servers import s3_server  # noqa: F401


@pytest.fixture(scope="session")
def tree(tmp_path_factory):
    """Synthetic data that no test changes."""
    return write_small(tmp_path_factory.mktemp("quadruped"))


@pytest.fixture
def own_tree(tree, tmp_path):
    """Synthetic data to spoil."""
    return shutil.copytree(tree, tmp_path / "data")
