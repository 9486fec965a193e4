"""The evaluation dataset: every segment of COCO panoptic images."""

import io
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lit_data.arrays import Array, Size, in_slots, size_of
from lit_data.datasets.bad_samples import logger
from lit_data.datasets.base import Sample
from lit_data.errors import LitDataError, for_message
from lit_data.families.region.dataset import RegionDataset
from lit_data.families.region.records import ImageRecords
from lit_data.families.region.regions import BoxFilter, Regions, with_context
from lit_data.families.region.sizes import ViewSizes
from lit_data.readers.coco import CocoIndex
from lit_data.readers.images.decode import size_mismatch
from lit_data.readers.images.maps import decode_panoptic_ids
from lit_data.storage.files import Storage, join
from lit_data.storage.locations import require_any
from lit_data.storage.packed import starts_of
from lit_data.transforms.boxes import overlaps_image, pixel_boxes, to_corners
from lit_data.transforms.geometry import fitted_size
from lit_data.transforms.masks import best_covered_cell, extent, shrink_segments

MAX_SEGMENTS = 100


class _Segments(NamedTuple):
    ids: Array
    labels: Array
    is_thing: Array
    xywh: Array


class PanopticDataset(RegionDataset):
    """An image with the box, crop, mask and label of each segment. Nothing is random."""

    def __init__(
        self,
        images: ImageRecords,
        sizes: ViewSizes,
        segment_root: str,
        box_filter: BoxFilter,
        fill_empty_masks: bool,
    ) -> None:
        super().__init__(images, sizes)
        self.segment_root = segment_root
        self.box_filter = box_filter
        self.fill_empty_masks = fill_empty_masks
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
        id_map = self._read_ids(row, size_of(image))
        segments = self._segments(row, id_map)
        regions = _regions(segments, size_of(image))
        crops = self.sizes.crops(image, regions.crop_boxes, self.slots)
        return {
            "image": self.sizes.student(image),
            **self.sizes.boxes(regions.boxes, size_of(image), self.slots),
            "crops": crops,
            "masked_crops": crops.masked(id_map, segments.ids.tolist()),
            "masks": self._masks(id_map, segments.ids),
            "labels": in_slots(segments.labels.astype(np.int64), self.slots),
            "areas": in_slots(segments.xywh[:, 2:].prod(axis=1).astype(np.float32), self.slots),
            "is_thing": in_slots(segments.is_thing, self.slots),
        }

    def _annotations_of(self, row: int) -> Sequence[Any]:
        columns = self.index.segment_ids(row), self.index.labels(row), self.index.boxes(row)
        unfilled = [] if self.fill_empty_masks else ["unfilled"]  # Training's stores do not care.
        return self.slots, [column.tolist() for column in columns], *unfilled

    def _read_ids(self, row: int, size: Size) -> Array:
        """Return the `[H, W]` segment ids of a row's PNG, which must have a given size."""
        path = self._segment_path(row)
        ids = decode_panoptic_ids(self.storage.read_sample(path))
        if ids.shape != size:
            raise size_mismatch(path, ids.shape, size)
        return ids

    def _segment_path(self, row: int) -> str:
        return join(self.segment_root, self.index.segment_file(row))

    def _count_slots(self) -> int:
        """Find the most segments that an image can have. Stuff is measured only when it is read."""
        packed = self.index.packed
        is_thing = packed["class_is_thing"][packed["labels"]]
        possible = ~is_thing | self.box_filter.accepts(packed["boxes"])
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
        kept = np.flatnonzero(present & inside & self.box_filter.accepts(xywh))[: self.slots]
        return _Segments(ids[kept], labels[kept], is_thing[kept], xywh[kept])

    def _masks(self, id_map: Array, ids: Array) -> Array:
        """Return a mask for each slot on the student's patches."""
        side = self.sizes.patches
        height, width = size = fitted_size(id_map.shape, side)
        masks = np.zeros((self.slots, side, side), bool)
        masks[: len(ids), :height, :width] = shrink_segments(id_map, ids, size)
        for mask, segment_id in zip(masks, ids, strict=False):
            if self.fill_empty_masks and not mask.any():
                mask[best_covered_cell(id_map == segment_id, size)] = True
        return masks


def load_class_embeddings(
    storage: Storage, path: str, categories: CocoIndex, advice: str
) -> Tensor:
    """Read a `.npy` file with one row for each category of an annotation file."""
    try:
        array = np.lib.format.read_array(io.BytesIO(storage.read(path)), allow_pickle=False)
        embeddings = torch.from_numpy(array)
    except (ValueError, TypeError) as error:
        raise LitDataError(f"{path} is not a .npy file of numbers: {error}") from error
    if embeddings.shape[:1] != (len(categories.class_names),):
        raise LitDataError(
            f"{path} has shape {array.shape}, but {categories.path} has "
            f"{len(categories.class_names)} categories. {advice}"
        )
    return embeddings


def _ids_in(id_map: Array) -> Array:
    """List the ids of a map. Segments are runs, so only the start of each run is looked at."""
    flat = id_map.ravel()
    return np.unique(np.append(flat[1:][flat[1:] != flat[:-1]], flat[0]))


def _regions(segments: _Segments, size: Size) -> Regions:
    """Things are cropped with their surroundings, stuff is not."""
    things = with_context(size, segments.xywh)
    stuff_boxes = pixel_boxes(to_corners(segments.xywh), size)
    return Regions(
        things.boxes, np.where(segments.is_thing[:, None], things.crop_boxes, stuff_boxes)
    )
