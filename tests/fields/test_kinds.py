"""What each kind of field gives, for images and for videos."""

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms
from torchvision.transforms import v2

from lit_data import (
    CaptionedDataModule,
    Field,
    LitDataError,
    LoaderOptions,
    MixedDataModule,
    SuperResolutionDataModule,
)
from lit_data.testing import write_edit_data
from lit_data.testing.videos import encode_video
from tests.families.tar_captions.support import BACKENDS
from tests.fields.support import KINDS, SOURCES, levels, members, paired_folders, ramps
from tests.sources.support import evaluate, make, png, put, samples_of
from tests.support import assert_same_pixels, digests, encode, noise
from tests.videos import timed_video

EVERY_KIND = {"control": "image", "mask": "mask", "ids": "ids", "style": "reference"}
OPTIONAL = {name: {"kind": kind, "optional": True} for name, kind in EVERY_KIND.items()}
LENIENT = LoaderOptions(max_bad_fraction=1)
LEFT_HALF = np.tile(np.arange(32) < 16, (32, 1))


def whole_sample(size=(32, 32)):
    halves = np.tile(np.arange(size[1]) < size[1] // 2, (size[0], 1)) * np.uint8(255)
    image = encode(np.repeat(halves[..., None], 3, axis=-1))
    maps = {"mask": encode(halves), "ids": encode(halves // 85)}
    return {"image": image, "control": image, "style": encode(ramps(20, 60))} | maps


def test_shapes_types_and_ranges(tmp_path):
    fields = EVERY_KIND | {"style": {"kind": "reference", "size": (8, 12)}}
    data = members(tmp_path, [whole_sample()] * 2).open(fields)
    batch = data.batch_at(0)
    forms = {n: (*batch[n].shape, batch[n].dtype, *map(float, batch[n].aminmax())) for n in fields}
    assert forms.pop("style")[:5] == (2, 3, 8, 12, torch.float32)
    assert forms == {
        "control": (2, 3, 32, 32, torch.float32, -1, pytest.approx(1)),
        "mask": (2, 1, 32, 32, torch.float32, 0, pytest.approx(1)),
        "ids": (2, 32, 32, torch.int64, 0, 3),
    }
    assert not [name for name in batch if name.endswith("_valid")]


def test_a_reference_is_cropped_in_its_middle_and_never_flipped(tmp_path):
    fields = {"style": {"kind": "reference", "size": 20}}
    data = members(tmp_path, [whole_sample((32, 50))] * 8).open(
        fields, flip=True, crop="random", batch_size=8
    )
    batch = data.batch_at(0)
    assert set(batch["flipped"].tolist()) == {False, True}
    for style in batch["style"]:
        assert_same_pixels(levels(style).movedim(0, 2), ramps(20, 60)[:, 20:40], most=0)


def test_ids_are_never_blended_and_keep_their_values(tmp_path):
    ids = np.random.default_rng(0).choice([0, 7, 300, 60_000], (50, 50))
    palette = Image.fromarray((ids % 256).astype(np.uint8), "P")
    palette.putpalette(list(noise(1, 256).flatten()))
    files = [
        encode(ids.astype(np.uint16)),
        encode(palette),
        encode(ids.astype(np.int32) * 2, "TIFF"),
    ]
    put(tmp_path, {f"{n}.png": png(0, (50, 50)) for n in range(3)})
    put(tmp_path, {f"{n}.ids.{end}": files[n] for n, end in enumerate(["png", "png", "tif"])})
    found = evaluate(tmp_path, fields={"ids": Field("ids.*", "ids")}, columns={"caption": None})
    values = [set(sample["ids"].unique().tolist()) for _, sample in sorted(found.items())]
    assert values == [{0, 7, 300, 60_000}, {0, 7, 44, 96}, {0, 14, 600, 120_000}]


def saved_masks():
    white = LEFT_HALF * np.uint8(255)
    palette = Image.fromarray(LEFT_HALF * np.uint8(2), "P")
    palette.putpalette([0, 0, 0, 0, 90, 0, 128, 0, 0])
    return {
        "grey": white,
        "one bit": Image.fromarray(LEFT_HALF),
        "zeros and ones": LEFT_HALF.astype(np.uint8),
        "16 bits": LEFT_HALF * np.uint16(65535),
        "RGB": np.dstack([white] * 3),
        "red": np.dstack([white, white * 0, white * 0]),
        "palette": palette,
        "cut-out": np.dstack([noise(32, 32), white]),
    }


@pytest.mark.parametrize("form", saved_masks())
def test_a_mask_may_be_saved_in_any_usual_way(tmp_path, form):
    written = members(tmp_path, [{"image": png(0, (32, 32)), "mask": encode(saved_masks()[form])}])
    (sample,) = written.evaluate({"mask": "mask"})
    assert np.allclose(sample["mask"][0], LEFT_HALF)


@pytest.mark.parametrize("color", [(255, 255, 255), (255, 0, 0), (0, 128, 0)])
@pytest.mark.parametrize("kind", ["JPEG", "WEBP", "AVIF"])
def test_the_noise_of_a_lossy_mask_is_no_foreground(tmp_path, kind, color):
    shape = np.pad(np.ones((26, 28)), [(11, 27), (13, 23)])
    mask = encode((shape[..., None] * color).astype(np.uint8), kind)
    written = SOURCES["parquet"](tmp_path, [{"image": png(0, (64, 64)), "mask": mask}])
    (sample,) = written.evaluate({"mask": "mask"}, image_size=64)
    assert abs(sample["mask"][0].numpy() - shape).mean() < 0.03


def test_ids_beside_a_void_are_no_mask(tmp_path):
    ids = np.pad(LEFT_HALF[1:-1, 1:-1].astype(np.uint8), 1, constant_values=255)
    written = members(tmp_path, [{"image": png(0, (32, 32)), "mask": encode(ids)}])
    with pytest.raises(LitDataError, match=r'mask of ids.*kind="ids"'):
        written.evaluate({"mask": "mask"}, loader=LoaderOptions(on_error="raise"))


@pytest.mark.parametrize("values", [(255, 51), (255, 20), (25, 5)])
def test_a_mask_may_hold_weights_without_any_black(tmp_path, values):
    weights = np.where(LEFT_HALF, *values).astype(np.uint8)
    written = members(tmp_path, [{"image": png(0, (32, 32)), "mask": encode(weights)}])
    assert np.allclose(written.evaluate({"mask": "mask"})[0]["mask"][0], weights / 255)


@pytest.mark.parametrize("source", KINDS)
def test_alpha_is_the_images_own_transparency(tmp_path, source):
    opacity = ramps(32, 32)[..., 0]
    files = encode(np.dstack([noise(32, 32), opacity])), png(9, (32, 32))
    written = SOURCES[source](tmp_path, [{"image": each} for each in files])
    found = evaluate(written.path, fields={"mask": Field("alpha", "mask")}, **written.arguments)
    masks = {sample["caption"]: sample["mask"][0] for sample in found.values()}
    assert np.allclose(masks["0"], opacity / 255)
    assert np.allclose(masks["1"], 1)


@pytest.mark.parametrize("source", SOURCES)
def test_a_missing_file_is_a_bad_sample_unless_it_is_optional(tmp_path, source):
    lacking = {"image": whole_sample()["image"]}
    written = SOURCES[source](tmp_path, [lacking, lacking, whole_sample(), whole_sample()])
    data = written.open(EVERY_KIND, val_data=written.path, loader=LENIENT)
    assert sorted(each["caption"] for each in samples_of(data).values()) == ["2", "3"]
    assert data.skipped in ({"missing file": 2}, {"missing member": 2})
    samples = written.evaluate(OPTIONAL, batch_size=4)
    for name in OPTIONAL:
        assert [bool(each[f"{name}_valid"]) for each in samples] == [False, False, True, True]
        assert [bool(each[name].any()) for each in samples] == [False, False, True, True]


def unchanged(sample, rng):
    return sample


@pytest.mark.parametrize(
    "options",
    [
        {"loader": LoaderOptions(uint8=True)},
        {"loader": LoaderOptions(device_transforms=True)},
        {"loader": LoaderOptions(pixel_cache=True)},
        {"transform": unchanged},
        {"train_transform": v2.Identity()},
        {"num_workers": 1},
    ],
    ids=["uint8", "on-device", "cached", "transform", "v2", "worker"],
)
def test_every_way_of_loading_gives_the_same_fields(tmp_path, options):
    samples = [whole_sample((64, 64)), {"image": png(9, (64, 64))}] * 2
    written = paired_folders(tmp_path, samples)

    def batches(**own):
        data = written.open(OPTIONAL, flip=True, batch_size=4, **own)
        return [data.to_float(batch) for _ in range(3) for batch in data.train_dataloader()]

    for ours, plain in zip(batches(**options), batches(), strict=True):
        for name in OPTIONAL:
            torch.testing.assert_close(ours[name], plain[name], atol=2 / 255, rtol=0)
            assert not ours[name][~ours[f"{name}_valid"]].any()


def test_a_damaged_optional_file_and_one_of_another_shape_are_bad_samples(tmp_path, caplog):
    good = whole_sample()
    samples = [good, good | {"mask": b"\x89PNG, but cut"}, good | {"control": png(0, (32, 30))}]
    written = paired_folders(tmp_path, samples)
    data = written.open(OPTIONAL, val_data=written.path, loader=LENIENT)
    assert list(samples_of(data)) == ["0.png"]
    assert data.skipped == {"not an image": 1, "field of another shape": 1}
    assert "control/2.png: field of another shape (it is 30 x 32, and" in caplog.text


def test_v2_transforms_move_masks_and_ids_but_change_only_the_images_colours(tmp_path):
    moving = v2.Compose([v2.RandomCrop(20), v2.RandomHorizontalFlip(), v2.RandomInvert(1)])
    written = members(tmp_path, [whole_sample()] * 8)
    batch = written.open(EVERY_KIND, batch_size=8, train_transform=moving).batch_at(0)
    is_dark = batch["image"][:, 0] < 0
    assert is_dark.shape == (8, 20, 20)
    assert len(is_dark.unique(dim=0)) > 2
    assert torch.equal(batch["control"], batch["image"])
    assert torch.equal(batch["mask"][:, 0] > 0.5, is_dark)
    assert torch.equal(batch["ids"], 3 * is_dark)
    assert torch.equal(batch["style"], written.open(EVERY_KIND, batch_size=8).batch_at(0)["style"])


def test_a_missing_field_stays_zero_through_a_transform_that_normalises(tmp_path):
    steps = v2.Compose([v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.4], [0.2])])
    written = members(tmp_path, [whole_sample(), {"image": png(9, (32, 32))}])
    batch = written.open(OPTIONAL, train_transform=steps).batch_at(0)
    assert batch["control"][batch["control_valid"]].min() == pytest.approx(-2)
    assert not batch["control"][~batch["control_valid"]].any()
    assert batch["mask"].max() == pytest.approx(1)


def test_a_transform_of_one_image_is_refused_beside_a_mask(tmp_path):
    written = members(tmp_path, [whole_sample()] * 2)
    with pytest.raises(LitDataError, match=r"With masks or ids.*v2"):
        written.open(EVERY_KIND, train_transform=transforms.RandomCrop(8)).batch_at(0)


def test_each_source_of_a_mixture_has_its_own_fields(tmp_path, executor):
    written = members(tmp_path, [whole_sample()] * 4)
    sources = {"edits": written.open(EVERY_KIND), "masked": written.open({"mask": "mask"})}
    data = MixedDataModule(sources, loader=executor)
    batches = {batch["source"]: data.to_float(batch) for batch in data.train_dataloader()}
    assert EVERY_KIND.keys() & batches["masked"].keys() == {"mask"}
    assert torch.equal(batches["edits"]["control"], batches["edits"]["image"])
    assert batches["masked"]["mask"].dtype == torch.float32
    assert len([panel for panel in data.plot(batches["edits"]).axes if panel.images]) == 2 * 5


# Videos


def bar_frames(size=(32, 48), frames=24, color=255):
    """A bar on black, which moves to the right."""
    clip = np.zeros((frames, *size, 3), np.uint8)
    for n, frame in enumerate(clip):
        frame[:, n * size[1] // 48 : (n + 16) * size[1] // 48] = color
    return clip


def moving_bar(*arguments, **options):
    return encode_video(bar_frames(*arguments, **options), options={"qp": "0"})


def exact_bar(color, codec="ffv1", form="gray"):
    return timed_video(bar_frames(color=color), np.arange(24) / 24, "matroska", codec, form=form)


@pytest.mark.parametrize("crop", ["center", "random"])
@pytest.mark.parametrize("source", KINDS)
def test_the_fields_of_a_video_have_its_clip(tmp_path, source, crop):
    sample = dict.fromkeys(["image", "control"], moving_bar()) | {"ids": exact_bar(7)}
    sample |= {"mask": moving_bar((64, 96)), "style": png(9), "still": encode(ramps(16, 24))}
    written = SOURCES[source](tmp_path, [sample] * 4)
    options = {"frames": 4, "fps": 8, "buckets": False, "flip": True, "crop": crop, "batch_size": 4}

    def batches(cached):
        loader = LoaderOptions(
            pixel_cache=cached, cache_dir=tmp_path.with_name(tmp_path.name + "c")
        )
        data = written.open(EVERY_KIND | {"still": "image"}, loader=loader, **options)
        return [batch for loader in [data.train_dataloader()] * 3 for batch in loader]

    plain = batches(False)
    assert digests(batches(True)) == digests(plain)
    for batch in plain:
        white = batch["image"][:, :, :1] > 0
        assert len(batch["frame_index"].unique(dim=0)) > 1
        assert torch.equal(batch["control"], batch["image"])
        assert torch.equal(batch["mask"] > 0.5, white)
        assert torch.equal(batch["ids"], 7 * white[:, :, 0])
        assert batch["style"].shape == (4, 3, 32, 32)
        assert torch.equal(batch["still"], batch["still"][:, :1].expand(4, 4, 3, 32, 32))
        rises = batch["still"][:, 0, 0, 0, -1] > batch["still"][:, 0, 0, 0, 0]
        assert torch.equal(rises, ~batch["flipped"])


def test_a_video_that_lacks_its_last_frame_repeats_the_one_before(tmp_path):
    written = members(tmp_path, [{"image": moving_bar(), "control": moving_bar(frames=23)}])
    (sample,) = written.evaluate({"control": "image"}, frames=24)
    assert torch.equal(sample["control"], sample["image"][[*range(23), 22]])


@pytest.mark.parametrize("backend", BACKENDS)
def test_ids_and_masks_from_videos_are_right_or_refused(tmp_path, backend):
    files = [
        exact_bar(1),
        exact_bar(7, "libx264"),
        exact_bar(7, form="gray16le"),
        moving_bar(color=7),
    ]
    files += [encode(np.full((32, 48), 7, np.uint8), "JPEG"), moving_bar(color=(128, 0, 0))]
    written = SOURCES["parquet"](tmp_path, [{"image": moving_bar(), "map": each} for each in files])
    options = {"frames": 2, "loader": LENIENT, "video_backend": backend}
    (ids,) = written.evaluate({"map": "ids"}, **options)
    assert ids["map"].unique().tolist() == [0, 1]
    masks = written.evaluate({"map": "mask"}, **options)
    assert "0" not in [each["caption"] for each in masks]
    assert ((masks[-1]["map"] > 0.5) != (masks[-1]["image"][:, :1] > 0)).float().mean() < 0.05


@pytest.mark.parametrize("kind", ["WEBP", "GIF", "AVIF", "BMP", "TIFF"])
def test_a_still_of_any_type_goes_with_a_video(tmp_path, kind):
    still = encode(np.full((32, 48, 3), 255, np.uint8), kind)
    written = SOURCES["parquet"](tmp_path, [{"image": moving_bar(), "mask": still}])
    assert written.evaluate({"mask": "mask"}, frames=3)[0]["mask"].min() > 0.98


@pytest.mark.parametrize("uint8", [False, True])
def test_a_videos_fields_may_be_missing_but_not_of_another_length_or_shape(tmp_path, uint8):
    video = moving_bar()
    others = [{"control": video}, {}, {"control": moving_bar(frames=30)}]
    others.append({"control": moving_bar((32, 32))})
    written = paired_folders(tmp_path, [{"image": video} | each for each in others])
    fields = {"control": OPTIONAL["control"]}
    loader = LoaderOptions(max_bad_fraction=1, uint8=uint8)
    data = written.open(fields, frames=3, val_data=written.path, batch_size=4, loader=loader)
    (batch,) = map(data.to_float, data.val_dataloader())
    assert batch["control_valid"].tolist() == [True, False]
    assert torch.equal(batch["control"][0], batch["image"][0])
    assert not batch["control"][1].any()
    assert data.skipped == {"field of another length": 1, "field of another shape": 1}


# Plots


def with_edges(sample, rng):
    return sample | {"edges": sample["image"][:1].float() / 255, "scores": torch.zeros(3, 4)}


def test_the_plot_has_a_row_for_each_sample_with_masks_over_its_image(tmp_path):
    written = members(
        tmp_path, [whole_sample() | {"image": png(100, (32, 32))}, {"image": png(9, (32, 32))}]
    )
    data = written.open(OPTIONAL, val_data=written.path, transform=with_edges)
    panels = data.plot(data.batch_at(0, split="val")).axes
    missing = [f"{name} (missing)" for name in OPTIONAL]
    titles = ["0", *OPTIONAL, "edges", "1", *missing, "edges"]
    assert [panel.get_title() for panel in panels] == titles
    for overlay in (np.asarray(panels[n].images[0].get_array()) for n in (2, 3)):
        assert np.array_equal((overlay != 100).any(axis=-1), LEFT_HALF)
    assert (panels[5].images[0].get_array() == 100).all()


def test_the_plot_of_clips_has_a_strip_for_each_field(tmp_path):
    sample = dict.fromkeys(["image", "mask"], moving_bar()) | {"ids": exact_bar(7), "style": png(9)}
    data = members(tmp_path, [sample]).open(
        {"mask": "mask", "ids": "ids", "style": "reference"}, frames=4, batch_size=1
    )
    shown = [len(panel.images) for panel in data.plot(data.batch_at(0)).axes]
    assert shown == [1] * 12 + [1, 0, 0, 0]


def test_super_resolution_plots_its_fields(tmp_path):
    fields = {"mask": Field("../mask/{stem}.png", "mask")}
    data = SuperResolutionDataModule(
        write_edit_data(tmp_path).folder, fields=fields, resolution={1.0: (32, 32)}
    )
    titles = [panel.get_title() for panel in data.preview(max_samples=1).axes]
    assert titles[1] == "mask"
    assert titles[2].startswith("sigma_x=")


# Options


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"image": "a.png"}, "Batches already have `image`"),
        ({"caption": "a.png"}, "already have `caption`"),
        ({"variant": "a.png"}, "already have `variant`"),
        ({"source": "a.png"}, "A mixture's batches already have `source`.*source_image"),
        ({"a": Field("a.png", optional=True), "a_valid": "b.png"}, "already have `a_valid`"),
        ({"a b": "a.png"}, "name must be such as"),
        ({"a": 3}, "must be a string, or such as Field"),
        ({"a": {"kind": "mask"}}, "column: mask.png"),
        ({"a": {"column": "a", "type": "mask"}}, "Field has no 'type'"),
        ({"a": {"column": "a", "kind": "depth"}}, "`kind` must be one of 'image', 'mask'"),
        ({"a": {"column": "a", "size": 8}}, "Only a `reference` has a `size`"),
        ({"a": {"column": "a", "kind": "reference", "size": 0}}, r"`size\[0\]` must be an integer"),
        ({"a": ""}, "needs a member, a column or a template"),
        ({"a": "alpha"}, 'needs `kind="mask"`'),
        ({"a": "{stem"}, "template '{stem' cannot be read"),
        (["a.png"], "`fields` must be such as"),
    ],
)
def test_bad_fields_are_refused_at_once(fields, message):
    with pytest.raises(LitDataError, match=message):
        CaptionedDataModule("anywhere", fields=fields)


def test_a_video_has_no_alpha():
    with pytest.raises(LitDataError, match="`mask` cannot be the `alpha` of videos"):
        make("anywhere", frames=2, fields={"mask": Field("alpha", "mask")})
