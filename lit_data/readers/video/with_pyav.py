"""The PyAV back end. It decodes only the packets that the wanted frames depend on."""

import io
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain, dropwhile
from typing import IO, Any, cast

import av
import numpy as np
from av.stream import Disposition
from av.video.reformatter import VideoReformatter
from typing_extensions import override

from lit_data.arrays import Array, Size
from lit_data.readers.video.base import Video
from lit_data.readers.video.display import Display
from lit_data.readers.video.timeline import Timeline
from lit_data.storage.files import Blob

# These store the order of decoding but not of display, so their frames have to be counted off.
_UNTIMED_FORMATS = ("avi", "asf", "h264", "hevc", "mpeg")
# Joining such files makes their clock jump. Players go straight on after so many seconds.
_FORMATS_WITH_JUMPS, _JUMP = ("mpegts", "mpeg"), 10
MATROSKA = b"\x1a\x45\xdf\xa3"
_SEGMENT = b"\x18\x53\x80\x67"
_HEAD_BYTES = 256
_UNKNOWN_RIFF_SIZE = 2**32 - 1
_LEAST_DISTINCT_TIMES = 0.75
_EMPTY_MPEG4_PACKET = 8  # The most bytes of a packet without a frame.
_VP8_IS_SHOWN = 0x10  # A bit of a packet's first byte.

# Self-contained formats only: FFmpeg's playlists would make it open other files and URLs.
_FORMATS = "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,gif,apng,ivf,h264,hevc,yuv4mpegpipe"
_DECODERS_OF_ALPHA = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own ignore alpha.
_PADDING_PIXELS = 2**20


class PyAvVideo(Video):
    """A video that PyAV decodes, on the calling thread alone."""

    def __init__(self, blob: Blob) -> None:
        super().__init__(blob)
        self._cleanup = ExitStack()

    def open(self) -> None:
        """List the packets, which tells each frame's number and time without decoding it."""
        with self._as_bad_sample():
            packets = list(self._open_stream(io.BytesIO(self.blob.data)))
            if (
                len(packets) < len(self._stream.index_entries)
                or len(self.blob.data) < _declared_length(self.blob.data)
                or any(packet.is_corrupt for packet in packets[-1:])
            ):
                raise self.damaged("the file is truncated")
            self._stated_count = sum(not packet.is_discard for packet in packets)
            self._packets = list(dropwhile(_is_no_key_frame, packets)) or packets
            # A video that was cut without re-encoding starts with packets that are never shown.
            shown = [packet for packet in self._packets if not packet.is_discard]
            if self._starts_in_an_open_group(shown):
                start = self._first_frame(self._packets).pts
                shown = [packet for packet in shown if packet.pts >= start]
            self._set_times(list(map(self._time_of, shown)))
            if self._may_have_empty_packets():
                self.recount()

    def measure(self, file: IO[bytes]) -> Size:
        """Decode the first frame, and take the times from the file's index if it has one."""
        with self._as_bad_sample():
            packets, stream = self._open_stream(file), self._stream
            times: list[int | None] = []

            def noted(packet: Any) -> Any:
                times.append(self._time_of(packet))
                return packet

            rest = map(noted, dropwhile(_is_no_key_frame, packets))
            size = self._display_of(self._first_frame(rest)).size
            if stream.frames and len(stream.index_entries) > 1:
                times = [entry.timestamp for entry in stream.index_entries if entry.size]
            else:
                times += map(self._time_of, packets)
            self.timeline = timeline = self._timeline_of(times)
        if timeline.times is None and stream.duration:  # Trimming may hide some indexed frames.
            seconds = float(stream.duration * stream.time_base)
            count = min(timeline.frame_count, round(seconds * timeline.rate + 0.25))
            self.timeline = timeline._replace(frame_count=count)
        return size

    def recount(self) -> bool:
        """Decode every packet, to see which give a frame."""
        with self._as_bad_sample():
            self._decoder.flush_buffers()
            self._decoder.skip_frame = "DEFAULT"
            times = [frame.pts for frame in self._decode_all(self._packets)]
            self._decoder.flush_buffers()
        if has_changed := len(times) != self.timeline.frame_count:
            self._set_times(times)
        return has_changed

    @override
    def frames(self, numbers: Sequence[int]) -> Iterator[Array]:
        reformatter = VideoReformatter()
        with self._as_bad_sample():
            find = self._frames_by_seeking if self._places else self._frames_by_counting
            for frame in find(numbers):
                yield self._display_of(frame).pixels(frame, reformatter, self.blob)

    @override
    def close(self) -> None:
        self._cleanup.close()

    # Which frames there are

    def _open_stream(self, file: IO[bytes]) -> Iterator[Any]:
        self._container = self._cleanup.enter_context(_open_container(file))
        self._stream = _main_stream(self._container, file, self.blob)
        self._decoder = _open_decoder(self._stream, self.blob)
        self._is_timed = self._container.format.name not in _UNTIMED_FORMATS
        return (packet for packet in self._container.demux(self._stream) if packet.size)

    def _time_of(self, packet: Any) -> int | None:
        time: int | None = packet.pts if self._is_timed else packet.dts
        return time

    def _starts_in_an_open_group(self, shown: list[Any]) -> bool:
        """Tell whether frames come before the first key frame, and so may need what was cut."""
        times = [packet.pts for packet in (*self._packets[:1], *shown)]
        return self._is_timed and None not in times and times[:1] > sorted(times)[:1]

    def _may_have_empty_packets(self) -> bool:
        """Look for MPEG-4's frames that are not coded, and for VP8's hidden references."""
        codec = self._stream.codec_context.name
        if codec == "vp8":
            return not all(memoryview(packet)[0] & _VP8_IS_SHOWN for packet in self._packets)
        return codec == "mpeg4" and any(p.size <= _EMPTY_MPEG4_PACKET for p in self._packets)

    def _set_times(self, times: list[int | None]) -> None:
        """Set `timeline` and, if each frame has a time of its own, the places of their packets."""
        self.timeline, self._places = self._timeline_of(times), []
        places = {packet.pts: place for place, packet in enumerate(self._packets)}
        if self._is_timed and len(places.keys() & set(times) - {None}) == len(times):
            self._places = [places[time] for time in sorted(cast(list[int], times))]

    def _timeline_of(self, times: list[int | None]) -> Timeline:
        stream = self._stream
        stated = [float(rate) for rate in (stream.average_rate, stream.guessed_rate) if rate]
        # Browsers give a frame the time of the one before now and then; joined files repeat all.
        if None in times or len(set(times)) < _LEAST_DISTINCT_TIMES * len(times):
            return Timeline(len(times), stated[0] if stated else 0.0)
        seconds = np.sort(np.array(times, np.float64)) * float(stream.time_base)
        gaps = np.diff(seconds)
        if self._container.format.name in _FORMATS_WITH_JUMPS and (gaps > _JUMP).any():
            seconds = np.cumsum([0, *np.where(gaps > _JUMP, np.median(gaps), gaps)])
        return Timeline.of(seconds, stated)

    # Decoding

    def _first_frame(self, packets: Iterable[Any]) -> Any:
        frame = next(self._decode_all(packets), None)
        if frame is None:
            raise self.damaged("no frame could be decoded")
        self._decoder.flush_buffers()
        return frame

    def _display_of(self, frame: av.VideoFrame) -> Display:
        pixel_aspect = self._stream.sample_aspect_ratio or self._decoder.sample_aspect_ratio
        self.stored_size = frame.height, frame.width
        return Display.of(frame, float(pixel_aspect or 1), self.blob)

    def _frames_by_seeking(self, numbers: Sequence[int]) -> Iterator[av.VideoFrame]:
        places = [self._places[number] for number in numbers]
        wanted = {self._packets[place].pts for place in places}
        for stretch in self._stretches(places):
            for packet in (*self._packets[stretch], None):
                # The decoder drops an unwanted frame unless another one is predicted from it.
                is_wanted = packet is None or packet.pts in wanted
                self._decoder.skip_frame = "DEFAULT" if is_wanted else "NONREF"
                yield from (frame for frame in self._decode(packet) if frame.pts in wanted)
            self._decoder.flush_buffers()

    def _frames_by_counting(self, numbers: Sequence[int]) -> Iterator[av.VideoFrame]:
        wanted = set(numbers)
        counted = zip(range(numbers[-1] + 1), self._decode_all(self._packets), strict=False)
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

    def _decode_all(self, packets: Iterable[Any]) -> Iterator[av.VideoFrame]:
        return chain.from_iterable(map(self._decode, chain(packets, [None])))

    def _decode(self, packet: Any) -> list[av.VideoFrame]:
        frames: list[av.VideoFrame] = self._decoder.decode(packet)
        if any(frame.is_corrupt for frame in frames):
            raise self.damaged("a frame is corrupt")
        return frames

    @contextmanager
    def _as_bad_sample(self) -> Iterator[None]:
        try:
            yield
        except (av.FFmpegError, ValueError) as error:  # ValueError: a seek to before the start.
            raise self.damaged(getattr(error, "strerror", None) or str(error)) from None


def _is_no_key_frame(packet: Any) -> bool:
    """Tell whether a packet cannot start a video, as in a recorded broadcast."""
    return not packet.is_keyframe


# Opening a container, and choosing its track and decoder


def _open_container(file: IO[bytes]) -> Any:
    """Read a file's header, from its start."""
    file.seek(0)
    # Unless told to skip them, FFmpeg decodes the first frames only to describe the stream.
    options = {"format_whitelist": _FORMATS, "skip_frame": "all"}
    return av.open(file, "r", options=options)


def _main_stream(container: Any, file: IO[bytes], blob: Blob) -> Any:
    """Return the first of the default tracks. A thumbnail goes last, whatever it is marked as."""
    streams = [s for s in container.streams.video if not s.disposition & Disposition.attached_pic]
    if not streams:  # An audio file's cover picture does not count.
        raise blob.fault("no video stream")
    counts = Counter({stream.index: stream.frames for stream in streams})
    if len(streams) > 1 and not all(counts.values()):  # Matroska does not state them.
        position = file.tell()
        with _open_container(file) as again:
            counts = Counter(packet.stream.index for packet in again.demux() if packet.size)
        file.seek(position)
    stream = max(streams, key=lambda s: (counts[s.index] > 1, s.disposition & Disposition.default))
    if stream.codec_context is None:
        raise blob.fault("damaged video", "PyAV has no decoder for it")
    blob.check_pixel_count(stream.codec_context.height, stream.codec_context.width, "video")
    return stream


def _open_decoder(stream: Any, blob: Blob) -> Any:
    """Return a decoder that works on the calling thread alone, and reports damage."""
    decoder = stream.codec_context
    has_alpha = "alpha_mode" in map(str.lower, stream.metadata)
    if has_alpha and decoder.name in _DECODERS_OF_ALPHA and blob.decoding.transparency != "drop":
        decoder = av.CodecContext.create(_DECODERS_OF_ALPHA[decoder.name], "r")
    decoder.thread_count = 1
    # Decoders paint over damage unless told not to. H.264's marks such frames anyway, and if
    # told, takes a sound seek into an open group of pictures for damage.
    strictness = {} if decoder.name == "h264" else {"err_detect": "explode"}
    # This stops it at frames far larger than the header said. It counts its padding too.
    max_pixels = min(2 * blob.max_pixels + _PADDING_PIXELS, 2**31 - 1)
    decoder.options = strictness | {"max_pixels": str(max_pixels)}
    decoder.skip_frame = "DEFAULT"  # AV1's decoder keeps the setting that it is opened with.
    decoder.open()
    return decoder


def _declared_length(data: bytes) -> int:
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
