"""Where training stands: all that decides the batch on which a run resumes.

An `Epoch` moves a state on, once a `Resumer` has carried it over to the present run. A DataModule's
`PositionTracker` knows which epoch is the run's, and each loader's `LoaderCursor` decides where its
next epoch begins.
"""

import weakref
from dataclasses import dataclass, replace
from typing import Any

from lightning.pytorch import Trainer

from lit_data.errors import warn
from lit_data.loading.lightning import StepCounter, TrainerLink, recount_epoch
from lit_data.loading.resuming import Resumer, Resumption
from lit_data.loading.samplers import TrainingSampler
from lit_data.loading.state import LoaderState
from lit_data.plans.schedule import Position
from lit_data.rules import Rules

_NO_STATE = (
    "The Trainer has trained before, but no position in this data was loaded, so the data starts "
    "from its beginning. Lightning finds the position in a checkpoint by the DataModule's class "
    "name; after a renaming, call `data.load_state_dict(checkpoint[old_name])` before `fit`."
)


@dataclass
class Epoch:
    """One iteration of a training loader.

    Attributes:
        start: Where the iteration begins.
        steps: How many batches it has.
        counter: The Trainer's count of steps, if one drives the loader.
        handed_out: The loader's own count.
    """

    start: Resumption
    steps: int
    counter: StepCounter | None = None
    handed_out: int = 0

    def state(self) -> LoaderState:
        """Return the place of the next batch to train on."""
        done = min(
            self.steps, self.counter.count(self.handed_out) if self.counter else self.handed_out
        )
        state = self.start.after(done).state
        if done == self.steps:
            return replace(state, epoch=state.epoch + 1, step=0)
        return replace(state, step=state.step + done)


class PositionTracker:
    """What a DataModule's training loaders share.

    A Trainer's run and a plain loop are tracked apart, so that a peek at a batch in a notebook or
    a callback never moves the run on.

    Attributes:
        link: The way to the Trainer.
        loaded: The state loaded last. Loaders notice a new one by its identity.
        restart: Where a new loader starts: at `loaded`, or after the last whole plain epoch.
        trainer_epoch: The epoch that a Trainer began last.
    """

    def __init__(self, link: TrainerLink, rules: Rules) -> None:
        self.link = link
        self.load(LoaderState(rules=rules))

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_plain_cursor": None}

    def load(self, state: LoaderState) -> None:
        """Go on from a state."""
        self.loaded = self.restart = state
        self._plain_epoch: Epoch | None = None
        self._plain_cursor: weakref.ref[LoaderCursor] | None = None
        self.trainer_epoch: Epoch | None = None

    def follow(self, cursor: "LoaderCursor", epoch: Epoch) -> None:
        """Take note of a batch that a loader has handed out outside a Trainer."""
        followed = self._plain_cursor and self._plain_cursor()
        if followed not in (None, cursor) and epoch.handed_out == 1:
            return  # Ignore a second loader's first batch: it may be a peek.
        self._plain_epoch, self._plain_cursor = epoch, weakref.ref(cursor)
        if epoch.handed_out == epoch.steps:
            self.restart = epoch.state()

    def state(self) -> LoaderState:
        """Return what a checkpoint should store."""
        cursors = (getattr(loader, "cursor", None) for loader in self.link.train_loaders())
        if self.link.trainer and any(getattr(each, "tracker", None) is self for each in cursors):
            return self.trainer_state(self.link.trainer)
        return self._plain_epoch.state() if self._plain_epoch else self.restart

    def trainer_state(self, trainer: Trainer) -> LoaderState:
        """Return where a Trainer stands. Before its first step, that is the loaded state."""
        epoch = self.trainer_epoch
        if epoch is None:
            return self.loaded
        # A second Trainer without a checkpoint is a new run.
        is_same_run = epoch.counter and epoch.counter.follows(trainer)
        return epoch.state() if is_same_run else LoaderState(rules=self.loaded.rules)


class LoaderCursor:
    """One training loader's way through the plan."""

    def __init__(
        self, tracker: PositionTracker, sampler: TrainingSampler, resumer: Resumer
    ) -> None:
        self.tracker = tracker
        self.sampler = sampler
        self._resumer = resumer
        self._loaded = tracker.loaded
        self._epoch: Epoch | None = None
        self._epoch_shift: int | None = None

    def carry_over(self, state: LoaderState) -> Resumption:
        """Put a state in terms of this loader's plan and the present ranks."""
        return self._resumer.carry_over(state, self.sampler.num_replicas)

    def epoch_length(self) -> int:
        """Count an epoch's steps. A run whose batches are split among more ranks keeps its own."""
        trainer = self.tracker.link.trainer if self.tracker.link.fitting else None
        state = self.tracker.trainer_state(trainer) if trainer else self.plain_state()
        if self.sampler.steps_per_epoch or state.batching == self.sampler.plan.batching:
            return len(self.sampler)
        return self.carry_over(state).schedule.steps_per_pass

    def recount_epoch(self, trainer: Trainer) -> None:
        """Correct a resuming Trainer's count of steps if the batch size or world size changed."""
        loaded = self.tracker.loaded
        if trainer.fit_loop.restarting and not self.sampler.steps_per_epoch:
            resumed = self.carry_over(loaded)
            if resumed.steps_done is not None:
                steps = resumed.schedule.steps_per_pass
                recount_epoch(trainer, resumed.steps_done if loaded.step else None, steps)

    def begin_trainer_epoch(self) -> Epoch:
        """Begin where the Trainer's own count of steps says that the run is."""
        trainer = self.tracker.link.trainer
        assert trainer is not None
        counter, reached = StepCounter(trainer), self.tracker.trainer_state(trainer)
        if counter.steps_before and not reached.fingerprint:
            warn(_NO_STATE)
        if reached.fingerprint and not reached.sources:  # Earlier formats did not count the steps.
            reached = replace(reached, steps_taken=counter.steps_before)
        resumed, step = self._carry_over_and_warn(reached), counter.step_in_epoch
        if counter.overfitting:  # Every epoch shows the first batches.
            resumed = resumed.from_start(step)
        start = resumed.with_state(epoch=trainer.current_epoch, step=step)
        steps = int(min(self._length_of(resumed), counter.steps_left))
        if (
            reached.step
            and counter.is_past_last_batch
            and resumed.steps_done == start.state.pass_steps
        ):
            steps = 0  # The rest of the pass fills no step of the new size.
        epoch = self.tracker.trainer_epoch = Epoch(start, steps, counter)
        return epoch

    def begin_plain_epoch(self) -> Epoch:
        """Begin where this loader stopped, or where a state that was loaded since says."""
        if self._loaded is not self.tracker.loaded:
            self._loaded, self._epoch, self._epoch_shift = self.tracker.loaded, None, None
        resumed = self._carry_over_and_warn(self.plain_state())
        start, length = resumed.state, self._length_of(resumed)
        if start.step and resumed.steps_done is not None and not self.sampler.steps_per_epoch:
            start = replace(start, step=resumed.steps_done)
        # An epoch that was left early is over, and so is a loaded one longer than ours.
        if (self._epoch and start.step) or start.step >= length:
            start = replace(start, epoch=start.epoch + 1, step=0)
        if (epoch := self._requested_epoch(start)) != start.epoch:
            resumed = resumed.from_start(epoch * length)
            start = replace(resumed.state, epoch=epoch, step=0)
        self._epoch = Epoch(Resumption(start, resumed.schedule), length - start.step)
        return self._epoch

    def hand_out(self, epoch: Epoch) -> None:
        """Count a batch of an epoch."""
        epoch.handed_out += 1
        if epoch.counter is None and self._loaded is self.tracker.loaded:
            self.tracker.follow(self, epoch)

    def plain_state(self) -> LoaderState:
        """Return the place of this loader's next batch outside a Trainer."""
        if self._epoch and self._loaded is self.tracker.loaded:
            return self._epoch.state()
        return self.tracker.restart

    def _carry_over_and_warn(self, state: LoaderState) -> Resumption:
        resumed = self.carry_over(state)
        resumed.report(self.sampler.rank)
        return resumed

    def _length_of(self, resumed: Resumption) -> int:
        return int(self.sampler.steps_per_epoch or resumed.schedule.steps_per_pass)

    def _requested_epoch(self, start: LoaderState) -> int:
        """Return the epoch that `set_epoch` asked for, or else the one that comes next."""
        requested, self.sampler.requested_epoch = self.sampler.requested_epoch, None
        if requested is None:
            return start.epoch
        if self._epoch_shift is None:
            # Fabric counts from 0 for each new loader, even after a resume.
            under_way = self._epoch is None and self.tracker.restart.position != Position()
            self._epoch_shift = start.epoch - requested if under_way else 0
        return max(0, requested + self._epoch_shift)
