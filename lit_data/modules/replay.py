"""Making any one batch of a run again, away from the run."""

from dataclasses import replace
from itertools import islice
from typing import Any

from lit_data.datasets.layout import Batch
from lit_data.errors import LitDataError
from lit_data.loading.loader import EvaluationLoader, TrainingLoader
from lit_data.loading.position import LoaderState
from lit_data.loading.workers import one_torch_thread
from lit_data.modules.checkpoints import SavedRun
from lit_data.plans.schedule import Position


def describe_place(step: int | None, rank: int, world_size: int, split: str) -> str:
    """Say where a batch lies in a run. Without a step, it is the next after a checkpoint."""
    when = "next after the checkpoint" if step is None else f"step {step}"
    return f"{split}, {when}, rank {rank} of {world_size}"


def training_batch(loader: TrainingLoader, step: int | None, saved: SavedRun | None) -> Batch:
    """Return the batch of a step, or by default the one that comes first or after a checkpoint."""
    schedule = loader.sampler.schedule
    if saved is None:
        position = schedule.advance(schedule.start(), step or 0)
    else:
        position = _position_by(saved, loader, step)
    loader.dataset.fetches_ahead = False
    return _read(loader, schedule.batch_key(position, loader.sampler.rank))


def evaluation_batch(loader: EvaluationLoader, step: int) -> Batch:
    """Return the batch of a step in a round of evaluation."""
    if step >= len(loader):
        raise LitDataError(f"This rank evaluates in steps 0 to {len(loader) - 1}; got {step}.")
    return _read(loader, next(islice(loader.sampler.batch_keys(), step, None)))


def _position_by(saved: SavedRun, loader: TrainingLoader, step: int | None) -> Position:
    schedule = loader.sampler.schedule
    reached = LoaderState.from_dict(saved.state).carried_over_to(loader.cursor.fingerprint).position
    if step is None:
        return schedule.adopt(reached)
    if saved.counts is None:
        raise LitDataError(
            "Only a Trainer's checkpoint says how many steps came before it. "
            "Give `step` or this checkpoint, not both."
        )
    done = saved.counts.steps
    if step >= done:
        return schedule.advance(schedule.adopt(reached), step - done)
    # The way back is known only if the run came straight from the start.
    straight = schedule.advance(schedule.start(), done)
    if replace(reached, step_sizes=straight.step_sizes) != straight:
        raise LitDataError(
            f"Step {step} comes before the checkpoint, which its {done} steps did not reach "
            f"with these options on {schedule.world_size} ranks. Give the run's own world size "
            "and options or, if they changed on the way, a checkpoint from before that step."
        )
    return schedule.advance(schedule.start(), step)


def _read(loader: TrainingLoader | EvaluationLoader, key: Any) -> Batch:
    with one_torch_thread():
        result = loader.dataset[key]
    if (batch := result.accept(loader.skip_counter)) is None:
        raise LitDataError(f"Every sample of this batch is bad, such as {result.skips[-1]}.")
    return batch
