"""When a video's frames are shown. Timestamps decide, as a header's rate is often wrong."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lit_data.arrays import Array

_RATE_TOLERANCE = 0.005  # As between 29.97 and 30.
_GAP_TOLERANCE = 0.05  # Many formats round each time to the millisecond.


class Timeline(NamedTuple):
    """A video's frames in time.

    Clips are laid out in ticks of `rate`. At a constant rate a tick is a frame.

    Attributes:
        frame_count: How many frames it has.
        rate: How many of them a second, or if that varies, how many most are shown at.
        times: If it varies, the second at which each frame is first shown.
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
