"""Animated WebP, which FFmpeg cannot decode."""

from collections.abc import Iterator, Sequence
from typing import IO

import numpy as np
from PIL import ImageSequence

from lit_data.arrays import Array, Size
from lit_data.readers.images.colors import srgb_conversion, to_rgb
from lit_data.readers.images.decode import measure_image
from lit_data.readers.images.orientation import oriented, turn_for
from lit_data.readers.images.pillow import open_image
from lit_data.readers.video.base import Video
from lit_data.readers.video.timeline import Timeline

_TOO_BRIEF, _USUAL_DELAY = 10, 100  # Milliseconds. Browsers show the former for the latter.


class PillowVideo(Video):
    """An animation that Pillow decodes."""

    @staticmethod
    def can_read(head: bytes) -> bool:
        """Accept WebP."""
        return head.startswith(b"RIFF") and head[8:12] == b"WEBP"

    def open(self) -> None:
        """Decode every frame, as only then does Pillow tell how long it is shown."""
        delays = []
        with open_image(self.blob) as image:
            self.stored_size = image.height, image.width
            for frame in ImageSequence.Iterator(image):
                frame.load()
                delay = frame.info["duration"]
                delays.append((delay if delay > _TOO_BRIEF else _USUAL_DELAY) / 1000)
        self.timeline = Timeline.of(np.cumsum([0, *delays[:-1]]), [1 / delays[0]])

    def measure(self, file: IO[bytes]) -> Size:
        """Read the whole file."""
        self.blob = self.blob._replace(data=file.read())
        self.open()
        return measure_image(self.blob, upright=True)

    def frames(self, numbers: Sequence[int]) -> Iterator[Array]:
        """Yield RGB frames as they are shown, given their distinct, rising numbers."""
        to_srgb, turn = srgb_conversion(self.blob), turn_for(self.blob, upright=True)
        with open_image(self.blob) as image:
            for number in numbers:
                image.seek(number)
                yield oriented(to_rgb(image, self.blob, to_srgb), turn)

    def close(self) -> None:
        """Do nothing, as nothing stays open."""
