"""Keeping track of how far training has come, with a Trainer or without."""

import weakref
from dataclasses import dataclass, replace
from typing import Any

from lightning.pytorch import Trainer

from lit_data.core.bookmark import Bookmark
from lit_data.core.trainer_link import StepCounter, TrainerLink
from lit_data.plans.schedule import Schedule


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
