"""COCO, LVIS, COCO panoptic and LLaVA annotation files, as one packed index."""

import math
import zlib
from collections import Counter
from collections.abc import Sequence
from functools import partial
from itertools import chain, groupby
from typing import Any

import msgspec
import numpy as np

from lit_data.arrays import Array, Size
from lit_data.credentials import any_has_secrets
from lit_data.errors import LitDataError
from lit_data.progress import with_progress
from lit_data.readers.text import decode_json, keys_in, whole_characters
from lit_data.storage.files import Storage
from lit_data.storage.indexes import cached_index
from lit_data.storage.packed import PackedIndex, pack_strings, starts_of

Id = int | float | str
_EXPECTED = "a COCO or LVIS file with `images`, or a LLaVA list of objects with `image`"
_OF_SHARED_IDS = "annotations of an id that several images have"
_MAX_DIGITS = 640  # Python may refuse to read more.

FRACTIONS = "boxes in 0..1 and not in pixels"
"""The reason for leaving out boxes that were divided by the image's size, as YOLO's are."""

_OUTSIDE = "boxes outside their image"
_WHOLE = 1.01  # Rounding takes a fraction a little past 1.


class CocoIndex:
    """The images of an annotation file in file order, with their boxes and captions.

    The format is told from the content. Images are addressed by their row; ids are opaque.

    Given `files`, `path` is a folder that holds those images, and their names are their ids.
    """

    def __init__(self, storage: Storage, path: str, files: Sequence[str] | None = None) -> None:
        self.storage = storage
        self.path = path
        if files is None:
            build = partial(_pack_annotations, storage, path)
            self.packed = cached_index(
                storage, "coco-5", build, files=[path], settings=storage.measures_all, shared=True
            )
        else:
            listed = zlib.crc32("\0".join(files).encode(errors="surrogatepass"))
            build = partial(_pack_file_names, files, listed)
            self.packed = cached_index(storage, "coco-5", build, settings=path, revision=listed)

    def __len__(self) -> int:
        return len(self.packed["sizes"])

    @property
    def class_names(self) -> list[str]:
        """The categories' names, in the order of their sorted ids. A label is a position here."""
        return list(self.packed.meta["class_names"])

    @property
    def class_ids(self) -> list[int | str]:
        """The categories' ids, in the same order."""
        return list(self.packed.meta["class_ids"])

    @property
    def left_out(self) -> dict[str, int]:
        """How many entries of the file could not be used, by reason."""
        return dict(self.packed.meta["left_out"])

    @property
    def shared_ids(self) -> set[str]:
        """The ids that several different images have. Annotations of those are left out."""
        return set(self.packed.strings("shared_ids"))

    def warnings(self) -> list[str]:
        """Say what is wrong with a file that was merged from several."""
        found, merged = [], "Number them anew when merging files."
        if ids := sorted(self.shared_ids):
            found.append(
                f"{self.path} gives the id {ids[0]} to several images. Of each such id "
                f"({len(ids):,} in all) only the first image is used, without annotations. {merged}"
            )
        if names := self.packed.meta["categories_of_one_id"]:
            found.append(
                f"{self.path} gives one id to the categories {names}, so its boxes all count as "
                f"the last. {merged}"
            )
        return found

    def list_keys(self) -> list[str]:
        """Read the file again to list its keys, for a message that says what it lacks."""
        return keys_in(self.storage.read(self.path))

    def file_name(self, row: int) -> str:
        """Return the image's path below the image folder."""
        return self.packed.string("file_names", row)

    def image_id(self, row: int) -> int | str:
        """Return the image's id: an integer if all the file's ids are, else text."""
        text = self.packed.string("ids", row)
        return int(text) if self.packed.meta["integer_ids"] else text

    def size(self, row: int) -> Size | None:
        """Return the annotated size, if the file gives one."""
        height, width = self.packed["sizes"][row].tolist()
        return (height, width) if height and width else None

    def boxes(self, row: int) -> Array:
        """Return `[n, 4]` boxes as x, y, width and height in pixels."""
        return self._per_box("boxes", row)

    def labels(self, row: int) -> Array:
        """Return each box's label, or -1 where the file does not list its category."""
        return self._per_box("labels", row)

    def segment_ids(self, row: int) -> Array:
        """Return each box's id in the panoptic PNG."""
        return self._per_box("segment_ids", row)

    def segment_file(self, row: int) -> str:
        """Return the name of the image's panoptic PNG, or nothing if it has none."""
        return self.packed.string("segment_files", row)

    def captions(self, row: int) -> list[str]:
        """Return the image's captions in file order."""
        span = self.packed.span("caption_starts", row)
        return [self.packed.string("captions", number) for number in range(span.start, span.stop)]

    def _per_box(self, name: str, row: int) -> Array:
        return self.packed[name][self.packed.span("box_starts", row)]


def open_with_pycocotools(storage: Storage, path: str) -> Any:
    """Load an annotation file as a `pycocotools.coco.COCO`."""
    from pycocotools.coco import COCO

    coco = COCO()
    coco.dataset = decode_json(storage.read(path), Any, path, _EXPECTED)
    if not isinstance(coco.dataset, dict):
        raise LitDataError(f"{path} is a LLaVA list, which pycocotools cannot read.")
    if not coco.dataset.get("categories"):  # With this key, captions would need a category.
        coco.dataset.pop("categories", None)
    try:
        coco.createIndex()
    except (KeyError, TypeError) as error:
        raise LitDataError(
            f"pycocotools cannot index {path}: {error!r}. It needs `id` in every image and "
            "annotation, and `image_id` and `category_id` in the latter."
        ) from error
    return coco


# Packing the JSON into arrays


class _Image(msgspec.Struct, gc=False):
    id: Id | None = None
    file_name: str | None = None
    coco_url: str | None = None
    height: float | None = None
    width: float | None = None
    captions: Sequence[str] | str | None = None


class _Annotation(msgspec.Struct, gc=False):
    """A box, a caption, a panoptic image with its segments, or one such segment."""

    id: Id | None = None
    image_id: Id | None = None
    category_id: Id | None = None
    bbox: tuple[float | list[Any] | None, ...] | str | None = None  # Bad boxes are counted later.
    caption: str | None = None
    file_name: str | None = None
    segments_info: "list[_Annotation] | None" = None
    attributes: Any = None


class _Category(msgspec.Struct, gc=False):
    id: Id
    name: str | int | None = None
    isthing: bool | float = True


class _CocoFile(msgspec.Struct):
    images: list[_Image]
    annotations: list[_Annotation] | None = None
    categories: list[_Category] | None = None


class _LlavaRow(msgspec.Struct, gc=False):
    id: Id | None = None
    image: Any = None


def id_text(value: Id | None) -> str:
    """Spell an id one way, so that 7, 7.0 and "7" name the same image."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _pack_annotations(storage: Storage, path: str) -> PackedIndex:
    """Read an annotation file, and return what a `CocoIndex` is made from."""
    builder = _gather(storage, path)
    if builder.left_out and not builder.images:
        raise LitDataError(
            f"{path} names no image file. Its keys are {keys_in(storage.read(path))}. Each image "
            "needs `file_name` or `coco_url`, and each row of a LLaVA list `image`."
        )
    return builder.pack()


def _pack_file_names(files: Sequence[str], checksum: int) -> PackedIndex:
    index = _Builder([_Image(name, name) for name in files], [], is_listing=True).pack()
    index.meta["listed"] = checksum
    return index


def _gather(storage: Storage, path: str) -> "_Builder":
    content = decode_json(storage.read(path), _CocoFile | list[_LlavaRow], path, _EXPECTED)
    if isinstance(content, list):
        images = [
            _Image(number if row.id is None else row.id, _text_or_none(row.image))
            for number, row in enumerate(content)
        ]
        return _Builder(images, [], unique_ids=False)

    annotations = content.annotations or []
    builder = _Builder(content.images, content.categories or _implied_categories(annotations))
    builder.may_be_rotated = storage.measures_all
    for annotation in with_progress(annotations, path, "annotations"):
        builder.add(annotation)
    return builder


def _text_or_none(value: Any) -> str | None:
    return value if isinstance(value, str) else None


def _implied_categories(annotations: list[_Annotation]) -> list[_Category]:
    ids = {annotation.category_id for annotation in annotations}
    return [_Category(value) for value in ids if value is not None]


class _Builder:
    """Gathers annotations by image, counting what cannot be used.

    With `is_listing` the names are a folder's own, so a backslash is no separator.

    Attributes:
        may_be_rotated: Whether boxes may lie on images whose recorded sides are swapped.
    """

    may_be_rotated = False

    def __init__(
        self,
        images: list[_Image],
        categories: list[_Category],
        unique_ids: bool = True,
        is_listing: bool = False,
    ) -> None:
        self.left_out: Counter[str] = Counter()
        self.categories = sorted(categories, key=_category_order)
        self.labels = {id_text(kind.id): label for label, kind in enumerate(self.categories)}
        self.rows: dict[str, int] = {}
        self.images: list[_Image] = []
        self.shared_ids: set[str] = set()
        for number, image in enumerate(images):
            image.id = number if image.id is None else image.id
            image.file_name = image.file_name if is_listing else _file_name(image)
            if not image.file_name:
                self.left_out["rows without an image"] += 1
            elif unique_ids and id_text(image.id) in self.rows:
                self.left_out["images with a repeated id"] += 1
                first = self.images[self.rows[id_text(image.id)]]
                if _identity(image) != _identity(first):
                    self.shared_ids.add(id_text(image.id))
            else:
                self.rows[id_text(image.id)] = len(self.images)
                self.images.append(image)
        self.sizes = [(_side(image.height), _side(image.width)) for image in self.images]
        self.boxes: list[list[_Annotation]] = [[] for _ in self.images]
        self.captions = [_own_captions(image) for image in self.images]
        self.segment_files = [""] * len(self.images)

    def add(self, annotation: _Annotation) -> None:
        row = self.rows.get(image_id := id_text(annotation.image_id))
        if row is None:
            self.left_out["annotations of unknown images"] += 1
        elif image_id in self.shared_ids:
            self.left_out[_OF_SHARED_IDS] += 1
        elif annotation.segments_info is not None:
            self.segment_files[row] = (annotation.file_name or "").replace("\\", "/")
            for segment in annotation.segments_info:
                self._add_box(row, segment)
        else:
            if annotation.caption is None or annotation.bbox:
                self._add_box(row, annotation)
            if annotation.caption and annotation.caption.strip():
                self.captions[row].append(annotation.caption)
            elif annotation.caption is not None:
                self.left_out["empty captions"] += 1

    def _add_box(self, row: int, annotation: _Annotation) -> None:
        size = self.sizes[row]
        if annotation.attributes:
            annotation.bbox = enclosing_box(annotation.bbox, annotation.attributes)
        if fault := box_fault(annotation.bbox, (max(size),) * 2 if self.may_be_rotated else size):
            self.left_out[fault] += 1
        else:
            self.boxes[row].append(annotation)

    def pack(self) -> PackedIndex:
        boxes = [box for of_image in self.boxes for box in of_image]
        labels = [self.labels.get(id_text(box.category_id), -1) for box in boxes]
        segment_ids = [_segment_id(box.id) for box in boxes] if any(self.segment_files) else []
        arrays = {
            **pack_strings("file_names", (image.file_name or "" for image in self.images)),
            **pack_strings("ids", (id_text(image.id) for image in self.images)),
            **pack_strings("shared_ids", sorted(self.shared_ids)),
            **pack_strings("segment_files", self.segment_files),
            **pack_strings("captions", map(whole_characters, chain.from_iterable(self.captions))),
            "caption_starts": starts_of(map(len, self.captions)),
            "sizes": np.array(self.sizes, np.int64).reshape(-1, 2),
            "box_starts": starts_of(map(len, self.boxes)),
            "boxes": np.array([box.bbox for box in boxes], np.float64).reshape(-1, 4),
            "labels": np.array(labels, np.int32),
            "segment_ids": np.array(segment_ids, np.int32),
            "class_is_thing": np.array([kind.isthing for kind in self.categories], bool),
        }
        meta = {
            "class_names": [id_text(k.id if k.name is None else k.name) for k in self.categories],
            "class_ids": [_plain_id(kind.id) for kind in self.categories],
            "integer_ids": all(_is_int64(image.id) for image in self.images),
            "left_out": self.left_out,
            "categories_of_one_id": self._categories_of_one_id(),
            "private": any_has_secrets(image.file_name or "" for image in self.images),
        }
        return PackedIndex(arrays, meta)

    def _categories_of_one_id(self) -> list[str]:
        """Return the names of the first id that has several."""
        by_id = groupby(self.categories, lambda kind: id_text(kind.id))
        names = (list(dict.fromkeys(str(kind.name) for kind in kinds)) for _, kinds in by_id)
        return next((each for each in names if len(each) > 1), [])


def _category_order(category: _Category) -> tuple[float, str]:
    """Order ids by value, also where numbers are written as text."""
    text = id_text(category.id)
    return (int(text), "") if _is_integer(text.removeprefix("-")) else (math.inf, text)


def _file_name(image: _Image) -> str:
    name = image.file_name or "/".join((image.coco_url or "").split("/")[-2:])
    return name.replace("\\", "/")


def _identity(image: _Image) -> tuple[str | None, int, int]:
    return image.file_name, _side(image.height), _side(image.width)


def _own_captions(image: _Image) -> list[str]:
    captions = [image.captions] if isinstance(image.captions, str) else image.captions or []
    return [caption for caption in captions if caption.strip()]


def _side(length: float | None) -> int:
    return round(length) if length is not None and 0 < length < 2**31 else 0


def _is_int64(value: Id | None) -> bool:
    return isinstance(value, int | float) and abs(value) < 2**63 and value == int(value)


def _plain_id(value: Id | None) -> int | str:
    return int(id_text(value)) if _is_int64(value) else id_text(value)


def _segment_id(value: Id | None) -> int:
    text = id_text(value)
    return int(text) if _is_integer(text) and int(text) < 2**24 else -1


def _is_integer(text: str) -> bool:
    return text.isdecimal() and len(text) <= _MAX_DIGITS


# What a `bbox` may hold in place of x, y, width and height in pixels


def box_fault(box: Any, size: Size) -> str | None:
    """Return why a box cannot be used in an image of a size, whose sides are 0 if unknown."""
    try:
        is_numbers = len(box) == 4 and math.isfinite(sum(box))
    except TypeError:
        is_numbers = False
    if not is_numbers:
        return "boxes that are not four numbers"
    x, y, width, height = box
    if width <= 0 or height <= 0:
        return "boxes without area"
    right, bottom = size[1] or math.inf, size[0] or math.inf
    if x >= right or y >= bottom or x + width <= 0 or y + height <= 0:
        return _OUTSIDE
    return FRACTIONS if min(width, height) < 1 and max(box) <= _WHOLE else None


def enclosing_box(box: Any, attributes: Any) -> Any:
    """Return the upright box round one that CVAT's `rotation` rotates about its centre."""
    rotation = attributes.get("rotation") if isinstance(attributes, dict) else None
    if not rotation or box_fault(box, (0, 0)) not in (None, _OUTSIDE):
        return box
    try:
        angle = math.radians(float(rotation))
        cos, sin = abs(round(math.cos(angle), 12)), abs(round(math.sin(angle), 12))
    except (TypeError, ValueError):
        return None  # Which is counted as a box that is not four numbers.
    x, y, width, height = box
    across, down = width * cos + height * sin, width * sin + height * cos
    return x + (width - across) / 2, y + (height - down) / 2, across, down
