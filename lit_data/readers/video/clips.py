"""Reading a clip: some frames of one video, in bounded time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Literal

import numpy as np
from PIL import ImageSequence
from typing_extensions import override

from lit_data.arrays import Array, Size, size_of
from lit_data.errors import LitDataError
from lit_data.readers.images.decode import (
    measure_image,
    open_image,
    orientation_to_apply,
    oriented,
    srgb_conversion,
    to_rgb,
)
from lit_data.readers.video.base import Video
from lit_data.readers.video.file import VideoFile
from lit_data.readers.video.timeline import Clip, Timeline
from lit_data.readers.video.timeout import call_within
from lit_data.storage.files import Blob, Storage

VideoBackend = Literal["auto", "pyav", "decord"]

VIDEO_EXTENSIONS = tuple("mp4 m4v mov mkv webm avi mpg mpeg ts flv wmv ogv".split())  # noqa: SIM905

_TOO_BRIEF, _USUAL_DELAY = 10, 100  # Milliseconds. Browsers replace the first with the second.


@dataclass(frozen=True)
class ClipReader:
    """Decodes clips. It keeps nothing open between calls, so the process may fork afterwards.

    Attributes:
        backend: The library that decodes. PyAV takes the files that decord gets wrong.
        timeout: Seconds that decoding one clip may take, apart from reading; 0 waits for ever.
        storage: Says where to cache the tables of long videos' packets.
    """

    backend: VideoBackend = "auto"
    timeout: float = 0
    storage: Storage | None = None

    def read(
        self,
        blob: Blob,
        choose: Callable[[Timeline], Array],
        fit: Callable[[Array], Array] = np.asarray,
    ) -> Clip:
        """Decode some frames of a video.

        Args:
            blob: The file.
            choose: Returns the numbers of the frames to read. They may repeat.
            fit: Makes each frame its final size, so that full-size frames never pile up.

        Raises:
            BadSampleError: If the file is damaged, or is no video.
            LitDataError: If decoding outlasts `timeout`. That is never skipped, as it depends on
                the machine and not only on the file.
        """
        file = VideoFile(blob, self.storage, self.timeout)
        video = _video_class(installed_backend(self.backend), file)(file)
        try:
            return call_within(self.timeout, lambda: _read_clip(video, choose, fit))
        except TimeoutError:
            raise LitDataError(
                f"Decoding {blob.name} did not finish in {self.timeout:g} seconds. Remove "
                "or re-encode it, try the other `video_backend`, or raise the loader's `timeout`."
            ) from None


def measure_video(blob: Blob) -> tuple[Size, Size, Timeline]:
    """Return a video's size as stored and as shown, and its length, which may be a little off."""
    file = VideoFile(blob)
    with closing(_video_class("pyav", file)(file)) as video:
        shown = video.measure()
        return video.stored_size, shown, _timeline_of(video)


def installed_backend(backend: VideoBackend) -> str:
    """Return a back end's name, without importing it. PyAV is the faster, and is always there."""
    if backend == "decord" and not find_spec("decord"):
        raise LitDataError('`video_backend="decord"` needs that package. Run `pip install decord`.')
    return "pyav" if backend == "auto" else backend


def _video_class(backend: str, file: VideoFile) -> type[Video]:
    if not file.known_table("index"):  # Otherwise FFmpeg reads it, and its head is not fetched.
        _refuse_text(file)
        if PillowVideo.can_read(file.head):
            return PillowVideo
    # Imported late: each library loads an FFmpeg of its own, and decord may be absent.
    if backend == "decord":
        from lit_data.readers.video.with_decord import DecordVideo

        return DecordVideo
    from lit_data.readers.video.with_pyav import PyAvVideo

    return PyAvVideo


def _refuse_text(file: VideoFile) -> None:
    """Refuse text, such as an error page or a playlist, which would name other files."""
    head = file.head.removeprefix(b"\xef\xbb\xbf")
    if head.isascii() and "".join(head.decode().split()).isprintable():
        detail = f"it starts with {file.head[:16]!r}" if file.head else "the file is empty"
        raise file.blob.fault("not a video", detail)


def _timeline_of(video: Video) -> Timeline:
    frame_count, rate, _ = video.timeline
    if not (frame_count > 0 and 0 < rate < np.inf):
        raise video.damaged(f"it has {frame_count} frames at {rate} a second")
    return video.timeline


def _read_clip(
    video: Video, choose: Callable[[Timeline], Array], fit: Callable[[Array], Array]
) -> Clip:
    with closing(video):
        video.open()
        clip = _chosen_frames(video, choose, fit)
        while clip is None and video.look_closer():
            clip = _chosen_frames(video, choose, fit)
    if clip is None:
        raise video.damaged("some frames could not be decoded")
    return clip


def _chosen_frames(
    video: Video, choose: Callable[[Timeline], Array], fit: Callable[[Array], Array]
) -> Clip | None:
    timeline = _timeline_of(video)
    numbers = np.asarray(choose(timeline), np.int64)
    if numbers.max() >= timeline.frame_count:
        detail = f"it has {timeline.frame_count} frames, but frame {numbers.max()} is needed"
        raise video.blob.fault("video too short", detail)
    distinct, slots = np.unique(numbers, return_inverse=True)
    fitted = [(fit(frame), size_of(frame)) for frame in video.frames(distinct.tolist())]
    if len(fitted) != len(distinct):
        return None
    frames = np.stack([fitted[slot][0] for slot in slots])
    facts = video.stored_size, video.has_true_keys, video.is_exact
    return Clip(frames, numbers, timeline, fitted[0][1], *facts)


class PillowVideo(Video):
    """An animated WebP, which FFmpeg cannot decode."""

    @staticmethod
    def can_read(head: bytes) -> bool:
        """Accept WebP."""
        return head.startswith(b"RIFF") and head[8:12] == b"WEBP"

    def open(self) -> None:
        """Decode every frame, as only then does Pillow tell how long it is shown."""
        self.blob, delays = self.blob._replace(content=self.file.whole()), []
        with open_image(self.blob) as image:
            self.stored_size = image.height, image.width
            for frame in ImageSequence.Iterator(image):
                frame.load()
                delay = frame.info["duration"]
                delays.append((delay if delay > _TOO_BRIEF else _USUAL_DELAY) / 1000)
        self.timeline = Timeline.of(np.cumsum([0, *delays[:-1]]), [1 / delays[0]])

    def measure(self) -> Size:
        """Read the whole file."""
        self.open()
        return measure_image(self.blob, upright=True)

    @override
    def frames(self, numbers: Sequence[int]) -> Iterator[Array]:
        to_srgb = srgb_conversion(self.blob)
        orientation = orientation_to_apply(self.blob, upright=True)
        with open_image(self.blob) as image:
            for number in numbers:
                image.seek(number)
                yield oriented(to_rgb(image, self.blob, to_srgb), orientation)

    def close(self) -> None:
        """Do nothing, as nothing stays open."""
