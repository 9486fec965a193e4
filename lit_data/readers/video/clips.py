"""Reading a clip: some frames of one video, in bounded time."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass
from importlib.util import find_spec
from typing import IO, Literal, NamedTuple, TypeVar

import numpy as np

from lit_data.arrays import Array, Size, size_of
from lit_data.errors import LitDataError
from lit_data.options import LoaderOptions
from lit_data.readers.video.base import Video
from lit_data.storage.files import Blob

T = TypeVar("T")
VideoBackend = Literal["auto", "pyav", "decord"]

VIDEO_EXTENSIONS = tuple("mp4 m4v mov mkv webm avi mpg mpeg ts flv wmv ogv".split())  # noqa: SIM905


class Timeline(NamedTuple):
    """How many frames a video has, and how many of them a second."""

    frame_count: int
    rate: float


class Clip(NamedTuple):
    """Frames of one video.

    Attributes:
        frames: `[T, H, W, 3]` uint8 RGB.
        numbers: `[T]` int64, each frame's place in the video.
        timeline: The whole video's length and rate.
        source_size: The height and width of its frames, once upright.
    """

    frames: Array
    numbers: Array
    timeline: Timeline
    source_size: Size


@dataclass(frozen=True)
class ClipReader:
    """Decodes clips. It keeps nothing open between calls, so the process may fork afterwards.

    Attributes:
        backend: The library that decodes. PyAV takes the formats that decord gets wrong.
        timeout: Seconds that one clip may take; 0 waits for ever.
    """

    backend: VideoBackend = "auto"
    timeout: float = 0

    @classmethod
    def within(cls, backend: VideoBackend, loader: LoaderOptions) -> "ClipReader":
        """Give up sooner than the loader does, which cannot tell what a worker is stuck on."""
        return cls(backend, loader.timeout / 2)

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
        _refuse_text(blob)
        video = _video_class(installed_backend(self.backend), blob.data)(blob)
        try:
            return call_within(self.timeout, lambda: _read_clip(video, choose, fit))
        except TimeoutError:
            raise LitDataError(
                f"Decoding {blob.name} did not finish in {self.timeout:g} seconds. Remove "
                "or re-encode it, try the other `video_backend`, or raise the loader's `timeout`."
            ) from None


def measure_video(file: IO[bytes], blob: Blob) -> tuple[Size, Timeline]:
    """Return a video's upright size and its length, from its header and first frame.

    `blob` gives the file's name and limits. The count of frames may be off by a few.
    """
    from lit_data.readers.video.with_pyav import PyAvVideo

    _refuse_text(blob._replace(data=file.read(256)))
    file.seek(0)
    with closing(PyAvVideo(blob)) as video:
        return video.open_header(file), _timeline_of(video)


def installed_backend(backend: VideoBackend) -> str:
    """Return a back end's name, without importing it. PyAV is the faster, and is always there."""
    if backend == "decord" and not find_spec("decord"):
        raise LitDataError('`video_backend="decord"` needs that package. Run `pip install decord`.')
    return "pyav" if backend == "auto" else backend


def _video_class(backend: str, data: bytes) -> type[Video]:
    # Imported late: each library loads an FFmpeg of its own, and decord may be absent.
    if backend == "decord":
        from lit_data.readers.video.with_decord import DecordVideo

        if DecordVideo.can_read(data):
            return DecordVideo
    from lit_data.readers.video.with_pyav import PyAvVideo

    return PyAvVideo


def _refuse_text(blob: Blob) -> None:
    """Keep error pages from the decoders, and playlists, which name other files."""
    head = blob.data[:256].removeprefix(b"\xef\xbb\xbf")
    if head.isascii() and "".join(head.decode().split()).isprintable():
        detail = f"it starts with {blob.data[:16]!r}" if blob.data else "the file is empty"
        raise blob.fault("not a video", detail)


def _timeline_of(video: Video) -> Timeline:
    if not (video.frame_count > 0 and 0 < video.rate < np.inf):
        raise video.damaged(f"it has {video.frame_count} frames at {video.rate} a second")
    return Timeline(video.frame_count, video.rate)


def _read_clip(
    video: Video, choose: Callable[[Timeline], Array], fit: Callable[[Array], Array]
) -> Clip:
    with closing(video):
        video.open()
        timeline = _timeline_of(video)
        numbers = np.asarray(choose(timeline), np.int64)
        if numbers.max() >= timeline.frame_count:
            detail = f"it has {timeline.frame_count} frames, but frame {numbers.max()} is needed"
            raise video.blob.fault("video too short", detail)
        distinct, slots = np.unique(numbers, return_inverse=True)
        fitted = [(fit(frame), size_of(frame)) for frame in video.frames(distinct.tolist())]
    if len(fitted) != len(distinct):
        raise video.damaged(f"only {len(fitted)} of {len(distinct)} frames could be decoded")
    return Clip(np.stack([fitted[slot][0] for slot in slots]), numbers, timeline, fitted[0][1])


def call_within(seconds: float, function: Callable[[], T]) -> T:
    """Return what a function returns, or raise what it raises. With 0 seconds, wait for ever.

    A signal cannot interrupt native code, so the function runs on a thread of its own. It must
    release the GIL while it works, as FFmpeg's bindings do.

    Raises:
        TimeoutError: If time runs out. The thread is abandoned, and ends with the process.
    """
    if not seconds:
        return function()
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, name="lit_data-decode", daemon=True)
    thread.start()
    thread.join(min(seconds, threading.TIMEOUT_MAX))
    return outcome.result(timeout=0)
