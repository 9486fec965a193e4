"""The state that a checkpoint stores, and what becomes of it when the run has changed."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from lit_data.errors import LitDataError, LitDataWarning
from lit_data.plans.schedule import Grouping, Position

FORMAT_VERSION = 1

Fingerprint = Mapping[str, int | str]
"""What a position's meaning depends on: `seed`, `batch_size`, `records`, `data` and `plan`."""


@dataclass(frozen=True)
class Bookmark:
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

    def to_state(self) -> dict[str, Any]:
        """Return plain values, which `torch.load(weights_only=True)` accepts."""
        return {
            "version": FORMAT_VERSION,
            "pass": self.position.pass_index,
            "offset": self.position.offset,
            "groupings": [list(grouping) for grouping in self.position.groupings],
            "epoch": self.epoch,
            "step": self.step,
            "fingerprint": dict(self.fingerprint),
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "Bookmark":
        """Read what `to_state` wrote."""
        try:
            if state["version"] > FORMAT_VERSION:
                raise LitDataError(
                    f"The checkpoint's data state has format {state['version']}, and this release "
                    f"reads up to format {FORMAT_VERSION}. Upgrade lit_data."
                )
            groupings = tuple(Grouping(*pair) for pair in state["groupings"])
            position = Position(state["pass"], state["offset"], groupings)
            return cls(position, state["epoch"], state["step"], dict(state["fingerprint"]))
        except (KeyError, TypeError) as error:
            raise LitDataError(
                f"This is not the state of a lit_data loader ({error!r}). "
                "Pass what `state_dict()` returned."
            ) from error

    def carried_over_to(self, fingerprint: Fingerprint) -> "Bookmark":
        """Keep the position if it still means the same batch; else warn and start the next pass."""
        changes = [
            f"{name} was {old} and is now {fingerprint.get(name)}"
            for name, old in self.fingerprint.items()
            if old != fingerprint.get(name)
        ]
        position = self.position
        if changes and (position.pass_index or position.offset):
            position = Position(position.pass_index + bool(position.offset))
            warnings.warn(
                f"Training cannot go on with exactly the next batch: {'; '.join(changes)}. "
                f"It goes on at the start of pass {position.pass_index} through the data.",
                LitDataWarning,
                stacklevel=2,
            )
        return replace(self, position=position, fingerprint=fingerprint)
