"""The decord back end.

It never seeks. In HEVC and open groups of pictures decord's seek lands some frames off and
says nothing, and decord offers no way to tell such files from others.

PyAV checks the container first: decord cannot measure a frame without decoding it, and it takes
a cut file for a shorter one.
"""

import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import Any

import av  # noqa: F401 (first, or it binds to the older codecs that decord loads for the process)
import decord

from lit_data.arrays import Array
from lit_data.readers.video.base import MATROSKA, Video
from lit_data.readers.video.with_pyav import PyAvVideo

_MP4_BOXES = (b"ftyp", b"moov", b"mdat", b"free", b"wide", b"skip")


class DecordVideo(Video):
    """A video that decord decodes. Its reader owns a thread, so nothing else may refer to it."""

    @staticmethod
    def can_read(data: bytes) -> bool:
        """Accept MP4, MOV, Matroska and WebM.

        In transport streams even decord's first frame is the wrong one, and a damaged AVI file
        crashes the process.
        """
        return data[4:8] in _MP4_BOXES or data.startswith(MATROSKA)

    def open(self) -> None:
        """Let decord index the frames."""
        with closing(PyAvVideo(self.blob)) as checked:
            checked.open()
        # A tolerance below one frame, as decord otherwise repeats frames in place of bad ones.
        self._reader = self._attempt(
            lambda: decord.VideoReader(io.BytesIO(self.blob.data), num_threads=1, fault_tol=1e-9)
        )
        self.frame_count = checked.frame_count  # decord also counts the frames that a cut hides.
        self.rate = float(self._reader.get_avg_fps())

    def frames(self, numbers: Sequence[int]) -> Iterator[Array]:
        """Yield upright RGB frames, given their distinct, rising numbers."""
        wanted = set(numbers)
        for number in range(numbers[-1] + 1):
            frame = self._attempt(lambda: self._reader.next())
            self.blob.check_pixel_count(frame.shape[0], frame.shape[1], "video")
            if number in wanted:
                # Training scripts often switch decord to torch tensors.
                yield frame.asnumpy() if hasattr(frame, "asnumpy") else frame.numpy()

    def close(self) -> None:
        """Free the reader and its thread."""
        self._reader = None

    def _attempt(self, call: Callable[[], Any]) -> Any:
        try:
            return call()
        except MemoryError:
            raise
        except Exception as error:  # decord raises its own types, and assertions too.
            cause = str(error).strip().partition("\n")[0]
        # Raised only here, as the traceback of decord's error would keep the reader alive.
        raise self.damaged(cause[:200] or "it ends early")
