"""Carrying one source's place in its pass over to changed data."""

from dataclasses import replace
from functools import cached_property
from typing import cast

import numpy as np

from lit_data.arrays import Array
from lit_data.errors import LitDataError
from lit_data.loading.snapshots import LiveExcluded, LiveSnapshot, Seen, SourceState
from lit_data.plans.balanced import BalancedPlan, Pool
from lit_data.plans.base import Batching, Cursor, Plan, ResizablePlan, Standing
from lit_data.plans.continued import PAST_THE_END, ContinuedPlan
from lit_data.plans.identities import Identities, RecordMatch
from lit_data.storage.array_text import as_text, from_text
from lit_data.storage.changes import stamps_of_texts


def continued(plan: Plan, seen: Seen | None) -> Plan:
    """Return a source's plan, which finishes a pass if its data has changed during that."""
    if seen is None:
        return plan
    return ContinuedPlan(cast(ResizablePlan, plan), from_text(seen.counts), seen.passes)


def stored_plan(source: SourceState) -> Plan:
    """Make a source's plan again without its data. One without an outline only keeps its turns."""
    if source.turns:
        pools = [Pool(str(group), range(count)) for group, count in enumerate(source.turns[0])]
        return BalancedPlan(pools, 1, 0)
    return continued(cast(Plan, source.snapshot.plan()), source.seen)


class Change:
    """One source, as a checkpoint has it and as it is now.

    Args:
        stored: What the checkpoint has.
        present: The source now.
        plan: The plan that its options make now.

    Attributes:
        news: What `carry_over` has found, for the log.
    """

    def __init__(self, stored: SourceState, present: SourceState, plan: Plan) -> None:
        self.stored, self.present, self.plan = stored, present, plan
        self.news = ""

    @cached_property
    def is_none(self) -> bool:
        """Whether the same records make the same plan, whatever the batch size."""
        if self.stored.snapshot is self.present.snapshot:
            return True
        then, now = self.stored.snapshot.digests, self.present.snapshot.digests
        if any(then[name] != now[name] for name in ("plan", "fingerprint")):
            return False
        if then["records"] == now["records"] or not (then["records"] and now["records"]):
            return True
        return self._match is not None and self._match.is_identity()  # As after editing a caption.

    def require_same_exclusions(self) -> None:
        """Fail if an id that was excluded, and still is, no longer names the same record."""
        then, now = self.stored.excluded, cast(LiveExcluded | None, self.present.excluded)
        if not (then and now) or self.is_none or (match := self._match) is None:
            return
        records, hashes = (from_text(then.stored[name]) for name in ("records", "hashes"))
        is_listed = np.isin(hashes, stamps_of_texts(now.ids))
        same = np.flatnonzero(np.isin(match.rows, records[is_listed]))
        named, names = (from_text(now.stored[name]) for name in ("records", "hashes"))
        if len(missed := np.setdiff1d(same, named)):
            raise LitDataError(
                f"{len(missed):,} samples in `exclude` have other ids in the changed data. One is "
                f"now {now.records.sample_id(int(missed[0]))}. List them by their new ids."
            )
        if len(others := np.setdiff1d(named[np.isin(names, hashes)], same)):
            raise LitDataError(
                f"`exclude` has ids such as {now.records.sample_id(int(others[0]))}, whose file "
                "was rewritten, so they may name other samples now. Put the file back; or resume "
                "once without those ids, and then list the samples by their new ones."
            )

    def earlier_plan(self) -> Plan:
        """Return a plan that the stored position holds in, with any batch size."""
        if self.is_none and not self.stored.turns:
            return continued(self.plan, self.stored.seen)
        return stored_plan(self.stored)

    def carry_over(self, standing: Standing, like: Batching) -> tuple[Standing, SourceState] | None:
        """Go on from where the earlier plan stands, or return None if the pass cannot be finished.

        The result has the batch sizes of `like`.
        """
        if self.is_none and self.stored.turns:
            is_same = self.stored.turns[1] == self.plan.fingerprint()
            return (standing._replace(plan=self.plan), self.present) if is_same else None
        if self.is_none:
            kept = resized(standing, like)
            return kept and (kept, replace(self.present, seen=self.stored.seen))
        if self._has_other_records_by_the_same_ids() or self._match is None:
            return (
                None
                if standing.taken.any()
                else (Standing.at_start(self.plan, standing.pass_index), self.present)
            )
        return self._without_seen(standing, self._match, like)

    def _has_other_records_by_the_same_ids(self) -> bool:
        """Tell whether a user's own `fingerprint` has changed, and nothing else has."""
        snapshot = cast(LiveSnapshot, self.present.snapshot)
        then, now = self.stored.snapshot.digests, snapshot.digests
        is_ours = str(type(snapshot.records).fingerprint.__module__).startswith("lit_data.")
        return not is_ours and [name for name in now if then[name] != now[name]] == ["fingerprint"]

    @cached_property
    def _match(self) -> RecordMatch | None:
        then, now = self.stored.snapshot.identities(), self.present.snapshot.identities()
        return RecordMatch.of(then, now) if then and now else None

    def _without_seen(
        self, standing: Standing, match: RecordMatch, like: Batching
    ) -> tuple[Standing, SourceState]:
        earlier, fresh = cast(ResizablePlan, standing.plan), cast(ResizablePlan, self.plan)
        draws = earlier.draws(len(match.earlier), earlier.cursors(standing.passes, standing.taken))
        seen, gone = match.carried(draws), _gone(match, draws)
        used = zip(earlier.names, standing.passes.tolist(), earlier.used, strict=True)
        by_name = {name: pass_index for name, pass_index, is_used in used if is_used}
        passes = [by_name.get(name, standing.pass_index) for name in fresh.names]
        if len(set(by_name.values())) > 1:  # A record may have moved to a group in another pass.
            then = match.carried(_passes_by_record(earlier, standing.passes.tolist(), len(draws)))
            now = _passes_by_record(fresh, passes, len(seen))
            seen[then < now], seen[(then > now) & (now > 0)] = 0, np.iinfo(seen.dtype).max
        added, removed = np.count_nonzero(match.rows < 0), np.count_nonzero(~match.is_kept())
        if (before := self.stored.seen) and standing.pass_index in before.passes:
            back = RecordMatch.of(Identities.from_dict(before.gone), match.present)
            counts = back.earlier.columns["counts"]
            seen, gone = np.maximum(seen, back.carried(counts)), gone.joined(_gone(back, counts))
        del self._match, match, draws  # Memory peaks in what follows.

        plan, source, starts, left = fresh, self.present, [Cursor(p, 0) for p in passes], fresh
        if seen.any() or len(gone):
            plan = ContinuedPlan(fresh, seen, passes)
            starts, left = list(plan.starts), plan.rest
            source = replace(source, seen=Seen(passes, as_text(seen), gone.to_dict()))
        name = "The training data" if source.key is None else f"Source {source.key!r}"
        self.news = (
            f"{name} has changed, with {added:,} records added and {removed:,} removed. Pass "
            f"{standing.pass_index} has seen {np.count_nonzero(seen):,} of its {len(seen):,} "
            f"records, and goes on with {left.counts.sum():,} samples."
        )
        return plan.from_cursors(starts, like), source


def resized(standing: Standing, like: Batching) -> Standing | None:
    """Go on from a standing with the batch sizes of a batching, or return None if it cannot."""
    plan, passes, taken = standing
    if plan.batching.sizes == like.sizes:
        return standing
    if not isinstance(plan, ResizablePlan):
        return None
    return plan.from_cursors(plan.cursors(passes, taken), like)


def _passes_by_record(plan: ResizablePlan, passes: list[int], count: int) -> Array:
    """Return for each record 1 more than its group's pass, or 0 if it has no draw in that."""
    plan, found = plan.fresh if isinstance(plan, ContinuedPlan) else plan, np.zeros(count, np.int32)
    for index in set(passes):
        ends = [Cursor(own, PAST_THE_END * (own == index)) for own in passes]
        found[plan.draws(count, ends) > 0] = index + 1
    return found


def _gone(match: RecordMatch, counts: Array) -> Identities:
    """List the records that were seen and are no longer there, as they may come back."""
    rows = np.flatnonzero((counts > 0) & ~match.is_kept())
    return match.leftover(rows).with_columns(counts=counts[rows])
