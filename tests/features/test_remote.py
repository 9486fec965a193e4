import uuid

import pytest

from lit_data import LitDataError, LoaderOptions
from tests.contract.training import CrashError
from tests.features.support import Encoder, captioned, check_features, data_files, passes, write
from tests.storage.remote.conftest import _short_pauses, http_server, s3_server  # noqa: F401


def test_a_store_is_written_resumed_and_read_on_s3(table, s3_server, tmp_path):  # noqa: F811
    (tmp_path / "empty").mkdir()
    url = f"{s3_server.serve(tmp_path / 'empty')}/{uuid.uuid4().hex}"
    options = LoaderOptions(storage_options=s3_server.storage_options)
    with pytest.raises(CrashError):
        write(captioned(table, loader=options), url, model=Encoder(crash_at=4))
    assert write(captioned(table, loader=options), url).encoded.total() == 10
    data = captioned(table, features=url, loader=options, num_workers=1)
    assert len(check_features(passes(data))) == 18


def test_a_web_server_is_asked_for_ranges_side_by_side(table, store, http_server):  # noqa: F811
    url = http_server.serve(store)
    check_features(passes(captioned(table, features=url)))
    data = captioned(table, features=url, load_images=False, batch_size=6)
    data.setup("fit")
    http_server.reset()
    http_server.delay = 0.05
    data.batch_at(0)
    assert (http_server.ranges.total(), http_server.downloads.total()) == (3 * 6, 0)
    assert http_server.most_at_once > 1
    assert http_server.ranges.keys() <= {path.name for path in data_files(store)}
    with pytest.raises(LitDataError, match="Cannot write"):
        write(captioned(table), f"{url}/new")
