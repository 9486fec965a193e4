"""A store of each family, in the folder of `frozen_data`. Its features are the samples' draws."""

from functools import partial
from pathlib import Path

import torch

from lit_data import LoaderOptions, SuperResolutionDataModule, TextToImageDataModule
from tests.compatibility import runs
from tests.features.support import Encoder, write

FOLDER = Path(__file__).with_name("features_1")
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


def record(name):
    write(STORES[name](), FOLDER / name, variants=2, model=Encoder(draws_of))
