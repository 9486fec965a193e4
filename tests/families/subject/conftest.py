import shutil
from dataclasses import replace

import pytest

from lit_data.testing.subject import write_subject_data
from tests.servers import http_server, s3_server

__all__ = ["http_server", "s3_server"]


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """Synthetic data that no test changes: four shards that accept six samples of eight."""
    return write_subject_data(tmp_path_factory.mktemp("subject"))


@pytest.fixture
def own_files(files, tmp_path):
    """The same, to spoil or to scan for the first time."""
    return replace(files, shards=shutil.copytree(files.shards, tmp_path / "data/shards"))
