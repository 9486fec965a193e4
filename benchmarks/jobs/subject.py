"""Subject prompts at 512 with backgrounds, on photos with drawn masks of one subject or two."""

from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from benchmarks.baselines.subject import PlainSubjects
from benchmarks.job import Job, Ours, decode_jpeg, repeated
from lit_data.families.subject.writing import Members, annotation_members, write_shards

CAPTION = "two dogs are looking up while they stand near the toilet in the bathroom"
REJECTED_PER_ACCEPTED = 4  # As in the published data.
# Boxes as shares of the sides. A pair fits a square of a 4:3 photo, whichever way up.
ONE = [(0.25, 0.2, 0.7, 0.8)]
TWO = [(0.15, 0.15, 0.5, 0.6), (0.5, 0.35, 0.85, 0.85)]
SMALL = [(0.1, 0.1, 0.3, 0.3), (0.5, 0.5, 0.7, 0.7)]


def subjects(photos: list[Path], folder: Path) -> Job:
    """Rejected samples fail on their JSON, which is what costs the baseline least."""
    shards, backgrounds = folder / "shards", folder / "backgrounds"
    backgrounds.mkdir()
    for number, photo in enumerate(photos):
        (backgrounds / f"{number}.jpg").symlink_to(photo)
    photos = repeated(photos[:200], 200)
    write_shards(_samples(photos), shards, "photos", shard_size=100)
    files = {"shards": shards, "backgrounds": backgrounds}
    ours = Ours("SubjectPromptDataModule", files)

    def decode(number: int) -> None:
        """The image, and its backgrounds."""
        for step in range(2 + number % 2):
            decode_jpeg(photos[(number + step) % len(photos)])

    return Job(ours, PlainSubjects(shards, backgrounds), decode)


def _samples(photos: list[Path]) -> Iterator[tuple[str, Members]]:
    for number, photo in enumerate(photos):
        yield f"{number}", _members(photo, TWO if number % 2 else ONE)
        rejected = _members(photo, SMALL)
        yield from ((f"{number}_{copy}", rejected) for copy in range(REJECTED_PER_ACCEPTED))


def _members(photo: Path, shares: list[tuple[float, ...]]) -> Members:
    with Image.open(photo) as image:
        width, height = image.size
    ids, entries = np.zeros((height, width), np.uint8), [{"value": 0, "label": "background"}]
    for value, box in enumerate(np.array(shares) * (width, height, width, height), start=1):
        center, radii = (box[:2] + box[2:]) / 2, (box[2:] - box[:2]) / 2
        cv2.ellipse(ids, center.astype(int), radii.astype(int), 0, 0, 360, value, cv2.FILLED)
        entries.append({"value": value, "label": "dog", "logit": 0.5, "box": box.tolist()})
    content = {"caption": CAPTION, "mask": entries}
    return {"jpg": photo.read_bytes(), **annotation_members(ids, content, CAPTION)}


JOBS = {"subject": subjects}
