"""The DataLoaders of every family."""

import threading
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, nullcontext
from functools import cached_property, partial
from itertools import islice, tee
from typing import Any, cast

from torch.utils.data import DataLoader

from lit_data.datasets.bad_samples import SkipLedger
from lit_data.datasets.layout import Batch
from lit_data.errors import LitDataError, warn
from lit_data.loading.batch_dataset import BatchReader, Delivery
from lit_data.loading.position import Bookmark, LoaderCursor
from lit_data.loading.samplers import EvaluationSampler, TicketSampler, TrainingSampler
from lit_data.loading.workers import Workers, fetched_ahead, one_torch_thread
from lit_data.plans.evaluation import UNEVEN_STEPS_RISK

_Deliveries = Generator[Delivery, None, None]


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
        warn(*self.sampler.cautions())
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
                warn(f"{message} {UNEVEN_STEPS_RISK}")


class TrainingLoader(_Loader):
    """Yields one epoch at each iteration, going on where the last one stopped."""

    sampler: TrainingSampler

    def __init__(self, dataset: BatchReader, *, cursor: LoaderCursor, **options: Any) -> None:
        super().__init__(dataset, **options)
        self.cursor = cursor

    def state_dict(self) -> dict[str, Any]:
        """Return the place of the next batch, as plain values. It is the same on every rank."""
        if self.sampler.link.trains_on(self):
            return self.cursor.progress.bookmark().to_state()
        return self.cursor.plain_bookmark().to_state()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next iteration go on from a saved state, and finish that state's epoch."""
        self.cursor.progress.load(Bookmark.from_state(state_dict))

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        batches = self._run_epoch(lambda: self.sampler.link.drives(itself()))
        itself: weakref.ref[Any] = weakref.ref(batches)
        return batches

    def _run_epoch(self, is_driven: Callable[[], bool]) -> Iterator[Batch | None]:
        # A generator, because Lightning calls `iter` before it has restored its own counters.
        warn(*self.sampler.cautions())
        cursor = self.cursor
        epoch = cursor.begin_trainer_epoch() if is_driven() else cursor.begin_plain_epoch()
        tickets = epoch.schedule.tickets(epoch.start.position, self.sampler.rank)
        for batch in self._batches(tickets, epoch.steps):
            cursor.hand_out(epoch)
            yield batch
