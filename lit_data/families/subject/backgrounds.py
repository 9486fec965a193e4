"""A folder of images to put subjects on."""

from lit_data.arrays import Array, size_of
from lit_data.datasets.bad_samples import logger
from lit_data.datasets.mixins import ImageReaderMixin
from lit_data.errors import BadSampleError, LitDataError
from lit_data.families.subject.framing import CropPlace
from lit_data.readers.images.decode import IMAGE_EXTENSIONS
from lit_data.storage.files import Storage, join
from lit_data.storage.folders import walk
from lit_data.storage.index_cache import cached_index
from lit_data.storage.packed import PackedIndex, pack_strings
from lit_data.transforms.geometry import covering_size, crop_rect
from lit_data.transforms.resizing import resize

_FILES_TRIED = 16
_MAX_ASPECT = 32
_SHARE_OF_CACHE = 0.1
_BYTES_PER_SQUARE_PIXEL = 4.5  # RGB at an aspect of 3:2.


class Backgrounds(ImageReaderMixin):
    """The images in a folder and below it, in the order of their names. Other files are ignored.

    As many as fit in a tenth of `cache_size` are kept in the cache at their small size, once used.

    A damaged one is named and the next is taken, unless `strict` is set.
    """

    def __init__(self, storage: Storage, folder: str, side: int, strict: bool) -> None:
        self.storage = storage
        self.folder = folder
        self.side = side
        self.strict = strict
        names = [
            join(parent, name).removeprefix(folder).lstrip("/")
            for parent, listing in walk(storage, folder)
            for name in listing.files
            if name.rpartition(".")[2].lower() in IMAGE_EXTENSIONS
        ]
        if not names:
            raise LitDataError(f"{folder} holds no images. Check `backgrounds`.")
        self.count = len(names)
        room = storage.cache_size * _SHARE_OF_CACHE
        self.cached_count = int(room / (_BYTES_PER_SQUARE_PIXEL * side * side))
        self.names = PackedIndex(pack_strings("names", names))
        self._damaged: dict[int, BadSampleError] = {}

    def square(self, choice: float, place: CropPlace) -> Array:
        """Return a square of one image, chosen by a number from 0 to under 1."""
        first = int(choice * self.count)
        for step in range(min(_FILES_TRIED, self.count)):
            number = (first + step) % self.count
            if (image := self._usable(number)) is not None:
                return crop_rect(size_of(image), (self.side, self.side), place).cut(image)
        raise LitDataError(
            f"None of the {step + 1} backgrounds tried can be read, such as "
            f"{self._damaged[first]}. Repair or remove them."
        )

    def _usable(self, number: int) -> Array | None:
        if number in self._damaged:
            return None
        try:
            return self._shrunk(number)
        except BadSampleError as error:
            if self.strict:
                raise
            logger.warning("Skipped bad background %s", error)
            self._damaged[number] = BadSampleError(*error.args)  # Without the frames' pixels.
            return None

    def _shrunk(self, number: int) -> Array:
        path = join(self.folder, self.names.string("names", number))
        if number >= self.cached_count or not self.storage.exists(path):
            return self._shrink(path)
        # Each comes up many times, and decoding it is a third of a sample's cost.
        return cached_index(
            self.storage,
            "background-2",
            [path],
            lambda: PackedIndex({"pixels": self._shrink(path)}),
            [self.side, self.storage.max_pixels, self.storage.reduced_jpeg, self.storage.decoding],
        )["pixels"]

    def _shrink(self, path: str) -> Array:
        image = self.read_image_for(path, (self.side, self.side))
        longest = _MAX_ASPECT * min(size_of(image))  # A thin strip would be enlarged to GBs.
        image = image[:longest, :longest]
        return resize(image, covering_size(size_of(image), (self.side,) * 2), "bilinear")
