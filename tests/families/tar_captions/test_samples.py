"""Images, clips and conditions, with the corrections to the original loader."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from benchmarks.baselines.tar_captions import PlainClips, PlainImages
from lit_data import LitDataError, LoaderOptions
from lit_data.errors import BadSampleError
from lit_data.families.tar_captions.conditions import CameraPath, mirror_condition, point_map
from lit_data.readers.video.timeline import ClipDraw, Timeline
from lit_data.storage.files import Blob
from lit_data.testing.tar_captions import write_tar_caption_data
from lit_data.testing.videos import encode_video
from tests.families.tar_captions.support import (
    BACKENDS,
    NEEDS_DECORD,
    clip_from,
    levels,
    load,
    make,
    members_of,
    write_shard,
)
from tests.support import assert_same_pixels, encode, noise

STILL_POSE = {"transform_matrix": np.eye(4).tolist()}
CAMERA = {"w": 128, "h": 64, "fl_x": 100, "fl_y": 100, "frames": [STILL_POSE] * 4}


def video(count=4, rate=24, size=(32, 64)):
    return encode_video([noise(*size)] * count, rate)


def evaluated(table, **arguments):
    return next(iter(make(table, val_manifest=table, **arguments).val_dataloader()))


@pytest.mark.parametrize("flip", [False, True])
def test_images_equal_the_plain_loaders(tmp_path, flip):
    rng = np.random.default_rng(0)
    members = {f"{n}.jpg": encode(noise(*rng.integers(33, 120, 2)), "JPEG") for n in range(12)}
    buckets = ["1:1", "16:9", "2:3", "21:9"]
    rows = [{"file": name, "image_bucket": buckets[n % 4]} for n, name in enumerate(members)]
    table = write_shard(tmp_path, rows, members)
    dataset, plain = make(table).dataset("train"), PlainImages(table, tmp_path, 32)
    for number, name in enumerate(members):
        expected = levels(plain.load(number, flip)["image"])
        assert_same_pixels(load(dataset, name, flip=flip)["image"], expected)


@NEEDS_DECORD
@pytest.mark.parametrize("backend", BACKENDS)
def test_clips_equal_the_plain_loaders(tmp_path, backend):
    files = write_tar_caption_data(tmp_path, tars=0, videos=2, val_videos=0, video_frames=50)
    dataset = make(files.videos, clip="16:8", video_backend=backend).dataset("train")
    plain = PlainClips(tmp_path / "shards" / "videos_000.tsv", tmp_path, 32)
    for number, member in enumerate(members_of(dataset)):
        ours = load(dataset, member, flip=True, clip=clip_from(3, 16, 8, Timeline(50, 24)))
        assert_same_pixels(ours["image"], levels(plain.load(number, True, start=3)["image"]))


def test_a_photo_is_turned_upright(tmp_path):
    exif, image = Image.Exif(), np.zeros((32, 48, 3), np.uint8)
    exif[0x0112], image[:, :24] = 6, 255
    members = {"x.JPG": encode(image, "JPEG", exif=exif)}
    table = write_shard(tmp_path, [{"file": "./x.JPG", "width": 32, "height": 48}], members)
    batch = evaluated(table)
    assert (batch["bucket"], batch["image"].shape) == ("2:3", (1, 3, 40, 24))
    assert batch["image"][0, 0, [0, -1], 0].round().tolist() == [1, -1]


def test_a_bad_file_is_replaced_with_its_caption_and_never_black(tmp_path):
    white = encode(np.full((32, 32, 3), 255, np.uint8), "JPEG")
    members = {f"{n}.jpg": white for n in range(4)}
    members |= {"cut.jpg": white[:-9], "page.jpg": b"<html>", "wide.jpg": encode(noise(32, 40))}
    rows = [{"file": name, "caption": name, "width": 32, "height": 32} for name in members]
    data = make(write_shard(tmp_path, [*rows, rows[0] | {"file": "gone.jpg"}], members))
    for batch in data.train_dataloader():
        assert batch["image"].min() == pytest.approx(1)
        assert all(caption[0].isdigit() for caption in batch["caption"])
    reasons = {"damaged image", "not an image", "wrong image size", "missing member"}
    assert set(data.skipped) == reasons


def test_both_halves_of_an_edit_pair_flip_on_one_coin(files):
    def batches(flip):
        return list(make(files.edits, edit=True, flip=flip).train_dataloader())

    coins = set()
    for batch, plain in zip(batches(True), batches(False), strict=True):
        for row in range(2):
            coin = not torch.equal(batch["image"][row], plain["image"][row])
            coins.add(coin)
            for name in ("image", "edited_image"):
                assert torch.equal(
                    batch[name][row], plain[name][row].flip(-1) if coin else plain[name][row]
                )
    assert coins == {False, True}


def test_an_edited_video_gives_the_same_frames(tmp_path):
    frames = [np.full((32, 32, 3), 20 * n, np.uint8) for n in range(10)]
    members = {"a.mp4": encode_video(frames), "b.mp4": encode_video(255 - f for f in frames)}
    rows = [{"file": "a.mp4", "edited_file": "b.mp4", "edit_instruction": "Invert it."}]
    batch = evaluated(write_shard(tmp_path, rows, members), clip="3:8", edit=True)
    assert batch["frame_index"].tolist() == [[2, 5, 8]]
    assert (batch["image"] + batch["edited_image"]).abs().max() < 0.05


@given(
    st.integers(1, 400),
    st.floats(1, 120),
    st.integers(1, 40),
    st.floats(1, 60),
    st.floats(0, 1, exclude_max=True),
)
def test_a_clip_stays_inside_any_video(count, source_rate, length, rate, place):
    draw, timeline = ClipDraw(length, rate, place), Timeline(count, source_rate)
    numbers = draw.frame_numbers(timeline)
    assert len(numbers) == length
    assert 0 <= numbers[0] <= numbers[-1] < count
    assert (np.diff(numbers) >= 0).all()
    if count > 1:
        lasts = (length - 1) / draw.delivered_rate(timeline)
        assert abs(lasts * source_rate - (numbers[-1] - numbers[0])) <= 0.5 + 1e-9


def test_every_start_and_rate_is_drawn(files):
    dataset = make(files.videos, clip="8:8:12").dataset("train")
    draws = [dataset.draw(np.random.default_rng(seed)).clip for seed in range(300)]
    starts = {(draw.rate, draw.frame_numbers(Timeline(24, 24))[0]) for draw in draws}
    assert starts == {(8, start) for start in range(3)} | {(12, start) for start in range(10)}


@pytest.mark.parametrize(
    ("count", "clip", "numbers", "fps"),
    [
        (12, "3:8", [3, 6, 9], 8),
        (12, "3:60", [5, 6, 7], 24),
        (4, "7:8", [0, 0, 1, 1, 2, 2, 3], 48),
        (1, "3:8", [0, 0, 0], 8),
    ],
)
def test_the_rate_reported_is_the_real_one(tmp_path, count, clip, numbers, fps):
    table = write_shard(tmp_path, [{"file": "v.mp4"}], {"v.mp4": video(count)})
    batch = evaluated(table, clip=clip)
    assert (batch["frame_index"].tolist(), batch["fps"].tolist()) == ([numbers], [fps])
    assert batch["image"].shape == (1, len(numbers), 3, 32, 32)


def test_a_video_of_another_size_than_its_row_says_is_bad(tmp_path):
    table = write_shard(tmp_path, [{"file": "v", "width": 64, "height": 48}], {"v": video()})
    with pytest.raises(LitDataError, match=r"a\.tar:v.*64 x 32, but should be 64 x 48"):
        evaluated(table, clip="2:8", loader=LoaderOptions(on_error="raise"))


def wind_shard(folder, speeds, name="a"):
    wind = {"file": "v.mp4", "force_caption": "A wind.", "wind_angle": 90}
    rows = [wind | {"wind_speed": speed} for speed in speeds]
    return write_shard(folder, rows, {"v.mp4": video()}, name)


def test_forces_are_compared_as_numbers_and_have_the_clips_frames(tmp_path):
    batch = evaluated(wind_shard(tmp_path, ["9", "10", "100", "54.5"]), clip="5:8", batch_size=4)
    assert batch["condition"].shape == (4, 5, 32, 32, 3)
    assert batch["condition"][:, 0, 0, 0, 0].tolist() == pytest.approx([-1, -1 + 2 / 91, 1, 0])


def test_an_empty_range_of_forces_maps_to_its_middle(tmp_path):
    condition = evaluated(wind_shard(tmp_path, [7, 7]), clip="2:8")["condition"]
    assert condition[0, 0, 0, 0].tolist() == pytest.approx([0, 0, 1])


def test_validation_scales_forces_as_training_does(tmp_path):
    train, val = wind_shard(tmp_path, [0, 10]), wind_shard(tmp_path, [5, 7.5], "val")
    (batch,) = make(train, val_manifest=val, clip="2:8").val_dataloader()
    assert batch["condition"][:, 0, 0, 0, 0].tolist() == [0, 0.5]


@pytest.mark.parametrize(("strength", "end"), [(0, (30, 20)), (1, (0, 20))])
def test_a_point_moves_by_an_eighth_to_half_of_the_width(strength, end):
    frames = point_map(3, (80, 80), strength, 90, (0.25, 0.5))[..., 0]
    peaks = [np.unravel_index(frame.argmax(), frame.shape) for frame in frames]
    assert (peaks[0], peaks[-1]) == ((40, 20), end)


def test_camera_rays_follow_the_crop(tmp_path):
    rows = [{"file": "v.mp4", "camera_file": "v.json", "image_bucket": "1:1"}]
    members = {"v.mp4": video(), "v.json": json.dumps(CAMERA).encode()}
    rays = evaluated(write_shard(tmp_path, rows, members), clip="2:8")["condition"][0, 0]
    # The square keeps 64 of the camera's 128 columns, so its cells are 16 of its pixels wide.
    slopes = pytest.approx([-0.24, -0.08, 0.08, 0.24])
    assert (rays[0, :, 3] / rays[0, :, 5]).tolist() == slopes
    assert (rays[:, 0, 4] / rays[:, 0, 5]).tolist() == slopes


def test_mirrored_rays_are_those_of_the_mirrored_camera_path():
    rng, reflection = np.random.default_rng(0), np.diag([-1.0, 1, 1, 1])
    poses = np.tile(np.eye(4), (3, 1, 1))
    poses[:, :3, :3], poses[:, :3, 3] = (
        np.linalg.qr(rng.normal(size=(3, 3, 3)))[0],
        rng.normal(size=(3, 3)),
    )
    rays = CameraPath((1.2, 0.8), poses).rays((4, 5), (1, 0.7))
    mirrored = CameraPath((1.2, 0.8), reflection @ poses @ reflection).rays((4, 5), (1, 0.7))
    np.testing.assert_allclose(mirror_condition(rays, "camera"), mirrored, atol=1e-6)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "not valid JSON"),
        (json.dumps(CAMERA | {"fl_x": 0}), "fl_x"),
        (json.dumps(CAMERA | {"frames": [STILL_POSE]}), "1 poses, but frame 3 needs one"),
        (json.dumps(CAMERA).replace("1.0", "0"), "singular"),
        (json.dumps(CAMERA).replace("1.0", "NaN"), "not finite"),
    ],
    ids=["cut", "no focal length", "too short", "singular", "NaN"],
)
def test_a_bad_camera_file_is_a_bad_sample(content, message):
    with pytest.raises(BadSampleError, match=rf"v\.json: bad camera file .*{message}"):
        CameraPath.decode(Blob(content.encode(), "v.json"), np.array([0, 3]))


@pytest.mark.parametrize(
    "option",
    [
        {"clip": "16"},
        {"clip": 968},
        {"clip": "0:8"},
        {"clip": "16:0"},
        {"clip": "16:fast"},
        {"video_backend": "opencv"},
        {"image_size": 4},
        {"multiple": 0},
        {"shard_window": 0},
    ],
    ids=str,
)
def test_wrong_options_are_named(option):
    with pytest.raises(LitDataError, match=f"`{next(iter(option))}` must be"):
        make("unread.tsv", **option)
