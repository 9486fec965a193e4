"""Going on from a state that another batch size, number of ranks or set of data has left."""

from dataclasses import replace
from typing import NamedTuple

from lit_data.loading.state import Fingerprint, LoaderState
from lit_data.plans.base import Batching, Plan
from lit_data.plans.schedule import Position, Schedule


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
        """Go on with the same batches, or else with the same records, or else in the next pass."""
        if not state.fingerprint:
            return self._resumed(state, self.plan, state.position, ranks)
        position, stored = state.position, self._plan_of(state)
        if stored is None:
            return self._in_next_pass(state, ranks)
        if parts := self._parts_of(stored, ranks):
            resumed = self._resumed(state, stored, position, ranks, parts)
            return resumed if self._has_same_steps(state, resumed) else _recounted(state, resumed)
        taken = Schedule(stored, 1).taken_before(position)
        if plan := stored.resized(self.plan.batching.sizes, position.pass_index, taken):
            position = Position.at_cursors(plan, plan.batching.pass_index)
            return _recounted(state, self._resumed(state, plan, position, ranks))
        return self._in_next_pass(state, ranks)

    def _has_same_steps(self, state: LoaderState, resumed: Resumption) -> bool:
        """Tell whether a state's count of steps holds for the present ranks and batch size."""
        if state.pass_steps:
            return state.pass_steps == resumed.state.pass_steps
        # Format 1 lacks that number. Another world size shows only where epochs are passes.
        has_same_size = state.fingerprint.get("batch_size") == self.fingerprint["batch_size"]
        has_same_ranks = state.position.offset == state.step * resumed.schedule.world_size
        return has_same_size and (has_same_ranks or state.epoch != state.position.pass_index)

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
        stored = state.fingerprint
        # A mixture's `data` covers its batch sizes, and its `sources` the same without them.
        by_size = {"batch_size", "plan", *["data"] * ("sources" in stored)}
        if any(stored[name] != self.fingerprint.get(name) for name in stored.keys() - by_size):
            return None
        batching, plan = self._batching_of(state), self._latest[0]
        rebatched = plan if plan.batching == batching else self.plan.rebatched(batching)
        is_same = rebatched and self._fingerprint_of(rebatched) == stored.get("plan")
        return rebatched if is_same else None

    def _batching_of(self, state: LoaderState) -> Batching:
        """Supply the sizes that format 1 lacks. If they are wrong, so is the plan's fingerprint."""
        if state.batching.sizes:
            return state.batching
        sizes, size = self.plan.batching.sizes, state.fingerprint.get("batch_size", 0)
        if size != self.fingerprint["batch_size"]:
            sizes = (max(1, int(size)),) * len(sizes)
        return replace(state.batching, sizes=sizes)

    def _parts_of(self, stored: Plan, ranks: int) -> int:
        """Count the ranks that make up one of a plan's batches between them, if some do."""
        theirs, ours = stored.batching.sizes, self.plan.batching.sizes
        parts = theirs[0] // ours[0]
        if theirs != tuple(size * parts for size in ours) or ranks % parts:
            return 0
        return parts if stored.synced or stored.lengths.sum() * parts >= ranks else 0

    def _fingerprint_of(self, plan: Plan) -> int | str:
        if plan is not self._latest[0]:  # Kept, as every epoch asks, and it reads all the parts.
            self._latest = plan, plan.fingerprint()
        return self._latest[1]


def _recounted(before: LoaderState, resumed: Resumption) -> Resumption:
    position, steps = resumed.state.position, resumed.state.pass_steps
    if position.pass_index != before.position.pass_index:  # A weighted mixture has begun another.
        return resumed._replace(steps_done=min(steps, before.step * steps // before.pass_steps))
    return resumed._replace(steps_done=max(0, steps - resumed.schedule.steps_left(position)))
