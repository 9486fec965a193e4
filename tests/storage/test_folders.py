import fsspec
import pytest

from lit_data import LitDataError
from lit_data.storage.files import Storage
from lit_data.storage.folders import is_clutter, is_folder, list_folder, walk

NAMES = ["b.jpg", "a.jpg", "[x] é/c.jpg", "[x] é/d/e.jpg", "z/f.jpg"]
CLUTTER = ["._a.jpg", ".DS_Store", "z/Thumbs.db", "__MACOSX/z/f.jpg"]


@pytest.fixture(params=["local", "memory"])
def root(request, tmp_path):
    root = str(tmp_path) if request.param == "local" else f"memory://{tmp_path.name}"
    filesystem, inner = fsspec.core.url_to_fs(root, auto_mkdir=True)
    for name in NAMES + CLUTTER:
        filesystem.pipe_file(f"{inner}/{name}", b"")
    yield root
    filesystem.rm(inner, recursive=True)


def test_a_listing_is_sorted_and_free_of_clutter(root):
    assert list_folder(Storage(), root) == (["a.jpg", "b.jpg"], ["[x] é", "z"], [])
    assert list_folder(Storage(), f"{root}/[x] é") == (["c.jpg"], ["d"], [])


def test_a_walk_goes_depth_first_in_sorted_order(root):
    found = [
        (folder.removeprefix(root), listing.files) for folder, listing in walk(Storage(), root)
    ]
    assert found == [
        ("", ["a.jpg", "b.jpg"]),
        ("/[x] é", ["c.jpg"]),
        ("/[x] é/d", ["e.jpg"]),
        ("/z", ["f.jpg"]),
    ]


def test_folders_are_told_from_files_and_from_nothing(root):
    answers = [is_folder(Storage(), f"{root}/{name}") for name in ("z", "a.jpg", "absent")]
    assert answers == [True, False, False]


def test_a_missing_folder_is_named(root):
    with pytest.raises(LitDataError, match=r"Cannot list .*/absent: .*Check the path"):
        list_folder(Storage(), f"{root}/absent")


def test_links_are_followed_but_not_in_circles(tmp_path):
    (tmp_path / "root/a").mkdir(parents=True)
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "root/a/up").symlink_to(tmp_path / "root")
    (tmp_path / "root/b").symlink_to(tmp_path / "elsewhere")
    found = [folder for folder, _ in walk(Storage(), str(tmp_path / "root"))]
    assert found == [f"{tmp_path}/{name}" for name in ("root", "root/a", "root/b")]


def test_clutter_is_known_at_any_depth():
    assert all(map(is_clutter, CLUTTER))
    assert not any(map(is_clutter, [*NAMES, "a._b.jpg", "./a.jpg"]))
