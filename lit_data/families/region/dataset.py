"""The training datasets: one for each mode."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from typing_extensions import override

from lit_data.arrays import Size, SourceImage, in_slots, size_of
from lit_data.credentials import bare_url
from lit_data.datasets.base import Sample, ViewDataset
from lit_data.errors import BadSampleError
from lit_data.families.region.records import AttentionCache, ImageRecords, Neighbors
from lit_data.families.region.regions import BoxFilter, Regions, grid_cells, grid_shapes, proposals
from lit_data.families.region.sizes import ViewSizes
from lit_data.readers.images.decode import lazy_image, lazy_image_for
from lit_data.storage.files import is_remote
from lit_data.transforms.boxes import clip, overlaps_image, to_corners
from lit_data.transforms.tokens import padded_tokens
from lit_data.views.description import letterboxed

MIN_IMAGE_SIDE = 10


class RegionDataset(ViewDataset):
    """What all modes share: a record is one image of an annotation file."""

    overlaps_reads = True

    def __init__(self, images: ImageRecords, sizes: ViewSizes) -> None:
        super().__init__(images.storage)
        self.images = images
        self.index = images.index
        self.sizes = sizes
        self.left_out = images.left_out

    def __len__(self) -> int:
        return len(self.images.rows)

    def sample_id(self, record: int) -> str:
        """Return the image's file name, or its URL without any secrets."""
        name = self.index.file_name(self.images.rows[record])
        return bare_url(name) if self.storage.rules.has_public_ids and is_remote(name) else name

    def describe(self, record: int, rng: np.random.Generator) -> Sample:
        """Return the mode's fields and the image's id."""
        row = int(self.images.rows[record])
        return self.describe_row(row, rng) | {"image_id": self.index.image_id(row)}

    @abstractmethod
    def describe_row(self, row: int, rng: np.random.Generator) -> Sample:
        """Return the mode's fields for a row of the index."""

    def read_row(self, row: int, only_at: int | None = None) -> SourceImage:
        """Read a row's image, which must have its annotated size and not be tiny.

        One that is needed whole and `only_at` one size has no boxes to match, so it comes upright.
        Nor has one from a plain folder.
        """
        path, size = self.images.image_path(row), self.index.size(row)
        blob = self.storage.read_sample(path)
        if only_at is None:
            image = lazy_image(blob, size=size, upright=self.images.is_folder)
        else:
            image = lazy_image_for(self.storage, blob, (max(only_at, MIN_IMAGE_SIDE),) * 2, size)
        height, width = size_of(image)
        if min(height, width) < MIN_IMAGE_SIDE:
            detail = f"{width} x {height}; each side needs {MIN_IMAGE_SIDE} pixels"
            raise BadSampleError(path, "image too small", detail)
        return image

    @override
    def feature_identity(self, record: int) -> Sequence[Any]:
        row = int(self.images.rows[record])
        return self.index.size(row), self._annotations_of(row)

    def _annotations_of(self, row: int) -> Sequence[Any]:
        """Return those that the mode's samples are made of."""
        return ()


class DistillationDataset(RegionDataset):
    """An image in the student's and the teacher's views, with crops of some of its regions."""

    def __init__(self, images: ImageRecords, sizes: ViewSizes, max_boxes: int) -> None:
        super().__init__(images, sizes)
        self.max_boxes = max_boxes
        self.neighbors: Neighbors | None = None
        self.attention: AttentionCache | None = None

    def add_neighbors(self, path: str) -> None:
        """Give each sample the views of a neighbour."""
        self.neighbors = Neighbors(self.storage, path, self.index)
        self.images.keep_covered(self.neighbors.covered(), "neighbors", path)
        self.left_out["neighbors with unknown ids"] = self.neighbors.packed.meta["unknown"]

    def add_attention(self, path: str) -> None:
        """Give each sample its array from an attention cache."""
        self.attention = AttentionCache(self.storage, path, self.index)
        self.images.keep_covered(self.attention.covered(), "attention array", path)

    @abstractmethod
    def candidates(self, row: int, size: Size, rng: np.random.Generator) -> Regions:
        """Return the regions to choose from."""

    def describe_row(self, row: int, rng: np.random.Generator) -> Sample:
        """Shuffle the regions, keep `max_boxes`, and describe every view."""
        image = self.read_row(row)
        regions = self.candidates(row, size_of(image), rng)
        regions = regions.take(rng.permutation(len(regions.boxes))[: self.max_boxes])

        sample = self.sizes.student_and_teacher(image)
        sample |= self.sizes.boxes(regions.boxes, size_of(image), self.max_boxes)
        sample["crops"] = self.sizes.crops(image, regions.crop_boxes, self.max_boxes)
        if self.sizes.diffusion:
            sample["diffusion_image"] = sample["image"]
        if self.neighbors:
            neighbor = self.read_row(self.neighbors.draw(row, rng))
            sample |= self.sizes.student_and_teacher(neighbor, prefix="neighbor_")
        if self.attention:
            sample["attention"] = self.attention.read(row)
        return sample


class GridDataset(DistillationDataset):
    """The regions are the cells of a random grid."""

    def __init__(
        self,
        images: ImageRecords,
        sizes: ViewSizes,
        max_boxes: int,
        max_split: int,
        crop_scale: float,
    ) -> None:
        super().__init__(images, sizes, max_boxes)
        self.shapes = grid_shapes(max_split)
        self.crop_scale = crop_scale

    def candidates(self, row: int, size: Size, rng: np.random.Generator) -> Regions:
        """Draw a grid and return its cells."""
        return grid_cells(size, self.shapes[rng.integers(len(self.shapes))], self.crop_scale)


class ProposalDataset(DistillationDataset):
    """The regions are the annotated boxes of a fitting size."""

    def __init__(
        self, images: ImageRecords, sizes: ViewSizes, max_boxes: int, box_filter: BoxFilter
    ) -> None:
        super().__init__(images, sizes, max_boxes)
        images.require_boxes("proposal mode", labelled=False)
        self.box_filter = box_filter
        accepted = box_filter.accepts(self.index.packed["boxes"])
        self.left_out["boxes outside the size limits"] = int((~accepted).sum())

    def candidates(self, row: int, size: Size, rng: np.random.Generator) -> Regions:
        """Return the image's boxes."""
        return proposals(size, self.index.boxes(row), self.box_filter)

    def _annotations_of(self, row: int) -> Sequence[Any]:
        return list(self.index.boxes(row).tolist())


class RegionClipDataset(RegionDataset):
    """An annotated image with its first boxes and their labels."""

    def __init__(self, images: ImageRecords, sizes: ViewSizes, max_boxes: int) -> None:
        super().__init__(images, sizes)
        images.require_boxes("region_clip mode", labelled=True)
        images.keep(images.counts("box_starts") > 0, "images without boxes")
        self.max_boxes = max_boxes

    def describe_row(self, row: int, rng: np.random.Generator) -> Sample:
        """Return the student's view, boxes and labels."""
        image, xywh = self.read_row(row), self.index.boxes(row)
        kept = np.flatnonzero(overlaps_image(xywh, size_of(image)))[: self.max_boxes]
        boxes = clip(to_corners(xywh[kept]), size_of(image))
        return {
            "image": self.sizes.student(image),
            **self.sizes.boxes(boxes, size_of(image), self.max_boxes),
            "labels": in_slots(self.index.labels(row)[kept].astype(np.int64), self.max_boxes),
        }

    def _annotations_of(self, row: int) -> Sequence[Any]:
        return self.index.boxes(row).tolist(), self.index.labels(row).tolist()


class CaptionDataset(RegionDataset):
    """A whole image as one crop, with one of its captions."""

    def __init__(self, images: ImageRecords, sizes: ViewSizes, tokenizer: Any) -> None:
        super().__init__(images, sizes)
        images.keep_captioned()
        self.tokenizer = tokenizer

    def describe_row(self, row: int, rng: np.random.Generator) -> Sample:
        """Return the upright image, a caption drawn uniformly, and its tokens."""
        image, captions = self.read_row(row, self.sizes.crop_size), self.index.captions(row)
        caption = captions[rng.integers(len(captions))]
        return {
            "image": letterboxed(image, self.sizes.crop_size, centered=True),
            "caption": caption,
            "tokens": padded_tokens(self.tokenizer, caption),
        }

    def _annotations_of(self, row: int) -> Sequence[Any]:
        return self.index.captions(row)
