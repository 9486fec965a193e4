"""A folder of pictures to put subjects on."""

from lit_data.arrays import Array
from lit_data.core.bad_samples import logger
from lit_data.core.mixins.images import ImageReaderMixin
from lit_data.errors import BadSampleError, LitDataError, printable
from lit_data.families.subject.framing import Place
from lit_data.families.subject.scan import IMAGE_EXTENSIONS
from lit_data.readers.folders import walk
from lit_data.readers.packed import PackedIndex, pack_texts
from lit_data.readers.storage import Storage, join
from lit_data.transforms.geometry import cover_and_crop

_FILES_TRIED = 16
_MAX_ASPECT = 32


class Backgrounds(ImageReaderMixin):
    """The pictures in a folder and below it, in the order of their names. Other files are ignored.

    Args:
        storage: The DataModule's storage.
        folder: A resolved path or URL.
        side: The side of the squares to cut.
        strict: Fail on a damaged picture, in place of naming it and taking the next.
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
            if name.rpartition(".")[2].lower() in ("png", *IMAGE_EXTENSIONS)
        ]
        if not names:
            raise LitDataError(f"{printable(folder)} holds no pictures. Check `backgrounds`.")
        self.count = len(names)
        self.names = PackedIndex(pack_texts("names", names))
        self._damaged: dict[int, BadSampleError] = {}

    def square(self, choice: float, place: Place) -> Array:
        """Return a square of one picture, chosen by a number from 0 to under 1."""
        first = int(choice * self.count)
        for step in range(min(_FILES_TRIED, self.count)):
            number = (first + step) % self.count
            if (picture := self._read(number)) is not None:
                return cover_and_crop(picture, (self.side, self.side), "bilinear", place)
        raise LitDataError(
            f"None of the {step + 1} backgrounds tried can be read, such as "
            f"{self._damaged[first]}. Repair or remove them."
        )

    def _read(self, number: int) -> Array | None:
        if number in self._damaged:
            return None
        try:
            path = join(self.folder, self.names.text("names", number))
            picture = self.read_image(path, upright=True)
        except BadSampleError as error:
            if self.strict:
                raise
            logger.warning("Skipped bad background %s", error)
            self._damaged[number] = BadSampleError(*error.args)  # Without the frames' pixels.
            return None
        longest = _MAX_ASPECT * min(picture.shape[:2])  # A thin strip would be enlarged to GBs.
        return picture[:longest, :longest]
