"""The manual's detection family, and the mixins that it shows."""

import json
from unittest import mock

import numpy as np
import pytest
import torch

import lit_data
from lit_data import BatchLayout, LitDataError, LoaderOptions
from lit_data.storage.files import Storage
from lit_data.storage.shard_cache import Prefetcher
from lit_data.testing.videos import encode_video
from lit_data.writers import write_tar
from tests.contract import loader_contract
from tests.manual import detection
from tests.servers import http_server  # noqa: F401
from tests.support import digests, encode


def write(folder, shards=7):
    """Sample n of a shard has n boxes, which are white on black."""
    for shard in range(shards):
        members = []
        for count in range(4):
            boxes = [[8 * shard, 32 * n, 8 * shard + 16, 32 * n + 16] for n in range(count)]
            image = np.zeros((128, 128, 3), np.uint8)
            for x0, y0, x1, y1 in boxes:
                image[y0:y1, x0:x1] = 255
            annotation = json.dumps({"boxes": boxes}).encode()
            members += [(f"{count}.jpg", encode(image, "JPEG")), (f"{count}.json", annotation)]
        write_tar(folder / f"{shard}.tar", members)
    return folder


def make(folder, **options):
    tars = [f"{folder}/{shard}.tar" for shard in range(7)]
    return detection.DetectionDataModule(tars[:6], tars[5:], **options)


TestDetection = loader_contract(write, make)


def test_it_is_under_60_lines_of_public_api():
    assert len(detection.CODE.splitlines()) < 60
    assert "lit_data." not in detection.CODE


def test_each_sample_has_its_own_number_of_boxes_on_its_objects(tmp_path):
    data, mirrored = make(write(tmp_path), num_workers=1), set()
    for batch in data.train_dataloader():
        for name, image, boxes in zip(
            batch["sample_id"], batch["image"], batch["boxes"], strict=True
        ):
            assert (boxes.shape, boxes.dtype) == ((int(name[-1]), 4), torch.float32)
            for x0, y0, x1, y1 in (boxes * 64).long().tolist():
                assert image[:, y0:y1, x0:x1].mean() > 0.9
                mirrored.add(x0 != 4 * int(name[0]))
    assert mirrored == {False, True}
    assert "boxes: " in data.plot(batch).axes[1].texts[0].get_text()


@pytest.mark.parametrize(
    "bases", ["ld.RecordDataset, ld.TarReaderMixin", "ld.TarReaderMixin, ld.RecordDataset"]
)
def test_remote_shards_are_fetched_ahead_in_any_order_of_the_bases(bases, request, tmp_path):
    namespace = {}
    exec(detection.CODE.replace("ld.RecordDataset, ld.TarReaderMixin", bases), namespace)
    url = request.getfixturevalue("http_server").serve(write(tmp_path))
    tars, loader = [f"{url}/{n}.tar" for n in range(6)], LoaderOptions(cache_dir=tmp_path / "cache")
    with mock.patch.object(Prefetcher, "move_to") as move_to:
        remote = digests(
            namespace["DetectionDataModule"](tars, [], loader=loader).train_dataloader()
        )
    assert remote == digests(make(tmp_path).train_dataloader())
    assert {len(call.args[0]) for call in move_to.call_args_list} == {4, 5}


def test_an_image_field_cannot_be_ragged():
    with pytest.raises(LitDataError, match="buckets"):
        BatchLayout(pixels={"image": lit_data.Normalization()}, ragged=("image",))


def test_a_clip_is_decoded_from_bytes():
    reader = lit_data.VideoReaderMixin()
    reader.storage = Storage()
    video = encode_video((np.full((32, 48, 3), 10 * n, np.uint8) for n in range(20)), 10)
    clip = reader.decode_clip(video, 3, fps=5, place=0, size=(8, 8))
    assert (clip.frames.shape, clip.numbers.tolist()) == ((3, 8, 8, 3), [0, 2, 4])
    assert clip.frames.mean((1, 2, 3)) == pytest.approx([0, 20, 40], abs=2)
    with pytest.raises(lit_data.BadSampleError, match="not a video"):
        reader.decode_clip(b"<html>", 3)
