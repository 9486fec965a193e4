"""The `shards` and `splits` arguments."""

import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lit_data import LitDataError, LitDataWarning, LoaderOptions
from lit_data.families.subject.datamodule import divide
from lit_data.storage.files import Storage
from lit_data.storage.shard_lists import as_patterns, find_shards, short_names
from tests.families.subject.support import first_batch, keys_of, make_subject
from tests.support import digests

NAMES = ["0.tar", "1.tar", "more/2.tar.gz"]


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "my [sets] {é}"
    (folder / "more").mkdir(parents=True)
    for name in (*NAMES, "._0.tar", "0_stats.json"):
        (folder / name).touch()
    return folder


@pytest.mark.parametrize(
    ("given_as", "count"),
    [
        ("@", 3),
        ("@/", 3),
        ("@/0.tar", 1),
        ("@/{0..1}.tar", 2),
        ("@/*.tar", 2),
        ("@/[01]*", 2),
        ("@/**/*.tar*", 3),
        ("@/0.tar::@/1.tar::@/more", 3),
        (["@/{0,1}.tar", "@/m*"], 3),
    ],
)
def test_ways_to_name_shards(folder, given_as, count):
    patterns = [given_as] if isinstance(given_as, str) else given_as
    patterns = as_patterns([pattern.replace("@", str(folder)) for pattern in patterns])
    assert find_shards(Storage(), patterns) == [str(folder / name) for name in NAMES[:count]]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("{2..3}.tar", r"/2\.tar: No such file"),
        ("*.zip", r"Nothing matches .*\*\.zip"),
        ("{0..1.tar", "Cannot expand the braces"),
        ("empty", r"holds no \.tar"),
    ],
)
def test_missing_shards_are_errors(folder, name, message):
    (folder / "empty").mkdir()
    with pytest.raises(LitDataError, match=message):
        make_subject(folder / name).setup("fit")


def test_a_shard_that_is_listed_twice_is_used_once(folder):
    with pytest.warns(LitDataWarning, match=r"listed twice, such as 1\.tar"):
        assert len(find_shards(Storage(), as_patterns([folder, folder / "1.tar"]))) == 3


def test_names_are_distinct_and_hold_no_credentials():
    paths = ["s3://a/x/0.tar", "s3://a/y/0.tar?key=1", "s3://a/y/0.tar?key=2", "pipe:get --key 3"]
    names = short_names(paths)
    assert names == ["x/0.tar", "y/0.tar-1", "y/0.tar-2", "pipe-3"]


@settings(max_examples=40)
@given(st.integers(3, 300), st.sampled_from([(0.7, 0.1, 0.2), (0.98, 0.01, 0.01), (0.5, 0.5, 0)]))
def test_splits_divide_the_shards(count, shares):
    sides = divide(count, shares, seed=0).tolist()
    assert len(sides) == count
    for side, share in enumerate(shares):
        assert (side in sides) == bool(share)
        assert abs(sides.count(side) - share * count) < 2


def test_splits_follow_the_seed_and_not_the_datas_place(files, tmp_path):
    def ids(folder, seed):
        data = make_subject(folder, splits=(0.7, 0.1, 0.2), seed=seed)
        splits = map(data.dataset, ("train", "val", "test"))
        return [sorted(map(split.sample_id, range(len(split)))) for split in splits]

    here = ids(files.shards, 0)
    assert [len({name.partition("/")[0] for name in split}) for split in here] == [2, 1, 1]
    assert len({name for split in here for name in split}) == 24
    assert ids(shutil.copytree(files.shards, tmp_path / "moved"), 0) == here != ids(files.shards, 1)


@pytest.mark.parametrize("splits", [(0.7, 0.1, 0.1), (0.5, 0.5), (1.5, -0.5, 0), 0.9])
def test_senseless_splits(files, splits):
    with pytest.raises(LitDataError, match=r"`splits(\[0\])?` must"):
        make_subject(files.shards, splits=splits)


def test_too_few_shards_for_the_splits(files):
    with pytest.raises(LitDataError, match="1 are too few"):
        make_subject(files.shards / "detector-00000.tar", splits=(0.9, 0.1, 0)).setup("fit")


@pytest.mark.parametrize(
    ("server", "pattern", "workers"),
    [("http_server", "/detector-{00000..00003}.tar", 2), ("s3_server", "/*.tar", 0)],
)
def test_remote_shards_give_the_local_batches(files, request, tmp_path, server, pattern, workers):
    server = request.getfixturevalue(server)
    options = LoaderOptions(storage_options=server.storage_options, cache_dir=tmp_path)
    data = make_subject(server.serve(files.shards) + pattern, num_workers=workers, loader=options)
    local = make_subject(files.shards).train_dataloader()
    assert digests(data.train_dataloader()) == digests(local)
    assert server.downloads == {shard.name: 1 for shard in files.shards.iterdir()}


def test_a_pipe_that_the_user_typed_is_run_but_not_saved(files):
    pipes = f"pipe:gzip -c '{files.shards}'/detector-0000{{1..3}}.tar"
    data = make_subject(f"{files.shards}/detector-00000.tar::{pipes}")
    assert sorted(keys_of(data.train_dataloader())) == files.accepted
    assert "gzip" not in repr(data.hparams)


def test_a_file_that_is_named_like_a_pipe_is_a_file(files, tmp_path, monkeypatch):
    shutil.copy(files.shards / "detector-00000.tar", tmp_path / "pipe:touch ran #.tar")
    monkeypatch.chdir(tmp_path)
    for shards in (".", "*.tar"):
        assert len(first_batch(make_subject(shards))["image"]) == 2
    assert not (tmp_path / "ran").exists()
