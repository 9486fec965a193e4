"""Everything that the loaders read from a Trainer, semi-private parts included."""

from typing import Any, NamedTuple, cast

import torch.distributed
from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.loops.fetchers import _DataLoaderIterDataFetcher


class Ranks(NamedTuple):
    """This process among those that share the data."""

    rank: int
    world_size: int


class TrainerLink:
    """Looks at the Trainer that a DataModule is attached to, if any, at the moment it is asked.

    With `fixed_ranks` it plays one rank of a run that is not there.
    """

    def __init__(self, datamodule: LightningDataModule, fixed_ranks: Ranks | None = None) -> None:
        self._datamodule = datamodule
        self._fixed_ranks = fixed_ranks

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
    def may_resume(self) -> bool:
        """Whether a state loaded now is for training. Lightning also loads one to evaluate it."""
        return self.running is None or self.fitting

    @property
    def validates(self) -> bool:
        """Whether fitting involves validation. Without a Trainer to ask, it may."""
        return self.running is None or self.running.enable_validation

    def ranks(self) -> Ranks:
        """Return the rank as it is now. A loader may be built before the processes are launched."""
        if self._fixed_ranks:
            return self._fixed_ranks
        # The strategy knows best: under model parallelism several processes share one rank, and a
        # single device works alone even if an earlier run has left its process group behind.
        if self.running is not None:
            kwargs = self.running.distributed_sampler_kwargs
            return Ranks(kwargs["rank"], kwargs["num_replicas"]) if kwargs else Ranks(0, 1)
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

    def drives(self, iterator: object) -> bool:
        """Tell whether a running Trainer takes its training batches from this very iterator."""
        combined = None if self.running is None else self.running.fit_loop._combined_loader
        mode = None if combined is None else combined._iterator
        return mode is not None and any(iterator is other for other in mode.iterators)


class StepCounter:
    """Counts the batches that a Trainer has trained on from now on.

    The loader cannot count them itself: a batch that was handed out may never be trained on.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._progress = _batch_progress(trainer)
        self.steps_before: int = self._progress.total.processed
        # `training_step(dataloader_iter)` takes any number of batches in a step.
        self._model_fetches = isinstance(trainer.fit_loop._data_fetcher, _DataLoaderIterDataFetcher)
        self.overfitting = bool(cast(Any, trainer).overfit_batches)
        self.step_in_epoch: int = self._progress.current.processed
        self.steps_left = max(0, trainer.num_training_batches - self.step_in_epoch)

    def follows(self, trainer: Trainer) -> bool:
        """Tell whether it is this Trainer that is being counted."""
        return self._progress is _batch_progress(trainer)

    def count(self, handed_out: int) -> int:
        """Return the count, given how many batches the loader has handed out."""
        if self._model_fetches:
            return handed_out
        processed: int = self._progress.total.processed
        return processed - self.steps_before


def _batch_progress(trainer: Trainer) -> Any:
    return trainer.fit_loop.epoch_loop.batch_progress
