"""What a checkpoint stores of the data. No other file knows the stored keys or earlier formats.

| Format | Added | Without it |
|--:|---|---|
| 2 | `batching` | One size for all groups, and a heavy shard has one visit in a pass |
| 2 | `pass_steps` | A change in the number of ranks is inferred from the position |
| 2 | A mixture's `sources` fingerprint | Its batch sizes cannot change within a pass |
| 3 | `rules` | The first rules |
| 3 | `class_names`, if there are labels | The classes are numbered anew |
| 3 | `data`: each source's snapshot | Changed data starts the next pass |
| 3 | `steps_taken` and `world_size` | They are inferred from the position |
| 3 | A mixture's `weights` and `starts` | Its first weights, and its cursors |
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from lit_data.datasets.base import RecordDataset
from lit_data.datasets.mixture import MixedDataset
from lit_data.errors import LitDataError
from lit_data.loading.snapshots import Excluded, Halt, Seen, Snapshot, SourceState
from lit_data.plans.base import Batching, Cursor, Plan
from lit_data.plans.schedule import Position, Schedule, StepSize
from lit_data.plans.seeding import hash_key
from lit_data.rules import FIRST_RULES, RULES, Rules, rules_of

FORMAT_VERSION = 3

Fingerprint = Mapping[str, int | str]
"""What a position's meaning depends on: `seed`, `batch_size`, `records`, `data` and `plan`."""


@dataclass(frozen=True)
class LoaderState:
    """Where training stands. Before the first epoch, only `rules` is set.

    Attributes:
        position: The next step's place in the plan.
        epoch: The epoch that this step belongs to. A Trainer keeps its own count.
        step: How many steps of that epoch are done. A Trainer counts these too.
        fingerprint: What the position refers to.
        batching: How that plan is cut into batches.
        pass_steps: How many steps a whole pass has.
        rules: The version of the rules by which the run makes its samples.
        class_names: The names of the numbers in `label`.
        sources: The data that the position refers to, and then any sources that have left.
        steps_taken: How many steps the run has taken, over all epochs.
        world_size: How many batches a step takes.
    """

    position: Position = field(default_factory=Position)
    epoch: int = 0
    step: int = 0
    fingerprint: Fingerprint = field(default_factory=dict)
    batching: Batching = field(default_factory=lambda: Batching(()))
    pass_steps: int = 0
    rules: Rules = RULES
    class_names: tuple[str, ...] = ()
    sources: tuple[SourceState, ...] = ()
    steps_taken: int = 0
    world_size: int = 1

    def to_dict(self) -> dict[str, Any]:
        """Return plain values, which `torch.load(weights_only=True)` accepts."""
        return {
            "version": FORMAT_VERSION,
            "pass": self.position.pass_index,
            "offset": self.position.offset,
            "groupings": [list(size) for size in self.position.step_sizes],
            "epoch": self.epoch,
            "step": self.step,
            "pass_steps": self.pass_steps,
            "rules": self.rules.version,
            "fingerprint": dict(self.fingerprint),
            "batching": _batching_to_dict(self.batching),
            "steps_taken": self.steps_taken,
            "world_size": self.world_size,
            "data": list(map(_source_to_dict, self.sources)),
            **({"class_names": list(self.class_names)} if self.class_names else {}),
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "LoaderState":
        """Read what `to_dict` wrote, in this release or an earlier one."""
        try:
            if stored["version"] > FORMAT_VERSION:
                raise LitDataError(
                    f"The checkpoint's data state has format {stored['version']}, and this release "
                    f"reads up to format {FORMAT_VERSION}. Upgrade lit_data."
                )
            stored = _upgraded(stored)
            step_sizes = tuple(StepSize(*pair) for pair in stored["groupings"])
            return cls(
                Position(stored["pass"], stored["offset"], step_sizes),
                stored["epoch"],
                stored["step"],
                dict(stored["fingerprint"]),
                _batching_from_dict(stored["batching"]),
                stored["pass_steps"],
                rules_of(stored["rules"]),
                tuple(stored.get("class_names", ())),
                tuple(map(_source_from_dict, stored["data"])),
                stored["steps_taken"],
                stored["world_size"],
            )
        except (KeyError, TypeError) as error:
            raise LitDataError(
                f"This is not the state of a lit_data loader ({error!r}). "
                "Pass what `state_dict()` returned."
            ) from error

    def has_same_data(self, present: Fingerprint) -> bool:
        """Tell whether the seed and the records are the present ones, whatever the batch sizes."""
        stored = self.fingerprint
        # A mixture's `data` covers its batch sizes, and its `sources` is the same without them.
        ignored = {"batch_size", "plan", *["data"] * ("sources" in stored)}
        return all(stored[name] == present.get(name) for name in stored.keys() - ignored)

    def batching_for(self, plan: Plan, present: Fingerprint) -> Batching:
        """Return the run's batching, and guess the sizes and weights that earlier formats lack.

        A wrong guess does no harm: it gives a plan with another fingerprint than the stored one.
        """
        batching = self.batching
        if not (self.sources or batching.starts):
            batching = replace(batching, weights=plan.phases[0])
        if batching.sizes:
            return batching
        sizes, size = plan.batching.sizes, self.fingerprint.get("batch_size", 0)
        if size != present["batch_size"]:
            sizes = (max(1, int(size)),) * len(sizes)
        return replace(batching, sizes=sizes)

    def has_same_steps(self, schedule: Schedule, present: Fingerprint) -> bool:
        """Tell whether the count of steps holds for the present ranks and batch size."""
        if self.pass_steps:
            return self.pass_steps == schedule.steps_per_pass
        # In format 1, another number of ranks shows only where epochs are passes.
        has_same_size = self.fingerprint.get("batch_size") == present["batch_size"]
        has_same_ranks = self.position.offset == self.step * schedule.world_size
        return has_same_size and (has_same_ranks or self.epoch != self.position.pass_index)


@dataclass(frozen=True)
class DataState:
    """All that a DataModule stores: where training stands, and the choices behind its plan.

    Attributes:
        loader: Where training stands.
        uses_index: Whether shards that may be streamed are read by their index, once decided.
        first_batch_size: The size that the run began with, if rare buckets are merged by it.
        sources: What each source of a mixture returned from `state_dict`.
    """

    loader: LoaderState
    uses_index: bool | None = None
    first_batch_size: int | dict[Any, int] | None = None
    sources: Mapping[str | int, dict[str, Any]] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        """Return the loader's plain values, and beside them the choices that have been made."""
        choices = {
            "true_counts": self.uses_index,
            "first_batch_size": self.first_batch_size,
            "sources": dict(self.sources) or None,
        }
        return self.loader.to_dict() | {k: v for k, v in choices.items() if v is not None}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "DataState":
        """Read what `to_dict` wrote, or a loader's state, in this release or an earlier one."""
        return cls(
            LoaderState.from_dict(stored),
            stored.get("true_counts"),
            stored.get("first_batch_size"),
            stored.get("sources", {}),
        )


def _upgraded(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Give a stored state the keys of the present format.

    Format 1's batch sizes and count of steps depend on the run that resumes it. They stay empty,
    and `batching_for` and `has_same_steps` make up for them.
    """
    state = {"pass_steps": 0, "rules": FIRST_RULES.version, "data": [], "world_size": 1, **stored}
    state.setdefault("steps_taken", stored["epoch"] * state["pass_steps"] + stored["step"])
    if stored["version"] == 1:
        state["batching"] = {"sizes": [], "spreads_weights": False, "cursors": [], "pass": 0}
    return state


def _batching_to_dict(batching: Batching) -> dict[str, Any]:
    return {
        "sizes": list(batching.sizes),
        "spreads_weights": batching.spreads_weights,
        "cursors": [list(cursor) for cursor in batching.cursors],
        "pass": batching.pass_index,
        "weights": list(batching.weights),
        "starts": list(batching.starts),
    }


def _batching_from_dict(stored: Mapping[str, Any]) -> Batching:
    cursors = tuple(Cursor(*pair) for pair in stored["cursors"])
    of_mixture = (tuple(stored.get(name, ())) for name in ("weights", "starts"))
    sizes, spreads_weights = tuple(stored["sizes"]), stored["spreads_weights"]
    return Batching(sizes, spreads_weights, cursors, stored["pass"], *of_mixture)


def _source_to_dict(source: SourceState) -> dict[str, Any]:
    stored: dict[str, Any] = {
        "key": source.key,
        "labels": list(source.labels),
        "snapshot": source.snapshot.stored,
    }
    if source.excluded:
        stored["excluded"] = source.excluded.stored
    if source.turns:
        stored["turns"] = list(source.turns)
    if source.seen:
        stored["seen"] = source.seen._asdict()
    if halt := source.halt:
        stored["halt"] = {
            "batching": _batching_to_dict(halt.batching),
            "passes": list(halt.passes),
            "taken": list(halt.taken),
        }
    return stored


def _source_from_dict(stored: Mapping[str, Any]) -> SourceState:
    excluded, turns, seen, halt = map(stored.get, ("excluded", "turns", "seen", "halt"))
    return SourceState(
        stored["key"],
        tuple(stored["labels"]),
        Snapshot(stored["snapshot"]),
        excluded and Excluded(excluded),
        turns and tuple(turns),
        seen and Seen(**seen),
        halt and Halt(**halt | {"batching": _batching_from_dict(halt["batching"])}),
    )


def fingerprint_of(records: RecordDataset, plan: Plan, seed: int, batch_size: int) -> Fingerprint:
    """Describe a run. That of a mixture covers each source's batch size and records."""
    common = {"seed": seed, "batch_size": batch_size, "records": len(records)}
    if not isinstance(records, MixedDataset):
        return {**common, "data": records.fingerprint(), "plan": plan.known_fingerprint}
    each = [(source.batch_size, source.records.fingerprint()) for source in records.sources]
    return {
        **common,
        "data": f"{hash_key(*(f'{size}:{text}' for size, text in each)):016x}",
        "plan": plan.known_fingerprint,
        "sources": f"{hash_key(*(text for _, text in each)):016x}",
    }
