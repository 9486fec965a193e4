"""Making subject shards from COCO instances and captions."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
from pycocotools import mask as coco_mask
from typing_extensions import override

from lit_data.arrays import Size, evenly_spaced, size_of
from lit_data.checks import PositiveInt, checked
from lit_data.cli.convert.conversion import Conversion, local_output
from lit_data.cli.output import blaming_output, show
from lit_data.datasets.bad_samples import log_skip
from lit_data.errors import LitDataError, warn
from lit_data.families.subject.writing import (
    Members,
    annotation_members,
    image_member,
    key_of,
    write_shards,
)
from lit_data.readers.coco import CocoIndex, Id, box_fault, enclosing_box, id_text
from lit_data.readers.images.decode import decode_image
from lit_data.readers.text import decode_json
from lit_data.storage.files import Storage, join, resolve
from lit_data.storage.locations import require_any

_SHARD_NAME = "coco"
_FILES_TRIED = 32
_MAX_OBJECTS = 2**16 - 1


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


def coco_to_subject(
    instances: str, captions: str, images: str, out: str, shard_size: int = 1000
) -> None:
    """Write shards for SubjectPromptDataModule from COCO instances and captions.

    Args:
        instances: A COCO instances JSON file, with polygon or RLE masks.
        captions: A COCO captions JSON file of the same images. Each image's first one is used.
        images: The folder that the file names start from.
        out: The local folder to write the shards to.
        shard_size: Samples in a shard.
    """
    checked("shard_size", shard_size, PositiveInt)
    output = local_output(out)  # It may hold other files, so the shards are added to it.
    if existing := next(output.glob(f"{_SHARD_NAME}-*.tar"), None):
        raise LitDataError(
            f"{existing} exists already. Remove the old shards, or choose another output folder."
        )
    source = _CocoSamples(Storage(), resolve(instances), resolve(captions), resolve(images))
    with blaming_output(output):
        shards = write_shards(source, output, _SHARD_NAME, shard_size)
    if not shards:
        raise source.nothing_usable()
    show(*source.report_on_shards(len(shards), output))


class _CocoSamples(Conversion):
    """Makes a COCO-style sample of each image that has a caption and an object with a mask."""

    def __init__(self, storage: Storage, instances: str, captions: str, images: str) -> None:
        super().__init__(storage, images)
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
        # A faulty box costs no annotation here, as the mask's box takes its place.
        for reason, count in self.index.left_out.items():
            if not reason.startswith("boxes"):
                self.unnamed += [reason] * count

    def __iter__(self) -> Iterator[tuple[str, Members]]:
        return self.read_each(self._sample, range(len(self.index)), "images")

    @override
    def leave_out(self, path: str, reason: str, detail: str = "") -> None:
        """Log each bad image as it is met, since the output has no report that names them all."""
        super().leave_out(path, reason, detail)
        log_skip(self.left_out[-1])

    @override
    def nothing_usable(self) -> LitDataError:
        return LitDataError(
            f"No image has both a caption and an object with a mask. Left out: {self.counts()}. "
            "Check that the instances and the captions are of the same images."
        )

    def _sample(self, row: int) -> tuple[str, Members] | None:
        image_id = str(self.index.image_id(row))
        if image_id not in self.captions:
            self.unnamed.append("images without a caption")
            return None
        blob = self.storage.read_sample(join(self.root, self.index.file_name(row)))
        pixels = decode_image(blob, size=self.index.size(row))
        objects = sorted(
            self._objects(image_id, size_of(pixels)), key=lambda each: -int(coco_mask.area(each[0]))
        )
        if not objects:
            self.unnamed.append("images without objects")
            return None
        if len(objects) > _MAX_OBJECTS:
            raise blob.fault("too many objects", f"a PNG has {_MAX_OBJECTS} ids")
        ids = np.zeros(size_of(pixels), np.uint16)
        for number, (runs, _, _) in enumerate(objects, start=1):  # Small ones end up on top.
            ids[coco_mask.decode(runs).astype(bool)] = number
        _, boxes, names = zip(*objects, strict=True)
        content = {"bboxes": boxes, "cat_names": names}
        annotations = annotation_members(ids, content, self.captions[image_id])
        return key_of(self.index.image_id(row)), image_member(blob.data, pixels) | annotations

    def _objects(self, image_id: str, size: Size) -> Iterator[tuple[Any, list[float], str]]:
        """Yield the run-length mask, xyxy box and name of each single object."""
        for instance in self.instances[image_id]:
            name = self.names.get(id_text(instance.category_id))
            if instance.iscrowd:
                self.unnamed.append("crowd annotations")
            elif name is None:
                self.unnamed.append("annotations of unknown categories")
            elif (runs := _runs_of(instance.segmentation, size)) is None:
                self.unnamed.append("annotations without a usable mask")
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
    """Return an RLE if its runs fill the image exactly. Else pycocotools leaves pixels unset."""
    counts = rle["counts"]
    if tuple(rle["size"]) != size:
        return None
    if isinstance(counts, list):
        fills = min(counts) >= 0 and sum(counts) == size[0] * size[1]
        return coco_mask.frPyObjects(rle, *size) if fills else None
    return rle if coco_mask.encode(coco_mask.decode(rle))["counts"].decode() == counts else None


def _traced_polygons(polygons: Any, size: Size) -> Any:
    """Trace polygons, but none that pycocotools would take for a box, or would trace for ever."""
    arrays = (np.array(points, np.float64) for points in polygons)
    sound = [
        p.tolist() for p in arrays if p.ndim == 1 and len(p) >= 6 and abs(p).max() < 4 * max(size)
    ]
    return coco_mask.merge(coco_mask.frPyObjects(sound, *size)) if sound else None


def _corners(bbox: Any, runs: Any) -> list[float]:
    """Return the annotated box as xyxy or, if it is unusable, the mask's."""
    xywh = coco_mask.toBbox(runs) if box_fault(bbox, (0, 0)) else np.array(bbox, np.float64)
    return list(np.concatenate([xywh[:2], xywh[:2] + xywh[2:]]).round(2).tolist())
