"""Encoding synthetic frames as a video."""

import io
from collections.abc import Iterable, Mapping
from fractions import Fraction
from itertools import chain
from typing import Any

import av
from av.video.reformatter import VideoReformatter

from lit_data.arrays import Array


def encode_video(
    frames: Iterable[Array],
    rate: int | Fraction = 24,
    *,
    container: str = "mp4",
    codec: str = "libx264",
    options: Mapping[str, str] | None = None,
    rotation: int = 0,
) -> bytes:
    """Return the content of a video file.

    Args:
        frames: `[H, W, 3]` uint8 RGB images with even sides.
        rate: Frames a second.
        container: FFmpeg's name for the file format.
        codec: FFmpeg's name for the encoder.
        options: The encoder's options.
        rotation: Degrees by which players should turn the frames anticlockwise, as phones ask.
    """
    file, reformatter, remaining = io.BytesIO(), VideoReformatter(), iter(frames)
    first = next(remaining)
    with av.open(file, "w", format=container) as output:
        stream: Any = output.add_stream(codec, rate, options=dict(options or {}))
        encoder = stream.codec_context
        encoder.height, encoder.width = first.shape[:2]
        # No threads, here or below: they would hang workers that are forked later.
        encoder.pix_fmt, encoder.thread_count = "yuv420p", 1
        if rotation:
            stream.set_display_rotation(rotation)
        for pixels in chain([first], remaining):
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            output.mux(stream.encode(reformatter.reformat(frame, format="yuv420p", threads=1)))
        output.mux(stream.encode())
    return file.getvalue()
