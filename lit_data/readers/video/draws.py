"""Which frames of a video make a clip."""

import math
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from lit_data.arrays import Array
from lit_data.errors import LitDataError
from lit_data.readers.video.timeline import Timeline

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

    @property
    def draws_rate(self) -> bool:
        """Whether clips differ in the rate that they ask for."""
        return len(set(self.rates)) > 1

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
        if self._takes_uneven_frames(video):
            return self._by_count(video).frame_numbers(Timeline(video.frame_count, 1))
        first, count = self._ticks_in_span(video)
        if self._room(video) <= 1:
            spread = np.arange(self.length) * (count - 1) // max(self.length - 1, 1)
            return video.frames_at(first + spread)
        start = first + int(self.place * (self.last_start(video) + 1))
        return video.frames_at(start + self._step(video) * np.arange(self.length))

    def last_start(self, video: Timeline) -> int:
        """Return the last tick on which the clip may start, counted from the span's first."""
        return max(0, math.floor(self._room(video) - 1))

    def delivered_rate(self, video: Timeline) -> float:
        """Return the rate at which the clip plays at the video's own speed."""
        if self._takes_uneven_frames(video):
            seconds = np.ptp(cast(Array, video.times)[self.frame_numbers(video)])
            return (self.length - 1) / float(seconds) if seconds else video.rate
        if self._room(video) > 1:
            return min(self.rate, video.rate)
        if (count := self._ticks_in_span(video)[1]) == 1:  # A still plays alike at any rate.
            return self.rate if self.rate < math.inf else video.rate
        return video.rate * (self.length - 1) / (count - 1)

    def _takes_uneven_frames(self, video: Timeline) -> bool:
        return self.rate == math.inf and video.times is not None

    def _by_count(self, video: Timeline) -> "ClipDraw":
        """Return this clip of the same frames, were they one second apart."""
        slack = _ROUNDING / video.rate
        first, stop = cast(Array, video.times).searchsorted(np.array(self.span) - slack).tolist()
        return replace(self, span=(min(first, video.frame_count - 1), stop))

    def _ticks_in_span(self, video: Timeline) -> tuple[int, int]:
        if self.span == WHOLE_VIDEO:
            return 0, video.tick_count
        first, count = frames_between(*self.span, video.tick_count, video.rate)
        return int(first), max(1, int(count))

    def _step(self, video: Timeline) -> float:
        return max(video.rate / self.rate, 1)

    def _room(self, video: Timeline) -> float:
        return self._ticks_in_span(video)[1] - self._step(video) * (self.length - 1)


def frames_between(start: Any, end: Any, frame_count: Any, rate: Any) -> tuple[Any, Any]:
    """Return the first frame shown from one second to before another, and how many are.

    It takes numbers, or arrays with one for each video.
    """
    first, stop = (np.ceil(seconds * rate - _ROUNDING) for seconds in (start, end))
    return first, np.minimum(stop, frame_count) - first


def fills(frame_counts: Array, rates: Array, length: int, rate: float) -> Array:
    """Tell which videos are long enough for a clip at the rate that it asks for."""
    return np.asarray(frame_counts - np.maximum(rates / rate, 1) * (length - 1) >= 1)
