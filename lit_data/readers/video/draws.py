"""Which frames of a video make a clip."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from lit_data.arrays import Array
from lit_data.errors import LitDataError
from lit_data.readers.video.clips import Timeline

WHOLE_VIDEO = (0.0, math.inf)

_ROUNDING = 0.05  # Of a frame. Tables give a frame's time to the millisecond.


@dataclass(frozen=True)
class ClipOptions:
    """A DataModule's `clip`: how many frames, and the rates to draw from."""

    length: int
    rates: tuple[float, ...]

    @classmethod
    def parse(cls, text: str) -> "ClipOptions":
        """Read `frames:rate` or `frames:rate:rate...`."""
        length, *rates = str(text).split(":")
        try:
            options = cls(int(length), tuple(map(float, rates)))
        except ValueError:
            options = cls(0, ())
        if options.length < 1 or not rates or not all(0 < r < math.inf for r in options.rates):
            raise LitDataError(
                '`clip` must be frames and one or more rates, such as "16:8" or "16:8:12"; got '
                f"{text!r}. In YAML, put it in quotes."
            )
        return options

    def draw(self, rng: np.random.Generator) -> "ClipDraw":
        """Draw a rate and a start, both uniformly."""
        return ClipDraw(self.length, self.rates[rng.integers(len(self.rates))], rng.random())

    def middle(self) -> "ClipDraw":
        """Return the clip for evaluation: the first rate, in the middle of the video."""
        return ClipDraw(self.length, self.rates[0], 0.5)


@dataclass(frozen=True)
class ClipDraw:
    """One clip of any video.

    Attributes:
        length: How many frames it has.
        rate: The frames a second that it asks for; infinity takes every frame.
        place: Where it starts among the possible starts, at least 0 and under 1.
        span: The seconds of the video that it is taken from.
    """

    length: int
    rate: float
    place: float
    span: tuple[float, float] = WHOLE_VIDEO

    def frame_numbers(self, video: Timeline) -> Array:
        """Return the frames to read. A video that is too short is spread over the clip."""
        first, count = self._frames_in_span(video)
        if self._room(video) <= 1:
            return first + np.arange(self.length) * (count - 1) // max(self.length - 1, 1)
        start = first + int(self.place * (self.last_start(video) + 1))
        return np.rint(start + self._step(video) * np.arange(self.length)).astype(np.int64)

    def last_start(self, video: Timeline) -> int:
        """Return the last frame on which the clip may start, counted from the span's first."""
        return max(0, math.floor(self._room(video) - 1))

    def delivered_rate(self, video: Timeline) -> float:
        """Return the rate at which the clip plays at the video's own speed."""
        if self._room(video) > 1:
            return min(self.rate, video.rate)
        if (count := self._frames_in_span(video)[1]) == 1:  # A still plays alike at any rate.
            return self.rate if self.rate < math.inf else video.rate
        return video.rate * (self.length - 1) / (count - 1)

    def _frames_in_span(self, video: Timeline) -> tuple[int, int]:
        if self.span == WHOLE_VIDEO:
            return 0, video.frame_count
        first, count = frames_between(*self.span, *video)
        return int(first), max(1, int(count))

    def _step(self, video: Timeline) -> float:
        return max(video.rate / self.rate, 1)

    def _room(self, video: Timeline) -> float:
        return self._frames_in_span(video)[1] - self._step(video) * (self.length - 1)


def frames_between(start: Any, end: Any, frame_count: Any, rate: Any) -> tuple[Any, Any]:
    """Return the first frame shown from one second to before another, and how many are.

    It takes numbers, or arrays with one for each video.
    """
    first, stop = (np.ceil(seconds * rate - _ROUNDING) for seconds in (start, end))
    return first, np.minimum(stop, frame_count) - first


def fills(frame_counts: Array, rates: Array, length: int, rate: float) -> Array:
    """Tell which videos are long enough for a clip at the rate that it asks for."""
    return np.asarray(frame_counts - np.maximum(rates / rate, 1) * (length - 1) >= 1)
