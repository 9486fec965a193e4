"""Region distillation at the published sizes: 560, crops of 224, a teacher at 490."""

import json
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from benchmarks.baselines.region import PlainGrid, PlainPanoptic
from benchmarks.job import Job, Ours, decode_jpeg, repeated

THINGS, STUFF = 21, 4


def grid(photos: list[Path], folder: Path) -> Job:
    """Grid mode."""
    photos, annotations = repeated(photos), folder / "images.json"
    annotations.write_text(json.dumps({"images": _image_entries(photos)}))
    return Job(
        ours=Ours("RegionDistillDataModule", {"annotations": annotations, "image_root": folder}),
        baseline=PlainGrid(annotations, folder),
        decode=lambda number: decode_jpeg(photos[number % len(photos)]),
    )


def panoptic(photos: list[Path], folder: Path) -> Job:
    """Panoptic validation, with 25 segments drawn over each photo."""
    photos, annotations = repeated(photos[:200], 200), folder / "panoptic.json"
    (folder / "panoptic").mkdir()
    rng = np.random.default_rng(0)
    drawn = {
        photo: _draw_segments(photo, folder / "panoptic" / f"{number}.png", rng)
        for number, photo in enumerate(dict.fromkeys(photos))
    }
    content = {
        "images": _image_entries(photos),
        "annotations": [{"image_id": n, **drawn[photo]} for n, photo in enumerate(photos)],
        "categories": [{"id": 0, "isthing": 0}, {"id": 1, "isthing": 1}],
    }
    annotations.write_text(json.dumps(content))

    def decode(number: int) -> None:
        photo = photos[number % len(photos)]
        decode_jpeg(photo)
        Image.open(folder / "panoptic" / drawn[photo]["file_name"]).load()

    files = {"annotations": annotations, "image_root": folder, "val_annotations": annotations}
    return Job(
        ours=Ours("RegionDistillDataModule", files, "val"),
        baseline=PlainPanoptic(annotations, folder),
        decode=decode,
    )


def _image_entries(photos: list[Path]) -> list[dict]:
    return [{"id": number, "file_name": str(photo)} for number, photo in enumerate(photos)]


def _draw_segments(photo: Path, target: Path, rng: np.random.Generator) -> dict:
    """Write a PNG of bands of stuff under oval things, and return its annotation."""
    with Image.open(photo) as image:
        size = np.array(image.size)
    bands = 1 + np.arange(size[1]) * STUFF // size[1]
    ids = np.repeat(bands[:, None], size[0], axis=1).astype(np.uint8)
    for thing in range(STUFF + 1, STUFF + THINGS + 1):
        center, radii = size * rng.uniform(0.1, 0.9, 2), size * rng.uniform(0.02, 0.12, 2)
        cv2.ellipse(ids, center.astype(int), radii.astype(int), 0, 0, 360, thing, cv2.FILLED)
    Image.fromarray(np.dstack([ids, 0 * ids, 0 * ids])).save(target)
    segments = [
        {"id": i, "category_id": int(i > STUFF), "bbox": cv2.boundingRect(np.uint8(ids == i))}
        for i in np.unique(ids).tolist()
    ]
    return {"file_name": target.name, "segments_info": segments}


JOBS = {"region-grid": grid, "region-panoptic": panoptic}
