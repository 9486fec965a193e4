"""Training runs that note what they were fed, stop in various ways, and resume."""

from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import torch
from lightning.pytorch import Callback, LightningModule

from tests.support import digest, quiet_trainer


class Seen(NamedTuple):
    digest: str
    ids: list[str]


def seen(batch):
    return Seen(digest(batch), batch["sample_id"])


class CrashError(Exception):
    pass


class Probe(LightningModule):
    """Its weights depend on every training batch, and on their order."""

    def __init__(self, crash_at=None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor([0.5, -0.5]))
        self.crash_at = crash_at
        self.trained, self.evaluated = [], []

    def training_step(self, batch):
        if len(self.trained) == self.crash_at:
            raise CrashError
        self.trained.append(seen(batch))
        image = batch["image"]
        return (self.weight - torch.stack([image.mean(), image.std()])).square().sum()

    def validation_step(self, batch):
        self.evaluated.append(seen(batch))

    test_step = predict_step = validation_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)


@dataclass
class Stop:
    """A checkpoint, and how many batches its rank had trained on."""

    kind: str
    path: str
    batches: int
    # Lightning stores no gradients, so those of a half-done accumulation are lost.
    on_optimizer_step: bool


class SaveEverywhere(Callback):
    def __init__(self, folder):
        self.folder, self.stops, self.pending = folder, [], False

    def save(self, kind, trainer, model):
        path = self.folder / f"{kind}-{len(model.trained)}.ckpt"
        trainer.save_checkpoint(path)
        self.stops.append(Stop(kind, str(path), len(model.trained), not self.pending))

    def on_after_backward(self, trainer, model):
        self.pending = True

    def on_before_optimizer_step(self, trainer, model, optimizer):
        self.pending = False

    def on_train_batch_end(self, trainer, model, *_):
        self.save("batch", trainer, model)

    def on_validation_end(self, trainer, model):
        if not trainer.sanity_checking:
            self.save("validation", trainer, model)

    def on_train_epoch_end(self, trainer, model):
        self.save("epoch", trainer, model)

    def on_exception(self, trainer, model, exception):
        self.save("crash", trainer, model)


def fit(data, options, checkpoint=None, callbacks=(), model=None):
    model = model or Probe()
    trainer = quiet_trainer(callbacks=list(callbacks), **options)
    trainer.fit(model, data, ckpt_path=checkpoint)
    return model, trainer


def run_with_stops(make, options, folder):
    """Return an uninterrupted run, and checkpoints of every kind on the way to its end."""
    saver = SaveEverywhere(folder)
    whole, trainer = fit(make(), options, callbacks=[saver])

    limit = "max_steps" if "max_steps" in options else "max_epochs"
    model, trainer = fit(make(), options | {limit: options[limit] // 2})
    saver.save("fit", trainer, model)

    watcher = SaveEverywhere(folder / "crashing")
    with suppress(CrashError):
        fit(make(), options, callbacks=[watcher], model=Probe(crash_at=4))
    return whole, [*saver.stops, watcher.stops[-1]]


def check_resumes(make, options, folder, every=False):
    """Resume from each kind of checkpoint, or from every one; return what the whole run saw."""
    whole, stops = run_with_stops(make, options, folder)
    if not every:
        usable = [s for s in stops if s.on_optimizer_step and s.batches < len(whole.trained)]
        by_kind = {kind: [s for s in usable if s.kind == kind] for kind in {s.kind for s in usable}}
        assert by_kind.keys() >= {"batch", "epoch", "fit", "crash"}
        stops = [found[len(found) // 2] for _, found in sorted(by_kind.items())]
    for stop in stops:
        resumed, _ = fit(make(), options, stop.path)
        assert resumed.trained == whole.trained[stop.batches :], f"{stop} with {options}"
        if stop.on_optimizer_step:
            assert torch.equal(resumed.weight, whole.weight), f"{stop} with {options}"
    return whole.trained


def scenarios(steps):
    """Trainer options that bear on resuming, for an epoch of the given length."""
    return {
        "default": {"max_epochs": 2},
        "accumulation": {"max_epochs": 2, "accumulate_grad_batches": 2},
        "val_check_interval": {"max_epochs": 2, "val_check_interval": 2},
        "limit_train_batches": {"max_epochs": 4, "limit_train_batches": 3},
        "max_steps": {"max_steps": 2 * steps + 3},
        "all": {
            "max_steps": 7,
            "accumulate_grad_batches": 2,
            "val_check_interval": 2,
            "limit_train_batches": 4,
        },
    }
