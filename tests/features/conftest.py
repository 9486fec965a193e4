import pytest

from lit_data.testing.captioned import write_table
from tests.features.support import captioned, items, write


@pytest.fixture
def table(tmp_path):
    return write_table(tmp_path / "data", items(18))


@pytest.fixture
def store(table, tmp_path):
    """The table's training features, in several files."""
    write(captioned(table), tmp_path / "features", file_size=2000)
    return tmp_path / "features"
