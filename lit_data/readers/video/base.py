"""What the video back ends have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

from lit_data.arrays import Array, Size
from lit_data.errors import BadSampleError
from lit_data.readers.video.file import VideoFile
from lit_data.readers.video.timeline import Timeline


class Video(ABC):
    """An open video. Close it before the process forks, or the child may hang on its threads.

    Attributes:
        timeline: When its frames are shown.
        stored_size: The height and width of the frame decoded last, before it was rotated or
            stretched.
        has_true_keys: Whether all the key frames decoded so far depend on no others.
        is_exact: Whether its frames are known to come with the very values that were saved.
    """

    timeline: Timeline
    stored_size: Size
    has_true_keys, is_exact = True, False

    def __init__(self, file: VideoFile) -> None:
        self.file, self.blob = file, file.blob

    @abstractmethod
    def open(self) -> None:
        """Read the header, and set `timeline`."""

    @abstractmethod
    def measure(self) -> Size:
        """Set a `timeline` that may be off by a few frames, and return the size that is shown.

        It takes the place of `open`, and reads as little of a file as it can.
        """

    def look_closer(self) -> bool:
        """After frames were missing, learn more at any cost, and tell whether to try again."""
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
