"""Servers as they really answer: busy, replicated, behind a proxy, or with signed URLs."""

import email.utils
import itertools
import os
import random
import time
import traceback
from types import SimpleNamespace
from unittest import mock

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from lit_data import CaptionedDataModule, LitDataError, LoaderOptions
from lit_data.readers.media import measure_image_file
from lit_data.readers.tar import TarReader
from lit_data.storage.files import Storage
from lit_data.storage.remote import with_retries
from lit_data.storage.shard_cache import read_range
from tests.inputs.families import batches, write_files
from tests.support import digests, encode, noise, run_cli
from tests.tars import tar_bytes

SIGNED = "?X-Amz-Date={0}&X-Amz-Credential=AKIA%2Fs3&X-Amz-Signature=hush{0}%2B%3D"


def shard(caption="a dog"):
    images = {f"{n}.png": encode(noise(32, 32, n)) for n in range(4)}
    return tar_bytes(images | {f"{n}.txt": caption.encode() for n in range(4)})


def module(data, num_workers=0, **options):
    loader = LoaderOptions(**options)
    return CaptionedDataModule(
        data, image_size=32, batch_size=2, num_workers=num_workers, loader=loader
    )


@pytest.fixture
def folder(tmp_path):
    write_files(tmp_path / "data", {"a.tar": shard(), "empty.jpg": b""})
    return tmp_path / "data"


@pytest.fixture
def pauses(monkeypatch):
    taken = []
    clock = SimpleNamespace(sleep=taken.append, time=time.time, monotonic=time.monotonic)
    monkeypatch.setattr("lit_data.storage.remote.time", clock)
    return taken


def storage_for(server):
    # Else botocore's own retries would use the refusals up.
    once = {"config_kwargs": {"retries": {"total_max_attempts": 1}}}
    return Storage(options=server.storage_options | once)


@pytest.mark.parametrize("status", [429, 503])
def test_retry_after_is_waited_for_however_often(server, status, folder, pauses, monkeypatch):
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
    url = f"{server.serve(folder)}/a.tar"
    server.refuse("a.tar", status, times=6, retry_after="30")
    assert storage_for(server).read(url) == shard()
    assert pauses == [30] * 6


def test_a_lack_of_memory_is_not_taken_for_an_outage(pauses):
    with pytest.raises(MemoryError):
        with_retries("memory://a", mock.Mock(side_effect=MemoryError))
    assert not pauses


def test_a_large_file_on_a_server_that_ignores_ranges_fails_at_once(http_server, tmp_path, pauses):
    (tmp_path / "a.jsonl").write_bytes(bytes(2**23))
    http_server.takes_ranges = False
    with Storage().open(f"{http_server.serve(tmp_path)}/a.jsonl") as file:
        file.read(1)
        with pytest.raises(LitDataError, match="Copy the file to disk"):
            file.read()
    assert not pauses


def test_retry_after_may_be_a_date(http_server, folder, pauses):
    http_server.refuse(
        "a.tar", 429, retry_after=email.utils.formatdate(time.time() + 100, usegmt=True)
    )
    assert Storage().read(f"{http_server.serve(folder)}/a.tar") == shard()
    assert pauses == [pytest.approx(100, abs=20)]


@pytest.mark.parametrize(("asked", "waits"), [("3600", 0), ("120", 2)])
def test_waiting_has_a_limit(http_server, folder, pauses, asked, waits):
    http_server.refuse("a.tar", 429, times=9, retry_after=asked)
    with pytest.raises(LitDataError, match=r"asks to wait .* and the limit is 300"):
        Storage().read(f"{http_server.serve(folder)}/a.tar")
    assert len(pauses) == waits


def test_an_empty_object_is_a_bad_sample(server, folder):
    storage, url = Storage(options=server.storage_options), server.serve(folder)
    with pytest.raises(LitDataError, match=r"empty.jpg: not an image \(the file is empty\)"):
        measure_image_file(storage, f"{url}/empty.jpg", upright=True)
    assert read_range(storage, f"{url}/a.tar", 10**6, 10**6 + 9) == b""


@pytest.mark.parametrize(("replicas", "fetch"), [(2, "shards"), (5, "ranges"), (None, "shards")])
def test_replicas_with_their_own_etags_are_one_file(http_server, folder, replicas, fetch):
    draws = random.Random(0)
    http_server.etags = iter(lambda: draws.randrange(replicas or 10**9), None)
    url, expected = f"{http_server.serve(folder)}/a.tar", digests(batches(module(folder / "a.tar")))
    for _ in range(3):
        assert digests(batches(module(url, num_workers=2, fetch=fetch))) == expected
    assert http_server.downloads["a.tar"] == 1


def test_a_change_of_equal_size_is_noticed_among_replicas(http_server, folder):
    http_server.etags, url = itertools.cycle("abc"), f"{http_server.serve(folder)}/a.tar"
    assert batches(module(url))[0]["caption"] == ["a dog"] * 2
    (folder / "a.tar").write_bytes(shard("a cat"))
    os.utime(folder / "a.tar", (1, 1))
    assert batches(module(url))[0]["caption"] == ["a cat"] * 2


class HubLike(MemoryFileSystem):
    """Describes files with the keys of huggingface_hub's `HfFileSystem`, which has no times."""

    protocol = "hub"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("hub:/"))

    def info(self, path, **_):
        content = self.cat_file(path)
        return {"name": path, "type": "file", "size": len(content), self.key: hash(content)}


@pytest.mark.parametrize("key", ["blob_id", "xet_hash"])
def test_a_shard_on_the_hub_that_is_replaced_by_one_of_equal_size(key, monkeypatch):
    fsspec.register_implementation("hub", HubLike, clobber=True)
    monkeypatch.setattr(HubLike, "key", key, raising=False)
    for members in ({"a": b"first", "b": b"other"}, {"b": b"other", "a": b"later"}):
        HubLike().pipe_file("/shard.tar", tar_bytes(members))
        assert TarReader(Storage()).read("hub://shard.tar", "a").data == members["a"]


def test_a_url_that_is_signed_anew_is_the_same_file_and_is_sent_as_it_is(http_server, folder):
    url = f"{http_server.serve(folder)}/a.tar"
    runs = [digests(batches(module(url + SIGNED.format(day)))) for day in (1, 2)]
    assert runs[0] == runs[1]
    assert http_server.downloads["a.tar"] == 1
    queries = {"?" + target.partition("?")[2] for target in http_server.targets}
    assert queries == {SIGNED.format(1), SIGNED.format(2)}


def test_signing_a_tables_urls_anew_keeps_the_ids_and_the_split(http_server, tmp_path):
    write_files(tmp_path, {f"{n}.png": encode(noise(32, 32, n)) for n in range(20)})
    url, held_out = http_server.serve(tmp_path), []
    for day in (1, 2):
        rows = (f"{url}/{n}.png{SIGNED.format(day)},a dog\n" for n in range(20))
        (table := tmp_path / f"{day}.csv").write_text("".join(["image,text\n", *rows]))
        data = CaptionedDataModule(table, val_fraction=0.5, image_size=32, batch_size=20)
        held_out += [batch["sample_id"] for batch in data.val_dataloader()]
    assert held_out[0] == held_out[1]
    assert {name.rpartition(".")[2] for name in held_out[0]} == {"png"}


def test_a_new_password_is_used(http_server, tmp_path):
    write_files(tmp_path, {"a.png": encode(noise(32, 32)), "list.csv": "image,text\na.png,a\n"})
    url = http_server.serve(tmp_path)
    for password in ("old", "new"):
        http_server.passwords.clear()
        root = url.replace("//", f"//me:{password}@")
        batches(CaptionedDataModule(tmp_path / "list.csv", root=root, batch_size=1))
        assert http_server.passwords == {password}


def test_the_rest_of_a_query_still_names_the_file(http_server, folder):
    url = f"{http_server.serve(folder)}/a.tar{SIGNED.format(1)}&versionId="
    for version in "12":
        batches(module(url + version))
    assert http_server.downloads["a.tar"] == 2


@pytest.mark.parametrize("status", [403, 404, 500])
@pytest.mark.parametrize("secret", ["signature", "password", "address", "token", "user"])
def test_no_traceback_holds_a_secret(http_server, folder, status, secret):
    url = f"{http_server.serve(folder)}/a.tar"
    url = {
        "signature": url + SIGNED.format(1),
        "password": url.replace("//", "//me:hush@"),
        "address": url.replace("//", "//me@example.org:hush@"),
        "user": url.replace("//", "//hush@"),
        "token": f"{url}?access_token=hush",
    }[secret]
    http_server.refuse("a.tar", status, times=99)
    with pytest.raises(LitDataError, match=r"a\.tar") as raised:
        module(url).setup("fit")
    assert "hush" not in repr([raised.value, traceback.format_exception(raised.value)])


def test_no_log_report_or_cache_name_holds_a_secret(http_server, folder, tmp_path, caplog, capsys):
    images = {"0.png": encode(noise(32, 32)), "1.png": encode(noise(32, 32))[:400]}
    write_files(folder, {"a.tar": tar_bytes(images | {"0.txt": b"a", "1.txt": b"b"})})
    url, cache = f"{http_server.serve(folder)}/a.tar{SIGNED.format(1)}", tmp_path / "cache"
    data = module(url, cache_dir=cache)
    batches(data)
    out = tmp_path / "faults.jsonl"
    with pytest.raises(SystemExit):
        run_cli("check", "--data=CaptionedDataModule", f"--data.data={url}", f"--out={out}")
    texts = [caplog.text, out.read_text(), "".join(capsys.readouterr())]
    assert all("1.png: damaged image" in text for text in texts)
    assert "hush" not in repr([texts, data.summary(), data.hparams, list(cache.rglob("*"))])


def test_http_proxy_is_honoured(http_server, folder, monkeypatch):
    """The server is its own proxy, which it can tell by being sent whole URLs."""
    url = f"{http_server.serve(folder)}/a.tar"
    monkeypatch.setenv("http_proxy", http_server.address)
    for no_proxy, target in [("", url), ("127.0.0.1", url.removeprefix(http_server.address))]:
        monkeypatch.setenv("no_proxy", no_proxy)
        assert Storage().read(url) == shard()
        assert http_server.targets[-1] == target


def test_options_reach_their_own_protocol_only(http_server, s3_server, folder):
    storage = Storage(options=s3_server.storage_options | {"headers": {"X-Team": "vision"}})
    web, bucket = (f"{server.serve(folder)}/a.tar" for server in (http_server, s3_server))
    assert storage.read(web) == storage.read(bucket) == shard()
    assert storage.filesystem(web)[0].kwargs == {"headers": {"X-Team": "vision"}}
