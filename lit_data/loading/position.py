"""Where training stands: all that decides the batch on which a run resumes.

From top to bottom: a `LoaderState` is what a checkpoint stores, and an `Epoch` moves one on. A
DataModule's `PositionTracker` knows which epoch is the run's, and each loader's `LoaderCursor`
decides where its next epoch begins.
"""

import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from lightning.pytorch import Trainer

from lit_data.errors import LitDataError, warn
from lit_data.loading.samplers import TrainingSampler
from lit_data.loading.trainer_link import StepCounter, TrainerLink
from lit_data.plans.schedule import Position, Schedule, StepSize

FORMAT_VERSION = 1
_NO_STATE = (
    "The Trainer has trained before, but no position in this data was loaded, so the data starts "
    "from its beginning. Lightning finds the position in a checkpoint by the DataModule's class "
    "name; after a renaming, call `data.load_state_dict(checkpoint[old_name])` before `fit`."
)

Fingerprint = Mapping[str, int | str]
"""What a position's meaning depends on: `seed`, `batch_size`, `records`, `data` and `plan`."""


@dataclass(frozen=True)
class LoaderState:
    """Where training stands.

    Attributes:
        position: The next step's place in the plan.
        epoch: The epoch that this step belongs to. A Trainer keeps its own count.
        step: How many steps of that epoch are done. Likewise.
        fingerprint: What the position refers to. Empty before the first epoch.
    """

    position: Position = field(default_factory=Position)
    epoch: int = 0
    step: int = 0
    fingerprint: Fingerprint = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        """Return plain values, which `torch.load(weights_only=True)` accepts."""
        return {
            "version": FORMAT_VERSION,
            "pass": self.position.pass_index,
            "offset": self.position.offset,
            "groupings": [list(size) for size in self.position.step_sizes],
            "epoch": self.epoch,
            "step": self.step,
            "fingerprint": dict(self.fingerprint),
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "LoaderState":
        """Read what `to_dict` wrote."""
        try:
            if stored["version"] > FORMAT_VERSION:
                raise LitDataError(
                    f"The checkpoint's data state has format {stored['version']}, and this release "
                    f"reads up to format {FORMAT_VERSION}. Upgrade lit_data."
                )
            step_sizes = tuple(StepSize(*pair) for pair in stored["groupings"])
            position = Position(stored["pass"], stored["offset"], step_sizes)
            return cls(position, stored["epoch"], stored["step"], dict(stored["fingerprint"]))
        except (KeyError, TypeError) as error:
            raise LitDataError(
                f"This is not the state of a lit_data loader ({error!r}). "
                "Pass what `state_dict()` returned."
            ) from error

    def carried_over_to(self, fingerprint: Fingerprint) -> "LoaderState":
        """Keep the position if it still means the same batch; else warn and start the next pass."""
        changes = [
            f"{name} was {old} and is now {fingerprint.get(name)}"
            for name, old in self.fingerprint.items()
            if old != fingerprint.get(name)
        ]
        position = self.position
        if changes and (position.pass_index or position.offset):
            position = Position(position.pass_index + bool(position.offset))
            warn(
                f"Training cannot go on with exactly the next batch: {'; '.join(changes)}. "
                f"It goes on at the start of pass {position.pass_index} through the data."
            )
        return replace(self, position=position, fingerprint=fingerprint)


@dataclass
class Epoch:
    """One iteration of a training loader.

    Attributes:
        schedule: The plan, dealt out to the present ranks.
        start: Where the iteration begins.
        steps: How many batches it has.
        counter: The Trainer's count of steps, if one drives the loader.
        handed_out: The loader's own count.
    """

    schedule: Schedule
    start: LoaderState
    steps: int
    counter: StepCounter | None = None
    handed_out: int = 0

    def state(self) -> LoaderState:
        """Return the place of the next batch to train on."""
        done = min(
            self.steps, self.counter.count(self.handed_out) if self.counter else self.handed_out
        )
        position = self.schedule.advance(self.start.position, done)
        if done == self.steps:
            return replace(self.start, position=position, epoch=self.start.epoch + 1, step=0)
        return replace(self.start, position=position, step=self.start.step + done)


class PositionTracker:
    """What a DataModule's training loaders share.

    A Trainer's run and a plain loop are tracked apart, so that a look at a batch in a notebook or
    a callback never moves the run on.

    Attributes:
        link: The way to the Trainer.
        loaded: The state loaded last. Loaders notice a new one by its identity.
        settled: Where a new loader starts: at `loaded`, or after the last whole plain epoch.
        trainer_epoch: The epoch that a Trainer began last.
    """

    def __init__(self, link: TrainerLink) -> None:
        self.link = link
        self.load(LoaderState())

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_plain_cursor": None}

    def load(self, state: LoaderState) -> None:
        """Go on from a state."""
        self.loaded = self.settled = state
        self._plain_epoch: Epoch | None = None
        self._plain_cursor: weakref.ref[LoaderCursor] | None = None
        self.trainer_epoch: Epoch | None = None

    def follow(self, cursor: "LoaderCursor", epoch: Epoch) -> None:
        """Take note of a batch that a loader has handed out outside a Trainer."""
        followed = self._plain_cursor and self._plain_cursor()
        if followed not in (None, cursor) and epoch.handed_out == 1:
            return  # So far only a look, beside the loop that is being followed.
        self._plain_epoch, self._plain_cursor = epoch, weakref.ref(cursor)
        if epoch.handed_out == epoch.steps:
            self.settled = epoch.state()

    def state(self) -> LoaderState:
        """Return what a checkpoint should store."""
        cursors = (getattr(loader, "cursor", None) for loader in self.link.train_loaders())
        if self.link.trainer and any(getattr(each, "tracker", None) is self for each in cursors):
            return self.trainer_state(self.link.trainer)
        return self._plain_epoch.state() if self._plain_epoch else self.settled

    def trainer_state(self, trainer: Trainer) -> LoaderState:
        """Return where a Trainer stands. Before its first step, that is the loaded state."""
        epoch = self.trainer_epoch
        if epoch is None:
            return self.loaded
        # A second Trainer without a checkpoint is a new run.
        return epoch.state() if epoch.counter and epoch.counter.follows(trainer) else LoaderState()


class LoaderCursor:
    """One training loader's way through the plan."""

    def __init__(
        self, tracker: PositionTracker, sampler: TrainingSampler, fingerprint: Fingerprint
    ) -> None:
        self.tracker = tracker
        self.sampler = sampler
        self.fingerprint = fingerprint
        self._loaded = tracker.loaded
        self._epoch: Epoch | None = None
        self._epoch_shift: int | None = None

    def begin_trainer_epoch(self) -> Epoch:
        """Begin where the Trainer's own count of steps says that the run is."""
        trainer = self.tracker.link.trainer
        assert trainer is not None
        counter, schedule = StepCounter(trainer), self.sampler.schedule
        reached = self.tracker.trainer_state(trainer)
        if counter.steps_before and not reached.fingerprint:
            warn(_NO_STATE)
        start = self._adopted(reached)
        position, step = start.position, counter.step_in_epoch
        if counter.overfitting:  # Every epoch shows the first batches.
            position = schedule.advance(schedule.start(), step)
        start = LoaderState(position, trainer.current_epoch, step, start.fingerprint)
        steps = int(min(len(self.sampler), counter.steps_left))
        epoch = self.tracker.trainer_epoch = Epoch(schedule, start, steps, counter)
        return epoch

    def begin_plain_epoch(self) -> Epoch:
        """Begin where this loader stopped, or where a state that was loaded since says."""
        if self._loaded is not self.tracker.loaded:
            self._loaded, self._epoch, self._epoch_shift = self.tracker.loaded, None, None
        start, length = self._adopted(self.plain_state()), len(self.sampler)
        # An epoch that was left early is over, and so is a loaded one longer than ours.
        if (self._epoch and start.step) or start.step >= length:
            start = replace(start, epoch=start.epoch + 1, step=0)
        start = self._at_requested_epoch(start)
        self._epoch = Epoch(self.sampler.schedule, start, length - start.step)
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
        return self.tracker.settled

    def _adopted(self, state: LoaderState) -> LoaderState:
        state = state.carried_over_to(self.fingerprint)
        return replace(state, position=self.sampler.schedule.adopt(state.position))

    def _at_requested_epoch(self, start: LoaderState) -> LoaderState:
        """Jump to the epoch that `set_epoch` asked for, if it is not the one that comes next."""
        requested, self.sampler.requested_epoch = self.sampler.requested_epoch, None
        if requested is None:
            return start
        if self._epoch_shift is None:
            # Fabric counts from 0 for each new loader, even after a resume.
            under_way = self._epoch is None and self.tracker.settled.position != Position()
            self._epoch_shift = start.epoch - requested if under_way else 0
        epoch, schedule = max(0, requested + self._epoch_shift), self.sampler.schedule
        if epoch == start.epoch:
            return start
        position = schedule.advance(schedule.start(), epoch * len(self.sampler))
        return replace(start, position=position, epoch=epoch, step=0)
