"""Making subject shards from images, instance masks, labels and captions."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from lit_data.arrays import Array
from lit_data.cli.convert.masked_folder import MaskedFolder, Pair
from lit_data.datasets.report import IndexReport
from lit_data.errors import BadSampleError, LitDataError
from lit_data.families.subject.scan import Scanner
from lit_data.families.subject.selection import SubjectFilter, SubjectFraming
from lit_data.families.subject.writing import Members, annotation_members, image_member, key_of
from lit_data.plans.seeding import hash_key
from lit_data.readers.images.maps import decode_id_map
from lit_data.readers.text import decode_json, open_text
from lit_data.storage.files import Storage, resolve
from lit_data.storage.folders import is_folder
from lit_data.storage.shard_lists import Shards
from lit_data.transforms.masks import extent

Labels = dict[int, str | None]
"""The name of each id. One that has None is background."""

_LABELS_FORM = 'an object of ids and their names, such as {"1": "dog", "255": null}'
_BACKGROUND = re.compile(r"_*(background|bg|unlabell?ed|void|none)_*", re.IGNORECASE)
_DEFAULT_FRAMING = SubjectFraming(side=512, center_crop=False, limits=SubjectFilter())
_SHOWN_IDS = 8


class SubjectSamples:
    """Yields keyed COCO-style samples in a fixed shuffle, so that no shard is of one class.

    `labels` is one JSON file for all images, or a folder with one for each.
    """

    def __init__(self, source: MaskedFolder, labels: str, captions: str) -> None:
        self.source = source
        self.caption_files = source.sidecars(captions, ".txt", "caption")
        self.label_files: dict[str, str] = {}
        self.shared_labels: Labels | None = None
        if is_folder(source.storage, labels := resolve(labels)):
            self.label_files = source.sidecars(labels, ".json", "labels")
        else:
            self.shared_labels = parse_labels(source.storage.read(labels), labels)
            source.mark_used(labels)

    def __iter__(self) -> Iterator[tuple[str, Members]]:
        pairs = sorted(self.source.pairs, key=lambda pair: hash_key(pair.stem))
        return self.source.read(self._sample, pairs)

    def _sample(self, pair: Pair) -> tuple[str, Members]:
        caption, labels = self._caption(pair), self.shared_labels or self._own_labels(pair)
        image, mask, file = self.source.decode(pair, decode_id_map)
        objects = _objects_in(mask, labels, pair.mask)
        ids, boxes = _renumbered(mask, objects)
        content = {"bboxes": boxes, "cat_names": [labels[each] for each in objects]}
        annotations = annotation_members(ids, content, caption)
        return key_of(pair.stem), image_member(file, image) | annotations

    def _caption(self, pair: Pair) -> str:
        if pair.stem not in self.caption_files:
            detail = f"add {pair.stem}.txt beside the images, or in --captions"
            raise BadSampleError(pair.image, "no caption", detail)
        return self.source.read_caption(self.caption_files[pair.stem], pair.image)

    def _own_labels(self, pair: Pair) -> Labels:
        if (path := self.label_files.get(pair.stem)) is None:
            raise BadSampleError(pair.image, "no labels", f"add {pair.stem}.json in --labels")
        blob = self.source.read_file(path, self.source.storage.max_line_length)
        try:
            return parse_labels(blob.data, "it")
        except LitDataError as error:
            raise blob.fault("bad labels", str(error)) from error


def describe_selection(storage: Storage, output: Path) -> list[str]:
    """Scan the shards as the DataModule does by default, and return lines that say what it keeps.

    The scans are cached, so training does not repeat them.
    """
    paths = sorted(map(str, output.glob("*.tar")))
    index = Scanner(storage, Shards(paths, paths), _DEFAULT_FRAMING).scan_all()
    kept, rejected = len(index["rows"]), IndexReport.unpack(index).left_out
    call = f"SubjectPromptDataModule({str(output)!r})"
    return [
        f"The default SubjectFilter keeps {kept:,} of {kept + rejected.total():,} samples",
        *(f"  rejected, {reason}: {count:,}" for reason, count in rejected.most_common()),
        *(["Open them with", f"  {call}"] if kept else []),
        *(["To keep more, pass a wider `filter=SubjectFilter(...)`."] if rejected else []),
    ]


def _objects_in(mask: Array, labels: Labels, path: str) -> list[int]:
    """Return the ids of a mask's objects, the largest first."""
    areas = np.bincount(mask.ravel())
    present: list[int] = np.flatnonzero(areas).tolist()
    if len(present) == 1:
        detail = f"all its pixels are {present[0]}; ids are grey levels or palette indices"
        raise BadSampleError(path, "empty mask", detail)
    if unnamed := [each for each in present if each not in labels]:
        listed = ", ".join(map(str, unnamed[:_SHOWN_IDS])) + ", ..." * (len(unnamed) > _SHOWN_IDS)
        detail = f"{listed}; name each in --labels, or give it null to make it background"
        raise BadSampleError(path, "ids without a label", detail)
    if not (objects := [each for each in present if labels[each]]):
        raise BadSampleError(path, "empty mask", "all its ids have null for a name")
    return sorted(objects, key=lambda each: -areas[each])


def _renumbered(mask: Array, objects: list[int]) -> tuple[Array, list[list[int]]]:
    """Return an id map in which object `i` has id `i + 1`, and the objects' xyxy boxes."""
    ids, boxes = np.zeros(mask.shape, np.uint16), []
    for number, own_id in enumerate(objects, start=1):
        pixels = mask == own_id
        ids[pixels] = number
        x0, y0, x1, y1 = extent(pixels)
        boxes.append([x0, y0, x1 + 1, y1 + 1])  # COCO's boxes end past their last pixel.
    return ids, boxes


def parse_labels(data: bytes, name: str) -> Labels:
    """Read a labels file, or raise `LitDataError`. `name` is for messages."""
    decode_json(data, dict[str, str | None], name, _LABELS_FORM)
    labels: Labels = {}
    # As pairs, since a dictionary would silently keep the last of two names for an id.
    for key, text in json.load(open_text(data, "surrogatepass"), object_pairs_hook=list):
        if not key.strip().isdecimal():
            raise LitDataError(f"{name} has the key {key!r}, but should be {_LABELS_FORM}.")
        number, label = int(key), text and " ".join(text.split())
        if label == "":
            raise LitDataError(f"{name} has an empty name for id {number}. Give one, or null.")
        if labels.setdefault(number, label) != label:
            raise LitDataError(f"{name} names id {number} twice. Keep one name.")
    if (zero := labels.get(0)) and not _BACKGROUND.fullmatch(zero):  # All may be off by one.
        raise LitDataError(
            f"{name} calls id 0 {zero!r}, but 0 is the background. Give each name the id "
            "that it has in the masks, and remove that entry."
        )
    return labels | {0: None}
