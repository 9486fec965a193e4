"""What the `lit-data` tools need of a DataModule, but users should not have to see on it."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from lit_data.checks import require_integer
from lit_data.datasets.base import RecordDataset
from lit_data.loading.samplers import TicketSampler
from lit_data.loading.trainer_link import Ranks
from lit_data.modules.base import BaseDataModule, Split


def records_of(data: BaseDataModule[Any], split: Split) -> RecordDataset:
    """Return a split's records, or say why there are none."""
    return data._records(split)


def batch_size_of(data: BaseDataModule[Any], split: Split) -> int:
    """Return the size of a split's batches; for a mixture, the largest."""
    return data._batch_size_of(split)


def source_of(data: BaseDataModule[Any], batch: Mapping[str, Any]) -> BaseDataModule[Any]:
    """Return the DataModule that made a batch: this one, or one of a mixture's sources."""
    return data._source_of(batch)


def cache_folders(data: BaseDataModule[Any]) -> list[Path]:
    """Return the folders for indexes and downloads. A mixture may have several."""
    return sorted({owner.storage.cache_dir for owner in data._file_owners()})


def detached(data: BaseDataModule[Any], split: Split, world_size: int = 1) -> BaseDataModule[Any]:
    """Return a copy that shares a split's records, and is rank 0 in a run of its own."""
    data._records(split)  # Built here, so that it outlives the copy.
    return data._copy_for(Ranks(0, world_size))


def sampler_for(data: BaseDataModule[Any], split: Split, world_size: int) -> TicketSampler:
    """Return the sampler that rank 0 of so many would have."""
    return detached(data, split, world_size)._sampler(split)


def prepare_for_whole_data(data: BaseDataModule[Any], workers: int) -> None:
    """Let indexing use the tool's processes, and take in streamed shards too."""
    data.prepare_data()
    for owner in data._file_owners():
        owner.num_workers = require_integer("workers", workers, least=0)
        owner._stop_streaming()


def tolerate_bad_samples(data: BaseDataModule[Any]) -> None:
    """Go on past any number of bad samples, whatever the options say."""
    for each in (data, *data._file_owners()):
        each.loader = replace(each.loader, on_error="skip", max_bad_fraction=1.0)


def has_outgrown_streaming(data: BaseDataModule[Any]) -> bool:
    """Tell whether shards that were to be streamed are all indexed, which changes their order."""
    data.dataset("train")
    return any(owner.state_dict().get("true_counts") for owner in data._file_owners())
