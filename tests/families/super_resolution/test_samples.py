"""What a batch holds, option by option."""

from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image

from benchmarks.baselines import super_resolution as plain
from lit_data import (
    Degradation,
    LitDataError,
    LitDataWarning,
    LoaderOptions,
    SuperResolutionDataModule,
    TextToImageDataModule,
)
from lit_data.plans.schedule import Schedule
from tests.contract.training import fit
from tests.families.super_resolution.support import (
    SMALL,
    column,
    fields_of,
    first_batch,
    from_lines,
    levels,
    line,
    make_super_resolution,
    make_text_to_image,
    passes,
)
from tests.support import CONFIGS, assert_same_pixels, digests, encode, noise, run_cli

OFF = {"blur_sigma": None, "scale": None, "noise_sigma": None, "jpeg_quality": None}
STORY = "A dog. It runs. The grass is wet. The sky is grey."


def test_the_default_batch(files):
    batch = first_batch(SuperResolutionDataModule(files.meta_folder, sync_buckets=True))
    size = {1.0: (512, 512), 1.5: (624, 416), 0.666: (416, 624)}[batch["bucket"]]
    assert list(batch) == [
        *("image", "low_quality", "degradation", "caption"),
        *("bucket", "scale_schedule", "sample_id"),
    ]
    for name in ("image", "low_quality"):
        assert batch[name].shape == (4, 3, *size)
        assert -1 <= batch[name].min() < 0 < batch[name].max() <= 1
    assert type(batch["bucket"]) is float
    assert batch["scale_schedule"][::9] == [(1, 1, 1), (13, size[0] // 16, size[1] // 16)]
    drawn = ["sigma_x", "sigma_y", "angle", "scale", "noise_sigma", "jpeg_quality"]
    assert {name: v.shape for name, v in batch["degradation"].items()} == dict.fromkeys(drawn, (4,))


def test_pairs_equal_the_plain_way_with_the_reported_degradation(files):
    data = make_super_resolution(files, flip=False, degradation=Degradation(noise_sigma=None))
    errors = []
    for batch in data.train_dataloader():
        for i, sample_id in enumerate(batch["sample_id"]):
            source = Image.open(files.image_root / fields_of(files, sample_id)["image_path"])
            image = levels(data, batch)[i]
            assert_same_pixels(image, plain.fit(source, *SMALL[batch["bucket"]]["pixel"]))
            *blur, scale, quality = (values[i].item() for values in batch["degradation"].values())
            low = plain.degrade(
                np.float32(image) / 255, plain.gaussian(41, *blur), scale, 0, quality
            )
            ours = levels(data, batch, "low_quality")[i]
            assert np.abs(ours - low * 255).mean() <= 0.5
            errors.append(np.abs(ours - (low * 255).round()).mean())
    assert np.mean(errors) < 0.1


def test_random_crops_reach_every_offset_and_evaluation_takes_the_centre(tmp_path):
    image = noise(32, 35)
    data = from_lines(tmp_path, [line()] * 40, image, crop="random")
    windows = [image[:, left : left + 32].tobytes() for left in range(4)]
    assert {levels(data, b).tobytes() for b in data.train_dataloader()} == set(windows)
    assert {levels(data, b).tobytes() for b in data.val_dataloader()} == {windows[1]}


def test_without_a_crop_the_image_is_stretched_in_every_split(tmp_path):
    image = noise(40, 90)
    data = from_lines(tmp_path, [line()], image, crop="none")
    for batch in (*data.train_dataloader(), *data.val_dataloader()):
        assert_same_pixels(levels(data, batch)[0], Image.fromarray(image).resize((32, 32), 1))


def test_the_flip_comes_before_the_degradation_and_only_in_training(tmp_path):
    image = noise(32, 32)
    options = {"kind": SuperResolutionDataModule, "degradation": Degradation(**OFF)}
    data = from_lines(tmp_path, [line()] * 20, image, **options)
    batches = list(data.train_dataloader())
    assert all(torch.equal(batch["image"], batch["low_quality"]) for batch in batches)
    assert batches[0]["degradation"] == {}
    both = {image.tobytes(), image[:, ::-1].tobytes()}
    assert {levels(data, batch).tobytes() for batch in batches} == both
    assert {levels(data, batch).tobytes() for batch in data.val_dataloader()} == {image.tobytes()}


def test_a_photo_is_turned_upright_and_measured_so(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    stored = np.zeros((40, 100, 3), np.uint8)
    stored[:, :50] = 255
    (tmp_path / "turned.jpg").write_bytes(encode(stored, "JPEG", exif=exif))
    batch = first_batch(from_lines(tmp_path, [line(image_path="turned.jpg", h_div_w=...)]))
    assert batch["bucket"] == 1.5
    assert batch["image"][..., :20, :].min() > 0.9 > -0.9 > batch["image"][..., 28:, :].max()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {"dog": 0.2, STORY[:32]: 0.4, STORY[:-1]: 0.4}),
        (
            {"vary_caption_length": False, "short_caption_probability": 0.5},
            {"dog": 0.5, STORY: 0.5},
        ),
    ],
)
def test_caption_odds_in_training_and_the_long_caption_in_evaluation(tmp_path, options, expected):
    lines = [line(long_caption=STORY, text="dog", long_caption_type="model")] * 20
    data = from_lines(tmp_path, lines, batch_size=20, **options)
    counts = Counter(column(passes(data, 20), "caption"))
    assert {text: count / 400 for text, count in counts.items()} == pytest.approx(
        expected, abs=0.07
    )
    assert set(column(data.val_dataloader(), "caption")) == {STORY}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"long_caption": ..., "text": "dog"}, "dog"),
        ({"long_caption": " ", "text": "dog --v 5"}, "dog "),
        ({"long_caption": None, "text": 2024}, "2024"),
        ({"long_caption": "...", "text": float("nan")}, "..."),
    ],
)
def test_one_caption_is_enough(tmp_path, fields, expected):
    lines = [line(long_caption_type="model", **fields)] * 8
    data = from_lines(tmp_path, lines, short_caption_probability=0.5)
    assert set(column([*data.train_dataloader(), *data.val_dataloader()], "caption")) == {expected}


def test_evaluation_gives_a_record_one_degradation_whatever_the_run(files):
    def by_id(**arguments):
        batches = list(make_super_resolution(files, **arguments).val_dataloader())
        images = (image.numpy().tobytes() for image in column(batches, "low_quality"))
        scales = torch.cat([batch["degradation"]["scale"] for batch in batches])
        assert len(scales.unique()) == 7
        return dict(zip(column(batches, "sample_id"), images, strict=True))

    assert by_id() == by_id(seed=5, batch_size=3, crop="random", flip=False)


def test_no_two_ranks_or_passes_share_their_draws(tmp_path):
    data = from_lines(tmp_path, [line()] * 4, kind=SuperResolutionDataModule)
    loader = data.train_dataloader()
    schedule = Schedule(loader.sampler.plan, 2)
    positions = [schedule.advance(schedule.start(), step) for step in range(6)]
    keys = [next(schedule.batch_parts(place, rank)) for place in positions for rank in (0, 1)]
    scales = {loader.dataset[t].batch()["degradation"]["scale"].item() for t in keys}
    assert len(scales) == 12


def test_a_pass_covers_every_record_and_keeps_a_small_bucket(tmp_path):
    data = from_lines(tmp_path, [line()] * 2000 + [line(h_div_w=1.5)], batch_size=4)
    sampler, records = data.train_dataloader().sampler, data.dataset("train")
    visits = Counter(records.sample_id(r) for t in sampler for r in sampler.plan.records(t.batch))
    assert visits == {f"meta.jsonl:{n}": 1 for n in range(1, 2001)} | {"meta.jsonl:2001": 4}
    with pytest.warns(LitDataWarning, match=r"repeated: 1.5 \(1\)"):
        data.setup("fit")


def test_a_position_survives_another_resolution(files):
    small, larger = (make_text_to_image(files, resolution=name) for name in ("0.06M", "0.25M"))
    batches = iter(small.train_dataloader())
    next(batches)
    larger.load_state_dict(small.state_dict())
    assert column(larger.train_dataloader(), "sample_id") == column(batches, "sample_id")


def test_a_users_table_may_give_sizes_alone(tmp_path):
    table = {"2.0": np.array([20, 10]), 0.5: [10, 20]}
    batch = first_batch(from_lines(tmp_path, [line(h_div_w=1.3)], resolution=table))
    assert (batch["bucket"], batch["image"].shape[2:]) == (2.0, (20, 10))
    assert "scale_schedule" not in batch


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"resolution": "0.5M"}, "'0.06M', '0.25M', '0.60M', '1M' or a table"),
        ({"resolution": {}}, "or a table"),
        ({"resolution": {1: (0, 5)}}, "bad entry for 1"),
        ({"resolution": {"wide": (5, 5)}}, "bad entry for 'wide'"),
        ({"resolution": {-1: (5, 5)}}, "positive"),
        ({"resolution": {1: {"size": (5, 5)}}}, "size"),
        ({"resolution": {1: (5, 5), "1.0": (6, 6)}}, "twice"),
        ({"resolution": SMALL | {2: (8, 4)}}, "every ratio or for none"),
        ({"crop": "centre"}, "`crop` must be one of"),
        ({"short_caption_probability": 20}, "from 0 to 1"),
        ({"max_text_length": 0}, "max_text_length"),
        ({"latents": "latents", "flip": True}, "cannot be flipped"),
        ({"latents": "latents", "crop": "random"}, "cannot be flipped or cropped"),
    ],
)
def test_bad_options_fail_before_any_file_is_touched(arguments, message):
    with pytest.raises(LitDataError, match=message):
        TextToImageDataModule("nowhere", **arguments)


def test_options_come_back_from_a_checkpoint(files, tmp_path):
    data = make_super_resolution(files, degradation=Degradation(blur_sigma=(2, 2), scale=None))
    fit(data, {"max_steps": 1})[1].save_checkpoint(tmp_path / "last.ckpt")
    again = SuperResolutionDataModule.load_from_checkpoint(tmp_path / "last.ckpt")
    assert digests(again.val_dataloader()) == digests(data.val_dataloader())
    assert first_batch(again)["degradation"]["sigma_y"].tolist() == [2, 2]


@pytest.mark.parametrize("uint8", [False, True])
def test_as_original(files, uint8):
    expected = first_batch(make_super_resolution(files, flip=False))
    pairs = make_super_resolution(files, flip=False, loader=LoaderOptions(uint8=uint8))
    images, captions, low_quality = pairs.as_original(first_batch(pairs))
    assert torch.equal(images, expected["image"])
    assert torch.equal(low_quality, expected["low_quality"])
    assert captions == expected["caption"]

    singles = make_text_to_image(files, loader=LoaderOptions(uint8=uint8))
    images, captions = singles.as_original(first_batch(singles))
    assert torch.equal(images, expected["image"])
    assert captions == expected["caption"]


def test_the_plot_shows_pairs_and_keeps_captions_as_text(tmp_path):
    lines = [line(long_caption="costs $\\bad{ or $5\x07")] * 5
    data = from_lines(tmp_path, lines, kind=SuperResolutionDataModule, batch_size=5)
    batch = first_batch(data)
    figure = data.plot(batch, max_samples=5)
    figure.savefig(tmp_path / "plot.png", dpi=20)
    shown = [panel for panel in figure.axes if panel.images]
    assert len(shown) == 10
    assert "$5\\x07" in shown[0].get_title()
    assert "jpeg_quality=" in shown[1].get_title()
    assert np.array_equal(shown[1].images[0].get_array(), levels(data, batch, "low_quality")[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "options"),
    [("text_to_image", []), ("super_resolution", ["--data.degradation={noise_sigma: null}"])],
)
def test_each_config_trains_and_validates(files, config, options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_cli(
        "fit",
        f"--config={CONFIGS / config}.yaml",
        f"--data.meta_folder={files.meta_folder}",
        f"--data.val_meta_folder={files.val_meta_folder}",
        "--data.resolution={1.0: [32, 32], 1.5: {pixel: [48, 32]}}",
        "--data.num_workers=0",
        "--trainer.accelerator=cpu",
        *options,
    )
    assert torch.load(next(tmp_path.rglob("*.ckpt")))["global_step"] == 17 // 4 + 8 // 4
