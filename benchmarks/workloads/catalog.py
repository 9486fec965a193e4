"""The workloads: what each one reads, what it makes of that, and which peers run beside it."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import torch

from benchmarks import inputs
from benchmarks.inputs import Input
from benchmarks.job import Ours

CLIP_FRAMES, CLIP_RATE = 16, 8


@dataclass(frozen=True)
class Workload:
    """One kind of training data, and the batches to make of it.

    Attributes:
        input: The data.
        side: That of the square images or frames in a batch.
        batch_size: Samples in a batch.
        peers: The other libraries' loaders, by their names in `benchmarks.peers.PEERS`.
        table: The table that it belongs to.
        crop: A `center` or `random` square is resized, and a `patch` is not.
        degraded: Whether a patch's low-quality copy is made, and not read.
        features: The shapes of stored bf16 features, which then take the images' place.
        workers: The loading processes.
        least_samples: How many samples a turn takes at least, where their costs vary widely.
    """

    input: Input
    side: int
    batch_size: int
    peers: tuple[str, ...]
    table: Literal["uncached", "setup", "cached"] = "uncached"
    crop: Literal["center", "random", "patch"] = "center"
    degraded: bool = False
    features: dict[str, tuple[int, ...]] = field(default_factory=dict)
    workers: int = 0
    least_samples: int = 1

    def ours(self, data: Path | str, **more: Any) -> Ours:
        """Return our loader of the input at a path or URL. Its seed is the round's."""
        name, arguments = "CaptionedDataModule", {"data": data}
        if self.crop == "patch":
            name = "SuperResolutionDataModule"
            arguments = {"meta_folder": f"{data}/high", "resolution": {1.0: (self.side, self.side)}}
            if not self.degraded:
                arguments |= {"low_quality_root": f"{data}/low", "enlarge": False}
        else:
            arguments |= {"image_size": self.side, "buckets": False}
        if self.input.seconds:
            arguments |= {"frames": CLIP_FRAMES, "fps": CLIP_RATE}
        seed = torch.initial_seed() % 2**32
        arguments |= {"crop": self.crop, "flip": not self.features, "seed": seed}
        return Ours(name, arguments | more, options={"srgb": False})


# Each count is a multiple of its batch sizes, so that a pass visits every sample.
_2K, _720P = (2040, 1356), (1280, 720)
_SHARDS = Input("shards", 10_240, inputs.as_shards, size=(256, 256))
_TINY = Input("tiny", 51_200, inputs.as_parquet, "png", (32, 32))
_PHOTOS = Input("photos", 2048, inputs.as_shards)
_JPEGS = Input("jpeg", 64, inputs.as_files, size=(4032, 3024))
_WEBPS = Input("webp", 128, inputs.as_files, "webp", _2K)
_PNGS = Input("png", 48, inputs.as_files, "png", _2K)
_PAIRS = Input("pairs", 48, inputs.as_pairs, "png", _2K)
_LONG_VIDEOS = Input("long-videos", 4, inputs.as_videos, "mp4", _720P, seconds=600)
_SHORT_VIDEOS = Input("short-videos", 24, inputs.as_videos, "mp4", _720P, seconds=10)
_TREE = Input("tree", 100_000, inputs.as_links)

_OF_TARS = ("DALI", "LitData", "webdataset")
_OF_FILES = ("torchcodec", "OpenCV", "pyvips")
_OF_ARRAYS = ("memmap", "Mosaic", "LitData, arrays")
_RESIZED, _CUT = "memmap, pre-resized", "LMDB, pre-cut"


def _stored(count: int, batch_size: int, peers: tuple[str, ...], **more: Any) -> Workload:
    """Return a workload of latents and more features, which are swept from small images."""
    images = Input("swept", count, inputs.as_shards, size=(32, 32))
    return Workload(images, 32, batch_size, peers, features={"latents": (4, 32, 32)} | more)


def _cached(*arguments: Any, **more: Any) -> Workload:
    return Workload(*arguments, table="cached", **more)


_PATCHES = _cached(_PAIRS, 256, 8, (_CUT,), crop="patch")

WORKLOADS = {
    "shards-256": Workload(_SHARDS, 256, 256, _OF_TARS),
    "parquet-32": Workload(_TINY, 32, 512, ("datasets", "LitData")),
    "latents": _stored(20_480, 256, _OF_ARRAYS),
    "latents-77x768": _stored(4096, 256, _OF_ARRAYS[:2], text_features=(77, 768)),
    "latents-512x4096": _stored(256, 32, _OF_ARRAYS[:2], text_features=(512, 4096)),
    "video-10min": Workload(_LONG_VIDEOS, 256, 2, ("torchcodec, clips",), least_samples=24),
    "webp-512": Workload(_WEBPS, 512, 4, _OF_FILES, workers=1),
    "png-1024": Workload(_PNGS, 1024, 4, _OF_FILES, workers=1),
    "jpeg-512": Workload(_JPEGS, 512, 4, ("simplejpeg", "DALI")),
    "photos-256": Workload(_PHOTOS, 256, 32, _OF_TARS),
    "setup": Workload(_TREE, 256, 32, ("Pillow scan",), table="setup"),
    "cached-jpeg-1024": _cached(_JPEGS, 1024, 4, (_RESIZED,)),
    "cached-webp-512": _cached(_WEBPS, 512, 4, (_RESIZED,)),
    "cached-jpeg-crop": _cached(_JPEGS, 1024, 4, ("simplejpeg",), crop="random"),
    "cached-png-1024": _cached(_PNGS, 1024, 4, (_RESIZED,)),
    "cached-pairs": _PATCHES,
    "cached-degraded": replace(_PATCHES, degraded=True),
    "cached-photos-256": _cached(_PHOTOS, 256, 32, (_RESIZED,)),
    "cached-video-10s": _cached(_SHORT_VIDEOS, 256, 2, ("torchcodec, clips",), least_samples=24),
}


@dataclass(frozen=True)
class Task:
    """A workload whose input is written.

    Attributes:
        work: The workload.
        data: The input's folder. Peers keep their own copies beside it.
        scratch: An empty folder for caches, which is deleted after the workload.
    """

    work: Workload
    data: Path
    scratch: Path
