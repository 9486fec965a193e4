"""Measures the time and memory that indexing a million shard TSV rows takes."""

import argparse
import multiprocessing
import random
import resource
import sys
import tempfile
import time
from pathlib import Path

import psutil

from lit_data.families.tar_captions.indexing import RowOptions
from lit_data.families.tar_captions.records import CaptionRecords
from lit_data.readers.storage import Storage

ROWS_PER_TAR = 1000
WORDS = ("a", "the", "of", "with", "two", "small", "dog", "street", "kitchen", "standing", "café")


def write_tables(folder: Path, rows: int, tables: int) -> Path:
    """Write rows with a short and a long caption, 6% of them with quotes, and their manifest."""
    rng = random.Random(0)
    texts = [" ".join(rng.choices(WORDS, k=11)) for _ in range(980)]
    texts += ['"big dog', '"a ""quoted"" word"'] * 10
    manifest = ["tsv\tbucket\tcaption\tweight"]
    for table in range(tables):
        manifest.append(f"{table}.tsv\t\tcaption:long_caption|0.25:0.75\t1")
        with (folder / f"{table}.tsv").open("w", encoding="utf-8") as file:
            file.write("tar\tfile\twidth\theight\tcaption\tlong_caption\n")
            for row in range(rows * table // tables, rows * (table + 1) // tables):
                size = f"{rng.randrange(256, 2048)}\t{rng.randrange(256, 2048)}"
                captions = f"{rng.choice(texts)}\t{' '.join(rng.choices(texts, k=2))}"
                file.write(
                    f"shards/{row // ROWS_PER_TAR:05}.tar\t{row:09}.jpg\t{size}\t{captions}\n"
                )
    (folder / "manifest.tsv").write_text("\n".join(manifest))
    return folder / "manifest.tsv"


def index(manifest: Path, label: str) -> None:
    """Open the index in this fresh process, and print what that cost."""
    resident, cpu, wall = psutil.Process().memory_info().rss, time.process_time(), time.monotonic()
    storage = Storage(cache_dir=manifest.parent / "cache")
    options = RowOptions(image_size=256, buckets=True, edit=False, clips=False)
    records = CaptionRecords(storage, str(manifest), None, options)
    cpu, wall = time.process_time() - cpu, time.monotonic() - wall
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit - resident
    print(
        f"{label}: {len(records)} rows, {wall:.2f} s ({cpu:.2f} s CPU), peak +{peak / 1e6:.0f} MB"
    )


def main() -> None:
    """Run the command."""
    parser = argparse.ArgumentParser("python -m benchmarks.tsv_index", description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--tables", type=int, default=1, help="how many TSVs hold them")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        manifest = write_tables(Path(folder), options.rows, options.tables)
        size = sum(path.stat().st_size for path in Path(folder).iterdir())
        print(f"{size / 1e6:.0f} MB of TSV; the targets are 5 s and 200 MB", flush=True)
        for label in ("first run", "from the cache"):
            process = multiprocessing.get_context("spawn").Process(
                None, index, args=(manifest, label)
            )
            process.start()
            process.join()


if __name__ == "__main__":
    main()
