"""What a checkpoint stores of the data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lit_data.errors import LitDataError
from lit_data.plans.base import Batching, Cursor
from lit_data.plans.schedule import Position, StepSize
from lit_data.rules import FIRST_RULES, RULES, Rules, rules_of

FORMAT_VERSION = 3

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
        batching: How that plan is cut into batches. It has no sizes then, nor from format 1.
        pass_steps: How many steps a whole pass has, or 0 in those two cases.
        rules: Those by which the run makes its samples.
    """

    position: Position = field(default_factory=Position)
    epoch: int = 0
    step: int = 0
    fingerprint: Fingerprint = field(default_factory=dict)
    batching: Batching = field(default_factory=lambda: Batching(()))
    pass_steps: int = 0
    rules: Rules = RULES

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
            "batching": {
                "sizes": list(self.batching.sizes),
                "spreads_weights": self.batching.spreads_weights,
                "cursors": [list(cursor) for cursor in self.batching.cursors],
                "pass": self.batching.pass_index,
            },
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
            step_sizes = tuple(StepSize(*pair) for pair in stored["groupings"])
            position = Position(stored["pass"], stored["offset"], step_sizes)
            fingerprint, batching = dict(stored["fingerprint"]), _batching_in(stored)
            epoch, step, pass_steps = stored["epoch"], stored["step"], stored.get("pass_steps", 0)
            rules = rules_of(stored.get("rules", FIRST_RULES.version))
            return cls(position, epoch, step, fingerprint, batching, pass_steps, rules)
        except (KeyError, TypeError) as error:
            raise LitDataError(
                f"This is not the state of a lit_data loader ({error!r}). "
                "Pass what `state_dict()` returned."
            ) from error


def _batching_in(stored: Mapping[str, Any]) -> Batching:
    if stored["version"] == 1:
        return Batching((), spreads_weights=False)
    own = stored["batching"]
    cursors = tuple(Cursor(*pair) for pair in own["cursors"])
    return Batching(tuple(own["sizes"]), own["spreads_weights"], cursors, own["pass"])
