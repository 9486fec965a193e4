"""The images that student and teacher see."""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lit_data.arrays import Array, in_slots
from lit_data.checks import require_choice, require_integer
from lit_data.datasets.base import Sample
from lit_data.transforms.geometry import letterbox, letterbox_all

DIFFUSION_TEACHER = "sd_dino"
TEACHER_PATCH_SIZES = {
    "dino-B-8": 8,
    "dino-B-16": 16,
    "dinov2-B": 14,
    "dinov2-L": 14,
    "sam-B": 16,
    "sam-L": 16,
    DIFFUSION_TEACHER: 14,
}


@dataclass(frozen=True)
class Views:
    """The sizes of a sample's views, and the functions that make them.

    Attributes:
        image_size: The side of the student's view.
        crop_size: The side of each crop.
        patches: The student's patches along a side.
        teacher_size: The side of the teacher's view, if there is one.
        diffusion: Whether a diffusion model sees the image too.
    """

    image_size: int
    crop_size: int
    patches: int
    teacher_size: int | None
    diffusion: bool

    @classmethod
    def of(
        cls, image_size: int, crop_size: int, patch_size: int, teacher: str | int | None
    ) -> "Views":
        """Check the options. The teacher's view gets as many patches as the student's."""
        patch_size = require_integer("patch_size", patch_size, least=1)
        image_size = require_integer("image_size", image_size, least=patch_size)
        crop_size = require_integer("crop_size", crop_size, least=1)
        patches = image_size // patch_size
        if teacher is None:
            teacher_size = None
        elif isinstance(teacher, numbers.Integral):
            teacher_size = patches * require_integer("teacher", teacher, least=1)
        else:
            name = require_choice("teacher", str(teacher), TEACHER_PATCH_SIZES)
            teacher_size = patches * TEACHER_PATCH_SIZES[name]
        return cls(image_size, crop_size, patches, teacher_size, teacher == DIFFUSION_TEACHER)

    def student(self, image: Array) -> Array:
        """Return the student's view."""
        return letterbox(image, self.image_size)

    def student_and_teacher(self, image: Array, prefix: str = "") -> Sample:
        """Return `image` and, if there is a teacher, `teacher_image`."""
        views = {f"{prefix}image": self.student(image)}
        if self.teacher_size is not None:
            views[f"{prefix}teacher_image"] = letterbox(image, self.teacher_size)
        return views

    def boxes(self, xyxy: Array, image: Array, slots: int) -> Sample:
        """Return `boxes`, as fractions of the student's view, and `box_valid`."""
        scale = np.float32(self.image_size / max(image.shape[:2]))
        fractions = xyxy.astype(np.float32) * scale / np.float32(self.image_size)
        return {
            "boxes": in_slots(np.minimum(fractions, 1), slots),  # Rounding can overshoot.
            "box_valid": np.arange(slots) < len(xyxy),
        }

    def crops(self, cutouts: Sequence[Array], slots: int) -> Array:
        """Return `[slots, c, c, 3]` squares with the cut-outs centred in the first ones."""
        return letterbox_all(cutouts, self.crop_size, slots=slots, centered=True)


def cut_out(array: Array, crop_boxes: Array) -> list[Array]:
    """Return views of an image or a map through integer xyxy boxes."""
    return [array[y0:y1, x0:x1] for x0, y0, x1, y1 in crop_boxes.tolist()]
