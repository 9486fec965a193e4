import multiprocessing
import os
import shlex
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from lit_data.errors import BadSampleError, LitDataError, LitDataWarning
from lit_data.hyperparameters import plain_arguments
from lit_data.readers.tar import TarReader
from lit_data.storage.files import Storage
from tests.storage.remote.support import cached_files, wait_until, watched_size
from tests.tars import content_of, write_shards

FORK = multiprocessing.get_context("fork")
SHARD_SIZE = 20480


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def serve(tmp_path, cache):
    """Serve some shards. Return their URLs, and a maker of readers that share one cache."""

    def serve(server, count=1, room=100, mode="w"):
        write_shards(tmp_path / "data", count, mode)
        url = server.serve(tmp_path / "data")
        storage = Storage(server.storage_options, cache, int(room * SHARD_SIZE))
        return [f"{url}/{shard}.tar" for shard in range(count)], lambda: TarReader(storage)

    return serve


def read_all(reader, tars):
    for shard, tar in enumerate(tars):
        for member in range(7):
            assert reader.read(tar, f"{member}.bin").data == content_of(shard, member)


def test_processes_share_one_download_and_one_look_up_each_and_one_to_confirm_it(server, serve):
    tars, reader = serve(server, count=3)
    processes = [FORK.Process(target=read_all, args=(reader(), tars)) for _ in range(3)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0, 0, 0]
    assert server.downloads == {"0.tar": 1, "1.tar": 1, "2.tar": 1}
    assert server.look_ups == {"0.tar": 4, "1.tar": 4, "2.tar": 4}
    assert not server.ranges


def test_the_shard_used_longest_ago_makes_way(http_server, serve, cache):
    tars, make_reader = serve(http_server, count=3, room=2.5)
    reader = make_reader()
    for shard in (0, 1, 0, 2, 0, 1):
        reader.read(tars[shard], "0.bin")
        for path in cached_files(cache):  # Some file systems keep coarse times.
            os.utime(path, (0, path.stat().st_mtime - 10))
    assert http_server.downloads == {"0.tar": 1, "1.tar": 2, "2.tar": 1}


@pytest.mark.parametrize("seekable", [True, False], ids=["sized", "streamed"])
def test_more_downloads_at_once_than_fit_wait_their_turn(http_server, serve, cache, seekable):
    http_server.seekable = seekable
    tars, reader = serve(http_server, count=8, room=1.5)
    with watched_size(cache) as sizes, ThreadPoolExecutor(8) as pool:
        contents = list(pool.map(lambda tar: reader().read(tar, "3.bin").data, tars))
    assert contents == [content_of(shard, 3) for shard in range(8)]
    assert max(sizes) == SHARD_SIZE


@pytest.mark.parametrize("seekable", [True, False], ids=["sized", "streamed"])
def test_a_shard_larger_than_the_cache_is_refused(http_server, serve, cache, seekable):
    http_server.seekable = seekable
    (tar,), reader = serve(http_server, room=0.5)
    with pytest.raises(LitDataError, match=r"0\.tar does not fit .* Raise `cache_size`"):
        reader().read(tar, "0.bin")
    assert not cached_files(cache)


def test_an_object_that_was_replaced_is_fetched_again(server, serve, tmp_path):
    (tar,), reader = serve(server)
    reader().read(tar, "0.bin")
    write_shards(tmp_path / "data", 2)
    (tmp_path / "data" / "1.tar").replace(tmp_path / "data" / "0.tar")
    if tar.startswith("s3://"):
        server.serve(tmp_path / "data", tar.split("/")[2])
    assert reader().read(tar, "0.bin").data == content_of(1, 0)


def test_a_compressed_shard_is_kept_uncompressed(server, serve, cache):
    tars, reader = serve(server, mode="w:gz")
    read_all(reader(), tars)
    assert [path.stat().st_size for path in cached_files(cache)] == [SHARD_SIZE]
    assert server.downloads == {"0.tar": 1}


def test_a_cache_that_cannot_be_written_says_what_to_set(http_server, serve, cache):
    (tar,), reader = serve(http_server)
    cache.mkdir()
    (cache / "shards").touch()
    with pytest.raises(LitDataError, match=r"Cannot keep .*0\.tar .* Set `cache_dir`"):
        reader().read(tar, "0.bin")


# Faults


@pytest.mark.parametrize("seekable", [True, False], ids=["sized", "streamed"])
def test_dropped_connections_are_retried_a_bounded_number_of_times(
    http_server, serve, cache, seekable
):
    http_server.seekable = seekable
    tars, make_reader = serve(http_server, count=2)
    reader = make_reader()
    for tar in tars:
        reader.revision(tar)
    http_server.drop("0.tar", times=2)
    read_all(reader, tars[:1])
    http_server.drop("1.tar", times=100)
    with pytest.raises(LitDataError, match=r"Cannot read .*1\.tar: .*Check the connection"):
        reader.read(tars[1], "0.bin")
    assert http_server.downloads["1.tar"] <= 9
    assert [path.stat().st_size for path in cached_files(cache)] == [SHARD_SIZE]


def test_a_download_that_falls_silent_is_retried(http_server, serve, monkeypatch):
    monkeypatch.setattr("lit_data.storage.remote.HTTP_TIMEOUT", 0.5)
    tars, reader = serve(http_server)
    http_server.stall("0.tar")
    read_all(reader(), tars)
    assert http_server.stalled.is_set()


def test_asking_whether_a_file_exists_downloads_nothing(server, serve):
    (tar,), reader = serve(server)
    assert reader().storage.exists(tar)
    assert not reader().storage.exists(tar.replace("0.tar", "absent.tar"))
    assert not server.downloads["0.tar"]


def test_a_busy_server_is_not_taken_for_a_missing_file(http_server, serve):
    tars, reader = serve(http_server, count=2)
    http_server.refuse("0.tar", 503, times=2)
    read_all(reader(), tars[:1])
    http_server.refuse("1.tar", 503, times=100)
    with pytest.raises(LitDataError, match=r"Cannot read .*1\.tar: .*503"):
        reader().read(tars[1], "0.bin")


def test_a_refusal_is_not_retried_and_shows_no_credentials(http_server, serve, cache):
    (tar,), _ = serve(http_server)
    http_server.refuse("0.tar", 403, times=100)
    reader = TarReader(Storage({"headers": {"Authorization": "Bearer hush"}}, cache))
    with pytest.raises(LitDataError, match=r"403.*credentials") as raised:
        reader.read(tar, "0.bin")
    assert "hush" not in str(raised.value)
    assert http_server.look_ups == {"0.tar": 1}


def test_a_server_that_is_down_is_not_taken_for_a_missing_file(cache):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}/0.tar"
        with pytest.raises(LitDataError, match=r"Cannot read .*Check the connection"):
            TarReader(Storage(cache_dir=cache)).read(url, "0.bin")


def test_a_missing_object_is_fatal(server, serve):
    (tar,), reader = serve(server)
    with pytest.raises(LitDataError, match=r"Cannot open .*/absent\.tar: no such file") as raised:
        reader().read(tar.replace("0.tar", "absent.tar"), "0.bin")
    assert not isinstance(raised.value, BadSampleError)


@pytest.mark.slow
@pytest.mark.parametrize("wanted", [0, 1], ids=["the same shard", "another shard"])
def test_what_a_killed_process_left_is_never_used_and_is_removed(server, serve, cache, wanted):
    tars, reader = serve(server, count=2, room=1)
    server.stall("0.tar")
    process = FORK.Process(target=read_all, args=(reader(), tars))
    process.start()
    assert server.stalled.wait(60)
    process.kill()
    process.join()
    assert [path.suffix for path in cached_files(cache)] == [".partial"]

    assert reader().read(tars[wanted], "6.bin").data == content_of(wanted, 6)
    assert [(path.suffix, path.stat().st_size) for path in cached_files(cache)] == [
        (".tar", SHARD_SIZE)
    ]


# The window


def test_the_window_is_fetched_before_any_read(server, serve, cache):
    tars, make_reader = serve(server, count=3)
    reader = make_reader()
    reader.fetch_ahead(tars[:2])
    wait_until(lambda: len(cached_files(cache, "*.tar")) == 2)
    read_all(reader, tars[:2])
    assert server.downloads == {"0.tar": 1, "1.tar": 1}


@pytest.mark.parametrize("obstacle", [None, "no ranges", "compressed"])
def test_a_member_behind_the_window_is_fetched_alone_if_possible(server, serve, cache, obstacle):
    server.seekable = obstacle != "no ranges"
    tars, make_reader = serve(server, 3, room=2, mode="w:gz" if obstacle == "compressed" else "w")
    reader = make_reader()
    read_all(reader, tars)
    reader.fetch_ahead(tars[2:])
    before = server.downloads["0.tar"]
    read_all(reader, tars[:1])
    alone = obstacle is None or (obstacle == "no ranges" and tars[0].startswith("s3://"))
    assert (server.downloads["0.tar"] == before) == alone
    assert (server.ranges["0.tar"] == 7) == alone


def test_a_cache_smaller_than_the_window_warns_and_does_not_thrash(http_server, serve):
    tars, make_reader = serve(http_server, count=3, room=1)
    reader = make_reader()
    reader.fetch_ahead(tars)
    with pytest.warns(LitDataWarning, match="Raise `cache_size` or lower `shard_window`"):  # noqa: PT031
        for member in range(7):
            for shard, tar in enumerate(tars):
                assert reader.read(tar, f"{member}.bin").data == content_of(shard, member)
    assert max(http_server.downloads.values()) <= 3


# Commands


def test_a_command_is_kept_out_of_checkpoints():
    saved = plain_arguments({"one": "pipe:curl -u me:hush", "two": ["a.tar::pipe:cat hush"]})
    assert "hush" not in repr(saved)
    with pytest.raises(LitDataError, match="Pass it again"):
        plain_arguments(saved)


@pytest.mark.parametrize(
    "url", ["https://me:hush@host/a.tar", "https://host/a.tar?part=1&X-Amz-Signature=hush"]
)
def test_a_url_with_credentials_is_kept_out_of_checkpoints(url):
    plain = "https://host:8080/me@home/a.tar"
    assert plain_arguments({"shards": [url, plain]}) == {"shards": ["<not saved>", plain]}


def test_a_command_runs_once_and_only_where_allowed(tmp_path, cache):
    write_shards(tmp_path, 1, "w:gz")
    log, tar = (shlex.quote(str(tmp_path / name)) for name in ("log", "0.tar"))
    pipe, storage = f"pipe:echo ran >> {log}; cat {tar}", Storage(cache_dir=cache)
    with pytest.raises(LitDataError, match="never run"):
        TarReader(storage).read(pipe, "0.bin")
    assert not (tmp_path / "log").exists()
    for _ in range(2):
        read_all(TarReader(storage, allow_pipes=True), [pipe])
    assert (tmp_path / "log").read_text() == "ran\n"


def test_the_output_of_a_failing_command_is_not_kept(tmp_path, cache):
    write_shards(tmp_path, 1)
    pipe = f"pipe:head -c 9000 {shlex.quote(str(tmp_path / '0.tar'))}; exit 3"
    with pytest.raises(LitDataError, match="ended with status 3"):
        TarReader(Storage(cache_dir=cache), allow_pipes=True).read(pipe, "0.bin")
    assert not cached_files(cache)


# Forking


@pytest.mark.slow
def test_workers_forked_during_a_prefetch_neither_hang_nor_keep_its_lock(server, serve):
    tars, make_reader = serve(server, count=2)
    reader = make_reader()
    server.stall("0.tar")
    reader.fetch_ahead(tars[:1])
    assert server.stalled.wait(60)

    def work():
        reader.fetch_ahead(tars)
        assert reader.read(tars[1], "0.bin").data == content_of(1, 0)
        read_all(reader, tars)

    workers = [FORK.Process(target=work, daemon=True) for _ in range(2)]
    for worker in workers:
        worker.start()
    wait_until(lambda: server.downloads["1.tar"])
    server.release()
    wait_until(lambda: not any(worker.is_alive() for worker in workers))
    assert [worker.exitcode for worker in workers] == [0, 0]
    assert server.downloads["1.tar"] == 1
