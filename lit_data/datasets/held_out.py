"""Keeping what was held out of training out of it, when a run resumes on changed data.

A family divides its data by a rule, such as a hash of each id. When the data changes, that rule may
move samples. So a checkpoint lists what was held out, and `keep_sides` goes by that list.
"""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from lit_data.arrays import Array
from lit_data.errors import LitDataError
from lit_data.plans.identities import READING, STAMP, Identities, RecordMatch
from lit_data.storage.changes import digest_of
from lit_data.storage.indexes import digest

TRAIN, VAL, TEST = range(3)


class Past(NamedTuple):
    """What a checkpoint says of one source, as it is stored.

    Attributes:
        held_out: What a `HeldOutList` has `stored`.
        trained: The identities of its training records, if it has them.
    """

    held_out: Mapping[str, Any]
    trained: Mapping[str, str] | None


class HeldOutList(NamedTuple):
    """What a run holds out, and what it has held out and no longer has.

    Attributes:
        stored: Plain values for a checkpoint: the `rule`, a `digest` and the `records`, with the
            columns `sides`, `marks` and `are_gone`.
        may_move: Whether the rule may give a sample another side when other samples change.
    """

    stored: Mapping[str, Any]
    may_move: bool = True


class Division(NamedTuple):
    """Which split each of some rows is in.

    Attributes:
        sides: `TRAIN`, `VAL` or `TEST`.
        held_out: What the next checkpoint stores.
        doubtful: A row that may have been held out, if that cannot be told of all.
    """

    sides: Array
    held_out: HeldOutList
    doubtful: int | None = None


def keep_sides(
    rows: Identities, sides: Array, rule: str, past: Past | None, *, lists_all: bool = False
) -> Division:
    """Give each row the side that it had, and the others the side that the rule gives them.

    Args:
        rows: All rows, perhaps with the column `marks`: a hash of what each holds.
        sides: By the rule.
        rule: If it is another than in the past, rows that were trained on follow it.
        past: What a checkpoint says, if one was loaded.
        lists_all: List the training rows too. Set it unless they are the records of a plan.
    """
    marks = rows.columns.get("marks", np.zeros(len(rows), np.uint8))

    def listed(sides: Array) -> Identities:
        own = rows.with_columns(sides=sides, marks=marks, are_gone=np.zeros_like(sides))
        return (own if lists_all else own.take(np.flatnonzero(sides))).distinct()

    sides = sides.astype(np.uint8)
    if past is None or past.held_out["digest"] == _digest(listed(sides)):
        return Division(sides, _as_list(listed(sides), rule))

    match = RecordMatch.of(earlier := Identities.from_dict(past.held_out["records"]), rows)
    is_known, before = match.rows >= 0, match.carried(earlier.columns["sides"])
    if not rows.may_be_version_of(earlier):  # It may yet be, with new captions in a new place.
        by_name = RecordMatch.of(earlier, rows, by_name=True)
        before = np.maximum(before, by_name.carried(earlier.columns["sides"]))
    if past.trained is not None and not lists_all:
        is_known |= RecordMatch.of(Identities.from_dict(past.trained), rows).rows >= 0
    found = _look_alikes(match, marks, is_known)
    if past.held_out["rule"] == rule:  # Else validation would get samples that were trained on.
        is_repacked = np.isin(rows.containers, rows.containers[(found.sides > 0) & ~is_known])
        sides[is_known | is_repacked] = TRAIN
    sides = np.where(before > 0, before, np.where(found.sides > 0, found.sides, sides))
    gone = match.leftover(~match.is_kept() & ~found.is_found & (earlier.columns["sides"] > 0))
    records = listed(sides).joined(_as_gone(gone)) if len(gone) else listed(sides)
    return Division(sides, _as_list(records, rule), found.doubtful)


def merged(pasts: Sequence[Past]) -> Past:
    """Return all that some sources have held out, for a source that may be any of them."""
    lists = (Identities.from_dict(past.held_out["records"]) for past in pasts)
    return Past(_as_list(_as_gone(reduce(Identities.joined, lists)), "").stored, None)


def require_none_held_out(trained: Identities, past: Past, where: str) -> None:
    """Fail if records that were divided without a checkpoint have any that it has held out."""
    earlier = Identities.from_dict(past.held_out["records"])
    sides = RecordMatch.of(earlier, trained).carried(earlier.columns["sides"])
    if count := np.count_nonzero(sides):
        raise LitDataError(
            f"{where} has {count:,} training samples that this run has held out. Sweep again from "
            "a DataModule that has loaded the checkpoint, as `load_from_checkpoint` gives one."
        )


def _as_gone(records: Identities) -> Identities:
    return records.with_columns(**{**records.columns, "are_gone": np.ones(len(records), np.uint8)})


def _digest(records: Identities) -> str:
    return digest([records.digest(), digest_of(records.columns["sides"])])


def _as_list(records: Identities, rule: str) -> HeldOutList:
    return HeldOutList({"rule": rule, "digest": _digest(records), "records": records.to_dict()})


class _LookAlikes(NamedTuple):
    """The sides of the rows that look like missing ones, and which of those were found for sure."""

    sides: Array
    is_found: Array
    doubtful: int | None


def _look_alikes(match: RecordMatch, marks: Array, is_known: Array) -> _LookAlikes:
    """Look for the held-out rows that are no longer where they were, by their marks.

    A mark that no other row has tells for sure. A common one counts together with the name. A row
    that has only its number for a name must be found for sure, unless no file has come that may
    hold it now.
    """
    earlier, present = match.earlier, match.present
    then, sides = earlier.columns["marks"], earlier.columns["sides"]
    is_same = earlier.table == np.vstack([present.table, earlier.table[:1]])[match.containers]
    is_intact, is_there = match.is_intact(), match.is_kept()
    kept = np.flatnonzero(match.rows >= 0)
    edited = match.rows[kept[marks[kept] != then[match.rows[kept]]]]  # Or the names have shifted.
    is_there[edited] = ~is_same[earlier.containers[edited], READING]
    missing = np.flatnonzero((sides > 0) & ~is_there & ~is_intact[earlier.containers])

    wanted, firsts, kinds, counts = np.unique(then[missing], True, True, True)
    alike = np.flatnonzero(np.isin(marks, wanted))
    kind_of = wanted.searchsorted(marks[alike])
    present_counts = np.bincount(kind_of, minlength=len(wanted))
    is_telling = (present_counts <= counts) & (wanted > 0)
    is_suspect = ~is_known[alike] & ~np.isin(present.containers[alike], match.containers[is_intact])
    has_its_name = np.isin(present.keys[alike], earlier.keys[missing])
    is_numbered = present.table[present.containers[alike], STAMP] > 0
    is_held = is_telling[kind_of] | (is_suspect & has_its_name & ~is_numbered)
    found = np.zeros(len(present), np.uint8)
    found[alike[is_held]] = sides[missing[firsts]][kind_of[is_held]]
    is_found = np.zeros(len(earlier), bool)
    is_found[missing] = (is_telling & (present_counts == counts))[kinds]

    is_lost = (earlier.table[earlier.containers[missing], STAMP] > 0) & ~is_found[missing]
    lost_in = earlier.containers[missing[is_lost]]
    in_doubt = match.successors[lost_in[match.containers[lost_in] < 0]]
    if not earlier.columns["are_gone"][missing[is_lost]].all():  # It has gone only now.
        unknown = np.flatnonzero(present.table[:, STAMP])
        in_doubt = np.append(in_doubt, np.setdiff1d(unknown, match.containers))
    doubtful = alike[is_suspect & ~is_held & np.isin(kind_of, kinds[is_lost])]
    doubtful = np.append(doubtful, np.flatnonzero(np.isin(present.containers, in_doubt))[:1])
    return _LookAlikes(found, is_found, int(doubtful[0]) if len(doubtful) else None)
