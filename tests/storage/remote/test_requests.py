"""How many requests loose files, lines and setups take, and how many of them at once."""

import os
import threading
from unittest import mock

import pytest
import torch

from lit_data import (
    CaptionedDataModule,
    ImageReaderMixin,
    LitDataError,
    LoaderOptions,
    RegionDistillDataModule,
    TarCaptionDataModule,
    TextToImageDataModule,
)
from lit_data.parallel import thread_map
from lit_data.storage.cache_folder import CacheFolder
from lit_data.storage.files import Storage
from lit_data.testing import write_region_data, write_super_resolution_data
from lit_data.testing.captioned import draw_items, write_imagefolder
from tests.contract.training import seen
from tests.families.super_resolution.support import SMALL
from tests.storage.remote.nodes import a_pass
from tests.support import encode, noise
from tests.toy import ToyData
from tests.toy_dataset import ToyDataset

pytestmark = pytest.mark.filterwarnings("ignore:A step needs")


def lines(folder):
    files = write_super_resolution_data(folder, val_images=1, resolution=SMALL)
    name = max(files.meta_folder.iterdir()).relative_to(folder)
    return lambda place, **more: TextToImageDataModule(f"{place}/{name}", resolution=SMALL, **more)


def imagefolder(folder):
    write_imagefolder(folder, draw_items(24))
    return lambda place, **more: CaptionedDataModule(
        f"{place}/metadata.jsonl", image_size=16, **more
    )


def regions(folder):
    files = write_region_data(folder, images=8, val_images=1)
    names = [path.relative_to(folder) for path in (files.annotations, files.image_root)]
    return lambda place, **more: RegionDistillDataModule(
        *(f"{place}/{name}" for name in names), image_size=32, crop_size=16, **more
    )


def noisy(sample, rng):
    """Draws from the global generator, which only the main thread may seed."""
    return sample | {"noise": torch.rand(1)}


@pytest.mark.parametrize("write", [lines, imagefolder, regions])
def test_a_batchs_files_are_asked_for_at_once(http_server, tmp_path, write):
    make, options = write(tmp_path), {"batch_size": 8, "transform": noisy}
    data = make(http_server.serve(tmp_path), **options)
    data.setup("fit")
    http_server.delay = 0.2
    assert a_pass(data) == a_pass(make(tmp_path, **options))
    assert http_server.most_at_once > 4


def test_lines_come_from_a_server_that_ignores_ranges(http_server, tmp_path):
    make, http_server.takes_ranges = lines(tmp_path), False
    assert a_pass(make(http_server.serve(tmp_path))) == a_pass(make(tmp_path))


class RemoteToys(ImageReaderMixin, ToyDataset):
    def load(self, record, rng):
        self.threads.add(threading.current_thread())
        return {"image": self.read_image(self.url)}


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_users_own_load_runs_on_other_threads_only_if_it_says_so(http_server, tmp_path, overlaps):
    (tmp_path / "a.png").write_bytes(encode(noise(4, 4)))
    data = ToyData(batch_size=4)
    dataset = RemoteToys(data.storage, (8,), False, ())
    dataset.url, dataset.threads = f"{http_server.serve(tmp_path)}/a.png", set()
    dataset.overlaps_reads, data.build_dataset = overlaps, lambda split: dataset
    assert len(list(data.train_dataloader())) == 2
    assert (dataset.threads != {threading.current_thread()}) == overlaps


def test_a_setup_looks_each_table_up_once_and_many_at_a_time(http_server, tmp_path):
    names = [f"{number}.tsv" for number in range(8)]
    for name in names:
        (tmp_path / name).write_text(f"tar\tfile\tcaption\na.tar\t{name}.jpg\tA photo.\n")
    (tmp_path / "a.tar").touch()
    (tmp_path / "manifest.tsv").write_text("\n".join(["tsv", *names]))
    url, options = http_server.serve(tmp_path), LoaderOptions(cache_dir=tmp_path / "cache")
    for downloads in (1, 0):
        http_server.reset()
        http_server.delay = 0.1
        TarCaptionDataModule(f"{url}/manifest.tsv", loader=options).setup("fit")
        # A download is confirmed by a second look-up.
        assert {http_server.look_ups[name] for name in names} == {1 + downloads}
        assert {http_server.downloads[name] for name in names} == {downloads}
        assert http_server.most_at_once > 4


@pytest.mark.parametrize("room", [10**6, 2000], ids=["roomy", "full"])
def test_the_cache_is_not_counted_for_each_download(tmp_path, room):
    folder = CacheFolder(tmp_path, limit=room)
    with mock.patch("os.scandir", wraps=os.scandir) as scandir:
        for number in range(400):
            with folder.attempt(key := f"k{number}"):
                (partial := folder.reserve(key, 10)).write_bytes(bytes(10))
                folder.commit(key, partial).close()
    assert len([call for call in scandir.call_args_list if call.args == (tmp_path,)]) < 60
    assert 0.95 * min(room, 4000) <= 10 * len(list(tmp_path.glob("*.tar"))) <= room


def test_a_worker_asks_for_its_next_batches_too(http_server, tmp_path):
    make, workers = imagefolder(tmp_path), 2
    options = {"batch_size": 2, "transform": noisy}
    data, local = (
        make(http_server.serve(tmp_path), num_workers=workers, **options),
        make(tmp_path, **options),
    )
    data.setup("fit"), local.setup("fit")
    next(tmp_path.glob("*5.jpg")).unlink()
    http_server.delay = 0.1
    loaders = data.train_dataloader(), local.train_dataloader()
    start = data.state_dict()
    first, expected = ([seen(batch) for batch in each] for each in loaders)
    assert first == expected
    for each, loader in zip((data, local), loaders, strict=True):  # What was begun is dropped.
        each.load_state_dict(start)
        assert [seen(batch) for batch in loader] == first
    assert data.skipped == local.skipped != {}
    assert http_server.most_at_once > 2 * 2 * workers


def test_an_answer_that_keeps_arriving_is_not_asked_for_again(
    http_server, s3_server, tmp_path, monkeypatch
):
    monkeypatch.setattr("lit_data.storage.remote.SILENCE", 1.0)
    (tmp_path / "clip").write_bytes(content := bytes(range(200)) * 20)
    servers, storage = (http_server, s3_server), Storage(s3_server.storage_options)
    urls = [f"{server.serve(tmp_path)}/clip" for server in servers]
    for server, url in zip(servers, urls, strict=True):
        storage.info(url)  # The client starts.
        server.trickle("clip")
    answers = thread_map(lambda url: storage.request(url, range(10, 4000)), urls)
    assert list(answers) == [content[10:]] * 2
    assert [server.ranges["clip"] for server in servers] == [1, 1]


def test_data_and_index_dir_may_need_the_options_of_two_protocols(http_server, s3_server, tmp_path):
    make, url = imagefolder(tmp_path), http_server.serve(tmp_path)
    bucket = s3_server.serve(tmp_path / "nothing")

    def with_options(options):
        return make(url, loader=LoaderOptions(index_dir=f"{bucket}/i", storage_options=options))

    with pytest.raises(LitDataError, match="go under its name"):
        with_options({"http": {"key": "testing"}}).setup("fit")
    assert a_pass(with_options(s3_server.storage_options)) == a_pass(make(tmp_path))
    assert a_pass(with_options({"s3": s3_server.storage_options})) == a_pass(make(tmp_path))
    assert s3_server.client.list_objects_v2(Bucket=bucket.removeprefix("s3://"))["KeyCount"]
