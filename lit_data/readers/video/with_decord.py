"""The decord back end. PyAV lists the frames, and decodes whatever decord would get wrong.

It never seeks. In HEVC and open groups of pictures decord's seek lands some frames off and
says nothing, and decord offers no way to tell such files from others.
"""

import io
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby, islice, pairwise
from typing import Any

import av  # noqa: F401 (first, or it binds to the older codecs that decord loads for the process)
import decord
import numpy as np
from typing_extensions import override

from lit_data.arrays import Array
from lit_data.readers.video.display import display_matrix
from lit_data.readers.video.packets import MATROSKA, MP4_BOXES
from lit_data.readers.video.with_pyav import PyAvVideo
from lit_data.storage.files import Unread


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
        crashes the process. A lossless video is left to PyAV, which can vouch for its values.
        """
        is_known = self.file.head[4:8] in MP4_BOXES or self.file.head.startswith(MATROSKA)
        if (
            not is_known
            or not self._track.is_only_video
            or self._may_lack_frames()
            or self.is_exact
        ):
            return False
        with self._as_bad_sample():
            count = None if self._table["hidden"][self._start] else 1
            frame = self._first_frame(islice(self._all_packets(), count))
        return self._display_of(frame).is_as_stored and display_matrix(frame) is None

    def _may_lack_frames(self) -> bool:
        """Tell whether some packets may give no frame, as in open groups. decord repeats others."""
        pts, shown, keys = self._table["pts"], ~self._table["hidden"], self._table["keys"]
        if not len(self._table["places"]) or self.timeline.frame_count != shown.sum():
            return True
        starts = np.union1d(keys, [self._start])
        key_times = np.repeat(pts[starts], np.diff(starts, append=len(pts)))
        return bool((shown[self._start :] & (pts[self._start :] < key_times)).any())

    def _decoded_by_decord(self, numbers: Sequence[int]) -> Iterator[Array]:
        """Yield frames for as long as decord gives them."""
        # decord takes a path, or else copies a whole file into memory.
        is_on_disk = self.blob.status is not None and isinstance(self.blob.content, Unread)
        file = self.blob.name if is_on_disk else io.BytesIO(self.file.whole())
        with suppress(Exception):  # decord raises its own types, and assertions too.
            # A tolerance below one frame, as decord otherwise repeats frames in place of bad ones.
            self._reader = decord.VideoReader(file, num_threads=1, fault_tol=1e-9)
            for previous, number in pairwise([-1, *numbers]):
                self._pass_over(range(previous + 1, number))
                frame = self._reader.next()
                if tuple(frame.shape) != (*self.stored_size, 3):  # Narrow frames may come padded.
                    break
                # Training scripts often switch decord to torch tensors.
                yield frame.asnumpy() if hasattr(frame, "asnumpy") else frame.numpy()
        if is_on_disk:
            self.blob.read(0, 1)  # This fails if the file has changed meanwhile.

    def _pass_over(self, numbers: range) -> None:
        """Skip frames, which spares converting them. A skip onto a key frame would be a seek."""
        keys = set(self._reader.get_key_indices())
        for is_before_key, run in groupby(numbers, lambda number: number + 1 in keys):
            if is_before_key:
                for _ in run:
                    self._reader.next()
            else:
                self._reader.skip_frames(len(list(run)))
