"""A small synthetic data set in the formats of `SubjectPromptDataModule`."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import simplejpeg
from PIL import Image

from lit_data.arrays import Size
from lit_data.families.subject.annotations import parse_annotation
from lit_data.families.subject.selection import (
    RejectedError,
    SubjectFilter,
    SubjectFraming,
    bounds_of,
    select,
    shortlist,
)
from lit_data.families.subject.writing import Members, annotation_members, write_shards
from lit_data.plans.seeding import keyed_generator
from lit_data.testing.scenes import Scene, draw_scene

Style = Literal["detector", "coco"]
_SIZES = ((120, 160), (160, 120), (128, 128), (112, 160))
_SMALLEST = SubjectFraming(64, center_crop=False, limits=SubjectFilter(min_cropped_area=250))


@dataclass(frozen=True)
class SubjectFiles:
    """What `write_subject_data` wrote. The paths are named after the arguments that take them.

    Attributes:
        shards: The folder of shards.
        backgrounds: A folder of images.
        accepted: The keys that the default filter accepts, at an `image_size` of 64 or more.
        rejected: The other keys.

    Examples:
        >>> from lit_data.testing import write_subject_data
        >>> len(write_subject_data("data", shards=2, accepted=3).accepted)
        6
    """

    shards: Path
    backgrounds: Path
    accepted: list[str]
    rejected: list[str]


def write_subject_data(
    root: str | Path,
    *,
    shards: int = 4,
    accepted: int = 6,
    rejected: int = 2,
    style: Style = "detector",
    seed: int = 0,
) -> SubjectFiles:
    """Draw shapes on sky and grass, and write them as WebDataset shards.

    Args:
        root: The folder to write to. It is made if need be.
        shards: How many shards to write.
        accepted: Samples in each shard that have a subject or two.
        rejected: Samples in each shard that are too white to be used.
        style: The kind of annotations.
        seed: Decides the drawings.
    """
    root = Path(root).expanduser()
    files = SubjectFiles(root / "shards", root / "backgrounds", [], [])
    rng = keyed_generator(seed, "subject data")

    def samples() -> Iterator[tuple[str, Members]]:
        for number in range(shards * (accepted + rejected)):
            key, usable = f"{number:06}", number % (accepted + rejected) >= rejected
            (files.accepted if usable else files.rejected).append(key)
            scene, members = _draw_usable(rng, _SIZES[number % len(_SIZES)], style)
            image = scene.image.copy()
            if not usable:
                image[scene.instances == 0] = 255
            yield key, {"jpg": simplejpeg.encode_jpeg(image, quality=90), **members}

    write_shards(samples(), files.shards, style, accepted + rejected)
    files.backgrounds.mkdir(exist_ok=True)
    for number, size in enumerate(_SIZES):
        scenery = draw_scene(rng, size, shape_count=0).image
        Image.fromarray(np.roll(scenery, number, axis=2)).save(files.backgrounds / f"{number}.jpg")
    return files


def _draw_usable(rng: np.random.Generator, size: Size, style: Style) -> tuple[Scene, Members]:
    """Draw until a scene has a subject, which most do."""
    limits = _SMALLEST.limits
    while True:
        scene = draw_scene(rng, size, shape_count=2)
        members = annotation_members(scene.instances, _content(scene, style), scene.caption())
        annotation = parse_annotation(members["json"], members["txt"], "a drawing")
        try:
            subjects = select(shortlist(annotation, size, limits), scene.instances, limits)
        except RejectedError:
            continue
        frame = _SMALLEST.frame(size, bounds_of(annotation, size))
        if _SMALLEST.usable_subjects(frame, subjects):
            return scene, members


def _content(scene: Scene, style: Style) -> dict[str, Any]:
    boxes = [(x, y, x + width, y + height) for x, y, width, height in (s.box for s in scene.shapes)]
    labels = [shape.kind for shape in scene.shapes]
    if style == "coco":
        return {"bboxes": boxes, "cat_names": labels}
    detections = [
        {"value": value, "label": label, "logit": 1 - value / 4, "box": box}
        for value, (label, box) in enumerate(zip(labels, boxes, strict=True), start=1)
    ]
    return {"caption": scene.caption(), "mask": [{"value": 0, "label": "background"}, *detections]}
