"""Files that change between runs are indexed again, and those that change during one stop it."""

import os
import shutil
from collections import Counter
from functools import partial
from pathlib import Path

import pytest

from lit_data import LitDataError, TextToImageDataModule
from lit_data.storage.files import Storage
from lit_data.testing.captioned import (
    write_folder,
    write_imagefolder,
    write_table,
    write_webdataset,
)
from tests.features.support import passes, plain_item, plain_items
from tests.servers import http_server, s3_server  # noqa: F401
from tests.sources.support import LAYOUTS, captions_of, evaluate, make, samples_of

CHANGED = "has changed since this run indexed it"


@pytest.fixture
def opened(monkeypatch):
    """Counts the local files that are opened, by name."""
    counts, real = Counter(), os.open

    def counting(path, *arguments, **options):
        if str(path).endswith((".bmp", ".txt")):
            counts[Path(path).name] += 1
        return real(path, *arguments, **options)

    monkeypatch.setattr(os, "open", counting)
    return counts


def test_only_the_changed_files_of_a_folder_are_opened_again(tmp_path, opened):
    folder = write_folder(tmp_path, plain_items(6))
    make(folder).setup("fit")
    (folder / "01.txt").write_text("Edited.")
    write_folder(folder, [plain_item("new", 9)])
    (folder / "02.bmp").write_bytes(plain_item("02", 9, size=(16, 32)).content)
    opened.clear()
    make(folder).dataset("train")
    assert opened == Counter(["01.txt", "new.txt", "new.bmp", "02.bmp"])
    samples = evaluate(folder)
    assert (samples["01.bmp"]["caption"], samples["02.bmp"]["bucket"]) == ("Edited.", "16:9")


def test_nor_are_the_other_images_of_an_edited_table(tmp_path, opened):
    table = write_table(tmp_path, plain_items(6))
    make(table).setup("fit")
    table.write_text(table.read_text().replace("Shade 003.", "Edited."))
    opened.clear()
    make(table).setup("fit")
    assert not opened


@pytest.mark.parametrize("size", [(32, 16), (64, 128)], ids=["rotated", "enlarged"])
def test_any_changed_image_of_a_table_is_measured_again(size, tmp_path):
    table = write_table(tmp_path, [plain_item(f"{n:02}", n, size=(16, 32)) for n in range(40)])
    make(table).setup("fit")
    (tmp_path / "01.bmp").write_bytes(plain_item("01", 9, size=size).content)
    data = make(table, val_data=table)
    assert tuple(samples_of(data)["01.bmp"]["original_size"]) == size
    assert not data.skipped


def test_or_of_a_tar_that_a_manifest_names(tmp_path):
    manifest = LAYOUTS["manifest"](tmp_path / "data", items := plain_items(4))
    make(manifest).setup("fit")
    LAYOUTS["manifest"](tmp_path / "new", [plain_item("00", 9, size=(32, 32)), *items[1:]])
    (tmp_path / "new/a.tar").replace(tmp_path / "data/a.tar")
    assert tuple(evaluate(manifest)["a.tar:00.bmp"]["original_size"]) == (32, 32)


def test_and_so_is_one_of_infinitys_lines(tmp_path):
    write_folder(tmp_path / "images", [plain_item(f"{n}", n, size=(16, 32)) for n in range(3)])
    lines = (f'{{"image_path": "images/{n}.bmp", "long_caption": "A."}}\n' for n in range(3))
    (path := tmp_path / "lines.jsonl").write_text("".join(lines))
    build = partial(
        TextToImageDataModule, path, resolution={0.5: (8, 16), 2.0: (16, 8)}, batch_size=1
    )
    build().setup("fit")
    (tmp_path / "images/1.bmp").write_bytes(plain_item("1", 9, size=(32, 16)).content)
    data = build()
    assert Counter(batch["bucket"] for batch in passes(data)) == {0.5: 2, 2.0: 1}
    assert not data.skipped


@pytest.mark.parametrize("write", [write_folder, write_imagefolder])
def test_a_folder_that_is_rewritten_during_a_run_stops_it(write, tmp_path):
    data = make(write(tmp_path, plain_items(4)))
    data.setup("fit")
    write(tmp_path, [plain_item(f"{n:02}", 200 - n) for n in range(4)])
    with pytest.raises(LitDataError, match=CHANGED):
        data.batch_at(0)


def test_so_do_files_of_one_size_and_time_that_trade_names(tmp_path):
    for file in write_folder(tmp_path, plain_items(2)).iterdir():
        os.utime(file, (1, 1))
    (data := make(tmp_path)).setup("fit")
    for old, new in (("00", "xx"), ("01", "00"), ("xx", "01")):
        (tmp_path / f"{old}.bmp").rename(tmp_path / f"{new}.bmp")
    with pytest.raises(LitDataError, match=CHANGED):
        data.batch_at(0)


@pytest.mark.parametrize(("name", "size"), [("00", (16, 16)), ("01", (32, 32))])
def test_and_a_remote_folder(name, size, tmp_path, s3_server):  # noqa: F811
    url = s3_server.serve(write_folder(tmp_path, plain_items(2)))
    (data := make(url, loader={"storage_options": s3_server.storage_options})).setup("fit")
    assert len(data.batch_at(0)["image"]) == 2
    write_folder(tmp_path, [plain_item(name, 9, size=size)])
    s3_server.serve(tmp_path, url.removeprefix("s3://"))
    with pytest.raises(LitDataError, match=CHANGED):
        data.batch_at(0)


@pytest.mark.parametrize("kind", ["folder", "table"])
def test_new_files_permissions_and_links_do_not(kind, tmp_path):
    data = make(LAYOUTS[kind](tmp_path, plain_items(2)))
    data.setup("fit")
    write_folder(tmp_path, [plain_item("new", 9)])
    (tmp_path / "00.bmp").chmod(0o600)
    (tmp_path / "backup").hardlink_to(tmp_path / "01.bmp")
    assert sorted(data.batch_at(0)["sample_id"]) == ["00.bmp", "01.bmp"]


def shards(folder, animal):
    items = [plain_item(f"{n}", n, f"A {animal}.") for n in range(2)]
    return write_webdataset(folder, items, sidecars=False)


@pytest.mark.parametrize("seekable", [True, False], ids=["lengths", "no lengths"])
def test_a_server_without_etags_gives_no_old_shard(tmp_path, http_server, seekable):  # noqa: F811
    http_server.has_validators, http_server.seekable = False, seekable
    url = f"{http_server.serve(shards(tmp_path, 'dog'))}/00000.tar"
    assert Storage().info(url).keys() == {"size"}
    assert captions_of(url, num_workers=2) == ["A dog."] * 2
    shards(tmp_path, "cat")
    assert captions_of(url) == ["A cat."] * 2
    http_server.downloads.clear()
    assert captions_of(url, num_workers=2) == ["A cat."] * 2
    assert http_server.downloads["00000.tar"] == 1 or not seekable  # Asking its length is a GET.


@pytest.mark.parametrize("command", ["pipe:cat 00000.tar", "pipe:cat 0*r"])
def test_a_command_gives_the_shards_of_its_own_directory(command, tmp_path, monkeypatch):
    for animal in ("dog", "cat"):
        monkeypatch.chdir(shards(tmp_path / animal, animal))
        assert captions_of(command) == [f"A {animal}."] * 2


def test_and_the_present_content_of_a_tar_that_it_names(tmp_path):
    for animal in ("dog", "cat"):
        shutil.rmtree(tmp_path / "my data", ignore_errors=True)
        tar = shards(tmp_path / "my data", animal) / "00000.tar"
        assert captions_of(f"pipe:cat <'{tar}'") == [f"A {animal}."] * 2
