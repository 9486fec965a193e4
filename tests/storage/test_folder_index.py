import os
import pickle
import shutil
from unittest import mock

import fsspec
import pytest

from lit_data.storage.files import Storage
from lit_data.storage.folders import FolderIndex


def jpegs(root, folder, names):
    return [name for name in names if name.endswith(".jpg")]


def has_notes(names):
    return "notes.txt" in names


@pytest.fixture
def root(tmp_path):
    for name in ("a/1.jpg", "a/2.jpg", "a/notes.txt", "b/c/é.jpg", "empty/deep/notes.txt"):
        (tmp_path / "root" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "root" / name).touch()
    return tmp_path / "root"


@pytest.fixture
def index_of(tmp_path):
    storage = Storage(cache_dir=tmp_path / "cache")
    return lambda *roots: FolderIndex(storage, list(map(str, roots)), "test-1", jpegs, has_notes)


def names(index, root):
    paths = (index.path(file) for folder in index.folders() for file in folder.files)
    return [path.removeprefix(f"{root}/") for path in paths]


def test_files_are_numbered_root_by_root_and_folder_by_folder(root, index_of):
    index = pickle.loads(pickle.dumps(index_of(root / "b", root / "a")))
    assert list(index.folders()) == [
        (0, f"{root}/b/c", range(1), False),
        (1, f"{root}/a", range(1, 3), True),
    ]
    assert names(index, root) == ["b/c/é.jpg", "a/1.jpg", "a/2.jpg"]


def test_an_unchanged_tree_is_not_listed_again(root, index_of):
    first = names(index_of(root), root)
    with mock.patch("os.scandir", side_effect=AssertionError):
        assert names(index_of(root), root) == first


def test_each_kind_of_change_is_noticed_at_once(root, index_of):
    changes = [
        lambda: (root / "a/3.jpg").touch(),
        lambda: (root / "empty/deep/4.jpg").touch(),
        lambda: (root / "a/1.jpg").unlink(),
        lambda: (root / "a/2.jpg").rename(root / "a/5.jpg"),
        lambda: shutil.copytree(root / "a", root / "b/c/d"),
        lambda: shutil.rmtree(root / "b"),
    ]
    index_of(root)
    for change in changes:
        change()
        expected = {str(path.relative_to(root)) for path in root.rglob("*.jpg")}
        assert set(names(index_of(root), root)) == expected


def test_a_change_is_noticed_although_the_time_was_set_back(root, index_of):
    index_of(root)
    before = (root / "a").stat()
    (root / "a/3.jpg").touch()
    os.utime(root / "a", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "a/3.jpg" in names(index_of(root), root)


def test_a_store_without_folder_times_is_listed_anew(index_of):
    memory, root = fsspec.filesystem("memory"), "memory://folder_index"
    try:
        for count in (1, 2):
            memory.pipe_file(f"{root}/a/{count}.jpg", b"")
            assert len(names(index_of(root), root)) == count
        memory.pipe_file(f"{root}/a/notes.txt", b"")
        assert next(index_of(root).folders()).is_marked
    finally:
        memory.rm(root, recursive=True)
