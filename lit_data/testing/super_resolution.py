"""A small synthetic data set for `TextToImageDataModule` and `SuperResolutionDataModule`."""

import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image

from lit_data.families.super_resolution.buckets import ScaledBucket, buckets_of, nearest
from lit_data.plans.seeding import keyed_generator
from lit_data.testing.scenes import Scene, draw_scene

_SIZES = ((120, 128), (100, 156), (156, 100))  # Each a little off its bucket's ratio.
_FEATURE_WIDTH = 8


@dataclass(frozen=True)
class SuperResolutionFiles:
    """The paths that `write_super_resolution_data` wrote, named after the arguments for them.

    Attributes:
        meta_folder: A JSONL file for each of three buckets.
        val_meta_folder: The same for the validation images.
        image_root: The folder that the image paths start from.
        text_features: Random float16 features for both captions of each image, a row a word.
        latents: Each image's grey levels at every scale of its bucket, standing in for tokens.

    Examples:
        >>> from lit_data.testing import write_super_resolution_data
        >>> len(list(write_super_resolution_data("data").meta_folder.glob("*.jsonl")))
        3
    """

    meta_folder: Path
    val_meta_folder: Path
    image_root: Path
    text_features: Path
    latents: Path


def write_super_resolution_data(
    root: str | Path,
    *,
    images: int = 24,
    val_images: int = 7,
    resolution: str | dict[Any, Any] = "0.25M",
    seed: int = 0,
) -> SuperResolutionFiles:
    """Draw shapes on sky and grass in three aspect ratios, and write them in Infinity's layout.

    Args:
        root: The folder to write to. It is made if need be.
        images: How many training images to draw.
        val_images: How many validation images to draw.
        resolution: The DataModule's option of this name. It decides the latents' scales.
        seed: Decides the drawings.
    """
    root = Path(root).expanduser()
    files = SuperResolutionFiles(
        meta_folder=root / "splits/train",
        val_meta_folder=root / "splits/val",
        image_root=root,
        text_features=root / "text_features",
        latents=root / "latents",
    )
    buckets = buckets_of(resolution)
    for folder, count in ((files.meta_folder, images), (files.val_meta_folder, val_images)):
        lines = defaultdict(list)
        for number in range(count):
            rng = keyed_generator(seed, "aspect", folder.name, number)
            height, width = _SIZES[number % len(_SIZES)]
            bucket = buckets[nearest(buckets, [height / width])[0]]
            stem = f"images/{folder.name}/{number:06}"
            line = _write_sample(files, stem, draw_scene(rng, (height, width)), bucket, rng)
            lines[bucket.ratio].append(json.dumps(line | {"h_div_w": height / width}) + "\n")
        for ratio, texts in lines.items():
            _made(folder / f"{ratio:.3f}_{len(texts):09}.jsonl").write_text("".join(texts))
    return files


def _write_sample(
    files: SuperResolutionFiles,
    stem: str,
    scene: Scene,
    bucket: ScaledBucket,
    rng: np.random.Generator,
) -> dict[str, Any]:
    Image.fromarray(scene.image).save(_made(files.image_root / f"{stem}.jpg"), quality=92)

    details = [f"The {shape.kind} is {shape.color}." for shape in scene.shapes]
    short = scene.caption()
    long = " ".join([short, "The sky is blue.", "The grass is green.", *details])
    for kind, caption in (("short", short), ("long", long)):
        features = rng.standard_normal((len(caption.split()), _FEATURE_WIDTH)).astype(np.float16)
        np.savez(_made(files.text_features / f"{stem}.{kind}.npz"), t5_feat=features)

    grey = cv2.cvtColor(scene.image, cv2.COLOR_RGB2GRAY)
    tokens: dict[str, Any] = {
        f"scale_{number}": cv2.resize(grey, (w, h), interpolation=cv2.INTER_AREA).astype(np.int64)
        for number, (_, h, w) in enumerate(bucket.scales or [(1, *bucket.size)])
    }
    np.savez(_made(files.latents / f"{stem}.npz"), **tokens)
    return {
        "image_path": f"{stem}.jpg",
        "long_caption": long,
        "long_caption_type": "template",
        "text": short,
    }


def _made(file: Path) -> Path:
    file.parent.mkdir(parents=True, exist_ok=True)
    return file
