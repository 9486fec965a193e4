"""Listing a video's packets once, and then reading any of them without the rest of the file."""

from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain, dropwhile, islice
from typing import Any, NamedTuple

import av
import numpy as np
from av.packet import PacketSideData, packet_sidedata_type_from_literal
from av.stream import Discard, Disposition

from lit_data.arrays import Array
from lit_data.readers.video.file import LARGEST_READ, VideoFile
from lit_data.storage.files import Blob, Unread
from lit_data.storage.packed import PackedIndex

NO_TIME = -(2**63)
HIDDEN_TIME = NO_TIME + 1
"""Marks a packet whose frame is never shown, as PyAV cannot set FFmpeg's flag for that."""

MATROSKA = b"\x1a\x45\xdf\xa3"
MP4_BOXES = (b"ftyp", b"moov", b"mdat", b"free", b"wide", b"skip")
_SEGMENT = b"\x18\x53\x80\x67"
_UNKNOWN_RIFF_SIZE = 2**32 - 1
_MOST_BOXES, _LARGEST_PREFETCHED_INDEX = 16, 2**26

# Self-contained formats only: FFmpeg's playlists would make it open other files and URLs.
_FORMATS = "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,gif,apng,ivf,h264,hevc,yuv4mpegpipe"
# These store the order of decoding but not of display, so their frames have to be counted off.
_UNTIMED_FORMATS = ("avi", "asf", "h264", "hevc", "mpeg")
# An MP4 file's index says all that has to be known about the packets of these codecs.
_INDEXED_CODECS = ("h264", "hevc", "av1", "vp9", "mpeg4", "prores", "mjpeg", "dnxhd")

_DECODERS_OF_ALPHA = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own ignore alpha.
_DECODER_SETTINGS = (
    *("width", "height", "pix_fmt", "bits_per_coded_sample", "bits_per_raw_sample", "level"),
    *("color_range", "color_primaries", "color_trc", "colorspace", "chroma_sample_location"),
    *("field_order", "reorder_depth"),
)
_PADDING_PIXELS = 2**20
_EMPTY_MPEG4_PACKET = 8  # The most bytes of a packet without a frame.
_VP8_IS_SHOWN = 0x10  # A bit of a packet's first byte.
_LONGEST_PACKET_HEADER = 64
_FREE_GAP = 2**15  # Reading so many bytes in vain costs less than another request.
_PACKETS_AHEAD = 4
_WITHOUT_PROBING = {"analyzeduration": "1", "skip_estimate_duration_from_pts": "1"}


class Track(NamedTuple):
    """What a container says about its video, as JSON values.

    Attributes:
        format: FFmpeg's name for the container.
        stream: The video's number among the container's streams.
        is_only_video: Whether the container has no other.
        time_base: The seconds that a timestamp counts.
        rates: The frame rates that are stated, the best first.
        pixel_aspect: The width / height of a pixel, or 0 if only the decoder can tell.
        decoder: FFmpeg's name for the decoder.
        settings: The decoder's plain attributes.
        binary_settings: Those that are bytes, in hex.
        display_matrix: How the video is rotated, in hex, or an empty string.
    """

    format: str
    stream: int
    is_only_video: bool
    time_base: float
    rates: list[float]
    pixel_aspect: float
    decoder: str
    settings: dict[str, int | str | None]
    binary_settings: dict[str, str]
    display_matrix: str

    @classmethod
    def of(cls, stream: Any, blob: Blob) -> "Track":
        """Describe an open stream."""
        context, decoder = stream.codec_context, stream.codec_context.name
        has_alpha = "alpha_mode" in map(str.lower, stream.metadata)
        if has_alpha and decoder in _DECODERS_OF_ALPHA and blob.decoding.transparency != "drop":
            decoder, context = _DECODERS_OF_ALPHA[decoder], av.CodecContext.create(decoder, "r")
        binary = {"extradata": context.extradata, "codec_tag": context.codec_tag.encode("latin-1")}
        return cls(
            stream.container.format.name,
            stream.index,
            len(stream.container.streams.video) == 1,
            float(stream.time_base),
            [float(rate) for rate in (stream.average_rate, stream.guessed_rate) if rate],
            float(stream.sample_aspect_ratio or 0),
            decoder,
            {name: getattr(context, name) for name in _DECODER_SETTINGS},
            {name: value.hex() for name, value in binary.items() if value},
            context.coded_side_data.get("display_matrix", b"").hex(),
        )

    @property
    def is_timed(self) -> bool:
        """Whether packets say when their frames are shown."""
        return self.format not in _UNTIMED_FORMATS

    def time_of(self, packet: Any) -> int:
        """Return the timestamp by which a packet's frame is placed on the timeline."""
        return known_time(packet.pts if self.is_timed else packet.dts)

    def open_decoder(self, blob: Blob) -> Any:
        """Return a decoder that works on the calling thread alone, and reports damage."""
        decoder = av.CodecContext.create(self.decoder, "r")
        binary = {name: bytes.fromhex(value) for name, value in self.binary_settings.items()}
        for name, value in (self.settings | binary).items():
            if value is not None:
                setattr(decoder, name, value)
        decoder.thread_count = 1
        # Decoders paint over damage unless told not to. H.264's marks such frames anyway, and if
        # told, takes a sound seek into an open group of pictures for damage.
        strictness = {} if decoder.name == "h264" else {"err_detect": "explode"}
        # This stops it at frames far larger than the header said. It counts its padding too.
        max_pixels = min(2 * blob.max_pixels + _PADDING_PIXELS, 2**31 - 1)
        decoder.options = {**strictness, "max_pixels": str(max_pixels)}
        decoder.open()
        return decoder

    def add_rotation(self, packet: Any) -> None:
        """Put the display matrix on a packet, from where the decoder copies it to the frame."""
        if matrix := bytes.fromhex(self.display_matrix):
            make: Any = PacketSideData
            side_data = make(packet_sidedata_type_from_literal("display_matrix"), len(matrix))
            side_data.update(matrix)
            packet.set_sidedata(side_data)


def known_time(time: int | None) -> int:
    """Return a timestamp as tables hold it."""
    return NO_TIME if time is None else time


# Listing packets


class Listed(NamedTuple):
    """A new table of packets, and what is needed only to work out its timeline.

    Attributes:
        table: In the order of decoding, each packet's `offsets`, `sizes`, `pts` and `hidden`, and
            the places of the `keys`. Its `meta` has the `track`, whether the offsets lead straight
            to the packets' bytes (`is_direct`), and whether the keys are `from_index` alone.
        times: Each packet's `Track.time_of`.
        may_have_empty_packets: Whether some look as if they give no frame.
        is_intra_only: Whether the codec stores each frame by itself.
    """

    table: PackedIndex
    times: Array
    may_have_empty_packets: bool
    is_intra_only: bool


def list_packets(file: VideoFile, *, trust_index: bool) -> Listed:
    """Go through a file's packets in bounded memory.

    With `trust_index`, the demuxer of a large MP4 file is given zeros for their content.
    """
    trust_index = trust_index and isinstance(file.blob.content, Unread) and _is_plain_mp4(file)
    with open_stream(file) as stream:
        track, packets = Track.of(stream, file.blob), packets_of(stream)
        first = list(islice(packets, 1))
        keys = _indexed_keys(stream) if trust_index and first and first[0].is_keyframe else []
        file.reads_zeros = bool(keys)
        for other in stream.container.streams if keys else ():
            other.discard = Discard.default if other.index == stream.index else Discard.all
        try:
            return _listed(chain(first, packets), stream, track, file, keys)
        finally:
            file.reads_zeros = False


def _listed(
    packets: Iterable[Any], stream: Any, track: Track, file: VideoFile, indexed_keys: list[int]
) -> Listed:
    positions, offsets, pts, times, keys = (array("q") for _ in range(5))
    sizes, hidden, codec = array("I"), array("B"), stream.codec_context.name
    is_direct, may_be_empty, is_cut = True, False, False
    for place, packet in enumerate(packets):
        positions.append(-1 if packet.pos is None else packet.pos)
        sizes.append(packet.size)
        pts.append(known_time(packet.pts))
        times.append(track.time_of(packet))
        hidden.append(packet.is_discard)
        if packet.is_keyframe:
            keys.append(place)
        if is_direct := is_direct and (offset := _offset_of(packet, file)) is not None:
            offsets.append(offset or 0)
        may_be_empty, is_cut = may_be_empty or _may_be_empty(packet, codec), packet.is_corrupt
    if is_cut or len(sizes) < len(stream.index_entries) or file.blob.size < _declared_length(file):
        raise file.blob.fault("damaged video", "the file is truncated")
    arrays = {
        "offsets": np.asarray(offsets if is_direct else positions),
        "sizes": np.asarray(sizes),
        "pts": np.asarray(pts),
        "hidden": np.asarray(hidden, bool),
        "keys": np.asarray(indexed_keys or keys, np.int64),
    }
    meta = {"track": track, "is_direct": is_direct, "from_index": bool(indexed_keys)}
    is_intra_only = stream.codec_context.codec.intra_only
    return Listed(PackedIndex(arrays, meta), np.asarray(times), may_be_empty, is_intra_only)


def _offset_of(packet: Any, file: VideoFile) -> int | None:
    """Return where a packet's bytes lie, if they lie together and are all that a decoder needs."""
    start: int | None = packet.pos
    if start is None or packet.is_corrupt or any(True for _ in packet.iter_sidedata()):
        return None
    if file.reads_zeros:
        return start
    near = file.peek(start, start + _LONGEST_PACKET_HEADER + packet.size)
    opening, content = memoryview(packet)[:_LONGEST_PACKET_HEADER], memoryview(packet)
    at = near.find(opening, 0, 2 * _LONGEST_PACKET_HEADER)  # A search for all of it is slow.
    if at < 0 or not near.startswith(content, at):
        at = near.find(content)
    return start + at if at >= 0 else None


def _may_be_empty(packet: Any, codec: str) -> bool:
    """Look for MPEG-4's frames that are not coded, and for VP8's hidden references."""
    if codec == "vp8":
        return not memoryview(packet)[0] & _VP8_IS_SHOWN
    return codec == "mpeg4" and packet.size <= _EMPTY_MPEG4_PACKET


def _is_plain_mp4(file: VideoFile) -> bool:
    """Tell whether a file is an MP4 or MOV without fragments, and fetch its index in one piece."""
    start = 0
    for _ in range(_MOST_BOXES if file.head[4:8] in MP4_BOXES else 0):
        box = file.peek(start, start + 16)
        size, kind = int.from_bytes(box[:4]), box[4:8]
        size = int.from_bytes(box[8:]) if size == 1 else size or file.blob.size
        if kind == b"moof":
            return False
        if kind == b"moov":
            file.peek(start, start + min(size, _LARGEST_PREFETCHED_INDEX), ahead=0)
        if (start := start + size) >= file.blob.size:
            return True
    return False


def _indexed_keys(stream: Any) -> list[int]:
    """Return the places of the key frames, or none unless the index can be relied on."""
    codec, entries = stream.codec_context.codec, stream.index_entries
    if codec.canonical_name not in _INDEXED_CODECS:
        return []
    keys = [place for place, entry in enumerate(entries) if entry.is_keyframe]
    is_stated = codec.intra_only or len(keys) < len(entries)  # By default all count as keys.
    return keys if is_stated and keys[:1] == [0] else []


def _declared_length(file: VideoFile) -> int:
    """Return the bytes that a file says it has, or 0 if it does not say, as when it was piped."""
    # FFmpeg takes a Matroska or AVI file that is cut for a shorter video.
    if file.head.startswith(b"RIFF"):
        size = int.from_bytes(file.head[4:8], "little")
        return 0 if size == _UNKNOWN_RIFF_SIZE else 8 + size
    head, _, segment = file.head.partition(_SEGMENT)
    if not (head.startswith(MATROSKA) and segment):
        return 0
    width = 9 - segment[0].bit_length()  # Its leading zeros say how many bytes a number has.
    unknown = 2 ** (7 * width) - 1
    size = int.from_bytes(segment[:width]) & unknown
    return 0 if size == unknown else len(head) + len(_SEGMENT) + width + size


# Reading listed packets


def read_packets(file: VideoFile, table: PackedIndex, places: Sequence[int]) -> Iterator[Any]:
    """Yield the packets at some rising places of a table."""
    return (_by_offsets if table.meta["is_direct"] else _by_demuxing)(file, table, places)


def _by_offsets(file: VideoFile, table: PackedIndex, places: Sequence[int]) -> Iterator[Any]:
    for run in _runs(table, places):
        first = run[0][1]
        data = memoryview(file.peek(first, run[-1][2], ahead=0))
        for place, start, stop in run:
            packet: Any = av.Packet(stop - start)  # Only a packet of FFmpeg's own is padded.
            packet.update(data[start - first : stop - first])
            pts = HIDDEN_TIME if table["hidden"][place] else int(table["pts"][place])
            packet.pts = None if pts == NO_TIME else pts
            packet.is_keyframe = key_before(table, place) == place
            yield packet


def key_before(table: PackedIndex, place: int) -> int:
    """Return the place of the last key frame up to a place, or -1."""
    count = table["keys"].searchsorted(place, "right")
    return int(table["keys"][count - 1]) if count else -1


def _runs(table: PackedIndex, places: Sequence[int]) -> Iterator[list[tuple[int, int, int]]]:
    """Group packets into reads of which at least half is needed. Each is a place, start, stop."""
    run: list[tuple[int, int, int]] = []
    needed = 0
    for place in places:
        start, size = int(table["offsets"][place]), int(table["sizes"][place])
        longest = min(2 * (needed + size) + _FREE_GAP, LARGEST_READ)
        if run and not run[-1][2] <= start <= run[0][1] + longest - size:
            yield run
            run, needed = [], 0
        run.append((place, start, start + size))
        needed += size
    if run:
        yield run


def _by_demuxing(file: VideoFile, table: PackedIndex, places: Sequence[int]) -> Iterator[Any]:
    """Seek for as long as that gives the packets that were listed, and else go from the start."""
    done = 0
    with suppress(av.FFmpegError, IndexError):
        for packet in _demuxed(file, table, places, seeks=True):
            done += 1
            yield packet
    if done < len(places):
        yield from _demuxed(file, table, places[done:], seeks=False)


def _demuxed(
    file: VideoFile, table: PackedIndex, places: Sequence[int], *, seeks: bool
) -> Iterator[Any]:
    """Yield packets, up to the first that is not the one in the table."""
    offsets = table["offsets"]
    with _open_container(file, _WITHOUT_PROBING if seeks else {}) as container:
        stream = container.streams[Track(*table.meta["track"]).stream]
        packets, following = packets_of(stream), 0
        for run in _runs(table, places):
            if (start := run[0][1]) >= 0:  # One request, with what the demuxer looks ahead at.
                end = int(offsets[min(run[-1][0] + _PACKETS_AHEAD, len(offsets) - 1)])
                file.peek(start, min(end, start + 2 * LARGEST_READ) + _FREE_GAP, ahead=0)
            for place, start, stop in run:
                pts = int(table["pts"][place])
                if seeks and place > following and start >= 0 and pts != NO_TIME:
                    packets, following = _packets_from(stream, start, pts), place
                packet = next(islice(packets, place - following, None), None)
                if packet is None or (packet.size, known_time(packet.pts)) != (stop - start, pts):
                    return
                following = place + 1
                yield packet


def _packets_from(stream: Any, offset: int, pts: int) -> Iterator[Any]:
    if stream.container.format.name == "mpegts":  # It has no index of times.
        stream.container.seek(offset, unsupported_byte_offset=True)
    else:
        stream.container.seek(pts, stream=stream)
    return dropwhile(lambda packet: (packet.pos or 0) < offset, packets_of(stream))


# Opening a container, and choosing its track


@contextmanager
def open_stream(file: VideoFile) -> Iterator[Any]:
    """Read a file's header, and give its main video stream."""
    with _open_container(file, {}) as container:
        yield _main_stream(container, file)


def packets_of(stream: Any) -> Iterator[Any]:
    """Yield a stream's packets from where its container stands."""
    return (packet for packet in stream.container.demux(stream) if packet.size)


def _open_container(file: VideoFile, options: dict[str, str]) -> Any:
    file.seek(0)
    # Unless told to skip them, FFmpeg decodes the first frames only to describe the stream.
    return av.open(file, "r", options={"format_whitelist": _FORMATS, "skip_frame": "all"} | options)


def _main_stream(container: Any, file: VideoFile) -> Any:
    """Return the first of the default tracks. A thumbnail goes last, whatever it is marked as."""
    streams = [s for s in container.streams.video if not s.disposition & Disposition.attached_pic]
    if not streams:  # An audio file's cover picture does not count.
        raise file.blob.fault("no video stream")
    counts = Counter({stream.index: stream.frames for stream in streams})
    if len(streams) > 1 and not all(counts.values()):  # Matroska does not state them.
        position = file.tell()
        with _open_container(file, {}) as again:
            counts = Counter(packet.stream.index for packet in again.demux() if packet.size)
        file.seek(position)
    stream = max(streams, key=lambda s: (counts[s.index] > 1, s.disposition & Disposition.default))
    if stream.codec_context is None:
        raise file.blob.fault("damaged video", "PyAV has no decoder for it")
    file.blob.check_pixel_count(stream.codec_context.height, stream.codec_context.width, "video")
    return stream
