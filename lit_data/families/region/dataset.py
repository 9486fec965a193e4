"""The datasets: one for each training mode, and COCO panoptic for evaluation."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from typing_extensions import override

from lit_data.arrays import Array, Size, SourceImage, in_slots, size_of
from lit_data.credentials import bare_url
from lit_data.datasets.bad_samples import logger
from lit_data.datasets.base import Fields, LiveFields, Sample, ViewDataset
from lit_data.datasets.mixins import ImageReaderMixin
from lit_data.errors import BadSampleError, LitDataError, for_message
from lit_data.families.region.records import AttentionCache, ImageRecords, Neighbors
from lit_data.families.region.regions import (
    DIFFUSION_TEACHER,
    RegionOptions,
    Regions,
    grid_cells,
    grid_shapes,
    proposals,
    with_context,
)
from lit_data.storage.files import is_remote, join
from lit_data.storage.locations import require_any
from lit_data.storage.packed import starts_of
from lit_data.storage.stamps import note_content
from lit_data.transforms.geometry import clip, fitted_size, overlaps_image, pixel_boxes, to_corners
from lit_data.transforms.masks import best_covered_cell, extent, shrink_segments
from lit_data.transforms.tokens import padded_tokens
from lit_data.views.pixel_work import Views, letterboxed, letterboxed_crops

MIN_IMAGE_SIDE = 10
MAX_SEGMENTS = 100

_WHOLE_IMAGES = frozenset({"image", "teacher_image", "diffusion_image", "image_id"})


class RegionDataset(ImageReaderMixin, ViewDataset):
    """What all modes share: a record is one image of an annotation file.

    Attributes:
        slots: How many regions a sample has room for.
    """

    overlaps_reads = True

    def __init__(self, images: ImageRecords, options: RegionOptions) -> None:
        super().__init__(images.storage)
        self.images, self.index, self.left_out = images, images.index, images.left_out
        self.options, self.slots = options, options.max_boxes

    def __len__(self) -> int:
        return len(self.images.rows)

    def sample_id(self, record: int) -> str:
        """Return the image's file name, or its URL without any secrets."""
        name = self.index.file_name(self.images.rows[record])
        return bare_url(name) if self.storage.rules.has_public_ids and is_remote(name) else name

    @override
    def describe(self, record: int, rng: np.random.Generator) -> Sample:
        row = int(self.images.rows[record])
        return self.describe_row(row, rng) | {"image_id": self.index.image_id(row)}

    @abstractmethod
    def describe_row(self, row: int, rng: np.random.Generator) -> Sample:
        """Return the mode's fields for a row of the index."""

    def read_row(self, row: int, target: Size | None = None) -> SourceImage:
        """Open a row's image, which must have its annotated size and not be tiny.

        It stays as it is stored, to match its boxes. It comes upright if it has none: when it is
        from a plain folder, or is only shown whole, at the size `target`.
        """
        path, size = self.images.image_path(row), self.index.size(row)
        image = self.open_image(path, size=size, upright=self.images.is_folder, target=target)
        height, width = size_of(image)
        if min(height, width) < MIN_IMAGE_SIDE:
            detail = f"{width} x {height}; each side needs {MIN_IMAGE_SIDE} pixels"
            raise BadSampleError(path, "image too small", detail)
        return image

    @override
    def feature_identity(self, record: int, fields: Fields) -> Sequence[Any]:
        row = int(self.images.rows[record])
        is_whole_image = fields is not None and _WHOLE_IMAGES.issuperset(fields)
        return self.index.size(row), () if is_whole_image else self._annotations_of(row)

    @override
    def stamped_files(self, record: int) -> dict[str, str]:
        return {"": self.images.image_path(int(self.images.rows[record]))}

    def _annotations_of(self, row: int) -> Sequence[Any]:
        """Return the annotations that a row's samples are made of, for `feature_identity`."""
        return ()

    def _crops(self, image: SourceImage, crop_boxes: Array) -> Views:
        """Return a square for each slot, with the boxes centred in the first ones."""
        return letterboxed_crops(image, crop_boxes, self.options.crop_size, self.slots)

    def _boxes(self, image: SourceImage, xyxy: Array) -> Sample:
        """Return `boxes`, as fractions of the student's view, and `box_valid`."""
        side = self.options.image_size
        scale = np.float32(side / max(size_of(image)))
        fractions = xyxy.astype(np.float32) * scale / np.float32(side)
        return {
            "boxes": in_slots(np.minimum(fractions, 1), self.slots),  # Rounding can overshoot.
            "box_valid": np.arange(self.slots) < len(xyxy),
        }


class DistillationDataset(RegionDataset):
    """An image in the student's and the teacher's views, with crops of some of its regions."""

    def __init__(self, images: ImageRecords, options: RegionOptions) -> None:
        super().__init__(images, options)
        self.neighbors: Neighbors | None = None
        self.attention: AttentionCache | None = None
        if path := options.neighbors:
            self.neighbors = Neighbors(self.storage, path, self.index)
            images.keep_covered(self.neighbors.covered(), "neighbors", path)
            self.left_out["neighbors with unknown ids"] = self.neighbors.packed.meta["unknown"]
        if path := options.attention_cache:
            self.attention = AttentionCache(self.storage, path, self.index)
            images.keep_covered(self.attention.covered(), "attention array", path)

    @abstractmethod
    def candidates(self, row: int, size: Size, rng: np.random.Generator) -> Regions:
        """Return the regions to choose from."""

    def describe_row(self, row: int, rng: np.random.Generator) -> Sample:
        """Shuffle the regions, keep `max_boxes`, and describe every view."""
        image = self.read_row(row)
        boxes, crop_boxes = self.candidates(row, size_of(image), rng)
        kept = rng.permutation(len(boxes))[: self.slots]

        sample = self._views(image) | self._boxes(image, boxes[kept])
        sample["crops"] = self._crops(image, crop_boxes[kept])
        if self.options.teacher == DIFFUSION_TEACHER:
            sample["diffusion_image"] = sample["image"]
        if self.neighbors:
            sample |= self._views(self.read_row(self.neighbors.draw(row, rng)), prefix="neighbor_")
        if self.attention:
            sample["attention"] = self.attention.read(row)
            note_content("attention", np.ascontiguousarray(sample["attention"]).data)
        return sample

    @override
    def stamped_files(self, record: int) -> dict[str, str]:
        files, row = super().stamped_files(record), int(self.images.rows[record])
        for other in self.neighbors.of(row) if self.neighbors else ():
            files[f" neighbor {self.index.image_id(other)}"] = self.images.image_path(other)
        return files | {"attention": self.attention.arrays.path} if self.attention else files

    @override
    def read_stamped(self, record: int, role: str, path: str) -> bytes:
        if self.attention and role == "attention":
            return self.attention.read(int(self.images.rows[record])).tobytes()
        return super().read_stamped(record, role, path)

    def _views(self, image: SourceImage, prefix: str = "") -> Sample:
        """Return `image` and, if there is a teacher, `teacher_image`."""
        sides = {"image": self.options.image_size, "teacher_image": self.options.teacher_size}
        return {prefix + name: letterboxed(image, side) for name, side in sides.items() if side}


class GridDataset(DistillationDataset):
    """The regions are the cells of a random grid."""

    @override
    def candidates(self, row: int, size: Size, rng: np.random.Generator) -> Regions:
        shapes = grid_shapes(self.options.max_split)
        return grid_cells(size, shapes[rng.integers(len(shapes))], self.options.crop_scale)


class ProposalDataset(DistillationDataset):
    """The regions are the annotated boxes of a fitting size."""

    def __init__(self, images: ImageRecords, options: RegionOptions) -> None:
        images.require_boxes("proposal mode", labelled=False)
        accepted = options.accepts(images.index.packed["boxes"])
        images.left_out["boxes outside the size limits"] = int((~accepted).sum())
        super().__init__(images, options)

    @override
    def candidates(self, row: int, size: Size, rng: np.random.Generator) -> Regions:
        xywh = self.index.boxes(row)
        return proposals(size, xywh[self.options.accepts(xywh)])

    def _annotations_of(self, row: int) -> Sequence[Any]:
        return list(self.index.boxes(row).tolist())


class RegionClipDataset(RegionDataset):
    """An annotated image with its first boxes and their labels."""

    def __init__(self, images: ImageRecords, options: RegionOptions) -> None:
        super().__init__(images, options)
        images.require_boxes("region_clip mode", labelled=True)
        images.keep(images.counts("box_starts") > 0, "images without boxes")

    def describe_row(self, row: int, rng: np.random.Generator) -> Sample:
        """Return the student's view, boxes and labels."""
        image, xywh = self.read_row(row), self.index.boxes(row)
        kept = np.flatnonzero(overlaps_image(xywh, size_of(image)))[: self.slots]
        boxes = clip(to_corners(xywh[kept]), size_of(image))
        return {
            "image": letterboxed(image, self.options.image_size),
            **self._boxes(image, boxes),
            "labels": in_slots(self.index.labels(row)[kept].astype(np.int64), self.slots),
        }

    def _annotations_of(self, row: int) -> Sequence[Any]:
        return self.index.boxes(row).tolist(), self.index.labels(row).tolist()


class CaptionDataset(RegionDataset):
    """A whole image as one crop, with one of its captions."""

    def __init__(self, images: ImageRecords, options: RegionOptions, tokenizer: Any) -> None:
        super().__init__(images, options)
        images.keep_captioned()
        self.tokenizer = tokenizer

    def describe_row(self, row: int, rng: np.random.Generator) -> Sample:
        """Return the upright image, a caption drawn uniformly, and its tokens."""
        side = max(self.options.crop_size, MIN_IMAGE_SIDE)
        image, captions = self.read_row(row, (side, side)), self.index.captions(row)
        caption = captions[rng.integers(len(captions))]
        return {
            "image": letterboxed(image, self.options.crop_size, centered=True),
            "caption": caption,
            "tokens": padded_tokens(self.tokenizer, caption),
        }

    @override
    def live_fields(self, record: int) -> LiveFields:
        captions = list(self.index.captions(int(self.images.rows[record])))
        return LiveFields(captions, [1.0] * len(captions))

    def _annotations_of(self, row: int) -> Sequence[Any]:
        return self.index.captions(row)


def with_tokens(tokenizer: Any, sample: Sample, coin: float) -> Sample:
    """Give a sample with stored features the tokens of its caption, which is never dropped."""
    return (
        sample
        if "tokens" in sample
        else sample | {"tokens": padded_tokens(tokenizer, sample["caption"])}
    )


class _Segments(NamedTuple):
    ids: Array
    labels: Array
    is_thing: Array
    xywh: Array


class PanopticDataset(RegionDataset):
    """An image with the box, crop, mask and label of each segment. Nothing is random."""

    def __init__(self, images: ImageRecords, options: RegionOptions, segment_root: str) -> None:
        super().__init__(images, options)
        self.segment_root = segment_root
        images.keep(images.counts("segment_files.starts") > 0, "images without a panoptic PNG")
        if not len(self):
            raise LitDataError(
                f"{self.index.path} is not a COCO panoptic file: no annotation has `file_name` "
                "and `segments_info`. Check `val_annotations`."
            )
        images.require_boxes("validation", labelled=True)
        paths = [self._segment_path(row) for row in images.some_rows()]
        require_any(self.storage, paths, "Check `val_segment_root`.")
        self.slots = self._count_slots()

    def describe_row(self, row: int, rng: np.random.Generator) -> Sample:
        """Return the student's view and everything about each segment."""
        image = self.read_row(row)
        id_map = self.read_map(self._segment_path(row), "panoptic", size=size_of(image))
        segments = self._segments(row, id_map)
        regions = _regions(segments, size_of(image))
        crops = self._crops(image, regions.crop_boxes)
        return {
            "image": letterboxed(image, self.options.image_size),
            **self._boxes(image, regions.boxes),
            "crops": crops,
            "masked_crops": crops.masked(id_map, segments.ids.tolist()),
            "masks": self._masks(id_map, segments.ids),
            "labels": in_slots(segments.labels.astype(np.int64), self.slots),
            "areas": in_slots(segments.xywh[:, 2:].prod(axis=1).astype(np.float32), self.slots),
            "is_thing": in_slots(segments.is_thing, self.slots),
        }

    @override
    def stamped_files(self, record: int) -> dict[str, str]:
        segments = self._segment_path(int(self.images.rows[record]))
        return super().stamped_files(record) | {" segments": segments}

    def _annotations_of(self, row: int) -> Sequence[Any]:
        columns = self.index.segment_ids(row), self.index.labels(row), self.index.boxes(row)
        # It is named here and not among the options, so that it leaves training's stores valid.
        unfilled = [] if self.options.fill_empty_masks else ["unfilled"]
        return self.slots, [column.tolist() for column in columns], *unfilled

    def _segment_path(self, row: int) -> str:
        return join(self.segment_root, self.index.segment_file(row))

    def _count_slots(self) -> int:
        """Find the most segments that an image can have. All stuff counts, as it has no box yet."""
        packed = self.index.packed
        is_thing = packed["class_is_thing"][packed["labels"]]
        possible = ~is_thing | self.options.accepts(packed["boxes"])
        counts = np.diff(starts_of(possible)[packed["box_starts"]])[self.images.rows]
        self.left_out["things outside the size limits"] = int((~possible).sum())
        excess = np.maximum(counts - MAX_SEGMENTS, 0)
        self.left_out[f"segments past an image's first {MAX_SEGMENTS}"] = int(excess.sum())
        return int(np.clip(counts.max(), 1, MAX_SEGMENTS))

    def _segments(self, row: int, id_map: Array) -> _Segments:
        """Return the segments to use, in file order, stuff boxed by its mask's extent."""
        ids, labels = self.index.segment_ids(row), self.index.labels(row)
        is_thing = self.index.packed["class_is_thing"][labels]
        xywh = self.index.boxes(row).copy()
        present = np.isin(ids, _ids_in(id_map))
        for missing in ids[~present]:
            path = for_message(self._segment_path(row))
            logger.warning("Left out segment %d, which has no pixel in %s", missing, path)
        for number in np.flatnonzero(present & ~is_thing):
            x0, y0, x1, y1 = extent(id_map == ids[number])
            xywh[number] = x0, y0, x1 - x0, y1 - y0

        inside = ~is_thing | overlaps_image(xywh, size_of(id_map))
        usable = present & inside & self.options.accepts(xywh)
        kept = np.flatnonzero(usable)[: self.slots]
        return _Segments(ids[kept], labels[kept], is_thing[kept], xywh[kept])

    def _masks(self, id_map: Array, ids: Array) -> Array:
        """Return a mask for each slot on the student's patches."""
        side = self.options.patches
        height, width = size = fitted_size(id_map.shape, side)
        masks = np.zeros((self.slots, side, side), bool)
        masks[: len(ids), :height, :width] = shrink_segments(id_map, ids, size)
        for mask, segment_id in zip(masks, ids, strict=False):
            if self.options.fill_empty_masks and not mask.any():
                mask[best_covered_cell(id_map == segment_id, size)] = True
        return masks


def _ids_in(id_map: Array) -> Array:
    """List the ids of a map. Segments are runs, so only the start of each run is looked at."""
    flat = id_map.ravel()
    return np.unique(np.append(flat[1:][flat[1:] != flat[:-1]], flat[0]))


def _regions(segments: _Segments, size: Size) -> Regions:
    """Return the segments' regions. Things are cropped with their surroundings, stuff is not."""
    things = with_context(size, segments.xywh)
    stuff_boxes = pixel_boxes(to_corners(segments.xywh), size)
    return Regions(
        things.boxes, np.where(segments.is_thing[:, None], things.crop_boxes, stuff_boxes)
    )
