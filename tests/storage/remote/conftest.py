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


@pytest.fixture(params=nodes.KINDS)
def job(request, server, written, tmp_path):
    return nodes.Job.on(server, request.param, written, tmp_path)
