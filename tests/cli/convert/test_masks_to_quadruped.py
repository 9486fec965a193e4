"""`lit-data convert masks-to-quadruped`."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from lit_data import QuadrupedDataModule
from tests.cli.convert.support import block, left_out, printed_calls, write
from tests.support import assert_same_pixels, encode, noise, run_cli, turning

PHOTO = noise(80, 100)
# 620 pixels about (15, 59.5): a radius of 24, which reaches past the left edge and the bottom.
ANIMAL = block(0, 50, 31, 70)
BOX = [-9, 35, 48, 48, 100, 80, 0]


def convert(*more):
    run_cli("convert", "masks-to-quadruped", "--images=photos", "--masks=masks", "--out=out", *more)


def write_frames(*stems):
    write({f"{stem}.png": encode(PHOTO) for stem in stems})
    write({f"{stem}.png": encode(ANIMAL) for stem in stems}, "masks")


def samples(data, field):
    data.batch_size = 1  # So that a pass repeats and drops nothing.
    batches = data.train_dataloader()
    return {name: v for b in batches for name, v in zip(b["sample_id"], b[field], strict=True)}


def frame_ids(data):
    return {name: boxes[:, 0].tolist() for name, boxes in samples(data, "boxes").items()}


def assert_is_the_crop(photo=PHOTO, animal=ANIMAL):
    def cut(pixels, method):
        return Image.fromarray(pixels).crop((-9, 35, 39, 83)).resize((256, 256), method)

    batch = QuadrupedDataModule("out", mode="image").batch_at()
    image, mask = batch["image"][0, 0].permute(1, 2, 0), batch["mask"][0, 0, 0]
    assert_same_pixels(image * 255, cut(photo, Image.Resampling.BILINEAR))
    assert (mask.numpy() == cut(animal, Image.Resampling.NEAREST)).all()
    assert left_out() == {}


def test_the_crop_and_its_box():
    write_frames("a")
    convert()
    assert_is_the_crop()
    assert Path("out/a_box.txt").read_text() == "0 -9 35 48 48 100 80 0\n"
    assert samples(QuadrupedDataModule("out", mode="image"), "boxes")["a"].tolist() == [
        [0, *BOX, 0]
    ]


MASKS = {
    "cut-out": encode(np.dstack([PHOTO, ANIMAL * 255])),
    "noisy": encode(ANIMAL * 255, "JPEG"),
}


@pytest.mark.parametrize("kind", MASKS)
def test_a_cut_out_or_a_noisy_mask_gives_the_same_crop(kind):
    write_frames("a")
    write({"a.png": MASKS[kind]}, "masks")
    convert()
    assert_is_the_crop()


@pytest.mark.parametrize(
    ("orientation", "drawn_on", "flags"),
    [
        (6, "upright", []),
        (6, "stored", []),
        (6, "upright", ["--orientation=stored"]),
        (3, "tagged", []),
        (3, "upright", ["--orientation=upright"]),
        (3, "stored", ["--orientation=stored"]),
    ],
)
def test_a_turned_photo_comes_out_upright_under_its_mask(orientation, drawn_on, flags):
    turns, tag = {6: 1, 3: 2}[orientation], turning(orientation)
    mask = ANIMAL if drawn_on == "upright" else np.rot90(ANIMAL, turns)
    write({"a.png": encode(np.rot90(PHOTO, turns), **tag)})
    write({"a.png": encode(mask, **tag if drawn_on == "tagged" else {})}, "masks")
    convert(*flags)
    assert_is_the_crop()


def test_single_images_open_as_printed_and_in_every_mode_but_sequence(capsys):
    write_frames(*map(str, range(10)))
    Path("masks/2.png").unlink()
    convert()
    (printed,) = printed_calls(capsys.readouterr().out)
    for data in (printed, QuadrupedDataModule("out", mode="few_shot")):
        assert frame_ids(data) == {str(n): [n] for n in (0, 1, 3, 4)}
        assert data.summary()["val"].records == 5
    assert len(frame_ids(QuadrupedDataModule("out", mode="image"))) == 9


@pytest.mark.parametrize(("length", "starts"), [(17, range(16)), (18, range(4, 13))])
def test_a_subfolder_is_a_sequence_that_the_printed_call_keeps(length, starts, capsys):
    write_frames(*(f"walk/frame{n + 1}" for n in range(length)))
    convert()
    frames, windows = printed_calls(capsys.readouterr().out)
    assert frames.summary()["train"].records == length
    assert frame_ids(windows) == {f"walk/frame{n + 1}": [n, n + 1] for n in starts}


def test_no_window_jumps_a_dropped_frame(capsys):
    write_frames(*(f"walk/{n}" for n in range(12)), "walk/from_4/0")
    write({"walk/3.png": encode(ANIMAL * 0)}, "masks")
    for path in ("masks/walk/0.png", "masks/walk/6.png", "photos/walk/9.png"):
        Path(path).unlink()
    convert()
    printed = capsys.readouterr().out
    assert "make 3 more sequences\n  walk/from_4_\n  walk/from_7\n  walk/from_10\n" in printed
    assert frame_ids(printed_calls(printed)[1]) == {
        "walk/1": [1, 2],
        "walk/from_4_/4": [4, 5],
        "walk/from_7/7": [7, 8],
        "walk/from_10/10": [10, 11],
        "walk/from_4/0": [0, 0],
    }


def test_split_folders_stay_splits_and_strays_are_pointed_out(capsys):
    write_frames("train/a", "train/b", "train/c", "val/d", "valid/e")
    Path("masks/train/b.png").unlink()
    convert()
    printed = capsys.readouterr().out
    (data,) = printed_calls(printed)
    assert frame_ids(data) == {"train/a": [0], "train/c": [2]}
    assert data.batch_at(split="val")["sample_id"] == ["val/d"]
    assert f"such as those in {Path('out/valid').absolute()}" in printed


def test_loose_images_beside_sequences_are_pointed_out(capsys):
    write_frames("a", "walk/0")
    convert()
    assert "outside the subfolders for a sequence too" in capsys.readouterr().out


def test_unusable_masks_are_named_with_their_cause(capsys):
    masks = {
        "empty": (ANIMAL * 0, "empty mask"),
        "faint": (ANIMAL * 90, "empty mask"),
        "inverted": ((1 - ANIMAL) * 255, "mask without background"),
        "small": (ANIMAL[::2, ::2], "wrong image size"),
        "apart": (block(1, 1, 5, 5) + block(90, 70, 94, 74), "mask outside its crop"),
    }
    write_frames("good", "turned", *masks)
    write({f"{name}.png": encode(mask) for name, (mask, _) in masks.items()}, "masks")
    write({"turned.png": encode(PHOTO, **turning(3))})
    convert()
    reasons = {f"masks/{name}.png": reason for name, (_, reason) in masks.items()}
    assert left_out() == reasons | {"photos/turned.png": "unclear orientation"}
    assert [path.name for path in Path("out").glob("*rgb.png")] == ["good_rgb.png"]
    printed = capsys.readouterr().out
    for cause in ("brightest level is 90", "50 x 40, but should be 100 x 80", "--orientation"):
        assert cause in printed


def test_nothing_usable_is_an_error_that_leaves_nothing():
    write({"frame1.png": encode(PHOTO)})
    write({"mask1.png": encode(ANIMAL)}, "masks")
    with pytest.raises(SystemExit, match=r"no usable images.*frame1\.png: no mask.*a_mask\.png"):
        convert()
    assert sorted(path.name for path in Path().iterdir()) == ["masks", "photos"]
