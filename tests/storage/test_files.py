import io
import stat
from contextlib import suppress

import pytest

from lit_data.storage.files import Storage, publish
from lit_data.storage.shard_cache import open_in_ranges
from tests.servers import http_server  # noqa: F401

CONTENT = bytes(range(250)) * 4


@pytest.mark.parametrize("opened", [Storage.open, open_in_ranges])
def test_a_remote_file_reads_and_seeks_as_a_local_one(http_server, tmp_path, opened):  # noqa: F811
    (tmp_path / "a").write_bytes(CONTENT)
    steps = [(0, 0, 10), (5, 1, 10), (-20, 2, 50), (0, 1, 1), (300, 0, -1), (5000, 0, 1)]
    with opened(Storage(), f"{http_server.serve(tmp_path)}/a") as file:
        plain = io.BytesIO(CONTENT)
        for offset, whence, size in steps:
            assert file.seek(offset, whence) == plain.seek(offset, whence)
            assert (file.read(size), file.tell()) == (plain.read(size), plain.tell())


def test_a_server_that_gives_no_length_is_read_from_start_to_end(http_server, tmp_path):  # noqa: F811
    (tmp_path / "a").write_bytes(CONTENT)
    http_server.seekable = False
    with Storage().open(f"{http_server.serve(tmp_path)}/a") as file:
        assert file.read(10) + file.read() == CONTENT


def test_a_failed_write_leaves_the_old_file_and_no_draft(tmp_path):
    (path := tmp_path / "a").write_text("old")
    with suppress(KeyboardInterrupt), publish(path) as draft:
        draft.write_text("new")
        raise KeyboardInterrupt
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]


def test_a_private_file_does_not_inherit_the_mode_of_an_old_draft(tmp_path):
    (tmp_path / "a.partial").touch(0o644)
    with publish(tmp_path / "a", private=True) as draft:
        draft.write_text("hush")
    assert stat.S_IMODE((tmp_path / "a").stat().st_mode) == 0o600


def test_rival_writers_do_not_share_a_draft(tmp_path):
    with publish(tmp_path / "a", has_rivals=True) as first:
        first.write_text("first")
        with publish(tmp_path / "a", has_rivals=True) as second:
            second.write_text("second")
    assert [each.read_text() for each in tmp_path.iterdir()] == ["first"]
