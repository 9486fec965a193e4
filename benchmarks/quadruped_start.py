"""Times how long a large quadruped tree takes to give its first batch, cold, warm and changed."""

import argparse
import os
import tempfile
import time
from pathlib import Path

from lit_data import LoaderOptions, QuadrupedDataModule
from lit_data.testing.quadruped import write_quadruped_data

CATEGORIES = 8
SUFFIXES = ("rgb.png", "mask.png", "box.txt", "feat16.png")
FRAMES_PER_ORIGINAL = 20_000  # File systems limit the links to one file.


def write_tree(folder: Path, frames: int, sequence_length: int) -> Path:
    """Write a tree of hard links to a few drawn frames, and return its last sequence."""
    for number in range(frames):
        if number % FRAMES_PER_ORIGINAL == 0:
            drawn = write_quadruped_data(folder / f"drawn_{number}", frames=1, few_shot_images=0)
            original = drawn / "large_scale/horse/train/seq_000/0000000"
        count, position = divmod(number, sequence_length)
        if position == 0:
            sequence = folder / f"tree/large_scale/animal_{count % CATEGORIES}/train/{count:06}"
            sequence.mkdir(parents=True)
        for suffix in SUFFIXES:
            os.link(f"{original}_{suffix}", f"{sequence}/{position:07}_{suffix}")
    return sequence


def report(name: str, folder: Path) -> None:
    """Build a DataModule, take one batch, and print how long that took."""
    started, cpu_before = time.perf_counter(), time.process_time()
    options = LoaderOptions(cache_dir=folder / "cache")
    data = QuadrupedDataModule(folder / "tree", feature_channels=16, loader=options)
    data.setup("fit")
    next(iter(data.train_dataloader()))
    seconds, cpu = time.perf_counter() - started, time.process_time() - cpu_before
    records = data.summary()["train"].records
    print(f"{name:<16}{records:>9,} frames{seconds:>8.2f} s{cpu:>8.2f} s of CPU", flush=True)


def main(arguments: list[str] | None = None) -> None:
    """Run the command."""
    parser = argparse.ArgumentParser("python -m benchmarks.quadruped_start", description=__doc__)
    parser.add_argument("--frames", type=int, default=200_000)
    parser.add_argument("--sequence-length", type=int, default=40)
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        sequence = write_tree(folder, options.frames, options.sequence_length)
        report("cold", folder)
        report("warm", folder)
        for suffix in SUFFIXES:
            os.link(sequence / f"0000000_{suffix}", sequence / f"9999999_{suffix}")
        report("one frame added", folder)
        report("warm", folder)


if __name__ == "__main__":
    main()
