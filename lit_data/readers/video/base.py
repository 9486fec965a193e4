"""What the video back ends have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import IO

from lit_data.arrays import Array, Size
from lit_data.errors import BadSampleError
from lit_data.readers.video.timeline import Timeline
from lit_data.storage.files import Blob

MATROSKA = b"\x1a\x45\xdf\xa3"

_SEGMENT = b"\x18\x53\x80\x67"
_HEAD_BYTES = 256
_UNKNOWN_RIFF_SIZE = 2**32 - 1


def declared_length(data: bytes) -> int:
    """Return the bytes that a file says it has, or 0 if it does not say, as when it was piped."""
    # FFmpeg takes a Matroska or AVI file that is cut for a shorter video.
    if data.startswith(b"RIFF"):
        size = int.from_bytes(data[4:8], "little")
        return 0 if size == _UNKNOWN_RIFF_SIZE else 8 + size
    head, _, segment = data[:_HEAD_BYTES].partition(_SEGMENT)
    if not (head.startswith(MATROSKA) and segment):
        return 0
    width = 9 - segment[0].bit_length()  # Its leading zeros say how many bytes a number has.
    unknown = 2 ** (7 * width) - 1
    size = int.from_bytes(segment[:width]) & unknown
    return 0 if size == unknown else len(head) + len(_SEGMENT) + width + size


class Video(ABC):
    """An open video. Close it before the process forks, or the child may hang on its threads.

    Attributes:
        timeline: When its frames are shown.
        stored_size: The height and width of the frame decoded last, before it was turned or
            stretched.
    """

    timeline: Timeline
    stored_size: Size

    def __init__(self, blob: Blob) -> None:
        self.blob = blob

    @abstractmethod
    def open(self) -> None:
        """Read the header, and set `timeline`."""

    @abstractmethod
    def measure(self, file: IO[bytes]) -> Size:
        """Set a `timeline` that may be off by a few frames, and return the size that is shown.

        It takes the place of `open`, and reads as little of a file as it can.
        """

    def recount(self) -> bool:
        """Make `timeline` exact, at any cost, and tell whether that has changed it."""
        return False

    @abstractmethod
    def frames(self, numbers: Sequence[int]) -> Iterator[Array]:
        """Yield `[H, W, 3]` uint8 RGB frames as they are shown, given distinct, rising numbers."""

    @abstractmethod
    def close(self) -> None:
        """Release the decoder, even if `open` failed."""

    def damaged(self, detail: str) -> BadSampleError:
        """Make the error for a file that cannot be decoded."""
        return self.blob.fault("damaged video", detail)
