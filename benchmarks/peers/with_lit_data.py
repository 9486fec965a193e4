"""Our loader on the same shards, with no buckets since the others have none."""

from pathlib import Path

import numpy as np

from benchmarks.measure import Build
from benchmarks.peers.work import SIDE, Work, key_of
from lit_data import LoaderOptions, TarCaptionDataModule
from lit_data.writers import write_tsv

NAME = "lit_data"


def loaders(work: Work) -> dict[str, Build]:
    """List the samples in a TSV, which is where we read captions from."""
    table = _write_table(work, "train.tsv", len(work.samples))
    return {NAME: lambda: _module(work, table).train_dataloader()}


def images(work: Work, count: int) -> dict[str, np.ndarray]:
    """Return the first samples, unflipped, by their captions."""
    batches = _module(work, _write_table(work, "first.tsv", count)).val_dataloader()
    pairs = (zip(batch["caption"], batch["image"], strict=True) for batch in batches)
    return {caption: image.numpy().copy() for batch in pairs for caption, image in batch}


def _module(work: Work, table: Path) -> TarCaptionDataModule:
    return TarCaptionDataModule(
        table,
        val_manifest=table,
        image_size=SIDE,
        buckets=False,
        batch_size=work.batch_size,
        num_workers=work.workers,
        loader=LoaderOptions(cache_dir=work.folder / "cache"),
    )


def _write_table(work: Work, name: str, count: int) -> Path:
    rows = [
        {"tar": work.shards[n // work.shard_size].name, "file": f"{key_of(n)}.jpg", "caption": text}
        for n, (_, text) in enumerate(work.samples[:count])
    ]
    return write_tsv(work.folder / name, rows)
