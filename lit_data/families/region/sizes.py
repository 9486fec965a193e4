"""The images that student and teacher see."""

import numbers
from dataclasses import dataclass

import numpy as np

from lit_data.arrays import Array, Size, SourceImage, in_slots
from lit_data.checks import require_choice, require_integer
from lit_data.datasets.base import Sample
from lit_data.views.description import Views, letterboxed, letterboxed_crops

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
class ViewSizes:
    """The sizes of a sample's views, and the functions that describe them.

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
    ) -> "ViewSizes":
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

    def student(self, image: SourceImage) -> Views:
        """Return the student's view."""
        return letterboxed(image, self.image_size)

    def student_and_teacher(self, image: SourceImage, prefix: str = "") -> Sample:
        """Return `image` and, if there is a teacher, `teacher_image`."""
        views = {f"{prefix}image": self.student(image)}
        if self.teacher_size is not None:
            views[f"{prefix}teacher_image"] = letterboxed(image, self.teacher_size)
        return views

    def boxes(self, xyxy: Array, size: Size, slots: int) -> Sample:
        """Return `boxes`, as fractions of the student's view, and `box_valid`."""
        scale = np.float32(self.image_size / max(size))
        fractions = xyxy.astype(np.float32) * scale / np.float32(self.image_size)
        return {
            "boxes": in_slots(np.minimum(fractions, 1), slots),  # Rounding can overshoot.
            "box_valid": np.arange(slots) < len(xyxy),
        }

    def crops(self, image: SourceImage, crop_boxes: Array, slots: int) -> Views:
        """Return so many squares, with some boxes centred in the first ones."""
        return letterboxed_crops(image, crop_boxes, self.crop_size, slots)
