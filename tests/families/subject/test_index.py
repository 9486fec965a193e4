"""The scan: what it keeps, when it is done again, and what it makes of bad files."""

import multiprocessing
import time
from collections import Counter

import pytest

from lit_data import LitDataError, LitDataWarning, LoaderOptions, SubjectFilter
from lit_data.families.subject.scan import Scanner
from lit_data.readers.tar import TarReader
from lit_data.testing.subject import write_subject_data
from tests.contract.ranks import on_ranks
from tests.contract.training import fit
from tests.contract.two_ranks import DDP
from tests.families.subject.support import (
    BOX,
    ids_with,
    keys_of,
    make_subject,
    members,
    read_tar,
    write_tar,
)
from tests.support import digests, encode

BAD = {
    "missing member": members(png=None),
    "bad annotation": members(json=b"{"),
    "no caption": members(txt=None),
    "not an image": members(jpg=b"<html>"),
    "damaged image": members(jpg=members()["jpg"][:-900]),
    "wrong image size": members(png=encode(ids_with(BOX, size=(60, 70)))),
}


def one_pass(folder):
    model, _ = fit(make_subject(folder, num_workers=2), DDP | {"max_epochs": 1})
    return [name for batch in model.trained for name in batch.ids]


@pytest.mark.slow
def test_two_ranks_with_two_workers_share_a_single_shard(tmp_path):
    files = write_subject_data(tmp_path, shards=1, accepted=20, rejected=12)
    first, second = on_ranks(one_pass, files.shards)
    assert len(first) == len(second)
    assert sorted(name.rpartition("/")[2] for name in first + second) == files.accepted


@pytest.fixture
def scans(monkeypatch):
    """The shards that were scanned, by number. A "stop" among them interrupts the third scan."""
    scanned, scan = [], Scanner.scan

    def watched(self, shard):
        if "stop" in scanned and len(scanned) == 3:
            raise KeyboardInterrupt
        scanned.append(shard)
        return scan(self, shard)

    monkeypatch.setattr(Scanner, "scan", watched)
    return scanned


def test_an_interrupted_scan_goes_on_where_it_stopped(own_files, scans):
    scans.append("stop")
    with pytest.raises(KeyboardInterrupt):
        make_subject(own_files.shards).setup("fit")
    assert scans == ["stop", 0, 1]
    scans.clear()
    assert sorted(keys_of(make_subject(own_files.shards).train_dataloader())) == own_files.accepted
    assert scans == [2, 3]


@pytest.mark.timeout(60)
def test_a_killed_parallel_scan_leaves_no_lock_and_goes_on(own_files, scans):
    def scan_two_shards_and_hang():
        scan = Scanner.scan

        def hanging(self, shard):
            if shard >= 2:
                stuck.release()
                time.sleep(120)
            return scan(self, shard)

        Scanner.scan = hanging
        make_subject(own_files.shards, num_workers=2, loader=options).setup("fit")

    context, options = multiprocessing.get_context("fork"), {"multiprocessing_context": "fork"}
    stuck, run = context.Semaphore(0), context.Process(target=scan_two_shards_and_hang)
    run.start()
    reached = [stuck.acquire(timeout=25) for _ in range(2)]
    run.kill()
    run.join()
    assert all(reached)
    assert len(make_subject(own_files.shards).dataset("train")) == 24
    assert scans == [2, 3]


def test_what_makes_a_scan_stale(own_files, scans):
    def rescanned(**arguments):
        scans.clear()
        records = len(make_subject(own_files.shards, **arguments).dataset("train"))
        return scans, records

    assert rescanned() == ([0, 1, 2, 3], 24)
    assert rescanned(filter=SubjectFilter(max_aspect=3), seed=1) == ([], 24)
    assert rescanned(image_size=20) == ([], 0)
    assert rescanned(filter=SubjectFilter(max_white_fraction=1)) == ([0, 1, 2, 3], 32)
    write_tar(own_files.shards / "detector-00002.tar", {"a": members()})
    assert rescanned() == ([2], 19)


def test_a_damaged_cache_is_rebuilt(files, tmp_path):
    def epoch():
        data = make_subject(files.shards / "*[01].tar", loader=LoaderOptions(cache_dir=tmp_path))
        return digests(data.train_dataloader())

    before = epoch()
    for index in tmp_path.rglob("*.index"):
        content = index.read_bytes()
        index.unlink()
        index.write_bytes(content[:-40])
    assert epoch() == before


def test_workers_scan_to_the_same_result(files, own_files, scans):
    data = make_subject(own_files.shards, num_workers=2)
    data.setup("fit")
    assert scans == []  # Other processes did it.
    assert data.summary() == make_subject(files.shards).summary()
    assert digests(data.train_dataloader()) == digests(
        make_subject(files.shards).train_dataloader()
    )


def test_a_fault_in_a_scanning_worker_names_the_shard(own_files):
    (own_files.shards / "detector-00002.tar").write_text("<html>" * 200)
    with pytest.raises(LitDataError, match=r"detector-00002\.tar is not a tar"):
        make_subject(own_files.shards, num_workers=2).setup("fit")


def test_rejected_samples_are_never_read_again(files, monkeypatch):
    loader, names, read = make_subject(files.shards).train_dataloader(), [], TarReader.read
    monkeypatch.setattr(
        TarReader, "read", lambda *given: names.append(given[2].name) or read(*given)
    )
    list(loader)
    assert sorted(names) == [f"{key}.{kind}" for key in files.accepted for kind in ("jpg", "png")]


def test_the_json_tests_come_before_any_decoding(tmp_path):
    cut_short = members(box=[0, 0, 5, 5], jpg=BAD["damaged image"]["jpg"])
    data = make_subject(write_tar(tmp_path / "a.tar", {"a": cut_short}))
    assert data.summary()["train"].left_out == {"box area": 1}


def test_a_filter_that_rejects_everything_is_an_error_with_the_counts(tmp_path):
    samples = {"a": members(), "b": members(), "c": members(box=[0, 0, 5, 5])}
    data = make_subject(write_tar(tmp_path / "a.tar", samples), filter=SubjectFilter(min_ids=3))
    with pytest.raises(LitDataError, match=r"no records.*'ids in box': 2, 'box area': 1"):
        data.setup("fit")
    assert "left out, ids in box: 2" in repr(data.summary())


def test_bad_samples_are_left_out_named_and_counted_in_every_run(tmp_path, caplog):
    shard = write_tar(tmp_path / "a.tar", BAD | {"good": members()})
    for _ in range(2):
        caplog.clear()
        data = make_subject(shard, batch_size=1)
        assert keys_of(data.train_dataloader()) == ["good"]
        assert data.skipped == Counter(list(BAD))
        assert data.summary()["train"].left_out == {f"bad sample ({why})": 1 for why in BAD}
        assert all(f"a.tar:{key}" in caplog.text for key in BAD)
    assert "it is 70 x 60, but should be 100 x 80" in caplog.text
    with pytest.raises(LitDataError, match=r"a\.tar:missing member\.png"):
        make_subject(shard, loader=LoaderOptions(on_error="raise")).setup("fit")


def test_every_bad_sample_and_cut_shard_is_named_however_many(tmp_path, caplog):
    for name in "ab":
        samples = {f"{n:02}": BAD["no caption"] for n in range(15)} | {"good": members()}
        shard = write_tar(tmp_path / f"{name}.tar", samples | {"last": members()})
        shard.write_bytes(shard.read_bytes().partition(b"last.jpg")[0])
    with pytest.warns(LitDataWarning, match="is incomplete") as cuts:
        notes = make_subject(tmp_path).summary()["train"].notes
    assert [str(cut.message)[:5] for cut in cuts] == ["a.tar", "b.tar"]
    assert all(f"{name}.tar:{n:02}: no caption" in caplog.text for name in "ab" for n in range(15))
    assert "a.tar:00: no caption" in notes["first bad sample"]


def test_too_many_bad_samples_are_an_error(tmp_path):
    good, bad = members(), BAD["no caption"]
    shard = write_tar(tmp_path / "a.tar", {n: good if n % 8 else bad for n in range(100)})
    with pytest.raises(LitDataError, match="13 of 100 samples are bad"):
        make_subject(shard).setup("fit")
    assert len(make_subject(shard, loader={"max_bad_fraction": 0.2}).dataset("train")) == 87


@pytest.mark.parametrize("beyond_header", [0, 100, 600], ids=["between", "header", "data"])
def test_a_cut_tar_gives_its_whole_samples_and_is_reported_in_every_run(tmp_path, beyond_header):
    shard = write_tar(tmp_path / "a.tar", {key: members() for key in "abc"})
    assert len(read_tar(shard)) == 12
    content = shard.read_bytes()
    shard.write_bytes(content[: content.index(b"c.jpg\0") + beyond_header])
    for _ in range(2):
        data = make_subject(shard)
        with pytest.warns(LitDataWarning, match=r"a\.tar is incomplete"):
            data.setup("fit")
        assert sorted(keys_of(data.train_dataloader())) == ["a", "b"]
        assert "incomplete" in data.summary()["train"].notes["cut"]
