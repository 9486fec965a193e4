import gc
import gzip
import os
import pickle
from pathlib import Path

import pytest
from filelock import FileLock

from lit_data import SubjectPromptDataModule, TarCaptionDataModule
from lit_data.testing import write_subject_data, write_tar_caption_data
from tests.support import digests


def files_in(folder):
    """Return the files that hold anything, which locks do not."""
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path: path.stat().st_ino for path in files if path.stat().st_size}


@pytest.fixture
def tars(configure):
    """Captioned tars, one of them compressed, which gives it a copy in the cache."""
    files = write_tar_caption_data("drawn", videos=1, val_videos=1, video_frames=2)
    table = files.manifest.read_text().splitlines()[-1].split("\t")[0]
    tar = (files.root / table).with_suffix(".tar")
    tar.write_bytes(gzip.compress(tar.read_bytes(), 1))
    arguments = {"manifest": files.manifest, "val_manifest": files.val_manifest}
    arguments |= {"image_size": 64, "batch_size": 2}
    return configure("TarCaptionDataModule", **arguments), lambda: TarCaptionDataModule(**arguments)


def test_after_index_a_run_builds_nothing(tars, tool):
    config, make = tars
    assert "train: 24 records\nval: 7 records" in tool("index", config, "--workers=2").out
    built, data = files_in("cache"), make()
    assert digests(data.train_dataloader())
    assert digests(data.val_dataloader())
    assert files_in("cache") == built


def test_index_gives_streamed_subjects_their_true_counts(configure, tool):
    files = write_subject_data("drawn", shards=2, accepted=3)
    arguments = {"streaming": True, "image_size": 64, "loader": {"steps_per_epoch": 2}}
    tool("index", configure("SubjectPromptDataModule", shards=files.shards, **arguments))
    assert (
        "streaming"
        not in SubjectPromptDataModule(files.shards, **arguments).summary()["train"].notes
    )


def test_clearing_takes_our_files_alone(tars, tool):
    tool("index", tars[0], "--workers=0")
    gc.collect()
    ours = files_in("cache")
    assert "shards, tar" in tool("cache").out
    assert tool("cache", tars[0]).out == tool("cache", "--cache_dir=cache").out
    for name in ("notes.txt", "indexes/mine.index", "shards/00000.tar", "shards/sums/mine"):
        Path("cache", name).write_text("the user's")
    Path(f"cache/shards/{'0' * 32}.tar").symlink_to(Path("run.yaml").absolute())
    theirs = files_in("cache").keys() - ours.keys()

    old = next(path for path in ours if path.suffix == ".index")
    os.utime(old, (0, 0))
    assert "removed 1 file," in tool("cache", "--clear", "--older_than=30").out
    assert not old.exists()
    tool("cache", "--clear", "shards")
    assert {path.suffix for path in files_in("cache").keys() - theirs} == {".index"}
    tool("cache", "--clear")
    assert files_in("cache").keys() == theirs
    assert tool("cache").out.endswith(": nothing\n")


def test_clearing_leaves_a_running_job_what_it_needs(tars, tool):
    expected, loader = digests(tars[1]().train_dataloader()), tars[1]().train_dataloader()
    batches = iter(loader)
    found = digests([next(batches)])
    partial = Path(f"cache/indexes/coco-1-{'0' * 24}.partial")
    partial.write_text("being written")
    with FileLock(partial.with_suffix(".lock")):
        assert " in use" in tool("cache", "--clear").out
    assert partial.exists()
    assert not list(Path("cache/shards").glob("*.tar"))
    assert (
        len(pickle.loads(pickle.dumps(loader.dataset.records))) == 24
    )  # As a spawned worker does.
    assert found + digests(batches) == expected

    tool("cache", "--clear")
    assert not partial.exists()
