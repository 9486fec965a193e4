"""Nodes that index together."""

import shutil
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import yaml

from lit_data import LitDataWarning, LoaderOptions, TextToImageDataModule
from lit_data.storage.files import Storage
from lit_data.storage.indexes import cached_index
from lit_data.storage.packed import PackedIndex
from lit_data.testing import write_super_resolution_data
from tests.families.super_resolution.support import SMALL
from tests.storage.remote.nodes import KINDS, SHARDS, a_pass, exit_codes, in_tars, on, start_all
from tests.storage.remote.support import wait_until
from tests.support import run_cli
from tests.tars import tar_bytes

pytestmark = pytest.mark.filterwarnings("ignore:A step needs")


@pytest.fixture
def _short_claims(monkeypatch):
    monkeypatch.setattr("lit_data.storage.claims.CLAIM_TIMEOUT", 1.0)
    monkeypatch.setattr("lit_data.storage.indexes._LONGEST_PAUSE", 0.05)


def downloads_of(job, server):
    return [server.downloads[tar.name] for tar in job.tars]


@pytest.mark.slow
@on(("tar captions", "s3_server"), "WebDataset", "subjects", "sidecars")
def test_nodes_divide_the_tars_and_read_each_once(job, server):
    """They have no process group, so none can wait in a collective."""
    server.hang(job.tars[3].name)  # Else the first to start may be through before the others.
    nodes = start_all(lambda rank: job.node(rank, rank, 3).setup("fit"), 3)
    wait_until(lambda: all(downloads_of(job, server)[4:6]))
    server.release()
    assert exit_codes(nodes) == [0] * 3
    assert downloads_of(job, server) == [1] * SHARDS
    assert not in_tars(server.ranges)
    assert sum(bool(list(job.scratch.glob(f"{rank}/shards/*.tar"))) for rank in range(3)) > 1
    tables = {name: n for name, n in server.downloads.items() if name.endswith(".tsv")}
    assert {n for name, n in tables.items() if name != "images.tsv"} <= {1}
    assert a_pass(job.node("late")) == job.from_disk()


@pytest.mark.slow
@pytest.mark.usefixtures("_short_claims")
@on("tar captions", ("WebDataset", "s3_server"), "subjects")
def test_the_share_of_a_killed_rank_is_built_by_another(job, server):
    server.stall(job.tars[1].name)
    (doomed,) = start_all(lambda _: job.node("doomed", 1, 3).setup("fit"), 1)
    assert server.stalled.wait(60)
    others = start_all(lambda n: job.node(n, 2 * n, 3).setup("fit"), 2)
    wait_until(lambda: server.downloads[job.tars[5].name])
    doomed.kill()
    assert exit_codes([doomed, *others]) == [-9, 0, 0]
    assert downloads_of(job, server) == [1, 2] + [1] * (SHARDS - 2)
    assert a_pass(job.node("late")) == job.from_disk()


@pytest.mark.usefixtures("_short_claims")
def test_a_slow_builder_is_waited_for(tmp_path):
    def get(node):
        def build():
            (tmp_path / f"{node}.built").touch()
            time.sleep(1.5)
            return PackedIndex({}, {"by": node})

        storage = Storage(cache_dir=tmp_path / str(node), index_dir=str(tmp_path / "shared"))
        return cached_index(storage, "slow-1", build, shared=True).meta["by"]

    with ThreadPoolExecutor(3) as pool:
        assert len(set(pool.map(get, range(3)))) == 1
    assert len(list(tmp_path.glob("*.built"))) == 1
    assert [path.suffix for path in (tmp_path / "shared").iterdir()] == [".index"]


@on(*KINDS)
def test_damaged_parts_are_built_again_for_all(indexed, server):
    for number, part in enumerate(sorted(Path(indexed.index_dir).iterdir())):
        part.write_bytes(part.read_bytes()[:-1] + b"\xff" if number % 2 else b"")
    with pytest.warns(LitDataWarning, match="shared index .* is damaged"):
        assert a_pass(indexed.node("second")) == indexed.from_disk()
    server.reset()
    assert a_pass(indexed.node("third", options={"fetch": "ranges"})) == indexed.from_disk()
    assert not in_tars(server.downloads)


@on(*KINDS)
def test_only_a_changed_shard_is_read_again(job, server):
    job.node("first").setup("fit")
    with tarfile.open(changed := job.tars[2]) as archive:
        members = {each.name: archive.extractfile(each).read() for each in archive}
    changed.write_bytes(tar_bytes({"README": b"moves every offset" * 50} | members))
    server.reset()
    for node in ("first", "second"):
        assert a_pass(job.node(node, options={"fetch": "ranges"})) == job.from_disk()
    assert downloads_of(job, server) == [0, 0, 1] + [0] * (SHARDS - 3)


@on(*KINDS)
def test_a_node_hands_over_what_it_indexed_alone(job, server):
    a_pass(job.node("warm", options={"index_dir": None}))
    server.reset()
    job.node("warm").setup("fit")
    a_pass(job.node("cold", 0, 2))
    assert not in_tars(server.downloads)


@on(*KINDS)
def test_the_command_fills_the_folder_ahead_of_a_job(job, server, tmp_path):
    data = job.node("login")
    config = {"class_path": f"lit_data.{type(data).__name__}", "init_args": dict(data.hparams)}
    (tmp_path / "run.yaml").write_text(yaml.safe_dump({"data": config}))
    run_cli("index", "--config", tmp_path / "run.yaml", "--workers=2")
    assert downloads_of(job, server) == [1] * SHARDS
    server.reset()
    a_pass(job.node("cold", 0, 2))
    assert not in_tars(server.downloads)


@on("subjects")
def test_streamed_shards_use_an_index_that_another_node_made(indexed):
    data = indexed.node("cold", options={"steps_per_epoch": SHARDS}, streaming=True)
    assert a_pass(data) == indexed.from_disk()


@on("WebDataset")
def test_a_folder_that_cannot_be_written_is_read_and_else_warned_of(indexed, server, tmp_path):
    read_only = {"index_dir": server.serve(indexed.index_dir)}
    server.reset()
    assert a_pass(indexed.node("reader", options=read_only)) == indexed.from_disk()
    assert not in_tars(server.downloads)

    shutil.rmtree(indexed.index_dir)
    (tmp_path / "a file").touch()
    for node, options in enumerate([read_only, {"index_dir": tmp_path / "a file"}]):
        with pytest.warns(LitDataWarning, match="Cannot write to `index_dir`"):
            assert a_pass(indexed.node(node, options=options)) == indexed.from_disk()


def test_lines_are_scanned_by_one_node(http_server, tmp_path):
    files = write_super_resolution_data(tmp_path / "data", images=9, val_images=1, resolution=SMALL)
    lines = max(files.meta_folder.iterdir())
    url = f"{http_server.serve(tmp_path / 'data')}/{lines.relative_to(tmp_path / 'data')}"

    def set_up(node):
        options = LoaderOptions(cache_dir=tmp_path / node, index_dir=tmp_path / "shared")
        return TextToImageDataModule(url, resolution=SMALL, loader=options).summary()

    first = set_up("first")
    with mock.patch("lit_data.families.super_resolution.lines.scan_metadata") as scan:
        assert set_up("second") == first
    assert not scan.called
