"""Training from real servers, through a cache a quarter the size of the data."""

import multiprocessing
from functools import partial
from itertools import islice

import pytest

from lit_data import LitDataError, LoaderOptions, MixedDataModule, TarCaptionDataModule
from lit_data.testing.tar_captions import BUCKET, write_tar_caption_data
from tests.contract.ranks import on_ranks
from tests.contract.training import fit, seen
from tests.contract.two_ranks import DDP
from tests.storage.remote.nodes import a_pass
from tests.storage.remote.support import cached_files, watched_size

SHARDS = 24
over_http = pytest.mark.parametrize("server", ["http_server"], indirect=True)
over_s3 = pytest.mark.parametrize("server", ["s3_server"], indirect=True)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return write_tar_caption_data(
        tmp_path_factory.mktemp("data"),
        tars=SHARDS,
        rows_per_tar=32,
        val_rows=1,
        videos=0,
        val_videos=0,
        image_size=16,
        aspects=["3:2"] * 4 + ["2:3"] * 3,
    )


@pytest.fixture(scope="module")
def quarter(files):
    return sum(tar.stat().st_size for tar in files.tars) // 4


@pytest.fixture(scope="module")
def from_disk(files):
    """A pass from local files: what every server must give."""
    return a_pass(TarCaptionDataModule(files.manifest, image_size=16))


@pytest.fixture
def make(server, files, quarter, tmp_path):
    """Make the DataModule as users do: S3 by the manifest's buckets, HTTP by its URL."""
    options = LoaderOptions(
        cache_dir=tmp_path, cache_size=quarter, storage_options=server.storage_options
    )
    if server.storage_options:
        server.serve(files.root, BUCKET)
        place = {"manifest": files.manifest, "storage": "s3"}
    else:
        place = {"manifest": f"{server.serve(files.root)}/{files.manifest.name}"}
    return partial(TarCaptionDataModule, **place, image_size=16, loader=options)


def tars_in(requests):
    return sum(count for name, count in requests.items() if name.endswith(".tar"))


def train_on_rank(make):
    return fit(make(num_workers=2), DDP | {"max_epochs": 2})[0].trained


@pytest.mark.slow
@over_s3
def test_a_node_fetches_each_shard_about_once_a_pass(server, make, files, quarter, tmp_path):
    make().setup("fit")
    assert tars_in(server.downloads) == 0
    with watched_size(tmp_path) as sizes:
        ranks = on_ranks(train_on_rank, make)
    loader = TarCaptionDataModule(files.manifest, image_size=16).train_dataloader()
    steps, passes = len(ranks[0]) // 2, [[seen(batch) for batch in loader] for _ in range(2)]
    for rank, trained in enumerate(ranks):
        assert trained == [batch for batches in passes for batch in batches[rank::2][:steps]]
    print(f"{tars_in(server.downloads)} downloads and {tars_in(server.ranges)} ranges in 2 passes")
    print(f"at most {max(sizes):,} of {quarter:,} bytes cached")
    # Workers also read ahead into the window of a third pass.
    assert SHARDS < tars_in(server.downloads) <= 2 * SHARDS * 1.25
    assert tars_in(server.ranges) <= 0.02 * 4 * sum(map(len, passes))
    assert quarter / 2 < max(sizes) <= quarter


@pytest.mark.slow
@over_s3
def test_a_dropped_connection_costs_no_sample(server, make, files, from_disk):
    for tar in files.tars[::8]:
        server.drop(tar.name)
    data = make()
    assert a_pass(data) == from_disk
    assert not data.skipped
    # s3fs asks for the rest of the file, which is a range.
    assert all((server.downloads + server.ranges)[tar.name] >= 2 for tar in files.tars[::8])
    assert tars_in(server.downloads) <= SHARDS + 3


@over_http
def test_a_missing_object_stops_training_and_is_named(server, make, from_disk):
    name = from_disk[0].ids[0].partition(":")[0].rpartition("/")[2]
    server.refuse(name, 404, times=1000)
    with pytest.raises(LitDataError, match=rf"Cannot open .*/{name}: no such file"):
        fit(make(num_workers=1), {"max_epochs": 1})


@pytest.mark.slow
@over_http
def test_a_run_killed_during_a_download_leaves_no_false_shard(server, make, from_disk, tmp_path):
    server.stall(from_disk[0].ids[0].partition(":")[0].rpartition("/")[2])
    run = multiprocessing.get_context("fork").Process(target=lambda: next(iter(loader)))
    loader = make().train_dataloader()
    run.start()
    assert server.stalled.wait(60)
    run.kill()
    run.join()
    litter = cached_files(tmp_path, "*.partial")
    assert litter

    data = make(num_workers=1)
    assert fit(data, {"max_steps": 40})[0].trained == from_disk[:40]
    assert not data.skipped
    assert not any(path.exists() for path in litter)


@over_http
def test_a_checkpoint_resumes_with_another_cache_size_and_fetches_only_the_rest(
    server, make, files, from_disk
):
    first = TarCaptionDataModule(files.manifest, image_size=16)
    stop = len(from_disk) * 3 // 4
    list(islice(first.train_dataloader(), stop))
    resumed = make()
    resumed.load_state_dict(first.state_dict())
    assert a_pass(resumed) == from_disk[stop:]
    assert tars_in(server.downloads) < SHARDS / 2


@over_http
@pytest.mark.parametrize("sync_buckets", [False, True])
def test_a_mixture_keeps_a_remote_source_to_one_fetch_a_shard(server, make, files, sync_buckets):
    local = TarCaptionDataModule(files.val_manifest, image_size=16, batch_size=1)
    data = MixedDataModule({"local": local, "remote": make(sync_buckets=sync_buckets)})
    assert {batch["source"] for batch in data.train_dataloader()} == {"local", "remote"}
    assert tars_in(server.downloads) == SHARDS
