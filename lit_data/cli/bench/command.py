"""`lit-data bench`: the fastest worker count and way to the device, and where the time goes."""

import json
from dataclasses import asdict
from itertools import islice
from typing import Any

import torch

from lit_data.checks import NonNegativeFloat, NonNegativeInt, checked
from lit_data.cli.bench.profiler import ADVICE
from lit_data.cli.bench.timer import WAYS, Speed, Stage, Timer, Way
from lit_data.cli.config import parse, tool_parser
from lit_data.cli.output import counted, show, table
from lit_data.errors import LitDataError
from lit_data.modules.base import BaseDataModule
from lit_data.modules.run import run_of
from lit_data.parallel import available_cpus
from lit_data.progress import progress_bar

_DESCRIPTION = """Time one rank's training loader, without a model, at several worker counts. Then
time finished batches on the device as float32, with uint8 and with device_transforms. Last, find
where a sample's time goes: to reading, decoding, resizing and augmenting, your transform, or
normalising and collating. Indexing and start-up are not counted, and each run moves on through the
data, so only a small set comes from the page cache. The pixel cache is used only if
`loader.pixel_cache` is true. `device ms/batch` is the transfer and the work after it, which every
training step pays."""
_NEARLY_AS_FAST = 0.9
_WITHIN_NOISE = 0.95
_FUNCTIONS_NAMED = 3


def bench(args: list[str]) -> None:
    """Run `lit-data bench`."""
    parser = tool_parser("bench", _DESCRIPTION)
    parser.add_argument(
        "--workers",
        type=int,
        nargs="+",
        help="The worker counts to try; by default 0, 1, 2, 4 and so on up to the cores.",
    )
    parser.add_argument("--seconds", type=float, default=5.0, help="How long to time each run.")
    parser.add_argument(
        "--device",
        type=str | None,
        help="Such as cuda:1; by default this machine's accelerator, unless trainer.accelerator "
        "is cpu.",
    )
    parser.add_argument("--json", action="store_true", help="Print the results as JSON.")
    options, data = parse(parser, args)
    device = _usable_device(options.device, options.trainer.accelerator)
    data.prepare_data()
    counts = [checked("workers", count, NonNegativeInt) for count in options.workers or ()]
    counts = sorted(set(counts) or _default_counts(data.num_workers))
    timer = Timer(data, checked("seconds", options.seconds, NonNegativeFloat))
    obstacle = _obstacle_to_device_transforms(data)
    names = [name for name in WAYS if not (obstacle and name == "device_transforms")]

    speeds, ways = [], []
    with progress_bar("Timing", "runs", total=len(counts) + len(names) + 1) as bar:
        for workers in counts:
            speeds.append(timer.speed(workers))
            bar.update()
        workers = max(speeds, key=lambda speed: speed.samples_per_second).workers
        for name in names:
            ways.append(timer.way(name, workers, device))
            bar.update()
        stages = timer.stages()
    if options.json:
        results = {
            "cores": available_cpus(),
            "speeds": [*map(asdict, speeds)],
            "stages": [*map(asdict, stages)],
            "device": str(device),
            "ways": [asdict(way) | {"workers": workers} for way in ways],
            "fastest_way": _fastest(ways).name,
        }
        show(*json.dumps(results, indent=2).splitlines())
    else:
        way_lines = _way_lines(ways, device, workers, obstacle)
        show(*_speed_lines(speeds), "", *way_lines, "", *_stage_lines(stages))


def _usable_device(name: str | None, accelerator: object) -> torch.device:
    if name is None and accelerator != "cpu" and torch.accelerator.is_available():
        name = str(torch.accelerator.current_accelerator())
    try:
        # Once a device is in use, the loaders pin their batches, as they do in a run.
        probe = torch.zeros(1, device=name or "cpu")
        probe.item()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0]
        raise LitDataError(f"Cannot use the device {name!r}: {cause}. Check --device.") from error
    return probe.device


def _obstacle_to_device_transforms(data: BaseDataModule[Any]) -> str | None:
    run = run_of(data)
    if not run.records("train").has_views:
        return "it does not cover this data"
    if run.transformed_source("train"):
        return "your transform needs finished images"
    return None


def _fastest(ways: list[Way]) -> Way:
    """Return the plainest way that is as fast as any, as far as a timing can tell."""
    enough = _WITHIN_NOISE * max(way.samples_per_second for way in ways)
    return next(way for way in ways if way.samples_per_second >= enough)


def _default_counts(configured: int) -> set[int]:
    cores = available_cpus()
    return {0, *(2**n for n in range(cores.bit_length())), cores, min(configured, cores)}


def _speed_lines(speeds: list[Speed]) -> list[str]:
    rows = [("workers", "samples/s", "batches/s", "first batch")] + [
        (
            str(speed.workers),
            f"{speed.samples_per_second:,.1f}",
            f"{speed.batches_per_second:,.1f}",
            f"{speed.first_batch_seconds:.2f} s",
        )
        for speed in speeds
    ]
    enough = _NEARLY_AS_FAST * max(speed.samples_per_second for speed in speeds)
    fewest = next(speed.workers for speed in speeds if speed.samples_per_second >= enough)
    return [
        *table(rows),
        f"The fewest workers within 10% of the best: {fewest}. That is for one rank alone on "
        f"{counted(available_cpus(), 'core')}; a node's ranks share them.",
    ]


def _way_lines(
    ways: list[Way], device: torch.device, workers: int, obstacle: str | None
) -> list[str]:
    rows = [("way", "samples/s", "device ms/batch")] + [
        (way.name, f"{way.samples_per_second:,.1f}", f"{way.device_milliseconds_per_batch:.2f}")
        for way in ways
    ]
    name = _fastest(ways).name
    setting = "neither `loader.uint8` nor `loader.device_transforms`"
    return [
        *table(rows),
        *([f"device_transforms was not timed, as {obstacle}."] if obstacle else []),
        f"The fastest on {device} with {counted(workers, 'worker')} is {name}: set "
        f"{setting if name == 'float32' else f'`loader.{name}`'}. The device's time is added to "
        "each training step, so it pays only while the model waits for data.",
    ]


def _stage_lines(stages: list[Stage]) -> list[str]:
    rows = [("stage", "share", "ms/sample")] + [
        (stage.name, f"{stage.share:.0%}", f"{stage.milliseconds_per_sample:.2f}")
        for stage in stages
    ]
    details = [""] + [
        ", ".join(
            f"{name} {share:.0%}"
            for name, share in islice(stage.functions.items(), _FUNCTIONS_NAMED)
            if share >= 0.01
        )
        for stage in stages
    ]
    lines = [f"{row}  {detail}".rstrip() for row, detail in zip(table(rows), details, strict=True)]
    return [*lines, f"The largest part is {stages[0].name}. {ADVICE[stages[0].name]}"]
