import json
import sys
import threading

import pytest

from lit_data import TarCaptionDataModule
from lit_data.cli.bench import profiler
from lit_data.testing import write_tar_caption_data


def test_it_reports_each_worker_count_and_shares_that_add_up(configure, tool):
    config = configure("tests.cli.own_family.SquareData", batch_size=3)
    results = json.loads(tool("bench", config, "--json", "--seconds=1", "--workers", 2, 0).out)
    assert [speed["workers"] for speed in results["speeds"]] == [0, 2]
    for speed in results["speeds"]:
        assert speed["samples_per_second"] == pytest.approx(3 * speed["batches_per_second"])
    assert sum(phase["share"] for phase in results["stages"]) == pytest.approx(1)
    assert "The largest part is" in tool("bench", config, "--seconds=1", "--workers=0").out


@pytest.mark.parametrize("video", [False, True], ids=["images", "clips"])
def test_each_step_of_loading_is_counted_under_its_phase(tmp_path, video):
    files = write_tar_caption_data(tmp_path, tars=1, videos=2, val_videos=1, video_frames=4)
    manifest, clip = (files.videos, "2:8") if video else (files.manifest, None)

    def users_transform(sample, rng):
        return sample

    options = {"image_size": 32, "clip": clip, "batch_size": 1, "transform": users_transform}
    data, main, places = TarCaptionDataModule(manifest, **options), threading.get_ident(), {}
    data.batch_at()
    decoder = "frames" if video else "decode_jpeg"
    expected = {
        "open_if_present": "reading",
        decoder: "decoding",
        "resize_all": "resizing and augmenting",
        "users_transform": "your transform",
        "write_levels": "normalising and collating",
        "batch_key": "planning and handing over",
    }

    def look(frame, event, _):  # In place of the watcher, which looks at random moments.
        if event == "call" and frame.f_code.co_name in expected:
            places[frame.f_code.co_name] = profiler.place_of(main).phase

    sys.setprofile(look)
    threading.setprofile(look)
    try:
        data.batch_at()
    finally:
        sys.setprofile(None)
        threading.setprofile(None)
    assert places == expected
