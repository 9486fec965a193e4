"""COCO, LVIS, COCO panoptic and LLaVA annotation files, as one packed index."""

import zlib
from collections.abc import Sequence
from functools import partial
from typing import Any

from lit_data.arrays import Array, Size
from lit_data.errors import LitDataError
from lit_data.readers.coco_packing import EXPECTED, pack_annotations, pack_file_names
from lit_data.readers.json_files import decode_json, keys_in
from lit_data.storage.files import Storage
from lit_data.storage.index_cache import cached_index
from lit_data.storage.index_dir import shared_index


class CocoIndex:
    """The images of an annotation file in file order, with their boxes and captions.

    The format is told from the content. Images are addressed by their row; ids are opaque.

    Given `files`, `path` is a folder that holds those images, and their names are their ids.
    """

    def __init__(self, storage: Storage, path: str, files: Sequence[str] | None = None) -> None:
        self.storage = storage
        self.path = path
        if files is None:
            build = partial(pack_annotations, storage, path)
            self.packed = shared_index(storage, "coco-5", [path], build, storage.measures_all)
        else:
            listed = zlib.crc32("\0".join(files).encode(errors="surrogatepass"))
            build = partial(pack_file_names, files, listed)
            self.packed = cached_index(
                storage, "coco-5", [], build, path, lambda index: index.meta["listed"] == listed
            )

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
    coco.dataset = decode_json(storage.read(path), Any, path, EXPECTED)
    if not isinstance(coco.dataset, dict):
        raise LitDataError(f"{path} is a LLaVA list, which pycocotools cannot read.")
    if not coco.dataset.get("categories"):  # With this key, captions would need a category.
        coco.dataset.pop("categories", None)
    coco.dataset.setdefault("info", {})  # Some releases need it in `loadRes`.
    try:
        coco.createIndex()
    except (KeyError, TypeError) as error:
        raise LitDataError(
            f"pycocotools cannot index {path}: {error!r}. It needs `id` in every image and "
            "annotation, and `image_id` and `category_id` in the latter."
        ) from error
    return coco
