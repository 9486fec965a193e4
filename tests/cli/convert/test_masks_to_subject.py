"""`lit-data convert masks-to-subject`."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from lit_data import LitDataError
from lit_data.cli.convert.masks_to_subject import parse_labels
from tests.cli.convert.support import block, contents, left_out, printed_calls, write
from tests.families.subject.support import first_batch, keys_of, make_subject, read_tar
from tests.support import encode, noise, run_cli, turning

PHOTO = noise(80, 100) // 2
JPEG = encode(PHOTO, "JPEG")
# Each lacks a corner, as the filter rejects a box that holds one id alone.
DOG = block(10, 10, 50, 60) - block(10, 10, 15, 15)
BALL = block(55, 40, 85, 70) - block(55, 40, 60, 45)
IDS = DOG * 7 + BALL * 3
LABELS = '{"0": "_background_", "3": "tennis ball", "7": "dog", "9": "cat", "255": null}'


def convert(*more, labels="labels.json", out="out"):
    folders = "--images=photos", "--masks=masks", f"--labels={labels}", f"--out={out}"
    run_cli("convert", "masks-to-subject", *folders, *more)


def write_samples(*stems, ids=IDS):
    write({f"{stem}.jpg": JPEG for stem in stems} | {f"{s}.txt": f"Photo\n{s}" for s in stems})
    write({f"{stem}.png": encode(ids) for stem in stems}, "masks")
    write({"labels.json": LABELS}, ".")


def only_sample():
    """The levels of the middle 80 columns, and the batch."""
    data = make_subject("out", batch_size=1, image_size=80, center_crop=True)
    batch = first_batch(data)
    assert (batch["segmentation"][0, 0].numpy() == (DOG + 2 * BALL)[:, 10:90]).all()
    assert batch["subject_labels"] == [["dog", "tennis ball"]]
    assert left_out() == {}
    return data.layout.to_levels(batch, "image")[0], batch


def test_the_stored_format_and_its_batch():
    write_samples("dogs/a.v2", ids=IDS + block(0, 75, 100, 80) * 255)
    convert()
    stored = read_tar("out/subjects-00000.tar")
    assert list(stored) == [f"dogs%2Fa%2Ev2.{kind}" for kind in ("jpg", "json", "png", "txt")]
    jpg, content, _, _ = stored.values()
    assert jpg == JPEG
    assert json.loads(content) == {
        "lit_data_format": 1,
        "bboxes": [[10, 10, 50, 60], [55, 40, 85, 70]],
        "cat_names": ["dog", "tennis ball"],
    }
    _, batch = only_sample()
    assert batch["prompt"] == ["Photo dogs/a.v2, the dog is sks, the tennis ball is sks"]
    assert (batch["subject_boxes"][0] * 80).tolist() == [[0, 10, 40, 60], [45, 40, 75, 70]]


def test_a_16_bit_id_map_with_labels_and_captions_in_folders():
    mask, labels = IDS * np.uint16(1000), '{"7000": "dog", "3000": "tennis ball"}'
    write({"a.PNG": encode(PHOTO)})
    write({"a_mask.png": encode(mask), "a_mask.JSON": labels.encode("utf-8-sig")}, "masks")
    write({"a.PNG.txt": "żółć".encode("utf-16")}, "captions")
    convert("--captions=captions", labels="masks")
    image, batch = only_sample()
    assert (image == PHOTO[:, 10:90]).all()
    assert batch["prompt"][0].startswith("żółć, the dog")


@pytest.mark.parametrize("drawn_on", ["upright", "stored"])
@pytest.mark.parametrize(("orientation", "turns", "member"), [(6, 1, "a.jpg"), (3, 2, "a.tiff")])
def test_a_turned_photo_loads_upright_under_its_mask(orientation, turns, member, drawn_on):
    write_samples("a", ids=IDS if drawn_on == "upright" else np.rot90(IDS, turns))
    write({"a.jpg": encode(np.rot90(PHOTO, turns), "JPEG", **turning(orientation))})
    convert(f"--orientation={drawn_on}")
    upright = np.rot90(Image.open("photos/a.jpg"), -turns)
    assert np.abs(only_sample()[0] - upright[:, 10:90].astype(int)).max() <= 2
    assert member in read_tar("out/subjects-00000.tar")


def test_it_prints_what_the_default_datamodule_keeps(capsys):
    write_samples("a", "b", "white")
    write({"white.jpg": encode(np.full_like(PHOTO, 255), "JPEG")})
    write_samples("tiny", "tiny too", ids=block(1, 1, 5, 5) * 7)
    convert("--shard_size=2")
    printed = capsys.readouterr().out
    assert "Wrote 5 samples in 3 shards" in printed
    assert "keeps 2 of 5 samples\n  rejected, box area: 2\n  rejected, too white: 1\n" in printed
    (data,) = printed_calls(printed)
    data.batch_size = 1
    assert sorted(keys_of(data.train_dataloader())) == ["a", "b"]
    assert data.summary()["train"].left_out == {"box area": 2, "too white": 1}


def test_whatever_is_left_out_is_named(capsys):
    masks = {
        "unnamed": (IDS + block(0, 0, 2, 2) * 8, "ids without a label"),
        "empty": (IDS * 0, "empty mask"),
        "ignored": (DOG * 255, "empty mask"),
        "coloured": (DOG[..., None] * np.uint8([9, 0, 0]), "not an id map"),
        "small": (IDS[::2, ::2], "wrong image size"),
    }
    write_samples("good", "mute", "bare", "garbled", *masks)
    write({f"{name}.png": encode(mask) for name, (mask, _) in masks.items()}, "masks")
    write({f"{name}.json": LABELS for name in ("good", "mute", "gone", *masks)}, "labels")
    write({"garbled.json": "{1: dog}"}, "labels")
    Path("photos/mute.txt").rename("photos/moot.txt")
    convert(labels="labels")
    assert left_out() == {f"masks/{name}.png": reason for name, (_, reason) in masks.items()} | {
        "photos/mute.jpg": "no caption",
        "photos/moot.txt": "caption of nothing",
        "photos/bare.jpg": "no labels",
        "labels/gone.json": "labels of nothing",
        "labels/garbled.json": "bad labels",
    }
    assert "ids without a label (8; name each in --labels" in capsys.readouterr().out
    assert keys_of(make_subject("out", batch_size=1).train_dataloader()) == ["good"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('["background", "dog"]', "is not an object of ids and their names"),
        ('{"dog": 1}', "is not an object of ids and their names"),
        ('{"a.jpg": "dog"}', "has the key 'a.jpg'"),
        ('{"1": "dog", "1": "cat"}', "names id 1 twice"),
        ('{"1": " "}', "an empty name for id 1"),
        ('{"0": "backpack", "1": "dog"}', "calls id 0 'backpack'"),
    ],
)
def test_labels_that_could_be_misread_are_refused(text, message):
    with pytest.raises(LitDataError, match=rf"^labels\.json .*{message}"):
        parse_labels(text.encode(), "labels.json")


def test_mistakes_get_a_message_and_leave_nothing():
    write_samples("a")
    write({"other.json": '{"1": "dog"}'}, ".")
    before = set(Path().rglob("*"))
    for flags, options, message in [
        ([], {"labels": "other.json"}, r"no usable images.*ids without a label \(3, 7;"),
        ([], {"labels": "gone.json"}, r"Cannot open .*gone\.json"),
        ([], {"out": "masks"}, "masks exists already"),
        (["--captions=masks"], {}, r"no caption \(add a\.txt"),
        (["--shard_size=0"], {}, "shard_size"),
    ]:
        with pytest.raises(SystemExit, match=message):
            convert(*flags, **options)
    assert set(Path().rglob("*")) == before


def test_shards_are_mixed_alike_each_time_and_labels_may_lie_among_the_images():
    write_samples(*"abcdef")
    convert()
    convert(labels=Path("labels.json").rename("photos/labels.json"), out="again")
    assert contents("out") == contents("again")
    keys = [name[0] for name in read_tar("out/subjects-00000.tar") if name.endswith("jpg")]
    assert keys != sorted(keys) == list("abcdef")
