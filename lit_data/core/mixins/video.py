"""Decoding video clips from a dataset."""

from collections.abc import Callable

from lit_data.arrays import Array
from lit_data.readers.video.clips import Clip, ClipReader, Timeline, VideoBackend
from lit_data.storage.files import Storage


class VideoReaderMixin:
    """Decodes clips. A file that is damaged, or is no video, raises `BadSampleError`.

    Attributes:
        video_backend: The library that decodes.
        video_timeout: Seconds after which a decode ends in a `LitDataError`; 0 waits for ever.
    """

    storage: Storage
    video_backend: VideoBackend = "auto"
    video_timeout: float = 0

    def decode_clip(
        self,
        data: bytes,
        source: str,
        choose: Callable[[Timeline], Array],
        fit: Callable[[Array], Array],
    ) -> Clip:
        """Return the frames that `choose` numbers, upright and each passed through `fit`."""
        reader = ClipReader(self.video_backend, self.video_timeout, self.storage.max_pixels)
        return reader.read(data, source, choose, fit)
