"""Reads clips of 16 frames from a short and from a long video, and prints a Markdown table.

Both videos have the same encoding, so a clip should cost the same in each. They are read as a loose
file and as a tar member, from the disk and by ranges from a web server on loopback. Each turn is a
fresh fork with an empty cache and no workers, and the figures are the turns' medians.
The clips are read as on a second node, which shares the setup's index but not its downloads.

CPU ms:    for the setup, or for each clip.
Peak MB:   the most that the loading process holds during the stage, above what it began with.
Sent kB:   what the server sends for the setup, or for each clip.
Groups kB: the size of the groups of pictures that each clip touches.
"""

import tempfile
from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import mean
from typing import Any

import av
import fsspec
import numpy as np
import torch

from benchmarks import inputs
from benchmarks.clusters.server import Server, serving
from benchmarks.inputs import Input, data_folder
from benchmarks.measure import Batch, endless, in_turns, medians
from benchmarks.options import add_against, add_data, add_photos, parser_for, positive
from benchmarks.processes import cpu_seconds, in_fork, own_mb, reset_peak
from benchmarks.report import Table, print_heading
from benchmarks.versions import in_version, unpack
from benchmarks.workloads.catalog import Workload
from lit_data.writers import write_tar, write_tsv

LAYOUTS = {"file": "list.tsv", "tar member": "shard.tar"}
STAGES = ("setup", "first clip", "later clips")
FIGURES = ("  CPU ms", "Peak MB", "  Sent kB", "Groups kB")


@dataclass(frozen=True)
class Cost:
    """The figures of one stage."""

    cpu_ms: float
    peak_mb: float
    sent_kb: float
    groups_kb: float


def _write(photos: list[Path], given: Input, folder: Path) -> None:
    """Write one video, a table that lists it, and a tar that holds it."""
    inputs.as_videos(photos, given, folder)
    write_tar(folder / "shard.tar", [(p.name, p.read_bytes()) for p in sorted(folder.iterdir())])
    write_tsv(folder / "list.tsv", [{"path": "000000.mp4", "caption": inputs.caption_of(0)}])


VIDEO = Input("clips", 1, _write, "mp4", (480, 270), bit_rate=500_000, key_interval=48)


def groups_of(video: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return the first frame and the bytes of each group of pictures. The groups are closed."""
    with av.open(video) as source:
        packets = [(p.is_keyframe, p.size) for p in source.demux(video=0) if p.size]
    is_key, sizes = np.array(packets).T
    starts = np.flatnonzero(is_key)
    return starts, np.add.reduceat(sizes, starts)


def take_a_turn(
    work: Workload, data: str, server: Server, groups: tuple[np.ndarray, np.ndarray], clips: int
) -> list[Cost]:
    """Set a loader up and read some clips, and return the cost of each stage."""
    starts, sizes = groups

    def group_bytes(batch: Batch) -> int:
        first, last = starts.searchsorted(batch["frame_index"][0, [0, -1]].tolist(), "right") - 1
        return sizes[first : last + 1].sum().item()

    def cost_of(held_mb: float, stage: Callable[[], list[int]]) -> Cost:
        """Run a stage, which returns the bytes of each of its clips' groups."""
        reset_peak()
        cpu, sent = cpu_seconds(), server.sent.value
        touched = stage()
        cpu_ms, sent_kb = 1000 * (cpu_seconds() - cpu), (server.sent.value - sent) / 1000
        count, peak = len(touched), own_mb("VmHWM") - held_mb
        return Cost(cpu_ms / count, peak, sent_kb / count, mean(touched) / 1000)

    def read(batches: Iterator[Batch], count: int) -> list[int]:
        return list(map(group_bytes, islice(batches, count)))

    def set_up(module: Any) -> list[int]:
        module.setup("fit")
        return [0]

    with tempfile.TemporaryDirectory() as folder:
        options = {"index_dir": f"{folder}/indexes", "fetch": "ranges", "on_error": "raise"}
        node = partial(work.ours(data).datamodule, 1, steps_per_epoch=1 + clips, **options)
        first, second = (node(cache_dir=f"{folder}/{number}") for number in range(2))
        setup = in_fork(lambda: cost_of(own_mb("VmRSS"), partial(set_up, first)))
        held_mb = own_mb("VmRSS")
        batches = endless(second.train_dataloader())
        return [setup, *(cost_of(held_mb, partial(read, batches, count)) for count in (1, clips))]


def compare(
    video: Input, folder: Path, packages: dict[str, Path | None], options: Namespace
) -> Iterator[tuple[str, ...]]:
    """Yield a row for each way to reach a video, each version and each stage."""
    data, work = video.made_in(folder, options.photos), Workload(video, 256, 1, peers=())
    groups = in_fork(partial(groups_of, data / "000000.mp4"))
    with serving(data, latency=0) as server:
        sources = {name: str(data / file) for name, file in LAYOUTS.items()}
        sources |= {f"{name}, HTTP": f"{server.url}/{file}" for name, file in LAYOUTS.items()}
        for source, location in sources.items():
            turn = partial(take_a_turn, work, location, server, groups, options.clips)
            turns = {name: partial(in_version, own, turn) for name, own in packages.items()}
            for name, rounds in in_turns(turns, options.rounds).items():
                for stage, *costs in zip(STAGES, *rounds, strict=True):
                    yield source, name, stage, *_cells(medians(costs), "HTTP" in source)


def _cells(cost: Cost, remote: bool) -> tuple[str, ...]:
    sent = f"{cost.sent_kb:,.0f}" if remote else ""
    groups = f"{cost.groups_kb:,.0f}" if remote and cost.groups_kb else ""
    return f"{cost.cpu_ms:,.1f}", f"{cost.peak_mb:,.0f}", sent, groups


def main(arguments: list[str] | None = None) -> None:
    """Run the command."""
    parser = parser_for("benchmarks.clips", __doc__)
    add_photos(parser)
    parser.add_argument("--minutes", type=positive, nargs="+", default=[1, 120])
    parser.add_argument("--clips", type=positive, default=8, help="how many follow the first")
    parser.add_argument("--rounds", type=positive, default=3, help="turns to take the median of")
    add_against(parser, "take turns with this commit too")
    add_data(parser)
    options = parser.parse_args(arguments)

    torch.set_num_threads(1)
    fsspec.get_filesystem_class("http")  # Imports it, which is not to be timed.
    print_heading("av", "fsspec")
    print(
        "H.264 of {} x {}".format(*VIDEO.size),
        f"at {VIDEO.bit_rate // 1000} kbit/s, with a key frame every {VIDEO.key_interval} frames.",
    )
    table = Table({"Minutes": 7, "Source": 16, "Loader": 8, "Stage": 11}, FIGURES)
    with data_folder(options.data) as folder, tempfile.TemporaryDirectory() as scratch:
        packages: dict[str, Path | None] = {"lit_data": None}
        if options.against:
            packages[options.against] = unpack(options.against, Path(scratch))
        for minutes in options.minutes:
            for row in compare(replace(VIDEO, seconds=60 * minutes), folder, packages, options):
                table.add(str(minutes), *row)


if __name__ == "__main__":
    main()
