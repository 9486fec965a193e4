"""Which batches went into an optimizer step, given a Trainer's settings."""

from dataclasses import dataclass
from typing import Any

from lit_data.errors import LitDataError
from lit_data.modules.replay import SavedRun, TrainerCounts


@dataclass(frozen=True)
class Stepping:
    """Converts between optimizer steps and steps, which count batches.

    A Trainer steps its optimizer after every few batches, and at the end of each epoch.

    Attributes:
        epoch_length: The batches in an epoch.
        accumulation: The batches in a whole optimizer step.
        overfits: Whether every epoch repeats the first one's batches.
        has_max_steps: Whether `max_steps` is set. A resume then goes on with an unfinished epoch,
            even if the earlier run had ended it.
    """

    epoch_length: int
    accumulation: int
    overfits: bool = False
    has_max_steps: bool = False

    @classmethod
    def of(cls, trainer: Any, loader_length: int) -> "Stepping":
        """Read a configuration's `trainer` section."""
        limit = trainer.overfit_batches or trainer.limit_train_batches
        if isinstance(limit, float):  # As for Lightning, one above 1 is a count.
            limit = int(limit if limit > 1 else loader_length * limit)
        length = loader_length if limit is None else min(limit, loader_length)
        if length < 1 or trainer.accumulate_grad_batches < 1:
            raise LitDataError(
                "This Trainer takes no training step. Check `limit_train_batches`, "
                "`overfit_batches` and `accumulate_grad_batches`."
            )
        overfits, has_max_steps = bool(trainer.overfit_batches), trainer.max_steps != -1
        return cls(length, trainer.accumulate_grad_batches, overfits, has_max_steps)

    def steps_of(self, optimizer_step: int, saved: SavedRun | None) -> range:
        """Return the steps of an optimizer step. `saved` is the checkpoint of a resumed run."""
        if self.accumulation == 1:
            # Loggers count batches then, even where several optimizers each add to `global_step`.
            return range(optimizer_step, optimizer_step + 1)
        in_epoch = range(0, self.epoch_length, self.accumulation)
        first_step, first_optimizer_step = self._known_epoch(optimizer_step, saved)
        epochs, number = divmod(optimizer_step - first_optimizer_step, len(in_epoch))
        whole_epochs, rest = divmod(first_step, self.epoch_length)
        if epochs < 0 and (rest or first_optimizer_step != whole_epochs * len(in_epoch)):
            raise LitDataError(
                "The epochs before this checkpoint were not all alike, so optimizer step "
                f"{optimizer_step} cannot be found from it. Give one from before that step."
            )
        start = first_step + epochs * self.epoch_length
        return range(start, start + self.epoch_length)[in_epoch[number] :][: self.accumulation]

    def data_step(self, step: int) -> int:
        """Return the step of an ordinary run that has the same batch."""
        return step % self.epoch_length if self.overfits else step

    def logger_may_be_ahead(self, counts: TrainerCounts) -> bool:
        """Tell whether a run resumed here may log under a step past its `global_step`.

        Lightning may count a step twice when it goes back into an epoch, unless at a batch's end.
        """
        miscounts = self._resumes_the_epoch(counts) and not counts.at_batch_end
        return miscounts or counts.logged_steps > counts.optimizer_steps

    def _resumes_the_epoch(self, counts: TrainerCounts) -> bool:
        return self.has_max_steps or not counts.epoch_is_over

    def _known_epoch(self, optimizer_step: int, saved: SavedRun | None) -> tuple[int, int]:
        """Return the step and the optimizer step at which some epoch begins, to count from."""
        if saved is None or (counts := saved.counts) is None:
            return 0, 0
        same_epoch = optimizer_step < counts.optimizer_steps or self._resumes_the_epoch(counts)
        done = saved.state["step"] if same_epoch else 0
        return counts.steps - done, counts.optimizer_steps - done // self.accumulation
