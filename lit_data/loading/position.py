"""Where training stands: all that decides the batch on which a run resumes.

From top to bottom: a `Resumer` carries a `LoaderState` over to the present ranks, batch size and
data, and an `Epoch` moves it on. A DataModule's `PositionTracker` knows which epoch is the run's,
and each loader's `LoaderCursor` decides where its next epoch begins.
"""

import weakref
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from lightning.pytorch import Trainer

from lit_data.errors import warn
from lit_data.loading.lightning import StepCounter, TrainerLink, recount_epoch
from lit_data.loading.samplers import TrainingSampler
from lit_data.loading.state import Fingerprint, LoaderState
from lit_data.plans.base import Plan
from lit_data.plans.schedule import Position, Schedule
from lit_data.rules import Rules

_NO_STATE = (
    "The Trainer has trained before, but no position in this data was loaded, so the data starts "
    "from its beginning. Lightning finds the position in a checkpoint by the DataModule's class "
    "name; after a renaming, call `data.load_state_dict(checkpoint[old_name])` before `fit`."
)


class Resumption(NamedTuple):
    """A state in the present run's terms, the schedule that it refers to, and any warning.

    After a change of batch size or of world size, `steps_done` is the number of steps that the
    finished part of the pass amounts to.
    """

    state: LoaderState
    schedule: Schedule
    warnings: tuple[str, ...] = ()
    steps_done: int | None = None

    def from_start(self, steps: int) -> "Resumption":
        """Return the place after some steps of a run that was always batched like this one."""
        plan, schedule = self.schedule.plan, self.schedule
        if plan.batching.cursors:
            plan = plan.rebatched(replace(plan.batching, cursors=(), pass_index=0)) or plan
            schedule = Schedule(plan, schedule.world_size * schedule.parts, schedule.parts)
        position = schedule.advance(schedule.start(), steps)
        state = replace(self.state, position=position, batching=plan.batching)
        return Resumption(state, schedule)


class Resumer:
    """Carries states over to one loader's plan.

    Args:
        plan: The plan that the DataModule's own options make.
        fingerprint: What a position in that refers to.
    """

    def __init__(self, plan: Plan, fingerprint: Fingerprint) -> None:
        self.plan, self.fingerprint = plan, fingerprint
        self._latest = plan, fingerprint["plan"]

    def carry_over(self, state: LoaderState, ranks: int) -> Resumption:
        """Put a state in terms of the present plan and ranks, as exactly as it can be.

        The run goes on with the very same batches if the ranks can share them. Failing that, it
        goes on with the records that the pass has left, and failing that, with the next pass.
        """
        if not state.fingerprint:
            return self._resumed(state, self.plan, state.position, ranks)
        position, stored = state.position, self._plan_of(state)
        if stored is None:
            return self._in_next_pass(state, ranks)
        if parts := self._ranks_per_batch(stored, ranks):
            resumed = self._resumed(state, stored, position, ranks, parts)
            has_same_steps = state.has_same_steps(resumed.schedule, self.fingerprint)
            return resumed if has_same_steps else _recounted(state, resumed)
        taken = Schedule(stored, 1).taken_before(position)
        if plan := stored.resized(self.plan.batching.sizes, position.pass_index, taken):
            position = Position.at_cursors(plan, plan.batching.pass_index)
            return _recounted(state, self._resumed(state, plan, position, ranks))
        return self._in_next_pass(state, ranks)

    def _resumed(
        self, state: LoaderState, plan: Plan, position: Position, ranks: int, parts: int = 1
    ) -> Resumption:
        schedule = Schedule(plan, ranks, parts)
        fingerprint = {**self.fingerprint, "plan": self._fingerprint_of(plan)}
        position = schedule.adopt(position)
        state = replace(state, position=position, fingerprint=fingerprint, batching=plan.batching)
        return Resumption(replace(state, pass_steps=schedule.steps_per_pass), schedule)

    def _in_next_pass(self, state: LoaderState, ranks: int) -> Resumption:
        position = Position(state.position.pass_index + bool(state.position.offset))
        resumed = self._resumed(state, self.plan, position, ranks)
        if not position.pass_index:
            return resumed
        changes = [
            f"{name} was {old} and is now {self.fingerprint.get(name)}"
            for name, old in state.fingerprint.items()
            if old != self.fingerprint.get(name)
        ]
        message = (
            f"Training cannot go on with exactly the next batch: {'; '.join(changes)}. "
            f"It goes on at the start of pass {position.pass_index} through the data."
        )
        return resumed._replace(warnings=(message,))

    def _plan_of(self, state: LoaderState) -> Plan | None:
        """Return the plan that a state's position lies in, unless the seed or the data changed."""
        if not state.has_same_data(self.fingerprint):
            return None
        batching, plan = state.batching_for(self.plan, self.fingerprint), self._latest[0]
        rebatched = plan if plan.batching == batching else self.plan.rebatched(batching)
        is_same = rebatched and self._fingerprint_of(rebatched) == state.fingerprint.get("plan")
        return rebatched if is_same else None

    def _ranks_per_batch(self, stored: Plan, ranks: int) -> int:
        """Count the present ranks whose batches add up to one stored batch, or return 0."""
        theirs, ours = stored.batching.sizes, self.plan.batching.sizes
        parts = theirs[0] // ours[0]
        if theirs != tuple(size * parts for size in ours) or ranks % parts:
            return 0
        return parts if stored.synced or stored.lengths.sum() * parts >= ranks else 0

    def _fingerprint_of(self, plan: Plan) -> int | str:
        if plan is not self._latest[0]:  # Cached, as it is costly and every epoch asks for it.
            self._latest = plan, plan.fingerprint()
        return self._latest[1]


def _recounted(before: LoaderState, resumed: Resumption) -> Resumption:
    """Count the finished part of the pass in steps of the present size."""
    position, steps = resumed.state.position, resumed.state.pass_steps
    if position.pass_index != before.position.pass_index:  # A weighted mixture has begun another.
        return resumed._replace(steps_done=min(steps, before.step * steps // before.pass_steps))
    return resumed._replace(steps_done=max(0, steps - resumed.schedule.steps_left(position)))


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
        self, tracker: PositionTracker, sampler: TrainingSampler, fingerprint: Fingerprint
    ) -> None:
        self.tracker = tracker
        self.sampler = sampler
        self._resumer = Resumer(sampler.plan, fingerprint)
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
        resumed, step = self._carry_over_and_warn(reached), counter.step_in_epoch
        if counter.overfitting:  # Every epoch shows the first batches.
            resumed = resumed.from_start(step)
        start = replace(resumed.state, epoch=trainer.current_epoch, step=step)
        steps = int(min(self._length_of(resumed), counter.steps_left))
        if reached.step and counter.is_past_last_batch and resumed.steps_done == start.pass_steps:
            steps = 0  # The rest of the pass fills no step of the new size.
        epoch = self.tracker.trainer_epoch = Epoch(resumed.schedule, start, steps, counter)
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
        self._epoch = Epoch(resumed.schedule, start, length - start.step)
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
        warn(*resumed.warnings)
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
