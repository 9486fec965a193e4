"""What the tests of several ways of training share."""

import textwrap

import torch
from lightning.pytorch import Callback

from lit_data import LoaderOptions
from tests.contract.training import seen
from tests.manual.pages import ROOT, blocks
from tests.toy import ToyData


def example(containing):
    """The code of one of the page's examples."""
    (code,) = (code for _, code in blocks(ROOT / "docs/strategies.md") if containing in code)
    return textwrap.dedent(code)


def first_batches(count, **options):
    """What an uninterrupted run on one rank trains on."""
    data = ToyData(loader=LoaderOptions(steps_per_epoch=count), **options)
    return [seen(batch) for batch in data.train_dataloader()]


class Recorder(Callback):
    """Keeps the batches as the model got them."""

    def __init__(self):
        self.trained, self.evaluated = [], []

    def on_train_batch_start(self, trainer, model, batch, *_):
        self.trained.append(batch)

    def on_validation_batch_start(self, trainer, model, batch, *_):
        self.evaluated.append(batch)


class Idle:
    """The steps of a model that takes any batch, for either package's LightningModule."""

    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 2)

    def training_step(self, batch):
        return self.layer(self.layer.weight.new_ones(2)).sum()

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)
