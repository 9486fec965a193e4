"""The decord back end.

It never seeks. In HEVC, AVI and open groups of pictures decord's seek lands some frames off and
says nothing, and decord offers no way to tell such files from others.
"""

import io
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import decord

from lit_data.arrays import Array
from lit_data.readers.video.base import Video

_MP4_BOXES = (b"ftyp", b"moov", b"mdat", b"free", b"wide", b"skip")
_MATROSKA_AND_AVI = (b"\x1a\x45\xdf\xa3", b"RIFF")


class DecordVideo(Video):
    """A video that decord decodes. Its reader owns a thread, so nothing else may refer to it."""

    def open(self) -> None:
        """Let decord index the frames."""
        # In other formats, such as transport streams, even its first frame is the wrong one.
        if self.data[4:8] not in _MP4_BOXES and self.data[:4] not in _MATROSKA_AND_AVI:
            raise self.damaged('not MP4, MOV, Matroska, WebM or AVI; try video_backend="pyav"')
        # A tolerance below one frame, as decord otherwise repeats frames in place of bad ones.
        self._reader = self._attempt(
            lambda: decord.VideoReader(io.BytesIO(self.data), num_threads=1, fault_tol=1e-9)
        )
        self.frame_count = len(self._reader)
        self.rate = float(self._reader.get_avg_fps())

    def frames(self, numbers: Sequence[int]) -> Iterator[Array]:
        """Yield upright RGB frames, given their distinct, rising numbers."""
        wanted = set(numbers)
        for number in range(numbers[-1] + 1):
            frame = self._attempt(lambda: self._reader.next())
            self.check_size(*frame.shape[:2])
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
        if "cannot find video stream" in cause:
            raise self.without_pictures()
        raise self.damaged(cause[:200] or "it ends early")
