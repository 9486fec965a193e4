"""Everything that the loaders read from a Trainer, semi-private parts included."""

from typing import Any, NamedTuple, cast

import torch.distributed
from lightning.pytorch import LightningDataModule, Trainer


class Ranks(NamedTuple):
    """This process among those that share the data."""

    rank: int
    world_size: int


class TrainerLink:
    """Looks at the Trainer that a DataModule is attached to, if any, at the moment it is asked."""

    def __init__(self, datamodule: LightningDataModule) -> None:
        self._datamodule = datamodule

    @property
    def trainer(self) -> Trainer | None:
        """The attached Trainer, whether it runs or not."""
        return self._datamodule.trainer

    @property
    def running(self) -> Trainer | None:
        """The attached Trainer, while it runs."""
        trainer = self.trainer
        return trainer if trainer is not None and trainer.state.status == "running" else None

    @property
    def fitting(self) -> bool:
        """Whether `Trainer.fit` is running."""
        return self.running is not None and self.running.state.fn == "fit"

    @property
    def validates(self) -> bool:
        """Whether fitting involves validation. Without a Trainer to ask, it may."""
        return self.running is None or self.running.enable_validation

    def ranks(self) -> Ranks:
        """Return the rank as it is now. A loader may be built before the processes are launched."""
        # The strategy knows best: under model parallelism, several processes share one rank.
        if self.running is not None and (kwargs := self.running.distributed_sampler_kwargs):
            return Ranks(kwargs["rank"], kwargs["num_replicas"])
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return Ranks(torch.distributed.get_rank(), torch.distributed.get_world_size())
        return Ranks(0, 1)

    def train_loaders(self) -> list[Any]:
        """Return the loaders that the Trainer trains on, or last trained on."""
        combined = None if self.trainer is None else self.trainer.fit_loop._combined_loader
        return [] if combined is None else combined.flattened

    def trains_on(self, loader: object) -> bool:
        """Tell whether this very loader is the Trainer's, even if it has finished or crashed."""
        return any(loader is other for other in self.train_loaders())

    def drives(self, loader: object) -> bool:
        """Tell whether a running Trainer takes its training batches from this very loader."""
        return self.fitting and self.trains_on(loader)


class StepCounter:
    """Counts the batches that a Trainer has trained on from now on.

    The loader cannot count them itself: a batch that was handed out may never be trained on.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._progress = _batch_progress(trainer)
        self._processed_before: int = self._progress.total.processed
        self.overfitting = bool(cast(Any, trainer).overfit_batches)
        self.step_in_epoch: int = self._progress.current.processed
        self.steps_left = max(0, trainer.num_training_batches - self.step_in_epoch)

    def follows(self, trainer: Trainer) -> bool:
        """Tell whether it is this Trainer that is being counted."""
        return self._progress is _batch_progress(trainer)

    def __call__(self) -> int:
        """Return the count."""
        processed: int = self._progress.total.processed
        return processed - self._processed_before


def _batch_progress(trainer: Trainer) -> Any:
    return trainer.fit_loop.epoch_loop.batch_progress
