"""Odd videos for the tests of the video readers and of the inputs."""

import io
import tempfile
from fractions import Fraction
from pathlib import Path
from unittest.mock import patch

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from lit_data.errors import BadSampleError
from lit_data.readers.video.clips import ClipReader
from lit_data.storage.files import Storage, Unread


def unread(data, reads=None, revision="1"):
    """Hand bytes over as a large file's are. The range of each read is added to `reads`."""

    def read(start, stop):
        if reads is not None:
            reads.append(range(start, stop))
        return data[start:stop]

    return Unread(len(data), revision, read)


def read_every_way(blob, choose, backend="pyav"):
    """Read a clip, and check that reading in parts gives the same with a new and a cached table."""

    def outcome(reader, content):
        try:
            return reader.read(blob._replace(content=content), choose)
        except BadSampleError as error:
            return error

    whole = outcome(ClipReader(backend), blob.data)
    with (
        tempfile.TemporaryDirectory() as cache,
        patch.multiple("lit_data.readers.video.file", _SMALLEST_CACHED_FILE=0, _SMALLEST_READ=300),
    ):
        reader = ClipReader(backend, 60, Storage(cache_dir=Path(cache)))
        in_parts = [outcome(reader, unread(blob.data)) for _ in ("new", "cached")]
    if isinstance(whole, BadSampleError):
        assert [error.reason for error in in_parts] == [whole.reason] * 2
        raise whole
    np.testing.assert_equal(in_parts, [whole] * 2)
    return whole


def sound_only():
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as output:
        stream = output.add_stream("aac", rate=8000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 1024), np.float32), "fltp", "mono")
        frame.sample_rate = 8000
        output.mux([*stream.encode(frame), *stream.encode()])
    return file.getvalue()


def numbered(count=40):
    """Frames whose six stripes spell their number."""
    for number in range(count):
        stripes = np.array([255 * (number >> bit & 1) for bit in range(6)], np.uint8).repeat(16)
        yield np.tile(stripes[:, None], (64, 1, 3))


def numbers_in(frames):
    return ((frames[:, 32, 8::16, 0] > 127) @ (1 << np.arange(6))).tolist()


def timed_video(
    frames, times, container="mp4", codec="libx264", rate=24, form="yuv420p", **codec_settings
):
    """Encode frames that are shown at some seconds, whatever `rate` the header states."""
    file, reformatter, frames = io.BytesIO(), VideoReformatter(), list(frames)
    with av.open(file, "w", format=container) as output:
        stream = output.add_stream(codec, rate)
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        settings = {"pix_fmt": form, "thread_count": 1, "time_base": Fraction(1, 1000)}
        for name, value in (settings | codec_settings).items():
            setattr(stream.codec_context, name, value)
        for pixels, time in zip(frames, times, strict=True):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24" if pixels.shape[2] == 3 else "rgba")
            frame = reformatter.reformat(frame, format=form, threads=1)
            frame.pts, frame.time_base = round(1000 * time), Fraction(1, 1000)
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return file.getvalue()


def copied(videos, container, edit=list, default=None):
    """Copy each video's packets into a track of one file. `edit` changes each list of them."""
    file = io.BytesIO()
    with av.open(file, "w", container) as output:
        sources = [av.open(io.BytesIO(video)) for video in videos]
        tracks = [output.add_stream_from_template(each.streams.video[0]) for each in sources]
        for number, track in enumerate(tracks if default is not None else ()):
            track.disposition = int(number == default)
        for source, track in zip(sources, tracks, strict=True):
            for packet in edit([packet for packet in source.demux(video=0) if packet.size]):
                packet.stream = track
                output.mux(packet)
    return file.getvalue()
