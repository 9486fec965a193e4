"""Faults that only remote files meet."""

import resource

import pytest

from lit_data import CaptionedDataModule, LoaderOptions
from lit_data.errors import BadSampleError, LitDataError, LitDataWarning
from lit_data.readers.tar import TarReader
from lit_data.storage.files import Storage
from lit_data.storage.folders import list_folder
from lit_data.storage.indexes import current_revision
from tests.faults.support import in_child
from tests.inputs.families import write_files
from tests.servers import S3Server
from tests.storage.remote.support import cached_files
from tests.tars import content_of, tar_bytes, write_shards


@pytest.fixture
def folder(server, tmp_path):
    write_shards(tmp_path / "data", 1)
    return server.serve(tmp_path / "data")


@pytest.fixture
def storage(server, tmp_path):
    return Storage(server.storage_options, tmp_path / "cache")


@pytest.fixture
def replace(server, folder, tmp_path):
    def replace(members):
        (tmp_path / "data/0.tar").write_bytes(tar_bytes(members))
        if isinstance(server, S3Server):
            server.serve(tmp_path / "data", folder.removeprefix("s3://"))

    return replace


@pytest.mark.parametrize("count", [7, 30], ids=["same size", "larger"])
def test_an_object_replaced_during_a_run_is_not_read_at_the_old_offsets(
    folder, storage, replace, count
):
    reader, tar = TarReader(storage), f"{folder}/0.tar"
    reader.read(tar, "0.bin")
    cached_files(storage.cache_dir)[0].unlink()  # As if it had made way for another.
    replace({f"{member}.bin": content_of(0, member) for member in reversed(range(count))})
    with pytest.raises(LitDataError, match=r"0\.tar has changed since this run"):
        reader.read(tar, "0.bin")
    assert not cached_files(storage.cache_dir)


@pytest.mark.parametrize("server", ["s3_server"], indirect=True)
def test_an_earlier_listing_does_not_hide_a_change(folder, storage, replace):
    tar = f"{folder}/0.tar"
    before = current_revision(storage, tar)
    list_folder(storage, folder)
    assert current_revision(storage, tar) == before
    list_folder(storage, folder)
    replace({"a.bin": b"new"})
    assert current_revision(storage, tar) != before


def test_a_copy_that_is_damaged_while_in_use_is_fetched_again(server, folder, storage):
    reader, tar = TarReader(storage), f"{folder}/0.tar"
    reader.read(tar, "0.bin")
    with cached_files(storage.cache_dir)[0].open("r+b") as copy:
        copy.seek(reader.index(tar).find("6.bin").offset + 1500)
        copy.write(b"rot")
    with pytest.warns(LitDataWarning, match=r"0\.tar .* was damaged"):
        assert reader.read(tar, "6.bin").data == content_of(0, 6)
    assert reader.read(tar, "6.bin").data == content_of(0, 6)
    assert server.downloads == {"0.tar": 2}


def test_a_disk_that_fills_during_a_download_is_not_taken_for_an_outage(server, folder, storage):
    def read():
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
        with pytest.raises(LitDataError, match=r"Cannot keep .*0\.tar .* Set `cache_dir`"):
            TarReader(storage).read(f"{folder}/0.tar", "0.bin")

    in_child(read)
    assert server.downloads == {"0.tar": 1}
    assert not cached_files(storage.cache_dir)


@pytest.mark.parametrize("status", [403, 400])
def test_a_refused_loose_file_is_never_a_bad_sample(server, folder, storage, status):
    server.refuse("0.tar", status, times=100)
    with pytest.raises(LitDataError, match=r"Cannot read .*0\.tar.*credentials") as raised:
        storage.read_sample(f"{folder}/0.tar")
    assert not isinstance(raised.value, BadSampleError)


def test_a_loose_file_takes_one_request(server, folder, storage, tmp_path):
    assert storage.read_sample(f"{folder}/0.tar").data == (tmp_path / "data/0.tar").read_bytes()
    assert (server.downloads + server.ranges, server.look_ups) == ({"0.tar": 1}, {})


def test_a_missing_loose_file_is_a_bad_sample(folder, storage):
    with pytest.raises(BadSampleError, match="missing file"):
        storage.read_sample(f"{folder}/absent.jpg")


def test_a_remote_file_over_the_limit_is_a_bad_sample(server, tmp_path):
    write_files(tmp_path / "data", {"a.png": bytes(5000), "empty.png": b""})
    options = LoaderOptions(max_member_size=4999, storage_options=server.storage_options)
    storage, url = CaptionedDataModule("a", loader=options).storage, server.serve(tmp_path / "data")
    with pytest.raises(LitDataError, match="file too large"):
        storage.read_sample(f"{url}/a.png")
    assert (len(storage.read(f"{url}/a.png")), storage.read_sample(f"{url}/empty.png").data) == (
        5000,
        b"",
    )
