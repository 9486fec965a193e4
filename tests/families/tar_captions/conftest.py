import pytest

from lit_data.testing.tar_captions import write_tar_caption_data


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """Synthetic data that no test changes."""
    return write_tar_caption_data(tmp_path_factory.mktemp("tar_captions"))
