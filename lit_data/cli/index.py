"""`lit-data index`: building every index ahead of a job."""

from functools import partial
from typing import Any

from lit_data.cli.config import add_split_and_workers, parse, prepare_for_whole_data, tool_parser
from lit_data.cli.output import counted, in_bytes, show
from lit_data.loading.workers import call_job, in_parallel
from lit_data.modules.base import BaseDataModule
from lit_data.modules.splits import Split, splits_of
from lit_data.progress import progress_bar
from lit_data.storage.cache_contents import cached_files

_DESCRIPTION = """Build every index that a run would build, so that GPUs never wait for one: of
annotations and folders, of each tar's members, and the scans of subject shards, streamed ones
too. What is cached already is kept. Run it with the job's paths and cache folder."""


def index(args: list[str]) -> None:
    """Run `lit-data index`."""
    parser = tool_parser("index", _DESCRIPTION)
    add_split_and_workers(parser)
    options, data = parse(parser, args)
    prepare_for_whole_data(data, options.workers)

    present = [split for split in options.split if data.dataset(split) is not None]
    for split in present or options.split:  # Without any, the first says what is missing.
        _run_jobs(data, split, options.workers)
        show(f"{split}: {counted(len(splits_of(data).records(split)), 'record')}")
    for folder in splits_of(data).cache_folders():
        sizes = [file.size for file in cached_files(folder) if file.part == "indexes"]
        show(f"{folder} holds {counted(len(sizes), 'index file')}, {in_bytes(sum(sizes))}.")


def _run_jobs(data: BaseDataModule[Any], split: Split, workers: int) -> None:
    jobs = splits_of(data).records(split).indexing_jobs()
    done = in_parallel(
        partial(call_job, jobs), range(len(jobs)), min(workers, len(jobs)), data.loader
    )
    with progress_bar(f"Indexing {split}", "shards", total=len(jobs)) as bar:
        for _ in done:
            bar.update()
