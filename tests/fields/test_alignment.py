"""A field that holds the same picture as the main image equals it."""

import io

import numpy as np
import pytest
import torch
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st
from PIL import Image

from lit_data import LoaderOptions, SuperResolutionDataModule, TextToImageDataModule
from lit_data.arrays import Rect
from lit_data.captioned.buckets import Aspect, cropped
from lit_data.views.alignment import aligned, nearest
from lit_data.views.pixel_work import View, as_array
from tests.fields.support import SOURCES, levels, members, paired_folders, ramps
from tests.support import assert_same_pixels, encode, noise, turning

sides = st.integers(16, 70)
sizes = st.tuples(sides, sides)
places = st.tuples(*[st.floats(0, 1, exclude_max=True)] * 2)
FEW = settings(max_examples=4, phases=[Phase.generate])  # Each writes and indexes a data set.
ANY_GEOMETRY = {
    "shapes": st.lists(sizes, min_size=2, max_size=4),
    "image_size": st.sampled_from([16, 24, 40, [16, 32]]),
    "crop": st.sampled_from(["center", "random"]),
    "seed": st.integers(0, 99),
}


def training_batches(data, passes=2):
    loader = data.train_dataloader()
    return [data.to_float(batch) for _ in range(passes) for batch in loader]


def grey(size, seed):
    image = noise(*size, seed)[..., 0]
    image[0, 0] = 255
    return image


@pytest.mark.parametrize("on_device", [False, True], ids=["in-worker", "on-device"])
@pytest.mark.parametrize("source", SOURCES)
@FEW
@given(**ANY_GEOMETRY)
def test_the_same_picture_gives_the_same_field(
    tmp_path_factory, source, on_device, shapes, **options
):
    files = [encode(grey(size, n)) for n, size in enumerate(shapes)]
    samples = [dict.fromkeys(["image", "control", "mask"], each) for each in files]
    written = SOURCES[source](tmp_path_factory.mktemp("data"), samples)
    loader = LoaderOptions(device_transforms=on_device)
    fields = {"control": "image", "mask": "mask"}
    data = written.open(fields, flip=True, batch_size=1, loader=loader, **options)
    batches = training_batches(data)
    assert len(batches) == 2 * len(shapes)
    for batch in batches:
        assert torch.equal(batch["control"], batch["image"])
        most = 2 if on_device else 0  # A mask is resized in the worker.
        assert_same_pixels(batch["mask"] * 255, levels(batch["image"][:, :1]), most=most)


@pytest.mark.parametrize("on_device", [False, True], ids=["in-worker", "on-device"])
@pytest.mark.parametrize("source", SOURCES)
@FEW
@given(**ANY_GEOMETRY, scale=st.sampled_from([0.25, 0.37, 0.5, 1.3, 2, 3]))
def test_the_same_picture_at_another_scale_gives_the_same_field(
    tmp_path_factory, source, on_device, shapes, scale, **options
):
    samples = []
    for height, width in np.multiply(shapes, 3).tolist():
        scaled = ramps(round(height * scale), round(width * scale))
        own = {"image": ramps(height, width), "control": scaled}
        own |= {"mask": scaled[..., 0], "ids": scaled[..., 1]}
        samples.append({name: encode(np.ascontiguousarray(each)) for name, each in own.items()})
    written = SOURCES[source](tmp_path_factory.mktemp("data"), samples)
    loader = LoaderOptions(device_transforms=on_device)
    fields = {"control": "image", "mask": "mask", "ids": "ids"}
    data = written.open(fields, flip=True, batch_size=1, loader=loader, **options)
    for batch in training_batches(data):
        height, width = batch["original_size"][0].tolist()
        # The outermost pixels are filtered differently, and there a ramp is not straight.
        inner = ..., slice(2, -2), slice(2, -2)
        image = levels(batch["image"])[inner]
        assert_same_pixels(levels(batch["control"])[inner], image, mean=0.7, most=2)
        assert_same_pixels(batch["mask"][inner] * 255, image[:, :1], mean=0.7, most=2)
        step = 255 / round(height * scale)
        assert_same_pixels(batch["ids"][inner], image[:, 1], mean=step / 2 + 1, most=step / 2 + 2)


@given(sizes, sizes, places, st.sampled_from([0.5, 0.7, 1.5, 2, 2.9]))
def test_an_edge_stays_where_it_is_at_any_scale(size, target, place, scale):
    """The middle of a blurred spot is found to a small part of a pixel."""

    def spot(height, width):
        y, x = np.meshgrid(*((np.arange(n) + 0.5) / n for n in (height, width)), indexing="ij")
        distances = np.hypot((y - middle[0]) / radius[0], (x - middle[1]) / radius[1])
        return (255 * np.exp(-(distances**2))).round().astype(np.uint8)[..., None]

    def middle_of(view):
        shown = as_array(view.alone())[..., 0].astype(float)
        return [(shown * each).sum() / shown.sum() for each in np.indices(shown.shape)]

    size, crop = (3 * size[0], 3 * size[1]), Aspect(*target[::-1])
    window = cropped(np.empty((*size, 1)), crop, target, place).window
    assume(min(window.size) >= 48)
    middle = (np.array(window[:2]) + np.array(window.size) / 2) / size
    radius = np.array(window.size) / size / 6
    main = cropped(spot(*size), crop, target, place)
    other = aligned(main, spot(*(round(side * scale) for side in size)))
    assert middle_of(other) == pytest.approx(middle_of(main), abs=0.05)


@given(sizes, sizes)
def test_ids_are_picked_as_pillow_picks_them_but_for_ties(size, target):
    ids = np.arange(np.prod(size), dtype=np.int32).reshape(size)
    ours = nearest(View.of(ids, target, window=Rect(0, 0, *size)), ids)
    theirs = np.asarray(Image.fromarray(ids).resize(target[::-1], Image.Resampling.NEAREST))
    rows, columns = (
        (2 * np.arange(count) + 1) * length % (2 * count) != 0
        for length, count in zip(size, target, strict=True)
    )
    assert np.array_equal(ours[rows][:, columns], theirs[rows][:, columns])


@pytest.mark.parametrize("crop", ["center", "random", "none", "patch"])
def test_the_fields_of_super_resolution_follow_each_of_its_crops(tmp_path, crop, executor):
    own = {"image": ramps(90, 130), "same": ramps(90, 130), "half": ramps(45, 65)}
    written = members(tmp_path, [{name: encode(each) for name, each in own.items()}] * 4)
    options = {"resolution": {1.0: (32, 32)}, "crop": crop, "loader": executor, "batch_size": 2}
    data = written.open({"same": "image", "half": "image"}, SuperResolutionDataModule, **options)
    for batch in training_batches(data):
        assert torch.equal(batch["same"], batch["image"])
        assert_same_pixels(levels(batch["half"]), levels(batch["image"]), mean=0.6, most=3)


def test_text_to_image_takes_fields_beside_infinitys_lines(tmp_path):
    written = SOURCES["infinity"](tmp_path, [dict.fromkeys(["image", "a"], encode(noise(40, 50)))])
    options = {"resolution": {1.0: (16, 16)}, "batch_size": 1}
    batch = written.open({"a": "image"}, TextToImageDataModule, **options).batch_at(0)
    assert torch.equal(batch["a"], batch["image"])


def test_fields_are_upright_like_their_image_whether_or_not_they_are_stored_so(tmp_path):
    upright = grey((40, 24), 0)
    sideways = encode(np.rot90(upright), **turning(6))
    samples = [dict.fromkeys(["image", "control", "mask", "ids"], sideways)]
    samples.append(dict.fromkeys(samples[0], encode(upright)) | {"image": sideways})
    fields = {"control": "image", "mask": "mask", "ids": "ids"}
    first, second = paired_folders(tmp_path, samples).evaluate(fields)
    assert torch.equal(first["control"], first["image"])
    assert all(torch.equal(first[name], second[name]) for name in fields)


def test_reduced_jpeg_moves_no_edge(tmp_path):
    photo = encode(noise(203, 251), "JPEG")
    samples = [{"image": photo, "control": encode(Image.open(io.BytesIO(photo)))}]
    written = paired_folders(tmp_path, samples)
    (sample,) = written.evaluate({"control": "image"}, loader=LoaderOptions(reduced_jpeg=True))
    assert torch.equal(sample["control"], sample["image"])
