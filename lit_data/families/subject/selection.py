"""Which samples are used, which of their boxes are subjects, and which square shows them."""

import dataclasses
import math
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Real
from typing import NamedTuple

import cv2
import numpy as np

from lit_data.arrays import Array, Size
from lit_data.checks import NonNegativeFloat, NonNegativeInt, Proportion, check_fields
from lit_data.errors import LitDataError
from lit_data.families.subject.annotations import Annotation, Candidate, Corners
from lit_data.transforms.geometry import CENTER, Place, covering_size, pick, pillow_taps, resize

Box = tuple[int, int, int, int]
"""Two corners in whole pixels: x0, y0, x1, y1."""

# A box meets the tests in this order, and a sample is rejected for the one that got furthest.
_REASONS = (
    "no boxes",
    "box area",
    "box aspect",
    "low logit",
    "unusable label",
    "label not in caption",
    "ids in box",
    "box poorly covered",
    "subject larger than box",
)


@dataclass(frozen=True, kw_only=True)
class SubjectFilter:
    """The thresholds that choose subjects. The defaults are Subject-Diffusion's.

    `summary()` names each reason after its threshold. `box poorly covered` is `min_coverage`,
    `subject larger than box` is `max_subject_area`, `unusable label` an empty one or
    `single_word_labels`, and `no subject after the crop` the last three.

    Args:
        white_level: A pixel is white if all its channels are above this, in 0..1.
        max_white_fraction: An image with a larger share of white pixels is rejected.
        min_box_area: A box's share of the image must be above this.
        max_box_area: A box's share of the image must be below this.
        min_aspect: A box's width over its height must be above this.
        max_aspect: A box's width over its height must be below this.
        min_logit: A detector's box needs a logit above this.
        single_word_labels: Whether a detector's label must be without a space.
        label_in_caption: Whether a detector's label must occur in the caption.
        min_ids: A box must hold at least so many distinct ids, the background's included.
        max_ids: A box may hold at most so many distinct ids.
        min_coverage: The commonest of those ids must cover at least this share of the box.
        max_subject_area: The subject's area in the whole image, over the box's, may reach this.
        max_overlap: A box is dropped if it shares more than this of the smaller with a kept one.
        min_cropped_area: After the crop and resize, a box needs more pixels than this.
        min_cropped_aspect: After the crop, a box's height over its width must be above this.
        max_cropped_aspect: After the crop, a box's height over its width must be below this.

    Examples:
        >>> from lit_data import SubjectFilter, SubjectPromptDataModule
        >>> from lit_data.testing import write_subject_data
        >>> files = write_subject_data("data", shards=1, accepted=6, rejected=2)
        >>> SubjectPromptDataModule(files.shards).summary()["train"].left_out
        {'too white': 2}
        >>> wider = SubjectFilter(max_white_fraction=1)
        >>> SubjectPromptDataModule(files.shards, filter=wider).summary()["train"].records
        8
    """

    white_level: Proportion = 0.9
    max_white_fraction: Proportion = 0.1
    min_box_area: NonNegativeFloat = 0.08
    max_box_area: NonNegativeFloat = 0.7
    min_aspect: NonNegativeFloat = 0.3
    max_aspect: NonNegativeFloat = 3.0
    min_logit: float = 0.3
    single_word_labels: bool = True
    label_in_caption: bool = True
    min_ids: NonNegativeInt = 2
    max_ids: NonNegativeInt = 5
    min_coverage: Proportion = 0.6
    max_subject_area: NonNegativeFloat = 1.0
    max_overlap: Proportion = 0.8
    min_cropped_area: NonNegativeFloat = 200.0
    min_cropped_aspect: NonNegativeFloat = 0.3
    max_cropped_aspect: NonNegativeFloat = 3.0

    def __post_init__(self) -> None:
        check_fields(self)
        if not isinstance(self.min_logit, Real) or math.isnan(self.min_logit):
            raise LitDataError(f"`min_logit` must be a number; got {self.min_logit!r}.")
        values = dataclasses.asdict(self)
        for name, value in values.items():
            upper = name.replace("min_", "max_")
            if value > values.get(upper, value):
                raise LitDataError(f"`{name}`, {value}, is above `{upper}`, {values[upper]}.")


class RejectedError(Exception):
    """A sound sample does not pass the filter. The message is the reason."""


class Subject(NamedTuple):
    """A selected box: its place among the annotated ones, its whole pixels, its id and label."""

    number: int
    box: Box
    id: int
    label: str


def shortlist(annotation: Annotation, size: Size, limits: SubjectFilter) -> dict[int, Candidate]:
    """Apply the tests that need no pixels. Return the boxes by number, clipped, the best first.

    Raises:
        RejectedError: If none passes.
    """
    clipped = [each._replace(box=_clipped(each.box, size)) for each in annotation.candidates]
    faults = [_annotation_fault(each, annotation.caption, size, limits) for each in clipped]
    if all(faults):
        raise RejectedError(max(map(str, faults), key=_REASONS.index, default="no boxes"))
    passed = [(number, each) for number, each in enumerate(clipped) if not faults[number]]
    return dict(sorted(passed, key=lambda pair: -_merit(pair[1])))


def select(candidates: dict[int, Candidate], ids: Array, limits: SubjectFilter) -> list[Subject]:
    """Apply the tests of the id map to a shortlist, and drop boxes that overlap a better one.

    Raises:
        RejectedError: If none is left.
    """
    subjects: list[Subject] = []
    faults = []
    for number, (corners, label, _) in candidates.items():
        box = _truncated(corners)
        counts = np.bincount(ids[box[1] : box[3], box[0] : box[2]].ravel(), minlength=2)
        subject_id = 1 + int(counts[1:].argmax())
        if fault := _id_fault(counts, np.count_nonzero(ids == subject_id), limits):
            faults.append(fault)
        elif all(
            _overlap(corners, candidates[s.number].box) <= limits.max_overlap for s in subjects
        ):
            subjects.append(Subject(number, box, subject_id, label))
    if not subjects:
        raise RejectedError(max(faults, key=_REASONS.index))
    return subjects


def is_too_white(image: Array, limits: SubjectFilter) -> bool:
    """Tell whether too much of an image is white, as in product shots and clip art."""
    darkest = float(np.count_nonzero(np.arange(256) / 255 <= limits.white_level))
    white = cv2.inRange(image, np.full(3, darkest), np.full(3, 256.0))
    return bool(np.count_nonzero(white) / white.size > limits.max_white_fraction)


def bounds_of(annotation: Annotation, size: Size) -> Box:
    """Return the box around all annotated boxes, selected or not."""
    x0, y0, x1, y1 = zip(*(each.box for each in annotation.candidates), strict=True)
    return _truncated(_clipped((min(x0), min(y0), max(x1), max(y1)), size))


def _annotation_fault(
    candidate: Candidate, caption: str, size: Size, limits: SubjectFilter
) -> str | None:
    (x0, y0, x1, y1), label, logit = candidate
    detected = logit is not None
    if not limits.min_box_area < _area(candidate.box) / math.prod(size) < limits.max_box_area:
        return "box area"
    if not limits.min_aspect < (x1 - x0) / (y1 - y0) < limits.max_aspect:
        return "box aspect"
    if logit is not None and not logit > limits.min_logit:
        return "low logit"
    if not label or (detected and limits.single_word_labels and " " in label):
        return "unusable label"
    if detected and limits.label_in_caption and label not in caption:
        return "label not in caption"
    return None


def _id_fault(counts: Array, subject_area: int | np.integer, limits: SubjectFilter) -> str | None:
    if not counts[1:].any() or not limits.min_ids <= np.count_nonzero(counts) <= limits.max_ids:
        return "ids in box"
    if counts.max() / counts.sum() < limits.min_coverage:
        return "box poorly covered"
    if subject_area / counts.sum() > limits.max_subject_area:
        return "subject larger than box"
    return None


def _merit(candidate: Candidate) -> float:
    return _area(candidate.box) if candidate.logit is None else candidate.logit


def _clipped(box: Corners, size: Size) -> Corners:
    return max(box[0], 0), max(box[1], 0), min(box[2], size[1]), min(box[3], size[0])


def _truncated(box: Corners) -> Box:
    return int(box[0]), int(box[1]), int(box[2]), int(box[3])


def _area(box: Corners) -> float:
    return max(0, box[2] - box[0]) * max(0, box[3] - box[1])


def _overlap(a: Corners, b: Corners) -> float:
    shared = max(a[0], b[0]), max(a[1], b[1]), min(a[2], b[2]), min(a[3], b[3])
    return _area(shared) / min(_area(a), _area(b))


def offset_at(place: float, low: int, high: int) -> int:
    """Pick an offset from `low` to `high` inclusive. Uniform places give uniform offsets."""
    return low + int(place * (high - low + 1))


class Frame:
    """Cuts the square out of an image: it resizes `crop_box`, and keeps the centre of that."""

    def __init__(self, crop_box: Box, side: int) -> None:
        x0, y0, x1, y1 = self.crop_box = crop_box
        height, width = self.resized = covering_size((y1 - y0, x1 - x0), (side, side))
        top, left = round((height - side) / 2), round((width - side) / 2)
        self.square = slice(top, top + side), slice(left, left + side)
        self.rows = y0 + pillow_taps(y1 - y0, height)[self.square[0]]
        self.columns = x0 + pillow_taps(x1 - x0, width)[self.square[1]]

    def image(self, image: Array) -> Array:
        """Return the square of the image, resized bilinearly."""
        x0, y0, x1, y1 = self.crop_box
        return resize(image[y0:y1, x0:x1], self.resized, "bilinear", planar=True)[self.square]

    def ids(self, ids: Array) -> Array:
        """Return the square of the id map."""
        return pick(ids, self.rows, self.columns)

    def box(self, box: Box) -> Box:
        """Return the first and last pixels that show a box, both of its corners included.

        If none do, the result ends before it starts.
        """
        x0, x1 = self.columns.searchsorted([box[0], box[2] + 1]).tolist()
        y0, y1 = self.rows.searchsorted([box[1], box[3] + 1]).tolist()
        return x0, y0, x1 - 1, y1 - 1


@dataclass(frozen=True)
class SubjectFraming:
    """Chooses each sample's square, and drops the subjects that are too small or thin in it."""

    side: int
    center_crop: bool
    limits: SubjectFilter

    def frame(self, size: Size, bounds: Box, place: Place = CENTER) -> Frame:
        """Return a square of the shorter side that holds `bounds`, or else the central one."""
        (height, width), short = size, min(size)
        tops = max(0, bounds[3] - short), min(bounds[1], height - short)
        lefts = max(0, bounds[2] - short), min(bounds[0], width - short)
        if self.center_crop or tops[0] > tops[1] or lefts[0] > lefts[1]:
            return Frame((0, 0, width, height), self.side)
        top, left = offset_at(place[0], *tops), offset_at(place[1], *lefts)
        return Frame((left, top, left + short, top + short), self.side)

    def usable_subjects(self, frame: Frame, subjects: Iterable[Subject]) -> list[Subject]:
        """Return the subjects that a frame leaves usable, with their boxes in its square."""
        carried = (subject._replace(box=frame.box(subject.box)) for subject in subjects)
        return [subject for subject in carried if self._is_usable(subject.box)]

    def _is_usable(self, box: Box) -> bool:
        width, height, limits = max(0, box[2] - box[0]), max(0, box[3] - box[1]), self.limits
        return (
            width * height > limits.min_cropped_area
            and limits.min_cropped_aspect < height / width < limits.max_cropped_aspect
        )
