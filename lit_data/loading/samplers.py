"""The samplers that hand batch keys to workers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any

from torch.utils.data import DistributedSampler, SequentialSampler
from typing_extensions import override

from lit_data.errors import LitDataError
from lit_data.loading.lightning import TrainerLink
from lit_data.plans.base import Plan
from lit_data.plans.buckets import Groups
from lit_data.plans.evaluation import EvaluationPlan
from lit_data.plans.schedule import Schedule


class BatchKeySampler(DistributedSampler[Any], SequentialSampler, ABC):
    """Yields the keys of one rank's batches.

    It has these two bases so that Lightning leaves it in place: it replaces any sampler but a
    distributed one, and when overfitting any but a sequential one. Neither base is initialised,
    because the rank must be looked up as late as possible.
    """

    def __init__(self, link: TrainerLink) -> None:
        self.link = link
        self.requested_epoch: int | None = None
        self._served: Iterator[Any] | None = None

    @property
    def rank(self) -> int:  # type: ignore[override]
        """This process's rank."""
        return self.link.ranks().rank

    @property
    def num_replicas(self) -> int:  # type: ignore[override]
        """The number of ranks."""
        return self.link.ranks().world_size

    def set_epoch(self, epoch: int) -> None:
        """Ask for an epoch by number. It is optional, as a loader counts epochs itself."""
        self.requested_epoch = epoch

    @abstractmethod
    def batch_keys(self) -> Iterator[Any]:
        """Yield this rank's keys for the first epoch."""

    @abstractmethod
    def warnings(self) -> list[str]:
        """Return what users should be warned of."""

    @contextmanager
    def serving(self, keys: Iterator[Any]) -> Iterator[None]:
        """Hand the given keys to a DataLoader that starts within the block."""
        self._served = keys
        try:
            yield
        finally:
            self._served = None

    def __iter__(self) -> Iterator[Any]:
        return self._served or self.batch_keys()


class TrainingSampler(BatchKeySampler):
    """Deals a plan's batches out to the ranks."""

    def __init__(self, link: TrainerLink, plan: Plan, steps_per_epoch: int | None) -> None:
        super().__init__(link)
        self.plan = plan
        self.steps_per_epoch = steps_per_epoch
        self._schedule: Schedule | None = None

    @property
    def schedule(self) -> Schedule:
        """The plan, dealt out to as many ranks as there are now."""
        if self._schedule is None or self._schedule.world_size != self.num_replicas:
            self._schedule = Schedule(self.plan, self.num_replicas)
        return self._schedule

    def __len__(self) -> int:
        return int(self.steps_per_epoch or self.schedule.steps_per_pass)

    @override
    def batch_keys(self) -> Iterator[Any]:
        return islice(self.schedule.batch_parts(self.schedule.start(), self.rank), len(self))

    @override
    def warnings(self) -> list[str]:
        return self.link.warnings() + self.plan.warnings(self.schedule.world_size)


@dataclass(frozen=True)
class BatchSizeLabel:
    """A loader's `batch_sampler`, as far as Lightning looks at one.

    Attributes:
        batch_size: Its DeepSpeed strategy reads this.
        on_epoch_start: What to call when it is about to begin an epoch.
    """

    batch_size: int
    on_epoch_start: Callable[[], None]

    @property
    def sampler(self) -> "BatchSizeLabel":
        """The object on which Lightning calls `set_epoch`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        """Call `on_epoch_start`. No other hook lies between restoring and using the step count."""
        self.on_epoch_start()

    def __iter__(self) -> Iterator[list[int]]:
        raise LitDataError(
            "A lit_data loader cannot be built again from its `batch_sampler`, which only states "
            "the batch size. Iterate over the loader itself, and resume with `load_state_dict`."
        )


class EvaluationSampler(BatchKeySampler):
    """Deals evaluation batches out to the ranks."""

    def __init__(
        self, link: TrainerLink, groups: Groups, batch_sizes: Mapping[str, int], pad: bool | None
    ) -> None:
        super().__init__(link)
        self.groups = groups
        self.batch_sizes = batch_sizes
        self.pad = pad
        self._plan: EvaluationPlan | None = None

    @property
    def plan(self) -> EvaluationPlan:
        """The batches, cut for as many ranks as there are now."""
        ranks = self.num_replicas
        padded = ranks > 1 and self.link.shards_weights if self.pad is None else self.pad
        if self._plan is None or (self._plan.world_size, self._plan.padded) != (ranks, padded):
            self._plan = self._new_plan(ranks, padded)
        return self._plan

    def __len__(self) -> int:
        return self.plan.steps(self.rank)

    @override
    def batch_keys(self) -> Iterator[Any]:
        return (self.plan.padded_batches if self.plan.padded else self.plan.batches)(self.rank)

    @override
    def warnings(self) -> list[str]:
        return self.link.warnings() + self.plan.warnings()

    def _new_plan(self, ranks: int, padded: bool) -> EvaluationPlan:
        return EvaluationPlan(self.groups, self.batch_sizes, ranks, padded)
