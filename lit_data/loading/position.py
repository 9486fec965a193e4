"""The state that a checkpoint stores, and what becomes of it when the run has changed."""

import warnings
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from lightning.pytorch import Trainer

from lit_data.errors import LitDataError, LitDataWarning
from lit_data.loading.trainer_link import StepCounter, TrainerLink
from lit_data.plans.schedule import Grouping, Position, Schedule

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
    start: Bookmark
    steps: int
    counter: StepCounter | None = None
    handed_out: int = 0

    def bookmark(self) -> Bookmark:
        """Return the place of the next batch to train on."""
        done = min(
            self.steps, self.counter.count(self.handed_out) if self.counter else self.handed_out
        )
        position = self.schedule.advance(self.start.position, done)
        if done == self.steps:
            return replace(self.start, position=position, epoch=self.start.epoch + 1, step=0)
        return replace(self.start, position=position, step=self.start.step + done)


class Progress:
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
        self.load(Bookmark())

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_plain_loader": None}

    def load(self, bookmark: Bookmark) -> None:
        """Go on from a bookmark."""
        self.loaded = self.settled = bookmark
        self._plain_epoch: Epoch | None = None
        self._plain_loader: weakref.ref[Any] | None = None
        self.trainer_epoch: Epoch | None = None

    def follow(self, loader: object, epoch: Epoch) -> None:
        """Take note of a batch that a loader has handed out outside a Trainer."""
        followed = self._plain_loader and self._plain_loader()
        if followed not in (None, loader) and epoch.handed_out == 1:
            return  # So far only a look, beside the loop that is being followed.
        self._plain_epoch, self._plain_loader = epoch, weakref.ref(loader)
        if epoch.handed_out == epoch.steps:
            self.settled = epoch.bookmark()

    def bookmark(self) -> Bookmark:
        """Return what a checkpoint should store."""
        loaders = self.link.train_loaders()
        if self.link.trainer and any(getattr(x, "progress", None) is self for x in loaders):
            return self.trainer_bookmark(self.link.trainer)
        return self._plain_epoch.bookmark() if self._plain_epoch else self.settled

    def trainer_bookmark(self, trainer: Trainer) -> Bookmark:
        """Return where a Trainer stands. Before its first step, that is the loaded state."""
        epoch = self.trainer_epoch
        if epoch is None:
            return self.loaded
        # A second Trainer without a checkpoint is a new run.
        return epoch.bookmark() if epoch.counter and epoch.counter.follows(trainer) else Bookmark()
