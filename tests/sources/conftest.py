import pytest

from lit_data.testing.captioned import draw_items
from tests.cli.conftest import configure, tool  # noqa: F401
from tests.storage.remote.conftest import _short_pauses, http_server, s3_server  # noqa: F401


@pytest.fixture(scope="session")
def items():
    return draw_items(24)


@pytest.fixture(scope="session")
def videos():
    return draw_items(6, as_videos=True)
