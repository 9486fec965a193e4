"""Opening a container with PyAV, and choosing its track and that track's decoder."""

from collections import Counter
from typing import IO, Any

import av
from av.stream import Disposition

from lit_data.storage.files import Blob

# Self-contained formats only: FFmpeg's playlists would make it open other files and URLs.
_FORMATS = "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,gif,apng,ivf,h264,hevc,yuv4mpegpipe"
_DECODERS_OF_ALPHA = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own pass it over.
_PADDING_PIXELS = 2**20
# Titles are often not UTF-8. From release 19 on PyAV takes that in its stride, and has no option.
_RELEASE = int(av.__version__.partition(".")[0])
_LENIENT_METADATA: dict[str, Any] = {"metadata_errors": "ignore"} if _RELEASE < 19 else {}


def open_container(file: IO[bytes]) -> Any:
    """Read a file's header, from its start."""
    file.seek(0)
    # Unless told to skip them, FFmpeg decodes the first frames only to describe the stream.
    options = {"format_whitelist": _FORMATS, "skip_frame": "all"}
    return av.open(file, "r", options=options, **_LENIENT_METADATA)


def main_stream(container: Any, file: IO[bytes], blob: Blob) -> Any:
    """Return the first of the default tracks. A thumbnail goes last, whatever it is marked as."""
    streams = [s for s in container.streams.video if not s.disposition & Disposition.attached_pic]
    if not streams:  # An album's cover is none.
        raise blob.fault("no video stream")
    counts = Counter({stream.index: stream.frames for stream in streams})
    if len(streams) > 1 and not all(counts.values()):  # Matroska does not state them.
        position = file.tell()
        with open_container(file) as again:
            counts = Counter(packet.stream.index for packet in again.demux() if packet.size)
        file.seek(position)
    stream = max(streams, key=lambda s: (counts[s.index] > 1, s.disposition & Disposition.default))
    if stream.codec_context is None:
        raise blob.fault("damaged video", "PyAV has no decoder for it")
    blob.check_pixel_count(stream.codec_context.height, stream.codec_context.width, "video")
    return stream


def open_decoder(stream: Any, blob: Blob) -> Any:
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
