import pytest

from lit_data.testing import write_region_data


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """Synthetic data that no test changes."""
    return write_region_data(tmp_path_factory.mktemp("region"))


@pytest.fixture
def own_files(tmp_path):
    """Synthetic data to spoil."""
    return write_region_data(tmp_path / "data", images=12, val_images=3)
