"""Text-to-image and super-resolution at a quarter of a megapixel."""

import json
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image

from benchmarks.baselines.super_resolution import PlainSuperResolution, PlainTextToImage
from benchmarks.job import Job, Ours, decode_jpeg, repeated
from lit_data.families.super_resolution.buckets import buckets_of

SENTENCE = "The photo shows a scene, described at about the length that a captioning model writes."


def line_for(photo: Path, sentences: int = 12) -> str:
    """Return a photo's line of metadata."""
    with Image.open(photo) as image:
        ratio = image.height / image.width
    fields = {
        "image_path": str(photo),
        "h_div_w": ratio,
        "long_caption": " ".join([SENTENCE] * sentences),
        "long_caption_type": "model",
        "text": "A photo.",
    }
    return json.dumps(fields) + "\n"


def _job(name: str, plain: Any, photos: list[Path], folder: Path) -> Job:
    photos, metadata = repeated(photos), folder / "photos.jsonl"
    metadata.write_text("".join(map(line_for, photos)))
    baseline = plain(metadata, {bucket.ratio: bucket.size for bucket in buckets_of("0.25M")})
    return Job(
        ours=Ours(name, {"meta_folder": metadata}),
        baseline=baseline,
        decode=lambda number: decode_jpeg(photos[number % len(photos)]),
        batches=baseline.batches,
    )


JOBS = {
    "text-to-image": partial(_job, "TextToImageDataModule", PlainTextToImage),
    "super-resolution": partial(_job, "SuperResolutionDataModule", PlainSuperResolution),
}
