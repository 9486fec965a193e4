"""Files that change after they were indexed."""

import multiprocessing
import shutil
from itertools import chain

import pytest

from lit_data import BadSampleError, LitDataError
from tests.faults.families import FAMILIES
from tests.support import digests


@pytest.mark.parametrize("name", FAMILIES)
def test_the_next_run_serves_the_new_files(name, tmp_path):
    family, cache = FAMILIES[name], tmp_path / "cache"
    old = family.epoch(family.write(tmp_path / "data", 0), cache)
    files = family.write(tmp_path / "data", 1)
    assert family.epoch(files, cache) == family.epoch(files, tmp_path / "empty cache") != old


@pytest.mark.parametrize(
    ("name", "num_workers"),
    [("subject", 0), ("super resolution", 0), ("tar captions", 0), ("tar captions", 1)],
)
def test_a_file_that_is_read_by_offset_stops_the_run(name, num_workers, tmp_path):
    family = FAMILIES[name]
    files = family.write(tmp_path / "data", 0)
    others = set(multiprocessing.active_children())
    data = family.open(files, tmp_path / "cache", num_workers)
    loader = data.train_dataloader()
    next(iter(loader))
    family.write(tmp_path / "new", 1)
    for path in (tmp_path / "new").rglob("*"):
        if path.suffix in (".tar", ".jsonl"):
            path.replace(tmp_path / "data" / path.relative_to(tmp_path / "new"))
    with pytest.raises(LitDataError, match=r"data/.* has changed since this run") as raised:
        list(chain(loader, loader))  # Workers have read ahead.
    assert not isinstance(raised.value, BadSampleError)
    assert not data.skipped
    assert set(multiprocessing.active_children()) <= others


@pytest.mark.parametrize("scanned_earlier", [False, True])
def test_a_shard_that_changes_before_it_is_first_read_is_not_taken_for_the_old(
    scanned_earlier, tmp_path
):
    family, cache = FAMILIES["subject"], tmp_path / "cache"
    files = family.write(tmp_path / "data", 0)
    if scanned_earlier:
        family.epoch(files, cache)
    loader = family.open(files, cache).train_dataloader()
    family.write(tmp_path / "data", 1)
    with pytest.raises(LitDataError, match="has changed since this run"):
        next(iter(loader))


@pytest.mark.parametrize(("name", "pattern"), [("region", "*.json"), ("tar captions", "*.tsv")])
def test_a_file_that_the_index_holds_whole_may_change_freely(name, pattern, tmp_path):
    family, cache = FAMILIES[name], tmp_path / "cache"
    files = family.write(tmp_path / "data", 0)
    expected = family.epoch(files, cache)
    loader = family.open(files, cache).train_dataloader()
    for path in (tmp_path / "data").rglob(pattern):
        path.write_text("edited")
    assert digests(loader) == expected


def test_a_frame_that_is_removed_during_a_run_is_a_counted_skip(tmp_path):
    family = FAMILIES["quadruped"]
    root = family.write(tmp_path / "data", 0)
    data = family.open(root, tmp_path / "cache")
    loader = data.train_dataloader()
    gone = next(iter(data.train_dataloader()))["sample_id"][0]
    for path in root.glob(f"{gone}_*"):
        path.unlink()
    assert all(gone not in batch["sample_id"] for batch in loader)
    assert set(data.skipped) == {"missing file"}


@pytest.mark.parametrize("name", FAMILIES)
def test_the_cache_folder_may_be_removed_during_a_run(name, written, tmp_path):
    files, expected = written(name)
    batches = iter(FAMILIES[name].open(files, tmp_path / "cache").train_dataloader())
    first = next(batches)
    shutil.rmtree(tmp_path / "cache")
    assert digests([first, *batches]) == expected
