"""Making any one batch of a run again, away from the run."""

from dataclasses import replace
from itertools import islice
from typing import Any

from lit_data.datasets.layout import Batch
from lit_data.errors import LitDataError, warn
from lit_data.loading.loader import EvaluationLoader, TrainingLoader
from lit_data.loading.resuming import Resumption
from lit_data.loading.state import LoaderState
from lit_data.loading.workers import one_torch_thread
from lit_data.modules.checkpoints import SavedRun
from lit_data.plans.schedule import Position


def describe_place(step: int | None, rank: int, world_size: int, split: str) -> str:
    """Say where a batch lies in a run. Without a step, it is the next after a checkpoint."""
    when = "next after the checkpoint" if step is None else f"step {step}"
    return f"{split}, {when}, rank {rank} of {world_size}"


def training_batch(loader: TrainingLoader, step: int | None, saved: SavedRun | None) -> Batch:
    """Return the batch of a step, or by default the one that comes first or after a checkpoint."""
    state = LoaderState() if saved is None else LoaderState.from_dict(saved.state)
    resumed = loader.cursor.carry_over(state)
    warn(*resumed.warnings)
    position = resumed.state.position
    if step is not None:
        position = _position_of(step, resumed, 0 if saved is None else _steps_of(saved))
    loader.dataset.fetches_ahead = False
    return _read(loader, next(resumed.schedule.batch_parts(position, loader.sampler.rank)))


def evaluation_batch(loader: EvaluationLoader, step: int) -> Batch:
    """Return the batch of a step in a round of evaluation."""
    if step >= len(loader):
        raise LitDataError(f"This rank evaluates in steps 0 to {len(loader) - 1}; got {step}.")
    return _read(loader, next(islice(loader.sampler.batch_keys(), step, None)))


def _steps_of(saved: SavedRun) -> int:
    if saved.counts is None:
        raise LitDataError(
            "Only a Trainer's checkpoint says how many steps came before it. "
            "Give `step` or this checkpoint, not both."
        )
    return saved.counts.steps


def _position_of(step: int, resumed: Resumption, done: int) -> Position:
    schedule, reached = resumed.schedule, resumed.state.position
    if step >= done:
        return schedule.advance(reached, step - done)
    # The way back is known only if the run came straight from the start.
    straight = None if schedule.plan.batching.cursors else schedule.advance(schedule.start(), done)
    if straight is None or replace(reached, step_sizes=straight.step_sizes) != straight:
        raise LitDataError(
            f"Step {step} comes before the checkpoint, which its {done} steps did not reach with "
            f"these options on {schedule.world_size * schedule.parts} ranks. Give the run's own "
            "world size and options or, if they changed on the way, a checkpoint from before that "
            "step."
        )
    return schedule.advance(schedule.start(), step)


def _read(loader: TrainingLoader | EvaluationLoader, key: Any) -> Batch:
    with one_torch_thread():
        result = loader.dataset[key]
    if (batch := result.accept(loader.skip_counter)) is None:
        raise LitDataError(f"Every sample of this batch is bad, such as {result.skips[-1]}.")
    return batch
