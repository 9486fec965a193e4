"""The decord back end. PyAV lists the frames, and decodes whatever decord would get wrong.

It never seeks. In HEVC and open groups of pictures decord's seek lands some frames off and
says nothing, and decord offers no way to tell such files from others.
"""

import io
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby, pairwise
from typing import Any

import av  # noqa: F401 (first, or it binds to the older codecs that decord loads for the process)
import decord
from typing_extensions import override

from lit_data.arrays import Array
from lit_data.readers.video.display import display_matrix
from lit_data.readers.video.with_pyav import MATROSKA, PyAvVideo

_MP4_BOXES = (b"ftyp", b"moov", b"mdat", b"free", b"wide", b"skip")


class DecordVideo(PyAvVideo):
    """A video that decord decodes. Its reader owns a thread, so nothing else may refer to it."""

    _reader: Any = None

    @override
    def frames(self, numbers: Sequence[int]) -> Iterator[Array]:
        done = 0
        for frame in self._decoded_by_decord(numbers) if self._suits_decord() else ():
            done += 1
            yield frame
        if done < len(numbers):  # decord fails on AV1 too, so PyAV says whether there is damage.
            yield from super().frames(numbers[done:])

    def close(self) -> None:
        """Free the reader and its thread."""
        self._reader = None
        super().close()

    def _suits_decord(self) -> bool:
        """Accept MP4, MOV, Matroska and WebM with one track whose frames are shown as stored.

        In transport streams even decord's first frame is the wrong one, and a damaged AVI file
        crashes the process.
        """
        data = self.blob.data
        is_known = data[4:8] in _MP4_BOXES or data.startswith(MATROSKA)
        if not is_known or len(self._container.streams.video) > 1 or self._may_lack_frames():
            return False
        with self._as_bad_sample():
            frame = self._first_frame(
                self._packets if self._packets[0].is_discard else self._packets[:1]
            )
        return self._display_of(frame).is_as_stored and display_matrix(frame) is None

    def _may_lack_frames(self) -> bool:
        """Tell whether some packets may give no frame, as in open groups. decord repeats others."""
        if not self._places or self.timeline.frame_count != self._stated_count:
            return True
        key_time = self._packets[0].pts
        for packet in self._packets:
            key_time = packet.pts if packet.is_keyframe else key_time
            if not packet.is_discard and packet.pts < key_time:
                return True
        return False

    def _decoded_by_decord(self, numbers: Sequence[int]) -> Iterator[Array]:
        """Yield frames for as long as decord gives them."""
        with suppress(Exception):  # decord raises its own types, and assertions too.
            # A tolerance below one frame, as decord otherwise repeats frames in place of bad ones.
            file = io.BytesIO(self.blob.data)
            self._reader = decord.VideoReader(file, num_threads=1, fault_tol=1e-9)
            for previous, number in pairwise([-1, *numbers]):
                self._pass_over(range(previous + 1, number))
                frame = self._reader.next()
                if tuple(frame.shape[:2]) != self.stored_size:
                    return
                # Training scripts often switch decord to torch tensors.
                yield frame.asnumpy() if hasattr(frame, "asnumpy") else frame.numpy()

    def _pass_over(self, numbers: range) -> None:
        """Skip frames, which spares converting them. A skip onto a key frame would be a seek."""
        keys = set(self._reader.get_key_indices())
        for is_before_key, run in groupby(numbers, lambda number: number + 1 in keys):
            if is_before_key:
                for _ in run:
                    self._reader.next()
            else:
                self._reader.skip_frames(len(list(run)))
