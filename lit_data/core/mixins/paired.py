"""Random transforms that several maps of a sample must share."""

from collections.abc import Iterable

import numpy as np

from lit_data.core.dataset import Sample
from lit_data.transforms.geometry import mirror


class PairedTransformMixin:
    """Flips all the maps of a sample on one coin, so that they stay aligned."""

    flip: bool

    def draw_flip(self, rng: np.random.Generator) -> bool:
        """Toss the coin. It is tossed even with `flip` off, so later draws stay the same."""
        return bool(rng.random() < 0.5) and self.flip

    @staticmethod
    def mirrored(sample: Sample, maps: Iterable[str]) -> Sample:
        """Return the sample with those of the named `[..., H, W, C]` maps that it has mirrored."""
        return sample | {name: mirror(sample[name]) for name in maps if name in sample}
