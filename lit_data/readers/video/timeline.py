"""When a video's frames are shown, and which of them make a clip."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import numpy as np

from lit_data.arrays import Array, Size
from lit_data.errors import LitDataError

_RATE_TOLERANCE = 0.005  # As between 29.97 and 30.
_GAP_TOLERANCE = 0.05  # Many formats round each time to the millisecond.

WHOLE_VIDEO = (0.0, math.inf)

_ROUNDING = 0.05  # Of a frame. Tables give a frame's time to the millisecond.


class Timeline(NamedTuple):
    """A video's frames in time. Timestamps decide, as a header's rate is often wrong.

    Clips are laid out in ticks of `rate`. At a constant rate a tick is a frame.

    Attributes:
        frame_count: How many frames it has.
        rate: Its frames a second. If that varies, the median rate.
        times: If the rate varies, the second at which each frame is first shown.
    """

    frame_count: int
    rate: float
    times: Array | None = None

    @classmethod
    def of(cls, times: Array, stated_rates: Sequence[float]) -> "Timeline":
        """Fit a rate to some rising times. A stated rate that agrees is kept, as it is exact."""
        count, times = len(times), times - times[:1]
        if count < 2:
            return cls(count, stated_rates[0] if stated_rates else 0.0)
        mean = (count - 1) / times[-1]
        if abs(times * mean - np.arange(count)).max() < 0.5:
            tolerance = max(_RATE_TOLERANCE, min(0.5 / count, _GAP_TOLERANCE))
            return cls(count, _stated_near(mean, stated_rates, tolerance))
        usual = 1 / np.quantile(np.diff(times), 0.5, method="lower")
        return cls(count, _stated_near(usual, stated_rates, _GAP_TOLERANCE), times)

    @property
    def tick_count(self) -> int:
        """How many frames it would have at a constant `rate`."""
        if self.times is None:
            return self.frame_count
        return 1 + round(float(self.times[-1]) * self.rate)

    def frames_at(self, ticks: Array) -> Array:
        """Return the number of the frame that is shown at each of some ticks, whole or not."""
        if self.times is None:
            return np.rint(ticks).astype(np.int64)
        return np.asarray(self.times.searchsorted((ticks + 0.5) / self.rate, "right") - 1, np.int64)


def _stated_near(rate: float, stated_rates: Sequence[float], tolerance: float) -> float:
    return next((each for each in stated_rates if abs(each / rate - 1) <= tolerance), float(rate))


class Clip(NamedTuple):
    """Frames of one video.

    Attributes:
        frames: `[T, H, W, 3]` uint8 RGB.
        numbers: `[T]` int64, each frame's place in the video.
        timeline: The whole video's length and rate.
        source_size: The height and width of its frames as they are shown.
        stored_size: The same before they are rotated or stretched.
        has_true_keys: False if a key frame on the way was none, as with intra refresh. Seeking to
            it may then fail where decoding past it does not.
        is_exact: Whether they were saved without loss, as 8-bit grey or RGB.
    """

    frames: Array
    numbers: Array
    timeline: Timeline
    source_size: Size
    stored_size: Size
    has_true_keys: bool = True
    is_exact: bool = False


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
        """Tell whether the clip takes every frame of a video whose rate varies."""
        return self.rate == math.inf and video.times is not None

    def _by_count(self, video: Timeline) -> "ClipDraw":
        """Return this clip with its `span` in frame numbers, for a timeline of a frame a second."""
        slack = _ROUNDING / video.rate
        first, stop = cast(Array, video.times).searchsorted(np.array(self.span) - slack).tolist()
        return replace(self, span=(min(first, video.frame_count - 1), stop))

    def _ticks_in_span(self, video: Timeline) -> tuple[int, int]:
        if self.span == WHOLE_VIDEO:
            return 0, video.tick_count
        first, count = frames_between(*self.span, video.tick_count, video.rate)
        return int(first), max(1, int(count))

    def _step(self, video: Timeline) -> float:
        """Return the ticks from one of the clip's frames to the next."""
        return max(video.rate / self.rate, 1)

    def _room(self, video: Timeline) -> float:
        """Return on how many ticks the clip could start. Under 1, the video is too short."""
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
