"""Making subject shards from COCO instances and captions."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from pycocotools import mask as coco_mask

from lit_data.arrays import Size, evenly_spaced, size_of
from lit_data.cli.output import blaming_output
from lit_data.datasets.bad_samples import log_skip
from lit_data.errors import BadSampleError, LitDataError, warn
from lit_data.families.subject.writing import (
    Members,
    annotation_members,
    image_member,
    key_of,
    write_shards,
)
from lit_data.progress import progress_bar
from lit_data.readers.coco import CocoIndex
from lit_data.readers.coco_boxes import box_fault, enclosing_box
from lit_data.readers.coco_packing import Id, id_text
from lit_data.readers.images.decode import decode_image
from lit_data.readers.json_files import decode_json
from lit_data.storage.files import Storage, join
from lit_data.storage.locations import require_any

_FILES_TRIED = 32
_MAX_OBJECTS = 2**16 - 1
_NAME = "coco"


class _Instance(msgspec.Struct, gc=False):
    image_id: Id | None = None
    category_id: Id | None = None
    iscrowd: bool | None = False
    bbox: list[float | None] | None = None
    segmentation: Any = None
    attributes: Any = None


class _Category(msgspec.Struct):
    id: Id
    name: str | int


class _InstancesFile(msgspec.Struct):
    annotations: list[_Instance]
    categories: list[_Category]


def convert_coco(
    storage: Storage, instances: str, captions: str, images: str, output: Path, shard_size: int
) -> tuple[int, int, dict[str, int]]:
    """Write a COCO-style sample for each image that has a caption and an object with a mask.

    Returns:
        The counts of samples, of shards, and of what was left out, by reason.
    """
    if existing := next(output.glob(f"{_NAME}-*.tar"), None):
        raise LitDataError(
            f"{existing} exists already. Remove the old shards, or choose another output folder."
        )
    reader = _CocoSamples(storage, instances, captions, images)
    with blaming_output(output):
        shards = write_shards(reader, output, _NAME, shard_size)
    left_out = dict(reader.left_out.most_common())
    if not shards:
        raise LitDataError(
            f"No image has both a caption and an object with a mask. Left out: {left_out}. Check "
            "that the instances and the captions are of the same images."
        )
    return reader.count, len(shards), left_out


class _CocoSamples:
    """Yields keyed samples, and counts what it cannot use."""

    def __init__(self, storage: Storage, instances: str, captions: str, images: str) -> None:
        self.storage, self.images = storage, images
        self.index = CocoIndex(storage, instances)
        rows = evenly_spaced(len(self.index), _FILES_TRIED)
        paths = [join(images, self.index.file_name(row)) for row in rows]
        require_any(storage, paths, "Check `images`.")
        captioned = CocoIndex(storage, captions)
        warn(*self.index.warnings(), *captioned.warnings())
        self.captions = _first_captions(captioned)

        expected = "a COCO instances file with `annotations` and `categories`"
        content = decode_json(storage.read(instances), _InstancesFile, instances, expected)
        self.names = {id_text(kind.id): str(kind.name) for kind in content.categories}
        self.instances = defaultdict(list)
        for instance in content.annotations:
            self.instances[id_text(instance.image_id)].append(instance)
        for image_id in self.index.shared_ids:
            self.instances[image_id] = []
        # Faults of boxes are counted below, where a mask can make up for them.
        known = {why: n for why, n in self.index.left_out.items() if not why.startswith("boxes")}
        self.left_out = Counter(known)
        self.count = 0

    def __iter__(self) -> Iterator[tuple[str, Members]]:
        for row in progress_bar("Converting", "images", range(len(self.index))):
            image_id = str(self.index.image_id(row))
            if image_id not in self.captions:
                self.left_out["images without a caption"] += 1
                continue
            try:
                members = self._sample(row, image_id)
            except BadSampleError as error:
                log_skip(error)
                self.left_out[f"bad images ({error.reason})"] += 1
                continue
            if members is None:
                self.left_out["images without objects"] += 1
                continue
            self.count += 1
            yield key_of(self.index.image_id(row)), members

    def _sample(self, row: int, image_id: str) -> Members | None:
        blob = self.storage.read_sample(join(self.images, self.index.file_name(row)))
        pixels = decode_image(blob, size=self.index.size(row))
        objects = sorted(
            self._objects(image_id, size_of(pixels)), key=lambda each: -int(coco_mask.area(each[0]))
        )
        if not objects:
            return None
        if len(objects) > _MAX_OBJECTS:
            raise blob.fault("too many objects", f"a PNG has {_MAX_OBJECTS} ids")
        ids = np.zeros(size_of(pixels), np.uint16)
        for number, (runs, _, _) in enumerate(objects, start=1):  # Small ones end up on top.
            ids[coco_mask.decode(runs).astype(bool)] = number
        _, boxes, names = zip(*objects, strict=True)
        content = {"bboxes": boxes, "cat_names": names}
        annotations = annotation_members(ids, content, self.captions[image_id])
        return image_member(blob.data, pixels) | annotations

    def _objects(self, image_id: str, size: Size) -> Iterator[tuple[Any, list[float], str]]:
        """Yield the run-length mask, xyxy box and name of each single object."""
        for instance in self.instances[image_id]:
            name = self.names.get(id_text(instance.category_id))
            if instance.iscrowd:
                self.left_out["crowd annotations"] += 1
            elif name is None:
                self.left_out["annotations of unknown categories"] += 1
            elif (runs := _runs_of(instance.segmentation, size)) is None:
                self.left_out["annotations without a usable mask"] += 1
            else:
                yield runs, _corners(enclosing_box(instance.bbox, instance.attributes), runs), name


def _first_captions(index: CocoIndex) -> dict[str, str]:
    texts = ((str(index.image_id(row)), index.captions(row)) for row in range(len(index)))
    if first := {image_id: captions[0].strip() for image_id, captions in texts if captions}:
        return first
    raise LitDataError(f"{index.path} has no captions. Give a COCO captions file.")


def _runs_of(segmentation: Any, size: Size) -> Any:
    """Turn polygons or either kind of RLE into pycocotools' RLE, or None if it is unusable."""
    convert = _checked_runs if isinstance(segmentation, dict) else _traced_polygons
    try:
        runs = convert(segmentation, size)
    except (KeyError, TypeError, ValueError):
        return None
    return runs if runs and coco_mask.area(runs) else None


def _checked_runs(rle: Any, size: Size) -> Any:
    """Runs must fill the image exactly, or pycocotools leaves pixels unset."""
    counts = rle["counts"]
    if tuple(rle["size"]) != size:
        return None
    if isinstance(counts, list):
        fills = min(counts) >= 0 and sum(counts) == size[0] * size[1]
        return coco_mask.frPyObjects(rle, *size) if fills else None
    return rle if coco_mask.encode(coco_mask.decode(rle))["counts"].decode() == counts else None


def _traced_polygons(polygons: Any, size: Size) -> Any:
    """Leave out what pycocotools would take for a box, and corners that it would trace for ever."""
    arrays = (np.array(points, np.float64) for points in polygons)
    sound = [
        p.tolist() for p in arrays if p.ndim == 1 and len(p) >= 6 and abs(p).max() < 4 * max(size)
    ]
    return coco_mask.merge(coco_mask.frPyObjects(sound, *size)) if sound else None


def _corners(bbox: Any, runs: Any) -> list[float]:
    """Return the annotated box as xyxy or, if it is unusable, the mask's."""
    xywh = coco_mask.toBbox(runs) if box_fault(bbox, (0, 0)) else np.array(bbox, np.float64)
    return list(np.concatenate([xywh[:2], xywh[:2] + xywh[2:]]).round(2).tolist())
