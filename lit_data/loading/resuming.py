"""Putting a saved state in terms of the present ranks, batch size, data and weights."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any, Self, cast

import numpy as np

from lit_data.datasets.bad_samples import logger
from lit_data.errors import LitDataError, warn
from lit_data.loading.changes import Change, continued, resized, stored_plan
from lit_data.loading.snapshots import Halt, LiveSnapshot, SourceState, pair_sources
from lit_data.loading.state import Fingerprint, LoaderState
from lit_data.plans.base import Batching, Plan, ResizablePlan, Standing, Weights
from lit_data.plans.mixture import MixturePlan
from lit_data.plans.schedule import BatchPart, Position, Schedule


@dataclass(frozen=True)
class Resumption:
    """A state in the present run's terms, and the schedule that it refers to.

    Attributes:
        warnings: What could not be carried over.
        news: A line for the log, if the data has changed.
        steps_done: After a change of data, batch size or world size, the number of steps that the
            finished part of the pass amounts to.
    """

    state: LoaderState
    schedule: Schedule
    warnings: tuple[str, ...] = ()
    news: str = ""
    steps_done: int | None = None

    @classmethod
    def of(cls, state: LoaderState, schedule: Schedule, position: Position) -> Self:
        """Put a state at a position of a schedule."""
        plan = schedule.plan
        state = replace(
            state,
            position=schedule.adopt(position),
            fingerprint={**state.fingerprint, "plan": plan.known_fingerprint},
            batching=plan.batching,
            pass_steps=schedule.steps_per_pass,
            world_size=schedule.world_size,
        )
        return cls(state, schedule)

    def report(self, rank: int) -> None:
        """Give the warnings and, on the first rank, log the news."""
        warn(*self.warnings)
        if self.news and not rank:
            logger.warning("%s", self.news)

    def with_state(self, **changes: Any) -> "Resumption":
        """Return it with other values in its state, and nothing to report."""
        return Resumption(replace(self.state, **changes), self.schedule)

    def after(self, steps: int) -> "Resumption":
        """Return the place some steps later. A mixture's weights may change on the way."""
        here = self
        while (left := here._steps_in_phase) is not None and left <= steps:
            here, steps = here._next_phase, steps - left
        return here._moved_on(steps)

    def batch_parts(self, rank: int) -> Iterator[BatchPart]:
        """Yield what one rank asks its workers for, from here on."""
        here = self
        while True:
            yield from islice(
                here.schedule.batch_parts(here.state.position, rank), here._steps_in_phase
            )
            here = here._next_phase

    def from_start(self, steps: int) -> "Resumption":
        """Return the place after some steps of a run that always had this data and batch size."""
        plan, now = self.schedule.plan, self.state.batching
        first = Batching(now.sizes, now.spreads_weights, weights=plan.phases[0])
        schedule = self.schedule.of_plan(plan if now == first else plan.rebatched(first) or plan)
        sources = tuple(replace(each, seen=None) for each in self.state.sources)
        state = replace(self.state, steps_taken=0, sources=sources)
        return Resumption.of(state, schedule, Position()).after(steps)

    def with_due_weights(self) -> "Resumption":
        """Give a mixture the weights of this step. Its sources go on where they are."""
        plan, position = self.schedule.plan, self.state.position
        if (weights := _weights_at(plan, self.state.steps_taken)) == plan.batching.weights:
            return self
        standings = plan.standings(position.pass_index, self.schedule.taken_before(position))
        plan = plan.going_on(standings, position.pass_index, weights)
        return Resumption.of(self.state, self.schedule.of_plan(plan), _start_of(plan))

    @property
    def _steps_in_phase(self) -> int | None:
        taken = self.state.steps_taken
        return min(
            (step - taken for step in self.schedule.plan.phases if step > taken), default=None
        )

    @cached_property
    def _next_phase(self) -> "Resumption":
        return self._moved_on(cast(int, self._steps_in_phase)).with_due_weights()

    def _moved_on(self, steps: int) -> "Resumption":
        position = self.schedule.advance(self.state.position, steps)
        return self.with_state(position=position, steps_taken=self.state.steps_taken + steps)


class Resumer:
    """Carries states over to one loader's plan.

    Args:
        plan: The plan that the DataModule's own options make.
        fingerprint: What a position in that refers to.
        sources: Those of the plan. Without them, no change of the data can be followed.
    """

    def __init__(
        self, plan: Plan, fingerprint: Fingerprint, sources: Sequence[SourceState] = ()
    ) -> None:
        self.plan, self.fingerprint, self.sources = plan, fingerprint, sources
        self._latest: tuple[LoaderState, int, Resumption] | None = None

    def carry_over(self, state: LoaderState, ranks: int) -> Resumption:
        """Put a state in terms of the present plan and ranks, as exactly as it can be.

        The run goes on with the very same batches if the ranks can share them. Failing that, it
        goes on with the records that the pass has left, and failing that, with the next pass.
        """
        if not (self._latest and self._latest[0] is state and self._latest[1] == ranks):
            self._latest = state, ranks, self._carried_over(state, ranks)
        return self._latest[2]

    def _carried_over(self, state: LoaderState, ranks: int) -> Resumption:
        if not state.fingerprint:
            return self._resumed(state, self.plan, state.position, ranks, self.sources)
        pairs = pair_sources(state.sources, {each.key: each.labels for each in self.sources})
        changes = [
            Change(pairs[each.key], each, plan) if each.key in pairs else None
            for each, plan in zip(self.sources, self.plan.sources, strict=False)
        ]
        for change in filter(None, changes):
            change.require_same_exclusions()
        if same := self._on_same_data(state, changes):
            return self._at_present_size(state, *same, ranks)
        if state.sources and state.fingerprint["seed"] == self.fingerprint["seed"]:
            return self._on_changed_data(state, changes, ranks)
        if not state.sources:
            self._require_same_splits(state)
        return self._in_next_pass(state, ranks)

    # The same data.

    def _on_same_data(
        self, state: LoaderState, changes: Sequence[Change | None]
    ) -> tuple[Plan, list[SourceState]] | None:
        """Return the plan that a state's position lies in and its sources, unless they changed."""
        active = [each for each in state.sources if not each.halt]
        if not state.has_same_data(self.fingerprint) or len(active) not in (0, len(changes)):
            return None
        pairs = zip(active, changes, strict=False)
        if not all(change and change.stored is each and change.is_none for each, change in pairs):
            return None
        seen = [each.seen for each in active] or [None] * len(self.plan.sources)
        if not self.plan.is_mixture and seen[0] and state.position.pass_index > seen[0].passes[0]:
            seen = [None]
        batching = state.batching_for(self.plan, self.fingerprint)
        plan: Plan | None = self._plan_with(seen)
        if plan and plan.batching != batching:
            plan = plan.rebatched(batching)
        if plan is None or plan.known_fingerprint != state.fingerprint.get("plan"):
            return None
        sources = [replace(each, seen=own) for each, own in zip(self.sources, seen, strict=False)]
        return plan, [*sources, *(each for each in state.sources if each.halt)]

    def _plan_with(self, seen: Sequence[Any]) -> Plan:
        """Return the present plan less what its sources had seen. Every epoch asks for it again."""
        if self._latest:
            latest = self._latest[2]
            if list(seen) == [each.seen for each in latest.state.sources if not each.halt]:
                return latest.schedule.plan
        if not any(seen):
            return self.plan
        return self.plan.with_sources(list(map(continued, self.plan.sources, seen)))

    def _at_present_size(
        self, state: LoaderState, stored: Plan, sources: Sequence[SourceState], ranks: int
    ) -> Resumption:
        position = state.position
        if parts := self._ranks_per_batch(stored, ranks):
            resumed = self._resumed(state, stored, position, ranks, sources, parts)
            has_same_steps = state.has_same_steps(resumed.schedule, self.fingerprint)
            return resumed if has_same_steps else _recounted(state, resumed)
        pairs = zip(_standings(stored, position), self.plan.sources, strict=True)
        standings = [resized(standing, _like(plan, stored)) for standing, plan in pairs]
        if not all(standings):
            if state.sources and self.plan.is_mixture:  # The other sources can go on.
                changes = map(Change, state.sources, self.sources, self.plan.sources)
                return self._on_changed_data(state, list(changes), ranks)
            return self._in_next_pass(state, ranks)
        return self._going_on(state, cast(list[Standing], standings), position, ranks, sources)

    def _ranks_per_batch(self, stored: Plan, ranks: int) -> int:
        """Count the present ranks whose batches add up to one stored batch, or return 0."""
        theirs, ours = stored.batching.sizes, self.plan.batching.sizes
        parts = theirs[0] // ours[0]
        if theirs != tuple(size * parts for size in ours) or ranks % parts:
            return 0
        return parts if stored.synced or stored.lengths.sum() * parts >= ranks else 0

    # Changed data.

    def _on_changed_data(
        self, state: LoaderState, changes: Sequence[Change | None], ranks: int
    ) -> Resumption:
        """Have each source finish its pass with the records that it has not yet had in it."""
        position, is_aligned, stood = self._where_sources_stood(state, changes)
        standings, sources, warnings = list[Standing](), list[SourceState](), list[str]()
        for source, plan, change in zip(self.sources, self.plan.sources, changes, strict=True):
            standing = change and stood.pop(change.stored)
            is_behind = is_aligned and standing and standing.pass_index < position.pass_index
            if not (change and standing) or is_behind:  # It is new, or back in a later pass.
                carried = Standing.at_start(plan, position.pass_index), source
            elif found := change.carry_over(standing, _like(plan, state)):
                carried = found
            elif self.plan.is_mixture:
                carried = Standing.at_start(plan, standing.pass_index + 1), source
                warnings.append(_starts_over(source, standing.pass_index + 1))
            else:
                return self._in_next_pass(state, ranks)
            standings.append(carried[0])
            sources.append(carried[1])
        # The others are out of the mixture. Keep their places, as they may come back.
        sources += [each if each.halt else replace(each, halt=_halt(stood[each])) for each in stood]
        resumed = self._going_on(state, standings, position, ranks, sources)
        news = self._news([each for each in stood if not each.halt], changes)
        return replace(resumed, warnings=tuple(warnings), news=news)

    def _news(self, removed: Sequence[SourceState], changes: Sequence[Change | None]) -> str:
        """Say in one line which sources have left, joined or changed."""
        news = [f"Source {each.key!r} has left the mixture." for each in removed]
        for each, change in zip(self.sources, changes, strict=True):
            if change is None or change.stored.halt:
                news.append(f"Source {each.key!r} has joined the mixture.")
        return " ".join(news + [change.news for change in changes if change and change.news])

    def _where_sources_stood(
        self, state: LoaderState, changes: Sequence[Change | None]
    ) -> tuple[Position, bool, dict[SourceState, Standing]]:
        """Make the earlier plan again, and find each stored source's standing.

        Also return the position, and whether its pass is that of every source.
        """
        makers = {change.stored: change.earlier_plan for change in changes if change}
        plans = {
            each: makers[each]() if each in makers else stored_plan(each)
            for each in state.sources
            if not each.halt or each in makers
        }
        active = {each: plans[each] for each in state.sources if not each.halt}
        earlier = next(iter(active.values()))
        if self.plan.is_mixture:
            named = {str(n): plan for n, plan in enumerate(active.values())}
            earlier = MixturePlan(named, [], {0: state.batching.weights}, self.plan.seed)
        earlier, position = _rebatched(earlier, state.batching), state.position
        if not Schedule(earlier, state.world_size).steps_left(position):
            position = position.next_pass()
        stood: dict[SourceState, Any] = dict(
            zip(active, _standings(earlier, position), strict=True)
        )
        for each in state.sources:
            if halt := each.halt:
                plan = halt.passes and each in plans and _rebatched(plans[each], halt.batching)
                stood[each] = plan and Standing(plan, *map(np.array, halt[1:]))
        return position, earlier.is_aligned, stood

    def _require_same_splits(self, state: LoaderState) -> None:
        """Refuse changed data that an earlier format's checkpoint may have divided otherwise."""
        snapshots = (cast(LiveSnapshot, each.snapshot) for each in self.sources)
        lists = filter(None, (each.records._lit_held_out for each in snapshots))
        may_move = any(each.may_move for each in lists)
        if may_move and not state.has_same_data(
            {**self.fingerprint, "seed": state.fingerprint["seed"]}
        ):
            raise LitDataError(
                "The data has changed, and this checkpoint is too old to say which "
                "samples it held out of training. Resume on the earlier data, and save another "
                "checkpoint before you change it; or start a new run from the weights."
            )

    def _in_next_pass(self, state: LoaderState, ranks: int) -> Resumption:
        position = Position(state.position.pass_index + bool(state.position.offset))
        pairs = pair_sources(state.sources, {each.key: each.labels for each in self.sources})
        gone = (each for each in state.sources if each not in pairs.values())
        sources = [*self.sources, *(replace(each, seen=None, halt=Halt()) for each in gone)]
        resumed = self._resumed(state, self.plan, position, ranks, sources)
        if not position.pass_index:
            return resumed
        changes = [
            f"{name} was {old} and is now {self.fingerprint.get(name)}"
            for name, old in state.fingerprint.items()
            if old != self.fingerprint.get(name)
        ]
        message = (
            "Training cannot go on with exactly the next batch: "
            f"{'; '.join(changes) or 'the records have changed'}. "
            f"It goes on at the start of pass {position.pass_index} through the data."
        )
        return replace(resumed, warnings=(message,))

    # What all ways end in.

    def _going_on(
        self,
        state: LoaderState,
        standings: Sequence[Standing],
        position: Position,
        ranks: int,
        sources: Sequence[SourceState],
    ) -> Resumption:
        weights = _weights_at(self.plan, state.steps_taken)
        plan = self.plan.going_on(standings, position.pass_index, weights)
        start = _start_of(plan) if plan.batching.cursors else Position(position.pass_index)
        return _recounted(state, self._resumed(state, plan, start, ranks, sources))

    def _resumed(
        self,
        state: LoaderState,
        plan: Plan,
        position: Position,
        ranks: int,
        sources: Sequence[SourceState],
        parts: int = 1,
    ) -> Resumption:
        sources = list(sources)
        for number, own in enumerate(plan.sources if sources else ()):
            if not isinstance(own, ResizablePlan):
                turns = own.lengths.tolist(), own.fingerprint()
                sources[number] = replace(sources[number], turns=turns)
        state = replace(state, fingerprint=self.fingerprint, sources=tuple(sources))
        return Resumption.of(state, Schedule(plan, ranks, parts), position).with_due_weights()


def _weights_at(plan: Plan, step: int) -> Weights:
    return plan.phases[max(start for start in plan.phases if start <= step)]


def _start_of(plan: Plan) -> Position:
    return Position.at_cursors(plan, plan.batching.pass_index)


def _standings(plan: Plan, position: Position) -> list[Standing]:
    return plan.standings(position.pass_index, Schedule(plan, 1).taken_before(position))


def _like(plan: Plan, run: Plan | LoaderState) -> Batching:
    """Return a plan's own batch sizes, in the order that a run began with."""
    return Batching(plan.batching.sizes, run.batching.spreads_weights)


def _rebatched(plan: Plan, batching: Batching) -> Plan:
    if (rebatched := plan.rebatched(batching)) is None:
        raise LitDataError("The checkpoint's data state is damaged. Resume from another.")
    return rebatched


def _halt(standing: Standing) -> Halt:
    return Halt(standing.plan.batching, standing.passes.tolist(), standing.taken.tolist())


def _recounted(before: LoaderState, resumed: Resumption) -> Resumption:
    """Count the finished part of the pass in steps of the present size."""
    position, steps = resumed.state.position, resumed.state.pass_steps
    if position.pass_index != before.position.pass_index and not resumed.schedule.plan.is_aligned:
        done = before.step * steps // before.pass_steps  # A weighted mixture has begun another.
    else:
        done = steps - resumed.schedule.steps_left(position)
    return replace(resumed, steps_done=min(max(done, 0), steps))


def _starts_over(source: SourceState, pass_index: int) -> str:
    return (
        f"Source {source.key!r} cannot finish its pass, as its data or its batch size has changed. "
        f"It goes on at the start of its pass {pass_index}."
    )
