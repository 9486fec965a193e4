"""A user's family, model and transform, for configurations to name by class path."""

import json
from pathlib import Path

import numpy as np
import torch
from lightning.pytorch import LightningModule

from lit_data import (
    BadSampleError,
    BaseDataModule,
    BatchLayout,
    LoaderOptions,
    Normalization,
    RecordDataset,
)


class Squares(RecordDataset):
    def __init__(self, storage, count, bad, wide_from):
        super().__init__(storage)
        self.count, self.bad, self.wide_from = count, bad, wide_from

    def __len__(self):
        return self.count

    def sample_id(self, record):
        return f"square-{record}"

    def load(self, record, rng):
        if record in self.bad:
            raise BadSampleError(f"{record}.png", "spoilt")
        return {"image": rng.integers(0, 256, (4, 4 + (record >= self.wide_from), 3), np.uint8)}


class SquareData(BaseDataModule):
    layout = BatchLayout({"image": Normalization()})

    def __init__(
        self,
        count: int = 22,
        bad: tuple[int, ...] = (),
        wide_from: int = 10**6,
        batch_size: int = 2,
        loader: LoaderOptions = LoaderOptions(),  # noqa: B008 (frozen)
    ):
        super().__init__(batch_size=batch_size, loader=loader)
        self.arguments = count, bad, wide_from

    def build_dataset(self, split):
        return Squares(self.storage, *self.arguments) if split == "train" else None


class Diary(LightningModule):
    """Logs a number at each optimizer step, and notes the samples that went into that step."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))

    def training_step(self, batch):
        with Path(f"trained-{self.global_rank}.jsonl").open("a") as file:
            print(json.dumps([self.global_step, batch["sample_id"]]), file=file)
        self.log("last_record", float(batch["sample_id"][-1].removeprefix("square-")), batch_size=1)
        return (self.weight - batch["image"].mean()).square().sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def buggy(sample, rng):
    return sample["no such field"]
