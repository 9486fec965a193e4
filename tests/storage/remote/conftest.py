import shutil
from dataclasses import replace
from functools import cache

import pytest

from tests.servers import http_server, s3_server  # noqa: F401
from tests.storage.remote import nodes


@pytest.fixture(params=["http_server", "s3_server"])
def server(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr("lit_data.storage.remote.RETRY_DELAYS", (0.01, 0.01, 0.01))


@pytest.fixture(scope="package")
def written(tmp_path_factory):
    return nodes.write_all(tmp_path_factory.mktemp("tars"))


@pytest.fixture
def job(kind, server, written, tmp_path):
    return nodes.Job.on(server, kind, written, tmp_path)


@pytest.fixture(scope="package")
def index_once(written, tmp_path_factory):
    @cache
    def index_once(kind, server):
        job = nodes.Job.on(server, kind, written, tmp_path_factory.mktemp("indexed"))
        job.node("indexer").setup("fit")
        return job

    return index_once


@pytest.fixture
def indexed(kind, server, index_once, tmp_path):
    """A job whose `index_dir` is filled. Other tests share its data, so leave that as it is."""
    job = replace(index_once(kind, server), scratch=tmp_path)
    if not server.storage_options:
        job.index_dir = str(shutil.copytree(job.index_dir, tmp_path / "shared"))
    server.reset()
    return job
