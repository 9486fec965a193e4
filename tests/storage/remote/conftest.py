import pytest

from tests.servers import http_server, s3_server  # noqa: F401


@pytest.fixture(params=["http_server", "s3_server"])
def server(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr("lit_data.storage.remote.RETRY_DELAYS", (0.01, 0.01, 0.01))
