"""What a checkpoint knows of the data that its position refers to.

A *snapshot* has a source's records and the outline of its plan. From it a later run makes that plan
again, without the data, and works out what had been seen.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from lit_data.arrays import narrowed
from lit_data.datasets.base import RecordDataset
from lit_data.datasets.exclusion import records_named
from lit_data.datasets.held_out import Past
from lit_data.datasets.mixture import SourceKey
from lit_data.errors import LitDataError
from lit_data.plans.base import Batching, Outline, Plan, ResizablePlan
from lit_data.plans.buckets import BucketPlan
from lit_data.plans.identities import Identities
from lit_data.plans.windows import WindowPlan
from lit_data.storage.array_text import as_text, from_text
from lit_data.storage.changes import digest_of, stamps_of_texts
from lit_data.storage.indexes import digest

Key = SourceKey | None
"""A source's key in a mixture. Any other DataModule is its own source, with the key None."""

_RISING = ("records", "starts", "shards", "parts.starts", "parts.shard", "parts.rank")


class Snapshot:
    """A snapshot as it is stored.

    Attributes:
        stored: Its `digests`, and as far as the source has them its `records`, `plan` and
            `held_out`.
    """

    def __init__(self, stored: Mapping[str, Any]) -> None:
        self.stored = stored

    @property
    def digests(self) -> Mapping[str, str]:
        """Strings that change with the `records`, the `plan` and the dataset's `fingerprint`."""
        return dict(self.stored["digests"])

    def past(self) -> Past | None:
        """Return what it takes to keep the source's splits, if it holds anything out."""
        held_out = self.stored.get("held_out")
        return Past(held_out, self.stored.get("records")) if held_out else None

    def identities(self) -> Identities | None:
        """Return its records, if its plan can go on with others."""
        return Identities.from_dict(self.stored["records"]) if "records" in self.stored else None

    def plan(self) -> ResizablePlan | None:
        """Make its plan again, with any batch size, unless it has no outline."""
        if not (options := self.stored.get("plan")):
            return None
        arrays = {name: from_text(text) for name, text in options["arrays"].items()}
        kind = WindowPlan if options["kind"] == "shards" else BucketPlan
        return kind.from_outline(Outline(options, arrays))


class LiveSnapshot(Snapshot):
    """That of the present data. Each part is worked out once, when it is first needed.

    Args:
        records: The source's training records.
        fresh: Their plan, as at the start of a run.
        past: What a loaded checkpoint has held out. It is kept if the records cannot say.
    """

    def __init__(self, records: RecordDataset, fresh: Plan, past: Past | None = None) -> None:
        self.records, self.fresh, self._past = records, fresh, past

    @cached_property
    def digests(self) -> Mapping[str, str]:
        """Strings that change with the `records`, the `plan` and the dataset's `fingerprint`."""
        known, plan = self._identities, str(self.fresh.seed)
        if isinstance(self.fresh, ResizablePlan):
            options, arrays = self.fresh.outline()
            plan = digest([options, digest_of(*map(narrowed, arrays.values()))])
        records = digest(known.digest()) if known else ""
        return {"records": records, "plan": plan, "fingerprint": self.records.fingerprint()}

    @cached_property
    def stored(self) -> Mapping[str, Any]:  # type: ignore[override]
        """The snapshot as plain values."""
        stored: dict[str, Any] = {"digests": self.digests}
        if known := self.identities():
            stored["records"] = known.to_dict()
        if isinstance(self.fresh, ResizablePlan):
            options, arrays = self.fresh.outline()
            texts = {name: as_text(own, in_steps=name in _RISING) for name, own in arrays.items()}
            stored["plan"] = options | {"arrays": texts}
        if held_out := self.records._lit_held_out:
            stored["held_out"] = held_out.stored
        elif self._past:
            stored["held_out"] = self._past.held_out
        vars(self).pop("_identities", None)
        return stored

    def identities(self) -> Identities | None:
        """Return its records, if its plan can go on with others."""
        return self._identities if isinstance(self.fresh, ResizablePlan) else None

    def plan(self) -> ResizablePlan | None:
        """Return its plan, unless that has no outline."""
        return self.fresh if isinstance(self.fresh, ResizablePlan) else None

    @cached_property
    def _identities(self) -> Identities | None:
        return self.records.list_identities()


class Seen(NamedTuple):
    """What a source's pass had seen when its data last changed, as it is stored.

    Attributes:
        passes: That pass, for each group.
        counts: How often each of the snapshot's records had come up.
        gone: The identities and `counts` of the records that had, and have been removed since.
    """

    passes: list[int]
    counts: str
    gone: dict[str, str]


class Halt(NamedTuple):
    """A `Standing` of a source that has left a mixture, with its plan's batching.

    An empty one starts afresh.
    """

    batching: Batching = Batching(())
    passes: Sequence[int] = ()
    taken: Sequence[int] = ()


class Excluded:
    """The records that a source's `exclude` names, so that a later run can see its ids shift.

    Attributes:
        stored: Their `records`, and the `hashes` of their ids.
    """

    def __init__(self, stored: Mapping[str, str]) -> None:
        self.stored = stored


class LiveExcluded(Excluded):
    """Those of the present data, which are looked for when they are first needed."""

    def __init__(self, records: RecordDataset, ids: frozenset[str]) -> None:
        self.records, self.ids = records, ids

    @cached_property
    def stored(self) -> Mapping[str, str]:  # type: ignore[override]
        """Them as plain values."""
        named = records_named(self.records, self.ids)
        records, hashes = np.array(list(named), np.int64), stamps_of_texts(named.values())
        return {"records": as_text(records, in_steps=True), "hashes": as_text(hashes)}


@dataclass(frozen=True, eq=False)
class SourceState:
    """One source of a run.

    Attributes:
        key: Its key in a mixture.
        labels: A hash of its arguments, and one of each of its paths, to know it under another key.
        snapshot: Its data.
        excluded: Set if it has an `exclude`.
        turns: The `lengths` of a plan that has no outline, and its fingerprint.
        seen: Set if its data has changed during a pass.
        halt: Set if it has left the mixture. It goes on from there if it comes back.
    """

    key: Key
    labels: tuple[str, ...]
    snapshot: Snapshot
    excluded: Excluded | None = None
    turns: tuple[list[int], str] | None = None
    seen: Seen | None = None
    halt: Halt | None = None


def pair_sources(
    stored: Sequence[SourceState], labels: Mapping[Key, tuple[str, ...]], *, guesses: bool = True
) -> dict[Key, SourceState]:
    """Return what is stored of each present source, given their labels.

    Sources go by their names, and then by their arguments. Those of a list then go by a path that
    they have kept, and with `guesses` at last by their order.
    """
    old, pairs = list(stored), dict[Key, SourceState]()

    def pair(fits: Callable[[SourceState, Key], object]) -> None:
        for key in labels:
            if key not in pairs and (found := [each for each in old if fits(each, key)]):
                pairs[key] = found[0]
                old.remove(found[0])

    def are_listed(each: SourceState, key: Key) -> bool:
        return isinstance(each.key, int) or isinstance(key, int)

    pair(lambda each, key: each.key == key and not are_listed(each, key))
    pair(lambda each, key: each.labels[0] == labels[key][0])
    pair(lambda each, key: are_listed(each, key) and {*each.labels[1:]} & {*labels[key][1:]})
    old = [each for each in old if isinstance(each.key, int) and not each.halt and guesses]
    new = [key for key in labels if isinstance(key, int) and key not in pairs]
    if old and new and len(old) != len(new):
        raise LitDataError(
            f"Cannot tell which of the checkpoint's sources {[each.key for each in old]} have "
            f"become the sources {new}. Move the data in one resume, and add or remove sources in "
            "another; or give `sources` names."
        )
    return pairs | dict(zip(new, old, strict=False))
