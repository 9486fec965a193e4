"""Which batches went into an optimizer step, given a Trainer's settings."""

from dataclasses import dataclass
from typing import Any

from lit_data.core.checkpoints import SavedRun
from lit_data.errors import LitDataError


@dataclass(frozen=True)
class Stepping:
    """A Trainer steps its optimizer after every few batches, and at the end of each epoch.

    Attributes:
        epoch_length: The batches in an epoch.
        accumulation: The batches in a whole optimizer step.
        overfits: Whether every epoch repeats the first one's batches.
    """

    epoch_length: int
    accumulation: int
    overfits: bool

    @classmethod
    def of(cls, trainer: Any, loader_length: int) -> "Stepping":
        """Read a configuration's `trainer` section."""
        limit = trainer.overfit_batches or trainer.limit_train_batches
        if isinstance(limit, float):
            limit = int(loader_length * limit)
        length = loader_length if limit is None else min(limit, loader_length)
        if length < 1 or trainer.accumulate_grad_batches < 1:
            raise LitDataError(
                "This Trainer takes no training step. Check `limit_train_batches`, "
                "`overfit_batches` and `accumulate_grad_batches`."
            )
        return cls(length, trainer.accumulate_grad_batches, bool(trainer.overfit_batches))

    def steps_of(self, optimizer_step: int, saved: SavedRun | None) -> range:
        """Return the steps of an optimizer step, in a run that began or resumed so."""
        if self.accumulation == 1:
            # Loggers count batches then, even where several optimizers each add to `global_step`.
            return range(optimizer_step, optimizer_step + 1)
        first_step = first_optimizer_step = 0  # Of the epoch from which to count.
        if saved and saved.steps is not None and saved.optimizer_steps is not None:
            first_step = saved.steps - saved.state["step"]
            first_optimizer_step = saved.optimizer_steps - saved.state["step"] // self.accumulation
        in_epoch = range(0, self.epoch_length, self.accumulation)
        epochs, number = divmod(optimizer_step - first_optimizer_step, len(in_epoch))
        start = first_step + epochs * self.epoch_length
        return range(start, start + self.epoch_length)[in_epoch[number] :][: self.accumulation]

    def data_step(self, step: int) -> int:
        """Return the step of an ordinary run that has the same batch."""
        return step % self.epoch_length if self.overfits else step
