"""Which images of an annotation file a split uses, and what goes with them."""

import io
from functools import partial

import numpy as np
import torch
from torch import Tensor

from lit_data.arrays import Array, evenly_spaced
from lit_data.errors import LitDataError, warn
from lit_data.plans.seeding import Permutation
from lit_data.readers.array_files import Hdf5Arrays
from lit_data.readers.coco import FRACTIONS, CocoIndex, Id, id_text
from lit_data.readers.media import media_kind
from lit_data.readers.text import decode_json
from lit_data.storage.files import Storage, join
from lit_data.storage.folders import HIDDEN, Tree, tree_of
from lit_data.storage.indexes import cached_index
from lit_data.storage.locations import require_any
from lit_data.storage.packed import PackedIndex, starts_of
from lit_data.storage.split_names import require_one_split

_FILES_TRIED = 32


class ImageRecords:
    """The images of an annotation file, narrowed down step by step.

    Without an `image_root`, `annotations` is itself a folder of images.

    Attributes:
        index: The whole file.
        rows: The rows of the index that are still in use.
        left_out: Counts of what is not, by reason.
    """

    def __init__(self, storage: Storage, annotations: str, image_root: str | None) -> None:
        self.storage = storage
        self.is_folder = image_root is None
        tree = tree_of(storage, annotations) if self.is_folder else Tree("", [], [], [])
        images = [name for name in tree.files if media_kind(name) == "images"]
        require_one_split(annotations, {name.rpartition("/")[0] for name in images})
        self.index = CocoIndex(storage, annotations, images if self.is_folder else None)
        warn(*self.index.warnings())
        self.image_root = image_root or annotations
        self.rows: Array = np.arange(len(self.index))
        self.left_out = self.index.left_out
        if len(tree.files) > len(images):
            self.left_out["files of other kinds"] = len(tree.files) - len(images)
        if count := len(list(filter(media_kind, tree.hidden))):
            self.left_out[HIDDEN] = count

    def image_path(self, row: int) -> str:
        """Return where a row's image lies."""
        return join(self.image_root, self.index.file_name(row))

    def some_rows(self) -> list[int]:
        """Return a few rows from all over the file, to check a folder with."""
        return [int(self.rows[i]) for i in evenly_spaced(len(self.rows), _FILES_TRIED)]

    def check_image_root(self, option: str) -> None:
        """Fail if the images are not where the named option says."""
        paths = [self.image_path(row) for row in self.some_rows()]
        require_any(self.storage, paths, f"Check `{option}`.")

    def keep(self, usable: Array, reason: str) -> None:
        """Keep the rows that a mask over the whole index marks, and count the others."""
        kept = usable[self.rows]
        self.left_out[reason] = int((~kept).sum())
        self.rows = self.rows[kept]

    def keep_covered(self, covered: Array, lacking: str, source: str) -> None:
        """Keep the images that a second file covers. Warn of the others, or fail if it has none."""
        missing = self.rows[~covered[self.rows]]
        if len(missing):
            examples = [self.index.file_name(row) for row in missing[:3]]
            message = (
                f"{source} has no {lacking} for {len(missing)} of {len(self.rows)} images, "
                f"such as {examples}."
            )
            if len(missing) == len(self.rows):
                raise LitDataError(f"{message} Check that it was made for {self.index.path}.")
            warn(f"{message} They are left out.")
        self.keep(covered, f"images with no {lacking}")

    def keep_fraction(self, fraction: float, seed: int) -> None:
        """Keep a seeded share of the images. A smaller share is part of each larger one."""
        count = max(round(len(self.rows) * fraction), int(fraction > 0))
        if count < len(self.rows):
            self.left_out["images outside train_fraction"] = len(self.rows) - count
            chosen = Permutation(len(self.rows), seed, "subset").take(np.arange(count))
            self.rows = self.rows[np.sort(chosen)]

    def counts(self, starts: str) -> Array:
        """Count each image's boxes or captions, given `box_starts` or `caption_starts`."""
        return np.diff(self.index.packed[starts])

    def require_boxes(self, purpose: str, labelled: bool) -> None:
        """Fail unless the file has boxes and, if asked, knows the category of each."""
        labels = self.index.packed["labels"]
        if fractions := self.index.left_out.get(FRACTIONS):
            share = f"{fractions:,} of {fractions + len(labels):,}"
            message = (
                f"{self.index.path} has {FRACTIONS} ({share}). "
                "Multiply them by their image's size, and give the top left corner, not the centre."
            )
            if fractions > len(labels):
                raise LitDataError(message)
            warn(f"{message} They are left out.")
        if not len(labels):
            raise LitDataError(
                f"{self.index.path} has no usable boxes, which {purpose} needs. "
                f"Left out: {self.index.left_out or 'nothing'}. Its keys are "
                f"{self.index.list_keys()}. Give a file with `bbox` entries."
            )
        if labelled and (unknown := int((labels < 0).sum())):
            raise LitDataError(
                f"{unknown} boxes in {self.index.path} have no `category_id` that `categories` "
                f"lists, and {purpose} needs their labels. Add the missing categories."
            )

    def keep_captioned(self) -> None:
        """Keep the images that have a caption, and fail if none has."""
        self.keep(self.counts("caption_starts") > 0, "images without captions")
        if not len(self.rows):
            raise LitDataError(
                f"{self.index.path} has no captions, which caption mode needs. Its keys are "
                f"{self.index.list_keys()}. Give a file with `annotations[].caption` or "
                "`images[].captions`."
            )


class Neighbors:
    """Each image's neighbours, from a JSON object that maps an id to a list of ids."""

    def __init__(self, storage: Storage, path: str, images: CocoIndex) -> None:
        self.path = path
        build, listed = partial(self._build, storage, images), images.packed.meta.get("listed")
        self.packed = cached_index(
            storage, "neighbors-1", build, files=[path, images.path], settings=listed, shared=True
        )

    def covered(self) -> Array:
        """Tell which rows have a neighbour."""
        return np.diff(self.packed["starts"]) > 0

    def of(self, row: int) -> list[int]:
        """Return the rows of an image's neighbours."""
        return list(self.packed["rows"][self.packed.span("starts", row)].tolist())

    def draw(self, row: int, rng: np.random.Generator) -> int:
        """Return the row of one neighbour, drawn uniformly."""
        span = self.packed.span("starts", row)
        return int(self.packed["rows"][rng.integers(span.start, span.stop)])

    def _build(self, storage: Storage, images: CocoIndex) -> PackedIndex:
        expected = "a JSON object from image ids to lists of image ids"
        listed = decode_json(storage.read(self.path), dict[str, list[Id]], self.path, expected)
        ids = list(images.packed.strings("ids"))
        row_of = {image_id: row for row, image_id in enumerate(ids)}
        found = [[row_of.get(id_text(other)) for other in listed.get(own, ())] for own in ids]
        known = [[row for row in rows if row is not None] for rows in found]
        arrays = {
            "starts": starts_of(map(len, known)),
            "rows": np.array([row for rows in known for row in rows], np.int32),
        }
        return PackedIndex(arrays, {"unknown": sum(rows.count(None) for rows in found)})


class AttentionCache:
    """An HDF5 file with one array for each image, named by the image's base name."""

    def __init__(self, storage: Storage, path: str, images: CocoIndex) -> None:
        self.arrays = Hdf5Arrays(storage, path)
        self.images = images

    def covered(self) -> Array:
        """Tell which rows have an array."""
        names = self.arrays.names()
        return np.array([self._key(row) in names for row in range(len(self.images))], bool)

    def read(self, row: int) -> Array:
        """Return a row's array as it is stored."""
        return self.arrays.read(self._key(row))

    def _key(self, row: int) -> str:
        return self.images.file_name(row).rpartition("/")[2]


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
