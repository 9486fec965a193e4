import pytest

from tests.families.super_resolution.support import write


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """Synthetic data that no test changes."""
    return write(tmp_path_factory.mktemp("aspects"))


@pytest.fixture
def own_files(tmp_path):
    """Synthetic data to spoil: two training records and one for validation in each bucket."""
    return write(tmp_path / "data", images=6, val_images=3)
