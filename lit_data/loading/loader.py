"""The DataLoaders of every family."""

import threading
import warnings
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice, tee
from typing import Any, cast

from torch.utils.data import DataLoader

from lit_data.datasets.bad_samples import SkipLedger
from lit_data.datasets.layout import Batch
from lit_data.errors import LitDataError, LitDataWarning
from lit_data.loading.batch_dataset import BatchReader, Delivery
from lit_data.loading.position import Bookmark, Epoch, Fingerprint, Progress
from lit_data.loading.samplers import EvaluationSampler, TicketSampler, TrainingSampler
from lit_data.loading.trainer_link import StepCounter
from lit_data.loading.workers import Workers, fetched_ahead, one_torch_thread
from lit_data.plans.evaluation import UNEVEN_STEPS_RISK
from lit_data.plans.schedule import Position

_Deliveries = Generator[Delivery, None, None]
_NO_STATE = (
    "The Trainer has trained before, but no position in this data was loaded, so the data starts "
    "from its beginning. Lightning finds the position in a checkpoint by the DataModule's class "
    "name; after a renaming, call `data.load_state_dict(checkpoint[old_name])` before `fit`."
)


def warn_of(cautions: list[str]) -> None:
    """Issue a sampler's cautions as warnings."""
    for caution in cautions:
        warnings.warn(caution, LitDataWarning, stacklevel=3)


class _Loader(DataLoader[Any]):
    """A DataLoader whose workers answer with deliveries.

    Lightning rebuilds a loader for prediction from the attributes that are named like the
    constructor's arguments, so keep the two alike.
    """

    dataset: BatchReader
    sampler: TicketSampler

    def __init__(self, dataset: BatchReader, *, ledger: SkipLedger, **torch_options: Any) -> None:
        super().__init__(dataset, **torch_options)
        self.ledger = ledger
        self._read_ahead: Iterator[Any] = iter(())

    def _batches(self, tickets: Iterator[Any], steps: int) -> Iterator[Batch | None]:
        """Yield the batches of the first `steps` tickets. Workers may begin on later ones."""
        read = self._read_with_persistent_workers if self.persistent_workers else self._read_once
        depth = self.dataset.options.background_prefetch
        try:
            with (
                closing(read(tickets, steps)) as source,
                fetched_ahead(source, depth) as deliveries,
            ):
                yield from map(partial(Delivery.accept, ledger=self.ledger), deliveries)
        except LitDataError:
            with self._workers_lock:
                self._stop_workers()
            raise

    def _read_once(self, tickets: Iterator[Any], steps: int) -> _Deliveries:
        deliveries = self._start_reading(islice(tickets, steps)) if steps else iter(())
        try:
            for _ in range(steps):
                with nullcontext() if self.num_workers else one_torch_thread():
                    delivery = next(deliveries)
                yield delivery
        finally:
            if isinstance(deliveries, Workers):
                deliveries.stop()

    def _read_with_persistent_workers(self, tickets: Iterator[Any], steps: int) -> _Deliveries:
        """Take what the workers have read ahead if it is the wanted batch; else redirect them.

        So there is no stall between epochs, and yet a `break`, a loaded state or a second
        iterator never gets a wrong batch.
        """
        with self._workers_lock:
            # torch may have reported a death inside the user's own code, unseen by this loader.
            if isinstance(self._iterator, Workers) and not self._iterator.are_alive():
                self._stop_workers()
        for _ in range(steps):
            with self._workers_lock:
                tickets, from_here = tee(tickets)
                wanted = next(tickets)
                try:
                    if self._iterator is None or next(self._read_ahead, None) != wanted:
                        queued, self._read_ahead = tee(from_here)
                        next(self._read_ahead)
                        self._start_reading(queued)
                    delivery = next(cast(Iterator[Delivery], self._iterator))
                except BaseException:
                    self._stop_workers()  # They may be dead or out of step.
                    raise
            yield delivery

    def _stop_workers(self) -> None:
        workers, self._iterator = self._iterator, None
        if isinstance(workers, Workers):
            workers.stop()

    def _get_iterator(self) -> Any:
        return Workers(self) if self.num_workers else super()._get_iterator()

    def __getstate__(self) -> dict[str, Any]:
        """Leave the workers behind, so that a loader that was used can go to spawned ranks."""
        state = self.__dict__ | {"_iterator": None, "_read_ahead": iter(())}
        state.pop("_workers_lock", None)
        return state

    @cached_property
    def _workers_lock(self) -> threading.Lock:
        return threading.Lock()

    def _start_reading(self, tickets: Iterator[Any]) -> Iterator[Delivery]:
        new_workers = self.num_workers and self._iterator is None
        pool = self.dataset.renew_pool() if new_workers else None
        with self.sampler.serving(tickets):
            deliveries = super().__iter__()
        if pool:
            weakref.finalize(deliveries, pool.close)
        return deliveries


class EvaluationLoader(_Loader):
    """Yields each readable sample once across the ranks, always in the same order."""

    sampler: EvaluationSampler

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        warn_of(self.sampler.cautions())
        self.ledger.judge_afresh()
        empty = 0
        for batch in self._batches(self.sampler.tickets(), len(self)):
            empty += batch is None
            if batch is not None:
                yield batch
            elif empty == len(self):
                raise LitDataError(
                    f"Every evaluation sample of rank {self.sampler.rank} is bad, such as "
                    f"{self.ledger.latest}. Repair or remove them."
                )
            elif self.sampler.num_replicas > 1:
                message = "A whole evaluation batch was bad, so this rank takes one step fewer."
                warn_of([f"{message} {UNEVEN_STEPS_RISK}"])


class TrainingLoader(_Loader):
    """Yields one epoch at each iteration, going on where the last one stopped."""

    sampler: TrainingSampler

    def __init__(
        self,
        dataset: BatchReader,
        *,
        ledger: SkipLedger,
        progress: Progress,
        fingerprint: Fingerprint,
        **torch_options: Any,
    ) -> None:
        super().__init__(dataset, ledger=ledger, **torch_options)
        self.progress = progress
        self.fingerprint = fingerprint
        self._loaded = progress.loaded
        self._epoch: Epoch | None = None
        self._epoch_shift: int | None = None

    def state_dict(self) -> dict[str, Any]:
        """Return the place of the next batch, as plain values. It is the same on every rank."""
        if self.progress.link.trains_on(self):
            return self.progress.bookmark().to_state()
        return self._own_bookmark().to_state()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next iteration go on from a saved state, and finish that state's epoch."""
        self.progress.load(Bookmark.from_state(state_dict))

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        batches = self._run_epoch(lambda: self.progress.link.drives(itself()))
        itself: weakref.ref[Any] = weakref.ref(batches)
        return batches

    def _run_epoch(self, is_driven: Callable[[], bool]) -> Iterator[Batch | None]:
        # A generator, because Lightning calls `iter` before it has restored its own counters.
        warn_of(self.sampler.cautions())
        driven = is_driven()
        epoch = self._begin_trainer_epoch() if driven else self._begin_own_epoch()
        tickets = epoch.schedule.tickets(epoch.start.position, self.sampler.rank)
        for batch in self._batches(tickets, epoch.steps):
            epoch.handed_out += 1
            if not driven and self._loaded is self.progress.loaded:
                self.progress.follow(self, epoch)
            yield batch

    def _begin_trainer_epoch(self) -> Epoch:
        trainer = self.progress.link.trainer
        assert trainer is not None
        counter, schedule = StepCounter(trainer), self.sampler.schedule
        reached = self.progress.trainer_bookmark(trainer)
        if counter.steps_before and not reached.fingerprint:
            warn_of([_NO_STATE])
        start = self._adopted(reached)
        position = start.position
        if counter.overfitting:  # Every epoch shows the first batches.
            position = schedule.advance(schedule.start(), counter.step_in_epoch)
        start = replace(
            start, position=position, epoch=trainer.current_epoch, step=counter.step_in_epoch
        )
        steps = int(min(len(self), counter.steps_left))
        epoch = self.progress.trainer_epoch = Epoch(schedule, start, steps, counter)
        return epoch

    def _begin_own_epoch(self) -> Epoch:
        if self._loaded is not self.progress.loaded:
            self._loaded, self._epoch, self._epoch_shift = self.progress.loaded, None, None
        start = self._adopted(self._own_bookmark())
        # An epoch that was left early is over, and so is a loaded one longer than ours.
        if (self._epoch and start.step) or start.step >= len(self):
            start = replace(start, epoch=start.epoch + 1, step=0)
        start = self._at_requested_epoch(start)
        self._epoch = Epoch(self.sampler.schedule, start, len(self) - start.step)
        return self._epoch

    def _own_bookmark(self) -> Bookmark:
        if self._epoch and self._loaded is self.progress.loaded:
            return self._epoch.bookmark()
        return self.progress.settled

    def _adopted(self, bookmark: Bookmark) -> Bookmark:
        bookmark = bookmark.carried_over_to(self.fingerprint)
        return replace(bookmark, position=self.sampler.schedule.adopt(bookmark.position))

    def _at_requested_epoch(self, start: Bookmark) -> Bookmark:
        """Jump to the epoch that `set_epoch` asked for, if it is not the one that comes next."""
        requested, self.sampler.requested_epoch = self.sampler.requested_epoch, None
        if requested is None:
            return start
        if self._epoch_shift is None:
            # Fabric counts from 0 for each new loader, even after a resume.
            under_way = self._epoch is None and self.progress.settled.position != Position()
            self._epoch_shift = start.epoch - requested if under_way else 0
        epoch, schedule = max(0, requested + self._epoch_shift), self.sampler.schedule
        if epoch == start.epoch:
            return start
        position = schedule.advance(schedule.start(), epoch * len(self))
        return replace(start, position=position, epoch=epoch, step=0)
