import json
import sys
import threading
from types import SimpleNamespace

import pytest
import torch

from lit_data import TarCaptionDataModule
from lit_data.cli.bench import profiler
from lit_data.cli.bench.timer import WAYS, Timer, Way
from lit_data.storage.files import Storage
from lit_data.testing import write_tar_caption_data
from tests.support import digest, run_cli


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tars")
    return write_tar_caption_data(folder, tars=1, val_rows=1, videos=0, val_videos=0).manifest


def test_it_reports_each_worker_count_and_shares_that_add_up(configure, tool):
    config = configure("tests.cli.own_family.SquareData", batch_size=3)
    results = json.loads(tool("bench", config, "--json", "--seconds=0.01", "--workers", 2, 0).out)
    assert [speed["workers"] for speed in results["speeds"]] == [0, 2]
    for speed in results["speeds"]:
        assert speed["samples_per_second"] == pytest.approx(3 * speed["batches_per_second"])
    assert sum(stage["share"] for stage in results["stages"]) == pytest.approx(1)
    assert "The largest part is" in tool("bench", config, "--seconds=0.01", "--workers=0").out


def test_it_compares_the_three_ways_to_the_device(configure, tool, manifest, monkeypatch):
    config = configure("TarCaptionDataModule", manifest=manifest, image_size=32, batch_size=2)
    sent, to_float = [], TarCaptionDataModule.to_float

    def noting(data, batch):
        sent.append(getattr(batch["image"], "dtype", "views"))
        return to_float(data, batch)

    monkeypatch.setattr(TarCaptionDataModule, "to_float", noting)
    arguments = "--json", "--seconds=0", "--workers=0", "--data.loader.uint8=true"
    results = json.loads(tool("bench", config, *arguments).out)
    assert list(dict.fromkeys(sent)) == [torch.float32, torch.uint8, "views"]
    assert [way["name"] for way in results["ways"]] == ["float32", "uint8", "device_transforms"]
    assert all(way["device_milliseconds_per_batch"] > 0 for way in results["ways"])
    assert results["device"] == "cpu"


@pytest.mark.parametrize(
    ("rates", "advice"),
    [
        ((100, 103, 90), "is float32: set neither"),
        ((100, 120, 122), "is uint8: set `loader.uint8`"),
        ((100, 120, 200), "is device_transforms: set `loader.device_transforms`"),
    ],
)
def test_it_advises_the_plainest_of_the_fastest(
    configure, tool, manifest, monkeypatch, rates, advice
):
    config = configure("TarCaptionDataModule", manifest=manifest, image_size=32, batch_size=2)
    rate_of = dict(zip(WAYS, rates, strict=True))
    monkeypatch.setattr(Timer, "way", lambda self, name, *_: Way(name, rate_of[name], 1.0))
    assert advice in tool("bench", config, "--seconds=0", "--workers=0").out


def unchanged(sample, rng):
    return sample


def test_it_says_why_device_transforms_is_not_timed(configure, tool, manifest):
    brief = "--seconds=0", "--workers=0"
    config = configure("tests.cli.own_family.SquareData")
    assert "not timed, as it does not cover this data" in tool("bench", config, *brief).out
    options = {"image_size": 32, "batch_size": 2, "transform": f"{__name__}.unchanged"}
    config = configure("TarCaptionDataModule", manifest=manifest, **options)
    assert "not timed, as your transform needs" in tool("bench", config, *brief).out


@pytest.mark.parametrize("device", ["cuda:99", "toaster", "meta"])
def test_a_device_that_cannot_be_used_is_named(configure, device):
    config = configure("tests.cli.own_family.SquareData")
    with pytest.raises(SystemExit, match=f"Cannot use the device '{device}'"):
        run_cli("bench", config, "--device", device)


@pytest.mark.parametrize("video", [False, True], ids=["images", "clips"])
def test_each_step_of_loading_is_counted_under_its_stage(tmp_path, monkeypatch, video):
    files = write_tar_caption_data(tmp_path, tars=1, videos=2, val_videos=1, video_frames=4)
    manifest, clip = (files.videos, "2:8") if video else (files.manifest, None)

    def users_transform(sample, rng):
        return sample

    options = {"image_size": 32, "clip": clip, "batch_size": 1, "transform": users_transform}
    data = TarCaptionDataModule(manifest, **options)
    untimed = digest(data.batch_at()), dict(vars(Storage))
    # The clock moves only when one of these is first called, each by another power of two.
    seconds = {
        "_read_part": 1,
        "frames" if video else "decode_jpeg": 2,
        "resize_all": 4,
        "users_transform": 8,
        "add_images": 16,
        "batch_key": 32,
    }
    passed = []

    def tick(frame, event, _):
        if event == "call":
            passed.append(seconds.pop(frame.f_code.co_name, 0))

    monkeypatch.setattr(profiler, "time", SimpleNamespace(perf_counter=lambda: sum(passed)))
    with profiler.time_by_place() as by_place:
        sys.setprofile(tick)
        threading.setprofile(tick)
        try:
            batch = data.batch_at()
        finally:
            sys.setprofile(None)
            threading.setprofile(None)
    assert {place: spent for place, spent in by_place.items() if spent} == {
        ("reading", ""): 1,
        ("decoding", "video" if video else "decode_jpeg"): 2,
        ("resizing and augmenting", "resize_all"): 4,
        ("your transform", ""): 8,
        ("normalising and collating", ""): 16,
        ("planning and handing over", ""): 32,
    }
    assert (digest(batch), dict(vars(Storage))) == untimed


def test_waiting_for_other_threads_reads_counts_as_reading(monkeypatch):
    now, began, may_end = [0], threading.Event(), threading.Event()
    monkeypatch.setattr(profiler, "time", SimpleNamespace(perf_counter=lambda: now[0]))

    class SlowPath(str):
        def __contains__(self, text):
            began.set()
            return may_end.wait() and super().__contains__(text)

    with profiler.time_by_place() as by_place:
        reader = threading.Thread(target=Storage().exists, args=[SlowPath("absent")])
        reader.start()
        began.wait()
        now[0] += 5
        may_end.set()
        reader.join()
        now[0] += 1
    assert by_place == {("reading", ""): 5, ("planning and handing over", ""): 1}
