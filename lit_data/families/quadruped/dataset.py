"""Loading a window of frames. All modes load alike, and differ only in records and plan."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from typing_extensions import override

from lit_data.ambiguities import is_thorough, note_ambiguity
from lit_data.arrays import Array, Size, SourceImage, size_of
from lit_data.datasets.base import Sample, ViewDataset
from lit_data.datasets.mixins import ImageReaderMixin, PairedTransformMixin
from lit_data.families.quadruped.box_files import CropBox, parse_box, stand_in_box
from lit_data.families.quadruped.files import FrameFiles
from lit_data.families.quadruped.maps import (
    cut_box,
    frame_size,
    resize_flow,
    resize_mask,
    untile,
    valid_region,
)
from lit_data.families.quadruped.records import FrameWindow, WindowRecords
from lit_data.plans.base import Plan
from lit_data.plans.buckets import Groups
from lit_data.readers.images.decode import decode_values, lazy_image_to_match, size_mismatch
from lit_data.readers.images.foreground import decode_foreground
from lit_data.readers.images.maps import decode_flow
from lit_data.storage.files import Storage
from lit_data.transforms.color import ColorShift, shift_by_mask
from lit_data.transforms.geometry import mirror
from lit_data.views.description import MaskDistances, View, Views
from lit_data.views.in_worker import as_array

IMAGES = ("image", "mask", "background", "features", "clusters")

_STRETCHED = (
    "It is stretched to `image_size`, where 3D-Fauna's loader keeps its aspect. "
    "Cut square crops to avoid that."
)

Planner = Callable[[int, int], Plan]
"""Makes a training plan from a batch size and a seed."""


@dataclass(frozen=True, kw_only=True)
class Contents:
    """What a sample holds: the DataModule's arguments of the same names.

    In `image_mode` the background is the whole frame, and each crop is a sequence of its own.
    """

    image_size: int
    mask_size: int
    num_frames: int
    flow: bool
    background: bool
    feature_channels: int | None
    clusters: bool
    image_mode: bool

    @property
    def cuts_backgrounds(self) -> bool:
        """Whether the background is cut at each box, so that no stand-in for a box will do."""
        return self.background and not self.image_mode


class Augmentation(NamedTuple):
    """The DataModule's arguments of the same names. Evaluation has none."""

    flip: bool = False
    color_jitter: tuple[float, float, float] | None = None


class Jitter(NamedTuple):
    """The colour shifts of a window."""

    foreground: ColorShift
    background: ColorShift


@dataclass(frozen=True)
class QuadrupedDraws:
    """All that is random in a sample."""

    flip: bool = False
    jitter: Jitter | None = None


class QuadrupedDataset(ImageReaderMixin, PairedTransformMixin, ViewDataset):
    """A record is a window of consecutive frames, or a single image.

    `labels` has each category's label, for box files without one.
    """

    overlaps_reads = True

    def __init__(
        self,
        storage: Storage,
        windows: WindowRecords,
        contents: Contents,
        augmentation: Augmentation,
        labels: Mapping[str, int],
        planner: Planner,
    ) -> None:
        super().__init__(storage)
        self.windows = windows
        self.contents = contents
        self.labels = labels
        self.planner = planner
        self.flip, self.color_jitter = augmentation

    def __len__(self) -> int:
        return len(self.windows)

    def sample_id(self, record: int) -> str:
        """Return the first frame's path below the root, less its suffix."""
        return self.windows.window(record).frames[0].sample_id

    def groups(self) -> Groups:
        """Return the records by category."""
        return self.windows.groups

    def plan(self, batch_size: int, seed: int) -> Plan:
        """Return the mode's training plan."""
        return self.planner(batch_size, seed)

    def without_augmentation(self) -> Self:
        """Return the same windows without the flip and the jitter."""
        plain = super().without_augmentation()
        plain.color_jitter = None
        return plain

    def describe(self, record: int, rng: np.random.Generator) -> Sample:
        """Draw the augmentation, and describe a window with it."""
        return self.describe_window(record, self.draw(rng))

    def draw(self, rng: np.random.Generator) -> QuadrupedDraws:
        """Draw one flip and one pair of colour shifts for a whole window."""
        flip = self.draw_flip(rng)
        probability, brightness, hue = self.color_jitter or (0, 0, 0)
        if rng.random() >= probability:
            return QuadrupedDraws(flip)
        shifts = (ColorShift.draw(rng, brightness, hue) for _ in range(2))
        return QuadrupedDraws(flip, Jitter(*shifts))

    def describe_window(self, record: int, draws: QuadrupedDraws) -> Sample:
        """Read each frame's maps, pad a short window at the front, and flip."""
        window, contents = self.windows.window(record), self.contents
        boxes = self._boxes(window)
        pairs = zip(window.frames, boxes, strict=True)
        frames = [self._frame(files, box, draws.jitter) for files, box in pairs]
        if contents.background:
            self._add_backgrounds(frames, window.frames[0], boxes, draws.jitter)
        if draws.flip:
            boxes = [box.mirrored() for box in boxes]
            frames = [self.mirrored(frame, (*IMAGES, "mask_valid")) for frame in frames]

        padding = contents.num_frames - len(frames)
        order = [0] * padding + list(range(len(frames)))
        sample: Sample = {name: _stacked(frames, name, order, window.frames) for name in frames[0]}
        sample["mask_valid"] = sample["mask_valid"][..., 0]
        sample["mask_distance"] = MaskDistances(sample["mask"][..., 0])
        sample["boxes"] = np.array(boxes, np.float32)[order]
        if contents.flow:
            sample["flow"] = self._flow(window.frames, padding, draws.flip)

        first_index = 0 if contents.image_mode else window.first_index
        return sample | {
            "sequence_index": record if contents.image_mode else window.sequence_index,
            "frame_index": first_index + np.array(order, np.int64),
            "category": window.category,
        }

    @override
    def feature_identity(self, record: int) -> Sequence[Any]:
        return [files.sample_id for files in self.windows.window(record).frames[1:]]

    def _boxes(self, window: FrameWindow) -> list[CropBox]:
        label = self.labels[window.category]
        if not (window.has_boxes or self.contents.cuts_backgrounds):
            return [stand_in_box(label)] * len(window.frames)
        paths = (files.beside("box.txt") for files in window.frames)
        return [parse_box(self.storage.read_sample(path), label) for path in paths]

    def _frame(self, files: FrameFiles, box: CropBox, jitter: Jitter | None) -> Sample:
        """Return one frame's maps, each as `[H, W, C]`."""
        contents = self.contents
        crop, mask = self._read_crop_and_mask(files)
        image = View.of(crop, (contents.image_size, contents.image_size), "bilinear").alone()
        if jitter:
            weights = resize_mask(mask, contents.image_size)
            image = View.of(shift_by_mask(as_array(image), weights, *jitter)).alone()
        frame = {
            "image": image,
            "mask": resize_mask(mask, contents.mask_size)[..., None],
            "mask_valid": valid_region(box, contents.mask_size)[..., None],
        }
        if channels := contents.feature_channels:
            path = files.features(channels)
            frame["features"] = untile(self._read_values(path), channels, path)
        if contents.clusters:
            frame["clusters"] = self._read_values(files.beside("clusters.png"))
        return frame

    def _add_backgrounds(
        self, frames: list[Sample], files: FrameFiles, boxes: list[CropBox], jitter: Jitter | None
    ) -> None:
        def shifted(image: Array) -> Array:
            return jitter.background.apply(image) if jitter else image

        if self.contents.image_mode:
            (frame,) = frames
            if self.storage.exists(files.background):
                frame["background"] = View.of(shifted(self.read_image(files.background))).alone()
            else:
                frame["background"] = frame["image"]
            return
        whole = self.read_image(files.background, size=frame_size(boxes[0]))
        size = (self.contents.image_size, self.contents.image_size)
        for frame, box in zip(frames, boxes, strict=True):
            frame["background"] = View.of(shifted(cut_box(whole, box)), size, "bilinear").alone()

    def _flow(self, frames: list[FrameFiles], padding: int, flip: bool) -> Array:
        """Return `[F - 1, 2, H, W]` motion. A repeated frame has none."""
        side = self.contents.mask_size
        flow = np.zeros((self.contents.num_frames - 1, 2, side, side), np.float32)
        for slot, files in enumerate(frames[:-1], padding):
            stored = decode_flow(self.storage.read_sample(files.beside("flow.png")))
            flow[slot] = resize_flow(stored, side)
        if flip:
            flow = mirror(flow[..., None])[..., 0]
            flow[padding:, 0] *= -1
        return flow

    def _read_crop_and_mask(self, files: FrameFiles) -> tuple[SourceImage, Array]:
        """Read a crop the way up that fits its mask."""
        file, path = self.storage.read_sample(files.crop), files.beside("mask.png")
        mask = decode_foreground(self.storage.read_sample(path))
        fits = partial(_same_shape, size_of(mask))
        crop = lazy_image_to_match(file, fits)
        if not fits(size_of(crop)):
            raise size_mismatch(path, mask.shape, crop.shape)
        if is_thorough() and crop.shape[0] != crop.shape[1]:
            note_ambiguity(files.crop, "crop is not square", _STRETCHED)
        return crop, mask

    def _read_values(self, path: str) -> Array:
        return decode_values(self.storage.read_sample(path))


def _same_shape(mask: Size, crop: Size) -> bool:
    """Tell whether two sizes differ in scale alone."""
    (height, width), (crop_height, crop_width) = mask, crop
    rounding = max(height, width, crop_height, crop_width)
    return abs(height * crop_width - width * crop_height) < rounding


def _stacked(
    frames: list[Sample], name: str, order: list[int], files: Sequence[FrameFiles]
) -> Array | Views:
    """Stack one map of a window's frames in a given order."""
    first: Array | Views = frames[0][name]
    if isinstance(first, Views):
        return Views([frames[n][name].views[0] for n in order], first.canvas, len(order))
    for frame, source in zip(frames, files, strict=True):
        if frame[name].shape != first.shape:
            raise size_mismatch(f"`{name}` of {source.crop}", frame[name].shape, first.shape)
    return first[None] if len(order) == 1 else np.stack([frames[n][name] for n in order])
