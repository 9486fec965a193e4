"""The PyAV back end. It decodes only the packets that the wanted frames depend on."""

import io
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import IO, Any, cast

import av
import numpy as np
from av.sidedata.sidedata import SideDataContainer
from av.stream import Disposition
from av.video.reformatter import VideoReformatter

from lit_data.arrays import Array, Size
from lit_data.readers.images.decode import turned
from lit_data.readers.video.base import Video, declared_length
from lit_data.storage.files import Blob

# Self-contained formats only: FFmpeg's playlists would make it open other files and URLs.
_FORMATS = "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,gif,apng,ivf,h264,hevc,yuv4mpegpipe"
# These store the order of decoding but not of display, so their frames have to be counted off.
_UNTIMED_FORMATS = ("avi", "asf", "h264", "hevc", "mpeg")
_PADDING_PIXELS = 2**20


class PyAvVideo(Video):
    """A video that PyAV decodes, on the calling thread alone."""

    def __init__(self, blob: Blob) -> None:
        super().__init__(blob)
        self._cleanup = ExitStack()

    def open(self) -> None:
        """List the packets, which tells each frame's number without decoding it."""
        with self._blaming_the_file():
            container, stream = self._open_stream(io.BytesIO(self.blob.data))
            self._packets = [packet for packet in container.demux(stream) if packet.size]
            self._decoder = _opened(stream.codec_context, self.blob.max_pixels)
        if (
            len(self._packets) < len(stream.index_entries)
            or len(self.blob.data) < declared_length(self.blob.data)
            or any(packet.is_corrupt for packet in self._packets[-1:])
        ):
            raise self.damaged("the file is truncated")

        # A video that was cut without re-encoding starts with packets that are never shown.
        shown = [place for place, packet in enumerate(self._packets) if not packet.is_discard]
        times = {self._packets[place].pts for place in shown} - {None}
        self._is_timed = len(times) == len(shown) and container.format.name not in _UNTIMED_FORMATS
        self._places = sorted(shown, key=lambda p: self._packets[p].pts) if self._is_timed else []
        self.frame_count = len(shown)

    def open_header(self, file: IO[bytes]) -> Size:
        """Take `frame_count` from a file's header, and return the first frame's upright size."""
        with self._blaming_the_file():
            container, stream = self._open_stream(file)
            self._decoder = _opened(stream.codec_context, self.blob.max_pixels)
            packets = (packet for packet in container.demux(stream) if packet.size)
            read, frames = 0, []
            for packet in chain(packets, [None]):
                read += packet is not None
                if frames := self._decode(packet):
                    break
            if not frames:
                raise self.damaged("no frame could be decoded")
            # Only a container's own count is exact, and only if it hides no frames at the start.
            seconds = float(stream.duration * stream.time_base) if stream.duration else math.inf
            counted = stream.frames or read + sum(1 for _ in packets)
        self.frame_count = round(min(counted, seconds * self.rate + 0.25)) if self.rate else 0
        size = frames[0].height, frames[0].width
        return size[::-1] if round(frames[0].rotation / 90) % 2 else size

    def frames(self, numbers: Sequence[int]) -> Iterator[Array]:
        """Yield upright RGB frames, given their distinct, rising numbers."""
        # A frame's own `to_ndarray(format=...)` starts threads, on which forked workers hang.
        reformatter = VideoReformatter()
        with self._blaming_the_file():
            for frame in self._seek_out(numbers) if self._is_timed else self._count_off(numbers):
                self.blob.check_pixel_count(frame.height, frame.width, "video")  # It may change.
                pixels = reformatter.reformat(frame, format="rgb24", threads=1).to_ndarray()
                yield _upright(pixels, frame) if frame.rotation else pixels

    def close(self) -> None:
        """Close the container."""
        self._cleanup.close()

    def _open_stream(self, file: IO[bytes]) -> tuple[Any, Any]:
        # Unless told to skip them, FFmpeg decodes the first frames only to describe the stream.
        options = {"format_whitelist": _FORMATS, "skip_frame": "all"}
        container = av.open(file, "r", options=options, metadata_errors="ignore")
        stream = self._video_stream(self._cleanup.enter_context(container))
        self.blob.check_pixel_count(
            stream.codec_context.height, stream.codec_context.width, "video"
        )
        self.rate = float(stream.average_rate or stream.guessed_rate or 0)
        return container, stream

    def _video_stream(self, container: Any) -> Any:
        for stream in container.streams.video:
            if stream.codec_context is None:
                raise self.damaged("PyAV has no decoder for it")
            if not stream.disposition & Disposition.attached_pic:  # Not an album's cover.
                return stream
        raise self.blob.fault("no video stream")

    def _seek_out(self, numbers: Sequence[int]) -> Iterator[av.VideoFrame]:
        places = [self._places[number] for number in numbers]
        wanted = {self._packets[place].pts for place in places}
        for stretch in self._stretches(places):
            for packet in (*self._packets[stretch], None):
                # The decoder drops an unwanted frame unless another one is predicted from it.
                is_wanted = packet is None or packet.pts in wanted
                self._decoder.skip_frame = "DEFAULT" if is_wanted else "NONREF"
                yield from (frame for frame in self._decode(packet) if frame.pts in wanted)
            self._decoder.flush_buffers()

    def _count_off(self, numbers: Sequence[int]) -> Iterator[av.VideoFrame]:
        frames = (frame for packet in (*self._packets, None) for frame in self._decode(packet))
        wanted = set(numbers)
        counted = zip(range(numbers[-1] + 1), frames, strict=False)
        return (frame for number, frame in counted if number in wanted)

    def _stretches(self, places: list[int]) -> list[slice]:
        """Return the runs of packets that lead from a key frame up to some packets."""
        stretches: list[slice] = []
        for place in sorted(places):
            start = self._key_frame_for(place)
            while stretches and start <= stretches[-1].stop:
                start = min(start, stretches.pop().start)
            stretches.append(slice(start, place + 1))
        return stretches

    def _key_frame_for(self, place: int) -> int:
        # A frame that is shown before the key frame that it follows also needs the one before.
        time = self._packets[place].pts
        earlier = ((p, self._packets[p]) for p in range(place, 0, -1))
        return next((p for p, packet in earlier if packet.is_keyframe and packet.pts <= time), 0)

    def _decode(self, packet: Any) -> list[av.VideoFrame]:
        frames: list[av.VideoFrame] = self._decoder.decode(packet)
        if any(frame.is_corrupt for frame in frames):
            raise self.damaged("a frame is corrupt")
        return frames

    @contextmanager
    def _blaming_the_file(self) -> Iterator[None]:
        try:
            yield
        except (av.FFmpegError, ValueError) as error:  # ValueError: a seek to before the start.
            raise self.damaged(getattr(error, "strerror", None) or str(error)) from None


def _upright(pixels: Array, frame: av.VideoFrame) -> Array:
    """Apply the display matrix. Its angle alone would turn a mirrored video upside down."""
    # `frame.side_data` would make a cycle, which keeps the pixels until the next collection.
    matrix = cast(Any, SideDataContainer)(frame)["DISPLAYMATRIX"]
    (a, b, _), (c, d, _), _ = np.frombuffer(matrix, np.int32).reshape(3, 3).tolist()
    if abs(b) > abs(a):
        return turned(pixels, transpose=True, reverse_rows=b < 0, reverse_columns=c < 0)
    return turned(pixels, transpose=False, reverse_rows=d < 0, reverse_columns=a < 0)


def _opened(decoder: Any, max_pixels: int) -> Any:
    decoder.thread_count = 1
    # Decoders paint over damage unless told not to. H.264's marks such frames anyway, and if
    # told, takes a sound seek into an open group of pictures for damage.
    strictness = {} if decoder.name == "h264" else {"err_detect": "explode"}
    decoder.options = strictness | _pixel_limit(max_pixels)
    decoder.skip_frame = "DEFAULT"  # AV1's decoder keeps the setting that it is opened with.
    decoder.open()
    return decoder


def _pixel_limit(max_pixels: int) -> dict[str, str]:
    """Stop FFmpeg at frames far larger than the header said. It counts its padding too."""
    return {"max_pixels": str(min(2 * max_pixels + _PADDING_PIXELS, 2**31 - 1))}
