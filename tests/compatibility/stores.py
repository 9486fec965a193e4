"""A store of each family, in the folder of `frozen_data`. Its features are the samples' draws.

Stores of format 2 know the bytes of their files, which another release of Pillow may write
otherwise. So that data is kept beside them, in `DATA`.
"""

import zipfile
from functools import partial
from pathlib import Path

import torch

from lit_data import LoaderOptions, SuperResolutionDataModule, TextToImageDataModule
from tests.compatibility import runs
from tests.features.support import Encoder, both, captioned, of_captions, of_images, write
from tests.features.test_edits import OwnData
from tests.features.test_signatures import turned

FOLDERS = {version: Path(__file__).with_name(f"features_{version}") for version in (1, 2)}
DATA = FOLDERS[2] / "data.zip"
LINES = {"resolution": runs.RESOLUTION, "crop": "random", "batch_size": 2}
STORES = {
    "region": runs.region,
    "subject": runs.subject,
    "quadruped": partial(runs.quadruped, flip=True, color_jitter=(1, 0.5, 0.1)),
    "text_to_image": partial(TextToImageDataModule, "lines", **LINES),
    "super_resolution": partial(SuperResolutionDataModule, "lines", **LINES),
    "tar_captions": runs.tar_captions,
    "captioned": partial(runs.captioned, crop="random", flip=True, loader=LoaderOptions()),
}
_DRAWN = (
    *("boxes", "subject_boxes", "subject_token_index", "mask"),
    *("crop_top_left", "flipped", "degradation", "variant"),
)


def draws_of(batch):
    """Those that no library's rounding changes by much."""
    fields = [batch[name] for name in _DRAWN if name in batch]
    tensors = [t for each in fields for t in (each.values() if isinstance(each, dict) else [each])]
    rows = [tensor.reshape(len(tensor), -1).float() for tensor in tensors]
    weighted = [row @ torch.linspace(1, 2, row.shape[1]) for row in rows]
    return {"draws": torch.stack(weighted, dim=1)}


def patterns(**options):
    options |= {"flip": True, "keep": ["score"], "transform": partial(turned, "down")}
    return captioned("patterns/list.tsv", **options)


# Stores of format 2 alone: each one's data, fields and model.
WITH_PIXELS = {
    "whole": (patterns, None, both),
    "images": (patterns, ["image"], of_images),
    "captions": (patterns, ["caption"], of_captions),
    "own": (partial(OwnData, Path("patterns")), None, both),
}


def unpack_data(folder):
    with zipfile.ZipFile(DATA) as archive:
        archive.extractall(folder)


def record_new():
    """Record what is missing. The working directory holds what `frozen_data` writes."""
    FOLDERS[2].mkdir(exist_ok=True)
    with zipfile.ZipFile(DATA, "a", zipfile.ZIP_DEFLATED) as archive:
        files = {str(p) for p in Path().glob("*/**/*") if p.is_file() and p.parts[0] != "cache"}
        for name in sorted(files - set(archive.namelist())):
            archive.write(name)
    unpack_data(Path())
    wanted = {name: (make, None, draws_of) for name, make in STORES.items()} | WITH_PIXELS
    for name, (make, fields, encode) in wanted.items():
        if not (folder := FOLDERS[2] / name).exists():
            write(make(), folder, variants=2, fields=fields, model=Encoder(encode))
            print(f"Recorded the store {name!r}")
