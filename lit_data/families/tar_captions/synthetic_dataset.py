"""Samples that are painted on the spot, cheaply enough to time a model with."""

from collections.abc import Mapping, Sequence

import cv2
import numpy as np
from typing_extensions import override

from lit_data.arrays import Array, Size
from lit_data.captioned.buckets import Aspect
from lit_data.captioned.dataset import SampleOptions
from lit_data.datasets.base import LiveFields, RecordDataset, Sample
from lit_data.datasets.mixins import PairedTransformMixin
from lit_data.plans.base import Plan
from lit_data.plans.buckets import Groups
from lit_data.plans.seeding import keyed_integers
from lit_data.storage.files import Storage

_Color = tuple[int, int, int]

_CAPTION = "A {} disc on {}."
_DISCS = {"red": (220, 50, 47), "yellow": (245, 200, 30), "purple": (130, 70, 190)}
_GROUNDS = {"blue": (140, 190, 235), "green": (70, 150, 80), "grey": (120, 120, 120)}


class SyntheticCaptionDataset(PairedTransformMixin, RecordDataset):
    """A coloured disc on a plain ground. In a clip it moves, and an edit recolours it.

    The records take the buckets in turn. With `augment` the flip and the rate are random.
    """

    def __init__(
        self,
        storage: Storage,
        count: int,
        aspects: Sequence[Aspect],
        options: SampleOptions,
        augment: bool,
        edit: bool,
    ) -> None:
        super().__init__(storage)
        self.name = "synthetic" if augment else "synthetic-val"  # It keeps their images apart.
        self.count, self.augment, self.edit = count, augment, edit
        self.aspects, self.options, self.clip = aspects, options, options.clip
        self.flip = options.flip and augment

    def __len__(self) -> int:
        return self.count

    def sample_id(self, record: int) -> str:
        """Return the split's name and the record's number."""
        return f"{self.name}:{record}"

    def groups(self) -> Groups:
        """Return the records by bucket."""
        numbered = enumerate(self.aspects[: self.count])
        return {aspect.name: range(n, self.count, len(self.aspects)) for n, aspect in numbered}

    @override
    def plan(self, batch_size: int, seed: int) -> Plan:
        return self.make_plan(batch_size, seed, sync_buckets=self.options.sync_buckets)

    def load(self, record: int, rng: np.random.Generator) -> Sample:
        """Paint a record's image, which is the same in every pass but for the flip."""
        flip = self.draw_flip(rng)
        aspect = self.aspects[record % len(self.aspects)]
        size = aspect.size(self.options.image_size, self.options.multiple)
        disc, new_disc, ground_name, ends = self._scene(record)
        start, stop = 0.2 + 0.6 * np.reshape(ends, (2, 2)) / 2.0**64
        path = np.linspace(start, stop, self.clip.length if self.clip else 1)

        def painted(disc_name: str) -> Array:
            frames = _paint(size, path, _DISCS[disc_name], _GROUNDS[ground_name])
            return frames if self.clip else frames[0]

        sample: Sample = {
            "image": painted(disc),
            "caption": _CAPTION.format(disc, ground_name),
            "bucket": aspect.name,
        }
        if self.clip:
            clip = self.clip.draw(rng) if self.augment else self.clip.middle()
            sample |= {"fps": np.float32(clip.rate), "frame_index": np.arange(clip.length)}
            if self.clip.draws_rate:
                sample["requested_fps"] = sample["fps"]
        if self.edit:
            sample["edited_image"] = painted(new_disc)
            sample["edit_instruction"] = f"Make the disc {new_disc}."
        return self.mirrored(sample, ["image", "edited_image"]) if flip else sample

    @override
    def live_fields(self, record: int) -> LiveFields:
        disc, _, ground, _ = self._scene(record)
        return LiveFields([_CAPTION.format(disc, ground)], [1.0])

    @override
    def stamped_files(self, record: int) -> Mapping[str, str]:
        return {}

    def _scene(self, record: int) -> tuple[str, str, str, list[int]]:
        """Return the colours of the disc, the edited disc and the ground, and the path's ends."""
        color, ground, *ends = keyed_integers(6, self.name, record).tolist()
        disc, new_disc = (list(_DISCS)[(color + n) % len(_DISCS)] for n in range(2))
        return disc, new_disc, list(_GROUNDS)[ground % len(_GROUNDS)], ends


def _paint(size: Size, path: Array, disc: _Color, ground: _Color) -> Array:
    """Paint a frame for each centre of a path, given as shares of the width and the height."""
    height, width = size
    frames = np.tile(np.full((width, 3), ground, np.uint8), (len(path), height, 1, 1))
    for frame, (x, y) in zip(frames, path, strict=True):
        cv2.circle(frame, (int(x * width), int(y * height)), min(size) // 5, disc, cv2.FILLED)
    return frames
