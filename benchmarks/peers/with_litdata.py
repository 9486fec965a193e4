"""litdata as its docs advise: the JPEG files in its own chunks, streamed through torchvision v2."""

import os
import sys
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import litdata
from litdata.streaming.serializers import JPEGSerializer, Serializer
from torch import Tensor

from benchmarks.measure import Batch, Build
from benchmarks.peers.work import Work, finish, with_simplejpeg
from benchmarks.processes import in_fork


def loaders(work: Work) -> dict[str, Build]:
    """Convert the photos, which is not timed. Their bytes stay as they are."""
    in_fork(partial(_optimize, work))
    return {
        "litdata": partial(_loader, work, JPEGSerializer()),
        "litdata, simplejpeg": partial(_loader, work, _SimpleJpegSerializer()),
    }


class _SimpleJpegSerializer(JPEGSerializer):
    def deserialize(self, data: bytes) -> Tensor:
        return with_simplejpeg(data)


def _optimize(work: Work) -> None:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Keeps its messages out of the table.
    os.environ["DATA_OPTIMIZER_CACHE_FOLDER"] = str(work.folder / "litdata-chunks")
    os.environ["DATA_OPTIMIZER_DATA_CACHE_FOLDER"] = str(work.folder / "litdata-data")
    litdata.optimize(
        partial(_stored, work.samples),
        list(range(len(work.samples))),
        str(work.folder / "litdata"),
        chunk_bytes="64MB",
        num_workers=1,
        start_method="fork",
        verbose=False,
    )


def _stored(samples: list[tuple[Path, str]], number: int) -> dict[str, Any]:
    photo, caption = samples[number]
    return {"image": litdata.Jpeg(path=str(photo)), "caption": caption}


def _loader(work: Work, decoder: Serializer) -> Iterable[Batch]:
    dataset = litdata.StreamingDataset(
        str(work.folder / "litdata"),
        cache_dir=str(work.folder / "litdata-cache"),
        serializers={"jpeg": decoder},
        shuffle=True,
        drop_last=True,
        transform=lambda sample: sample | {"image": finish(sample["image"])},
    )
    return litdata.StreamingDataLoader(
        dataset, batch_size=work.batch_size, num_workers=work.workers, persistent_workers=True
    )
