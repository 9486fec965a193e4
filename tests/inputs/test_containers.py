"""Tars, folders and paths as people have them."""

import gzip
import pickle
import tarfile
import unicodedata
from unittest import mock

import pytest

from lit_data import LitDataError, LitDataWarning
from tests.inputs.families import (
    IN_TARS,
    QUADRUPED,
    REGION,
    SUBJECT,
    TAR_CAPTIONS,
    TEXT_TO_IMAGE,
    batches,
    contents,
    every_family,
    items,
    write_files,
)
from tests.tars import tar_bytes

in_tars = pytest.mark.parametrize("family", IN_TARS, ids=repr)

TWO = items("a", "b")
CLUTTER = dict.fromkeys(["._a.jpg", ".DS_Store", "__MACOSX/a.jpg", "Thumbs.db"], b"\0\5\26\7")


def entry(kind, target=""):
    header = tarfile.TarInfo()
    header.type, header.linkname = kind, target
    return header


def renamed(members, rename):
    return {rename(name): content for name, content in members.items()}


class Alarm:
    def __reduce__(self):
        return pytest.fail, ("a member was unpickled",)


SAME_TAR = {
    "clutter": lambda m: tar_bytes(CLUTTER | {"x.jpg": entry(tarfile.DIRTYPE)} | m),
    "sorted by type": lambda m: tar_bytes(dict(sorted(m.items(), key=lambda p: p[0][2:]))),
    "./": lambda m: tar_bytes({".": entry(tarfile.DIRTYPE)} | renamed(m, "./{}".format)),
    "gzip": lambda m: gzip.compress(tar_bytes(m)),
    "escapes": lambda m: tar_bytes(m | {"../x.jpg": b"x", "..\\y.jpg": b"y"}),
    "links": lambda m: tar_bytes(
        m | {"c.jpg": entry(tarfile.SYMTYPE, "a.jpg"), "d.jpg": entry(tarfile.LNKTYPE, "a.jpg")}
    ),
    "pickles": lambda m: tar_bytes(m | dict.fromkeys(["a.pkl", "c.pkl"], pickle.dumps(Alarm()))),
}


@in_tars
def test_tars_as_people_make_them(family, fresh, tmp_path):
    expected = contents(family.write(fresh(), TWO))
    for name, make in SAME_TAR.items():
        data = family.write(fresh(), TWO, {"shard.tar": make(family.members(TWO))})
        assert contents(data) == expected, name
    assert {path.name for path in tmp_path.rglob("*.*")} <= {"shard.tar", "rows.tsv"}


@in_tars
@pytest.mark.parametrize("form", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
@pytest.mark.parametrize("start", ["a.", "long " * 40 + "/", "猫 é", "windows\\"])
def test_any_member_names_give_two_whole_samples(family, form, start, fresh):
    named = items(f"{start}1", f"{start}2")
    stored = renamed(
        family.members(named), lambda name: unicodedata.normalize("NFD", name.replace("\\", "/"))
    )
    data = family.write(fresh(), named, {"shard.tar": tar_bytes(stored, format=form)})
    assert contents(data) == contents(family.write(fresh(), TWO))


@in_tars
@pytest.mark.parametrize("past", [2000, 100, 0], ids=["in data", "in a header", "between members"])
def test_a_cut_tar_gives_its_whole_samples_and_is_reported(family, past, tmp_path):
    whole = tar_bytes(family.members(TWO))
    data = family.write(tmp_path, TWO, {"shard.tar": whole[: whole.index(b"b.jpg") + past]})
    with pytest.warns(LitDataWarning, match=r"shard\.tar is incomplete.*download it again"):
        names = {batch["sample_id"][0] for batch in batches(data)}
    assert names in ({"shard.tar/a"}, {"shard.tar:a.jpg"})


def test_a_name_that_is_not_utf8_gives_a_sample(fresh):
    latin1 = items("caf\udce9", "z")
    assert contents(SUBJECT.write(fresh(), latin1)) == contents(SUBJECT.write(fresh(), TWO))
    assert contents(QUADRUPED.write(fresh(), latin1)) == contents(QUADRUPED.write(fresh(), TWO))


def test_members_that_a_namesake_replaces_are_counted(tmp_path):
    joined = tar_bytes(SUBJECT.members(TWO)) + tar_bytes(SUBJECT.members(items("a")))
    summary = SUBJECT.write(tmp_path, TWO, {"shard.tar": joined}).summary()["train"]
    assert (summary.records, summary.left_out) == (2, {"replaced by a later namesake": 1})


@pytest.mark.parametrize("family", [SUBJECT, QUADRUPED, TEXT_TO_IMAGE], ids=repr)
def test_clutter_in_folders_is_ignored(family, fresh):
    clutter = dict(CLUTTER)
    for path in family.files(TWO):
        folder, slash, name = path.rpartition("/")
        ghosts = (f"._{name}", f"__MACOSX/{name}", ".DS_Store", "Thumbs.db")
        clutter |= {f"{folder}{slash}{ghost}": b"\0\5\26\7" for ghost in ghosts}
    assert contents(family.write(fresh(), TWO, clutter)) == contents(family.write(fresh(), TWO))


@every_family
def test_odd_paths_work_and_nothing_is_written_beside_the_data(family, fresh, monkeypatch):
    home, odd = fresh(), "~my données [1-2] {a,b} $HOME %20 *"
    write_files(home / odd, family.files(items("a [1] {é}~", "b #?")))
    for path in home.rglob("*"):
        path.chmod(0o555)
    before = {path: path.stat().st_mtime_ns for path in home.rglob("*")}
    expected = contents(family.write(fresh(), TWO))

    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(home)
    for folder in (home / odd, type(home)(odd), type(home)("~", odd)):
        assert contents(family.open(folder)) == expected
    assert {path: path.stat().st_mtime_ns for path in home.rglob("*")} == before


@pytest.mark.parametrize(
    ("family", "moved", "tried"),
    [
        (REGION, "images", "images/a.jpg"),
        (TEXT_TO_IMAGE, "images", "images/a.jpg"),
        (QUADRUPED, "dog", "dog"),
        (SUBJECT, "shard.tar", ""),
        (TAR_CAPTIONS, "shard.tar", "shard.tar"),
    ],
    ids=repr,
)
def test_a_wrong_folder_fails_at_setup_with_the_path_tried(
    family, moved, tried, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    data = family.write(tmp_path, TWO)
    (tmp_path / moved).rename(tmp_path / "elsewhere")
    with pytest.raises(LitDataError) as raised:
        data.setup("fit")
    assert str(tmp_path / tried) in str(raised.value)


def as_rank(rank, ranks):
    """Answer as a process group would. The contract suite starts real ones."""
    return mock.patch.multiple(
        "torch.distributed",
        is_initialized=lambda: True,
        get_rank=lambda: rank,
        get_world_size=lambda: ranks,
    )


@every_family
def test_too_little_data_fails_at_setup(family, tmp_path):
    data = family.write(tmp_path, TWO)
    with as_rank(0, 3), pytest.raises(LitDataError, match=r"(?=.*\b2\b)(?=.*\b3 ranks)"):
        data.setup("fit")
    with pytest.raises(LitDataError, match="no val data"):
        data.setup("validate")


@in_tars
def test_one_shard_serves_more_ranks_and_workers(family, tmp_path):
    write_files(tmp_path, family.files(items("a", "b", "c", "d")))
    names = []
    for rank in range(2):
        with as_rank(rank, 2):
            data = family.open(tmp_path, num_workers=2, persistent_workers=False)
            names += [batch["sample_id"][0] for batch in batches(data)]
    assert len(names) == len(set(names)) == 4
