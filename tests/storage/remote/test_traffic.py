"""What many nodes fetch in a pass, and what a server's faults can cost."""

import gzip
import os
import warnings
from itertools import islice

import pytest

from lit_data import LitDataError, LitDataWarning, MixedDataModule
from lit_data.modules.run import run_of
from tests.contract.ranks import on_ranks
from tests.contract.training import fit, seen
from tests.storage.remote.nodes import KINDS, SHARDS, a_pass, in_tars, on
from tests.support import digest

pytestmark = pytest.mark.filterwarnings("ignore:A step needs")


@on(*KINDS, pytest.param("tar captions", "s3_server", marks=pytest.mark.slow))
def test_any_number_of_nodes_fetch_the_data_once_in_a_pass(indexed, server):
    for nodes in (1, 8) if indexed.kind == "WebDataset" else (1, 3):
        server.reset()
        for rank in range(nodes):
            data = indexed.node(f"{rank} of {nodes}", rank, nodes)
            assert a_pass(data) == indexed.from_disk(rank, nodes)
        assert 0 < in_tars(server.sent) <= indexed.size
        assert server.sent.total() <= 1.1 * indexed.size
        assert nodes == 1 or not in_tars(server.downloads)


def train_as_a_node(job):
    os.environ["NODE_RANK"], os.environ["LOCAL_RANK"] = os.environ["LOCAL_RANK"], "0"
    within_the_epoch = {"persistent_workers": False}
    data = job.node(os.environ["NODE_RANK"], options=within_the_epoch, num_workers=1)
    run_of(data).link.fixed_ranks = None
    return fit(data, {"num_nodes": 3, "devices": 1, "strategy": "ddp", "max_epochs": 1})[0].trained


@pytest.mark.slow
@on("WebDataset", "subjects")
def test_a_trainer_on_three_cold_nodes_downloads_each_tar_once(job, server):
    trained = on_ranks(train_as_a_node, job, world_size=3)
    assert trained == [job.from_disk(rank, 3) for rank in range(3)]
    assert [server.downloads[tar.name] for tar in job.tars] == [1] * SHARDS
    assert 0 < in_tars(server.ranges) <= 2 * sum(len(b.ids) for own in trained for b in own)


@on("tar captions")
@pytest.mark.parametrize(
    ("fetch", "ranks", "window", "takes_ranges"),
    [
        ("auto", 1, None, False),
        ("auto", 2, None, True),
        ("auto", 1, "all", True),
        ("ranges", 1, None, True),
        ("shards", 2, None, False),
        ("shards", 1, "all", False),
    ],
)
def test_fetch_decides_the_requests_and_never_the_batches(
    indexed, server, fetch, ranks, window, takes_ranges
):
    data = indexed.node(0, 0, ranks, {"fetch": fetch}, shard_window=window)
    assert a_pass(data) == indexed.from_disk(0, ranks, shard_window=window)
    assert bool(in_tars(server.ranges)) == takes_ranges != bool(in_tars(server.downloads))


@on("tar captions")
@pytest.mark.parametrize(("variable", "value"), [("LOCAL_WORLD_SIZE", "2"), ("SLURM_NNODES", "1")])
def test_the_ranks_of_one_node_share_whole_shards(indexed, server, monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    for rank in range(2):
        a_pass(indexed.node("the only one", rank, 2))
    assert (in_tars(server.downloads), in_tars(server.ranges)) == (SHARDS, 0)


@on("tar captions")
def test_a_mixtures_source_knows_of_the_other_nodes(indexed, server):
    data = MixedDataModule([indexed.node(0), indexed.local()])
    data.set_ranks(rank=0, num_replicas=2)
    assert {batch["source"] for batch in data.train_dataloader()} == {0, 1}
    assert in_tars(server.ranges)
    assert not in_tars(server.downloads)


@on("long tar captions")
def test_a_cold_resume_downloads_no_tar_for_a_single_member(indexed, server):
    """A batch of 24 reaches back through several windows of one tar."""
    arguments = {"batch_size": 24, "shard_window": 1}
    first = indexed.local(**arguments)
    batches = iter(first.train_dataloader())
    next(batches), next(batches)
    state, expected = first.state_dict(), next(batches)
    assert len({name.partition(":")[0] for name in expected["sample_id"]}) > 3

    for nodes, in_the_window in [(1, 2), (2, 0)]:
        server.reset()
        data = indexed.node(nodes, 0, nodes, **arguments)
        data.load_state_dict(state)
        assert seen(next(iter(data.train_dataloader()))) == seen(expected)
        assert in_tars(server.downloads) <= in_the_window
    assert digest(indexed.node("look", **arguments).batch_at(2)) == digest(expected)
    assert not in_tars(server.downloads)


@on(*KINDS)
def test_several_nodes_without_index_dir_get_one_warning(job):
    data = job.node(0, 0, 2, {"index_dir": None})
    with warnings.catch_warnings(record=True, action="always", category=LitDataWarning) as caught:
        data.setup("fit")
        a_pass(data), a_pass(data), a_pass(job.node(1, 0, 2))
    assert sum("without `index_dir`" in str(each.message) for each in caught) == 1


@on("long tar captions", pytest.param("long tar captions", "s3_server", marks=pytest.mark.slow))
def test_a_batchs_members_are_asked_for_at_once(indexed, server):
    loader = indexed.node(0, 0, 2, batch_size=24).train_dataloader()
    list(loader)
    server.delay = 0.5
    next(iter(loader))
    assert server.most_at_once > 10  # botocore's own limit.


@on("tar captions")
def test_a_server_that_ignores_ranges_gives_the_same_batches(indexed, server):
    server.takes_ranges = False
    assert a_pass(indexed.node(0, 0, 2)) == indexed.from_disk(0, 2)
    assert max(server.downloads[tar.name] for tar in indexed.tars) == 1


@on("WebDataset", ("WebDataset", "s3_server"))
def test_dropped_garbled_and_unanswered_requests_give_the_same_batches(
    indexed, server, monkeypatch
):
    monkeypatch.setattr("lit_data.storage.remote.SILENCE", 0.2)
    names = [tar.name for tar in indexed.tars]
    server.drop(names[0], times=2)
    server.garble(names[1])
    server.hang(names[2])
    server.hang(names[3], "HEAD")
    server.stall(names[4])
    # No time limit ends a request here, so only asking again can.
    monkeypatch.setattr("lit_data.storage.remote.HTTP_TIMEOUT", 3600)
    if indexed.storage_options:
        indexed.storage_options = {"config_kwargs": {"read_timeout": 3600}} | server.storage_options
    data = indexed.node(0, options={"fetch": "ranges"})
    assert a_pass(data) == indexed.from_disk()
    assert server.stalled.is_set()
    assert not data.skipped
    assert {name for name in names if server.downloads[name]} == {names[1]}


@on("tar captions")
def test_a_tar_whose_members_change_in_place_is_an_error(job):
    job.node("indexer").setup("fit")
    loader = job.node(0, options={"fetch": "ranges"}).train_dataloader()
    list(loader)
    for tar in job.tars:
        status, content = tar.stat(), tar.read_bytes()
        tar.write_bytes(content.replace(b"JFIF\0\1\1", b"JFIF\0\1\2"))
        os.utime(tar, ns=(status.st_atime_ns, status.st_mtime_ns))  # The server sees no change.
    with pytest.raises(LitDataError, match=r"\.tar has changed since this run"):
        list(islice(loader, 1))


@on("tar captions")
def test_gzipped_tars_are_downloaded_whatever_is_asked(job, server):
    for tar in job.tars:
        tar.write_bytes(gzip.compress(tar.read_bytes(), 1))
    job.node("indexer").setup("fit")
    server.reset()
    assert a_pass(job.node(0, options={"fetch": "ranges"})) == job.from_disk()
    assert (in_tars(server.downloads), in_tars(server.ranges)) == (SHARDS, 0)
