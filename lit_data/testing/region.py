"""A small synthetic data set in the formats of `RegionDistillDataModule`."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from PIL import Image
from pycocotools import mask as coco_mask

from lit_data.arrays import Array
from lit_data.plans.seeding import keyed_generator
from lit_data.testing.scenes import SHAPES, Scene, draw_scene
from lit_data.transforms.masks import extent

_SIZES = ((120, 160), (160, 120), (128, 128), (90, 160))
# Ids have gaps, as COCO's do.
_CATEGORY_IDS = {name: 2 * number + 1 for number, name in enumerate((*SHAPES, "sky", "grass"))}


@dataclass(frozen=True)
class RegionFiles:
    """The paths that `write_region_data` wrote. Most are named after the argument that takes them.

    Attributes:
        annotations: COCO instances.
        captions: COCO captions of the same images, to use as `annotations` in caption mode.
        image_root: The training images.
        neighbors: Two neighbours for each image.
        attention_cache: A float16 array for each image.
        val_annotations: COCO panoptic annotations.
        val_image_root: The validation images.
        val_segment_root: Their panoptic PNGs.
        class_embeddings: A random vector for each panoptic category.

    Examples:
        >>> from lit_data.testing import write_region_data
        >>> len(list(write_region_data("data", images=5).image_root.iterdir()))
        5
    """

    annotations: Path
    captions: Path
    image_root: Path
    neighbors: Path
    attention_cache: Path
    val_annotations: Path
    val_image_root: Path
    val_segment_root: Path
    class_embeddings: Path


def write_region_data(
    root: str | Path, *, images: int = 24, val_images: int = 7, seed: int = 0
) -> RegionFiles:
    """Draw shapes on sky and grass, and write them in COCO's layout.

    Args:
        root: The folder to write to. It is made if need be.
        images: How many training images to draw.
        val_images: How many panoptic images to draw.
        seed: Decides the drawings.
    """
    root = Path(root).expanduser()
    files = RegionFiles(
        annotations=root / "annotations/instances_train.json",
        captions=root / "annotations/captions_train.json",
        image_root=root / "train",
        neighbors=root / "neighbors.json",
        attention_cache=root / "attention.h5",
        val_annotations=root / "annotations/panoptic_val.json",
        val_image_root=root / "val",
        val_segment_root=root / "annotations/panoptic_val",
        class_embeddings=root / "class_embeddings.npy",
    )
    for folder in (files.image_root, files.val_image_root, files.val_segment_root):
        folder.mkdir(parents=True, exist_ok=True)

    rng = keyed_generator(seed, "region data")
    scenes = {
        number + 1: draw_scene(rng, _SIZES[number % len(_SIZES)], int(rng.integers(1, 5)))
        for number in range(images + val_images)
    }
    _write_training(files, {key: scene for key, scene in scenes.items() if key <= images}, rng)
    _write_panoptic(files, {key: scene for key, scene in scenes.items() if key > images})
    np.save(files.class_embeddings, rng.standard_normal((len(_CATEGORY_IDS), 8), np.float32))
    return files


def _write_training(files: RegionFiles, scenes: dict[int, Scene], rng: np.random.Generator) -> None:
    images = _write_images(files.image_root, scenes)
    instances: list[dict[str, Any]] = []
    captions: list[dict[str, Any]] = []
    for image_id, scene in scenes.items():
        for number, shape in enumerate(scene.shapes):
            mask = scene.instances == number + 1
            encoded = coco_mask.encode(np.asfortranarray(mask, np.uint8))
            segmentation = {"size": encoded["size"], "counts": encoded["counts"].decode()}
            entry = _segment(len(instances) + 1, shape.kind, mask)
            instances.append(entry | {"image_id": image_id, "segmentation": segmentation})
        for caption in (scene.caption(), f"A {scene.shapes[0].kind} between sky and grass."):
            captions.append({"id": len(captions) + 1, "image_id": image_id, "caption": caption})
    things = [category for category in _categories() if category["isthing"]]
    _write_json(files.annotations, images=images, annotations=instances, categories=things)
    _write_json(files.captions, images=images, annotations=captions)

    following = {str(key): [(key + step) % len(scenes) + 1 for step in (0, 1)] for key in scenes}
    _write_json(files.neighbors, **following)
    with h5py.File(files.attention_cache, "w") as cache:
        for image in images:
            cache[image["file_name"]] = rng.random((16, 16)).astype(np.float16)


def _write_panoptic(files: RegionFiles, scenes: dict[int, Scene]) -> None:
    annotations = []
    for image_id, scene in scenes.items():
        background = scene.instances == 0
        is_sky = np.arange(len(background))[:, None] < scene.horizon
        masks = [(shape.kind, scene.instances == n + 1) for n, shape in enumerate(scene.shapes)]
        masks += [("sky", background & is_sky), ("grass", background & ~is_sky)]
        id_map, segments = np.zeros(background.shape, "<u4"), []
        for number, (kind, mask) in enumerate(masks, start=1):
            id_map[mask] = segment_id = number * 0x1F2B11  # Uses all three colour channels.
            segments.append(_segment(segment_id, kind, mask))
        name = f"{image_id:012}.png"
        Image.fromarray(id_map[..., None].view(np.uint8)[..., :3]).save(
            files.val_segment_root / name
        )
        annotations.append({"image_id": image_id, "file_name": name, "segments_info": segments})
    images = _write_images(files.val_image_root, scenes)
    _write_json(
        files.val_annotations, images=images, annotations=annotations, categories=_categories()
    )


def _write_images(folder: Path, scenes: dict[int, Scene]) -> list[dict[str, Any]]:
    entries = []
    for image_id, scene in scenes.items():
        name, (height, width) = f"{image_id:012}.jpg", scene.instances.shape
        Image.fromarray(scene.image).save(folder / name, quality=92)
        entries.append({"id": image_id, "file_name": name, "height": height, "width": width})
    return entries


def _segment(segment_id: int, kind: str, mask: Array) -> dict[str, Any]:
    x0, y0, x1, y1 = extent(mask)
    return {
        "id": segment_id,
        "category_id": _CATEGORY_IDS[kind],
        "bbox": [x0, y0, x1 - x0 + 1, y1 - y0 + 1],
        "area": int(mask.sum()),
        "iscrowd": 0,
    }


def _categories() -> list[dict[str, Any]]:
    return [
        {"id": category_id, "name": name, "isthing": int(name in SHAPES)}
        for name, category_id in _CATEGORY_IDS.items()
    ]


def _write_json(path: Path, **content: Any) -> None:
    path.write_text(json.dumps(content))
