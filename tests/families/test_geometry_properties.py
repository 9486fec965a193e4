"""Boxes, masks and images stay aligned, at any size and under every crop and flip.

Each source shows where its pixels lie: red counts columns, green counts rows, and blue marks one
object. So every served pixel says where it came from, and whether it belongs to the object.
"""

import json
import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from lit_data import Degradation, LoaderOptions, SubjectFilter, SuperResolutionDataModule
from tests.families.quadruped import support as quadruped
from tests.families.region.support import one_image
from tests.families.subject.support import members, one_sample
from tests.families.super_resolution.support import from_lines, line
from tests.families.tar_captions import support as tar_captions
from tests.support import encode

DRAWS = 3
BYTES = LoaderOptions(uint8=True, steps_per_epoch=DRAWS, on_error="raise")
seeds = st.integers(0, 999)
examples = settings(max_examples=15)


class Scene(NamedTuple):
    height: int
    width: int
    box: tuple

    @property
    def size(self):
        return self.height, self.width

    @property
    def xywh(self):
        x0, y0, x1, y1 = self.box
        return [x0, y0, x1 - x0, y1 - y0]

    @property
    def mask(self):
        x0, y0, x1, y1 = self.box
        mask = np.zeros(self.size, np.uint8)
        mask[y0:y1, x0:x1] = 255
        return mask

    @property
    def image(self):
        rows, columns = np.indices(self.size, np.uint8)
        return np.dstack([columns * 2, rows * 2, self.mask])


@st.composite
def scenes(draw, least=32, most=128):
    height, width = draw(st.integers(least, most)), draw(st.integers(least, most))
    box_height, box_width = (draw(st.integers(n // 3, 2 * n // 3)) for n in (height, width))
    top, left = draw(st.integers(0, height - box_height)), draw(st.integers(0, width - box_width))
    return Scene(height, width, (left, top, left + box_width, top + box_height))


@contextmanager
def new_folder():
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def samples(loader):
    """Each batch's first sample, as arrays."""
    return [
        {name: value[0].numpy() for name, value in batch.items() if hasattr(value, "numpy")}
        for batch in loader
    ]


def extent(mask):
    rows, columns = np.nonzero(mask)
    return np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])


def object_in(image):
    return image[2] > 127


def source_of(image, x, y):
    """The source's column and row at a point, given in fractions of a `[3, H, W]` image."""
    height, width = image.shape[1:]
    planes = np.ascontiguousarray(image.transpose(1, 2, 0))
    return cv2.getRectSubPix(planes, (1, 1), (x * width - 0.5, y * height - 0.5))[0, 0, :2] / 2


def is_mirrored(image):
    return image[0, :, 0].mean() > image[0, :, -1].mean()


def assert_close(ours, theirs, pixels):
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=pixels)


@examples
@given(scenes(), st.integers(40, 100), st.sampled_from(["proposal", "region_clip"]))
def test_a_region_box_frames_its_object_in_every_view(scene, side, mode):
    with new_folder() as folder:
        options = {"image_size": side, "mode": mode, "loader": BYTES}
        data = one_image(folder, [scene.xywh], encode(scene.image), scene.size, **options)
        sample = samples(data.train_dataloader())[0]
    for view in (sample[name] for name in ("image", "teacher_image") if name in sample):
        assert_close(extent(object_in(view)), sample["boxes"][0] * view.shape[-1], 1.1)


@examples
@given(scenes(least=64), st.integers(48, 100), seeds)
def test_a_grid_crop_shows_what_its_box_frames(scene, side, seed):
    with new_folder() as folder:
        options = {"image_size": side, "max_split": 4, "seed": seed, "loader": BYTES}
        data = one_image(folder, (), encode(scene.image), scene.size, **options)
        drawn = samples(data.train_dataloader())
    for sample in drawn:
        for slot in np.flatnonzero(sample["box_valid"]):
            centre = sample["boxes"][slot].reshape(2, 2).mean(axis=0).tolist()
            in_crop = source_of(sample["crops"][slot], 0.5, 0.5)
            # A crop of 16 pixels is centred to within half of one.
            slack = (
                1.5 + max(scene.size) * np.ptp(sample["boxes"][slot].reshape(2, 2), 0).max() / 32
            )
            assert_close(in_crop, source_of(sample["image"], *centre), slack)


@examples
@given(scenes(), st.integers(20, 50), st.booleans())
def test_a_panoptic_mask_and_box_cover_their_segment(scene, patches, is_thing):
    with new_folder() as folder:
        (folder / "a.png").write_bytes(encode(np.dstack([scene.mask, *[scene.mask * 0] * 2])))
        segment = {"id": 255, "category_id": 1, "bbox": scene.xywh}
        content = {
            "images": [{"id": 1, "file_name": "a.jpg", "height": scene[0], "width": scene[1]}],
            "annotations": [{"image_id": 1, "file_name": "a.png", "segments_info": [segment]}],
            "categories": [{"id": 1, "name": "object", "isthing": int(is_thing)}],
        }
        (folder / "panoptic.json").write_text(json.dumps(content))
        roots = {"val_image_root": folder, "val_segment_root": folder}
        options = {"image_size": 2 * patches, "patch_size": 2, "loader": BYTES, **roots}
        options["val_annotations"] = folder / "panoptic.json"
        data = one_image(folder, (), encode(scene.image), scene.size, **options)
        (sample,) = samples(data.val_dataloader())
    shown, source_pixel = extent(object_in(sample["image"])), 2 * patches / max(scene.size)
    # A cell is set if its bicubic kernel, which reaches two source pixels, meets the segment.
    assert_close(extent(sample["masks"][0]), shown / 2, 1 + source_pixel)
    assert_close(sample["boxes"][0] * 2 * patches, shown, 1.1 + source_pixel)
    inside = sample["masked_crops"][0, 2] > 220
    assert inside.any()
    assert object_in(sample["crops"][0])[inside].all()


@examples
@given(scenes(least=64, most=100), st.integers(40, 120), st.booleans(), seeds)
def test_a_subjects_mask_ids_and_box_follow_the_crop(scene, side, center_crop, seed):
    lenient = SubjectFilter(
        min_ids=1,
        min_box_area=0,
        min_cropped_area=0,
        min_cropped_aspect=0.05,
        max_cropped_aspect=20,
    )
    options = {"image_size": side, "center_crop": center_crop, "filter": lenient, "seed": seed}
    files = members(list(scene.box), jpg=encode(scene.image), png=encode(scene.mask // 255))
    with new_folder() as folder:
        drawn = samples(one_sample(folder, files, loader=BYTES, **options).train_dataloader())
    for sample in drawn:
        mask = sample["segmentation"][0] == 1
        # Filling holes costs each row and column its last pixel.
        assert_close(extent(sample["subject_masks"][0]), extent(mask) - [0, 0, 1, 1], 0)
        assert_close(extent(mask), extent(object_in(sample["image"])), 1)
        # The box ends on a last pixel, and takes in the source's next column and row.
        box = sample["subject_boxes"][0] * side + [0, 0, 1, 1]
        assert_close(box, extent(mask), np.ceil(side / min(scene.size)) + 0.01)


@examples
@given(scenes(least=64), st.integers(-20, 40), st.integers(-20, 40), st.integers(24, 60), seeds)
def test_a_quadrupeds_maps_and_box_flip_together(scene, x0, y0, mask_side, seed):
    side, (height, width) = 48, scene.size
    crop = cv2.warpAffine(scene.image, np.float32([[1, 0, -x0], [0, 1, -y0]]), (side, side))
    crop[..., 2] = 0
    crop[8:30, 4:20, 2] = 255
    rightwards = np.full((side, side, 3), 2**15, np.uint16)
    rightwards[8:30, 4:20, 2] = 2**16 - 1
    with new_folder() as folder:
        (frames := folder / "horse/train/a").mkdir(parents=True)
        (frames / "background_frame.jpg").write_bytes(encode(scene.image))
        for frame in range(2):
            for name in ("rgb", "clusters", "feat3"):
                (frames / f"{frame}_{name}.png").write_bytes(encode(crop))
            (frames / f"{frame}_mask.png").write_bytes(encode(crop[..., 2]))
            (frames / f"{frame}_box.txt").write_text(f"0 {x0} {y0} 48 48 {width} {height} 1")
            cv2.imwrite(str(frames / f"{frame}_flow.png"), rightwards)
        options = {"image_size": side, "mask_size": mask_side, "seed": seed, "loader": BYTES}
        options |= quadruped.EVERY_MAP | {"feature_channels": 3, "num_frames": 2, "batch_size": 1}
        data = quadruped.make(folder / "horse", mode="sequence", flip=True, **options)
        drawn = samples(data.train_dataloader())
    for sample in drawn:
        image, mask, scale = sample["image"][0], sample["mask"][0, 0] > 127, side / mask_side
        flipped = extent(object_in(image))[0] != 4
        assert_close(extent(mask) * scale, extent(object_in(image)), scale)
        assert np.array_equal(sample["mask_distance"][0, 1] == 0, mask)
        assert np.array_equal(sample["features"][0], image)
        assert np.array_equal(sample["clusters"][0], image)
        assert np.array_equal(sample["background"][0, :2], image[:2])
        assert_close(extent(sample["flow"][0, 0] * (-1 if flipped else 1) > 0.5), extent(mask), 1)

        _, left, top = sample["boxes"][0, :3]
        inside = np.clip([-left, -top, width - left, height - top], 0, side)
        assert_close(extent(sample["mask_valid"][0]) * scale, inside, scale + 1e-3)
        column, row = (inside[:2] + inside[2:]).astype(int) // 2
        in_frame = width - 1 - (left + column) if flipped else left + column
        assert image[:2, row, column].tolist() == [2 * in_frame, 2 * (top + row)]


@examples
@given(scenes(), st.sampled_from(["center", "random", "none"]), seeds)
def test_a_degraded_image_shows_the_same_crop_and_flip(scene, crop, seed):
    only_smaller = Degradation(blur_sigma=None, noise_sigma=None, jpeg_quality=None, scale=(2, 2))
    options = {"crop": crop, "degradation": only_smaller, "seed": seed, "loader": BYTES}
    with new_folder() as folder:
        lines = [line(h_div_w=scene.height / scene.width)]
        data = from_lines(folder, lines, scene.image, SuperResolutionDataModule, **options)
        drawn = samples(data.train_dataloader())
    for sample in drawn:
        image, (height, width) = sample["image"], sample["image"].shape[1:]
        for point in [(0.25, 0.25), (0.75, 0.6)]:
            assert_close(source_of(sample["low_quality"], *point), source_of(image, *point), 1)
        across, down = np.abs(source_of(image, 0.9, 0.9) - source_of(image, 0.1, 0.1)) / 0.8
        if crop == "none":
            assert_close([down, across], scene.size, 2)
        else:  # The largest window of the bucket's shape.
            scale = min(scene.height / height, scene.width / width)
            assert_close([down, across], [height * scale, width * scale], 2 + scale)


@examples
@given(scenes(), st.sampled_from(["1:1", "3:2", "9:16", "21:9"]), st.sampled_from([1, 2]), seeds)
def test_an_edit_pair_shows_the_same_central_crop_and_flip(scene, aspect, zoom, seed):
    edited = scene.image.repeat(zoom, 0).repeat(zoom, 1)
    files = {"a.png": encode(scene.image), "b.png": encode(edited)}
    row = {
        "file": "a.png",
        "edited_file": "b.png",
        "edit_instruction": "none",
        "image_bucket": aspect,
    }
    with new_folder() as folder:
        table = tar_captions.write_shard(folder, [row], files)
        data = tar_captions.make(table, edit=True, batch_size=1, seed=seed, loader=BYTES)
        drawn = samples(data.train_dataloader())
    for sample in drawn:
        image, edited = sample["image"], sample["edited_image"]
        assert is_mirrored(image) == is_mirrored(edited)
        assert_close(source_of(image, 0.5, 0.5), [scene.width / 2 - 0.5, scene.height / 2 - 0.5], 1)
        for point in [(0.25, 0.25), (0.75, 0.6)]:
            assert_close(source_of(edited, *point), source_of(image, *point), 1.5)
