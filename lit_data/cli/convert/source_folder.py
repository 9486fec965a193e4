"""Reading a user's loose files on threads, and keeping account of those that cannot be used."""

import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import TypeVar

from lit_data.errors import BadSampleError, LitDataError, or_error
from lit_data.loading.workers import available_cpus
from lit_data.progress import progress_bar
from lit_data.readers.images.pillow import pillow_settings
from lit_data.readers.media import MediaKind, decode_caption
from lit_data.storage.files import Blob, Storage

Item = TypeVar("Item")
Result = TypeVar("Result")

UNUSABLE_NAME = re.compile(r"[\x00-\x1f\\\ud800-\udfff]|^\s")
"""What would not come back from a JSONL line or a TSV cell as it was written."""

_THREADS = min(8, available_cpus())
_FILES_AT_A_TIME: dict[MediaKind, int] = {"images": 8 * _THREADS, "videos": _THREADS}


class SourceFolder:
    """The files that a converter reads. The report names them by their paths below `root`.

    Attributes:
        left_out: Every file that cannot be used. Reading adds those that do not decode.
        count: How many samples have been read.
    """

    def __init__(self, storage: Storage, root: str) -> None:
        self.storage = storage
        self.root = root.removesuffix("/")
        self.left_out: list[BadSampleError] = []
        self.count = 0

    def read_file(self, path: str, limit: int) -> Blob:
        """Read a sample's file, unless it has more bytes than `limit`."""
        if self.storage.exists(path) and (size := self.storage.info(path)["size"] or 0) > limit:
            raise BadSampleError(path, "file too large", f"{size:,} bytes is over {limit:,}")
        return self.storage.read_sample(path)

    def read_caption(self, path: str, owner: str) -> str:
        """Return a caption file's text on one line. A fault in the text is its `owner`'s."""
        blob = self.read_file(path, self.storage.max_line_length)
        try:
            words = decode_caption(blob).split()
        except BadSampleError as error:
            detail = f"in {self._name_of(path)}, {error.detail}"
            raise BadSampleError(owner, error.reason, detail) from error
        if not words:
            raise BadSampleError(owner, "empty caption")
        return " ".join(words)

    def _read_each(
        self, read: Callable[[Item], Result], items: Sequence[Item], kind: MediaKind
    ) -> Iterator[Result]:
        """Yield what `read` makes of each item, in order, and leave out the bad samples."""
        attempt, step = partial(or_error, read), _FILES_AT_A_TIME[kind]
        bar = progress_bar("Converting", kind, total=len(items))
        # Held throughout, or each thread would put back Pillow's settings under the others.
        settings = pillow_settings(self.storage.max_pixels)
        with closing(bar), settings, ThreadPoolExecutor(_THREADS) as pool:
            for start in range(0, len(items), step):
                for found in pool.map(attempt, items[start : start + step]):
                    bar.update()
                    if isinstance(found, BadSampleError):
                        self._leave_out(found.source, found.reason, found.detail)
                    else:
                        self.count += 1
                        yield found

    def _leave_out(self, path: str, reason: str, detail: str = "") -> None:
        self.left_out.append(BadSampleError(self._name_of(path), reason, detail))

    def _name_of(self, path: str) -> str:
        return path.removeprefix(f"{self.root}/")

    def _nothing_usable(self, finding: str, advice: str) -> LitDataError:
        """Make the error for an empty result, with an example of each reason."""
        first = {error.reason: str(error) for error in reversed(self.left_out)}
        cause = f"Left out, for example: {'; '.join(first.values())}. " if first else ""
        return LitDataError(f"{finding}. {cause}{advice}")
