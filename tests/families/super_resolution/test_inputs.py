"""Metadata and images as people have them."""

import pickle
import shutil

import pytest

from lit_data import LitDataError, LoaderOptions, TextToImageDataModule
from lit_data.families.super_resolution import lines as module
from tests.families.super_resolution.support import (
    SMALL,
    column,
    first_batch,
    from_lines,
    line,
    make_super_resolution,
    make_text_to_image,
)
from tests.servers import http_server, s3_server  # noqa: F401
from tests.support import digests, encode, noise

BAD_LINES = [
    ('{"image_path": "a.png", "h_div', "broken line"),
    ("[1, 2]", "broken line"),
    ("[" * 100_000, "broken line"),
    (line(h_div_w="tall"), "broken line"),
    (line(image_path=...), "no image path"),
    (line(long_caption=...), "no caption"),
    (line(long_caption="", text=" "), "no caption"),
    (line(h_div_w=0), "bad aspect ratio"),
    (line(h_div_w=float("inf")), "bad aspect ratio"),
    (line(long_caption="a" * 200_000), "line too long"),
]
LIMIT = {"max_line_length": 150_000}


def snapshot(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


@pytest.mark.parametrize(("text", "reason"), BAD_LINES, ids=range(len(BAD_LINES)))
def test_a_bad_line_is_replaced_named_and_counted(tmp_path, text, reason, caplog):
    lines = [line(h_div_w=1.5), text, "", line(), line()]
    data = from_lines(tmp_path, lines, loader=LoaderOptions(**LIMIT))
    ids = column(data.train_dataloader(), "sample_id")
    assert (len(ids), set(ids)) == (4, {"meta.jsonl:1", "meta.jsonl:4", "meta.jsonl:5"})
    assert data.skipped == {reason: 1}
    assert f"{tmp_path}/meta.jsonl:2: {reason}" in caplog.text
    assert f"bad lines: {reason}: 1; the first is {tmp_path}/meta.jsonl:2" in str(data.summary())
    assert len(column(data.val_dataloader(), "sample_id")) == 3

    strict = from_lines(tmp_path, lines, loader=LoaderOptions(on_error="raise", **LIMIT))
    with pytest.raises(LitDataError, match=f"meta.jsonl:2: {reason}"):
        strict.setup("fit")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (line(image_path=..., file="a.png"), "`image_path`; its keys are .*'file'"),
        (line(long_caption=..., caption="x"), "`long_caption` or `text`; its keys are .*'caption'"),
        ("image_path,text", "broken line"),
    ],
)
def test_a_file_without_one_good_line_fails_at_setup(own_files, text, message):
    (own_files.meta_folder / "new.jsonl").write_text(f"\n{text}\n{text}\n")
    with pytest.raises(LitDataError, match=f"new.jsonl:2: .*{message}"):
        make_text_to_image(own_files).setup("fit")


def test_too_many_bad_images_end_in_an_error_with_file_and_line(tmp_path):
    lines = [line()] * 3 + [line(image_path="gone.png", h_div_w=1.5)] * 2
    loader = from_lines(tmp_path, lines).train_dataloader()
    with pytest.raises(LitDataError, match=r"2 of 5 .*meta.jsonl:[45]: .*gone.png: missing"):
        [list(loader) for _ in range(30)]


def test_neither_part_of_a_file_name_is_trusted(own_files):
    (own_files.meta_folder / "1.500_000000002.jsonl").rename(
        own_files.meta_folder / "0.5_900.jsonl"
    )
    data = make_text_to_image(own_files)
    summary = data.summary()["train"]
    assert summary.groups == {"1.0": 2, "1.5": 2, "0.666": 2}
    assert summary.notes["file names with a wrong count"] == "1; 0.5_900.jsonl has 2 lines"
    tall = next(batch for batch in data.train_dataloader() if batch["bucket"] == 1.5)
    assert sorted(tall["sample_id"]) == ["0.5_900.jsonl:1", "0.5_900.jsonl:2"]


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.rstrip().encode("utf-16"),
        lambda text: (text + " \n\n").replace("/", "\\\\").encode(),
        lambda text: text.replace('"images', '"./images').replace("1.56", '"1.56"').encode(),
        lambda text: text.replace("h_div_w", "unknown").encode(),
        lambda text: text.replace("1.56", "NaN").replace("0.9375", "null").encode(),
    ],
    ids=["windows", "utf-16", "backslashes", "quoted", "no ratios", "empty ratios"],
)
def test_other_spellings_give_the_clean_files_batches(own_files, rewrite):
    clean = digests(make_text_to_image(own_files).train_dataloader())
    for path in own_files.meta_folder.iterdir():
        path.write_bytes(rewrite(path.read_text()))
    (own_files.meta_folder / "._a.jsonl").write_bytes(b"\0\5\x16\7")
    (own_files.meta_folder / "empty.JSONL").touch()
    assert digests(make_text_to_image(own_files).train_dataloader()) == clean


def test_an_image_that_could_not_be_measured_never_lands_in_a_wrong_bucket(tmp_path):
    data = from_lines(tmp_path, [line(), line(image_path="late.png", h_div_w=...)])
    assert len(list(data.val_dataloader())) == 1
    (tmp_path / "late.png").write_bytes(encode(noise(60, 40)))
    assert len(list(data.val_dataloader())) == 1
    assert data.skipped == {"missing file": 1, "image changed since indexing": 1}


def test_a_sliver_is_refused_before_it_is_enlarged(tmp_path):
    data = from_lines(tmp_path, [line()], noise(1, 5000), resolution="1M")
    with pytest.raises(LitDataError, match="Every evaluation sample"):
        list(data.val_dataloader())
    assert data.skipped == {"image too large for its bucket": 1}


def test_images_are_found_from_anywhere_with_leading_folders_dropped(
    own_files, tmp_path, monkeypatch
):
    clean = digests(make_text_to_image(own_files).train_dataloader())
    for path in own_files.meta_folder.iterdir():
        path.write_text(path.read_text().replace('"images/', '"old/place/images/'))
    root = own_files.image_root.rename(tmp_path / "né [1] {a,b} ~")
    for directory in (tmp_path, root / "splits"):
        monkeypatch.chdir(directory)
        data = TextToImageDataModule(root / "splits/train", resolution=SMALL, batch_size=2)
        assert digests(data.train_dataloader()) == clean
        assert data.summary()["train"].notes == {"images": f"{root}, with old/place/ dropped"}


def test_the_working_directory_at_construction_comes_first(own_files, tmp_path, monkeypatch):
    shutil.copytree(own_files.image_root / "images", tmp_path / "here/images")
    monkeypatch.chdir(tmp_path / "here")
    found, given = (
        make_text_to_image(own_files),
        make_text_to_image(own_files, image_root="../data"),
    )
    monkeypatch.chdir(tmp_path)
    assert found.summary()["train"].notes["images"] == str(tmp_path / "here")
    assert given.summary()["train"].notes["images"] == str(tmp_path / "here/../data")


def test_wrong_folders_fail_at_setup_with_what_was_tried(own_files, tmp_path):
    def fails(message, **arguments):
        with pytest.raises(LitDataError, match=message):
            make_text_to_image(own_files, **arguments).setup("fit")

    fails(f"{tmp_path}/images/.*Check `image_root`", image_root=tmp_path)
    fails("nowhere: No such file", meta_folder=tmp_path / "nowhere")
    fails("several splits.*'train/.*'val/", meta_folder=own_files.meta_folder.parent)
    (tmp_path / "blank.jsonl").write_text("\n")
    fails("blank.jsonl has no rows", val_meta_folder=tmp_path / "blank.jsonl")
    shutil.rmtree(own_files.image_root / "images")
    fails(
        f"tried in {own_files.meta_folder} and its parents. Set `image_root`", val_meta_folder=None
    )


def test_the_text_is_scanned_once_and_nothing_is_written_beside_it(own_files, monkeypatch):
    before = snapshot(own_files.image_root)
    clean = digests(make_super_resolution(own_files).train_dataloader())
    monkeypatch.setattr(module, "scan_metadata", lambda *_: pytest.fail("scanned again"))
    again = make_super_resolution(own_files, image_root=own_files.image_root)
    assert digests(again.train_dataloader()) == clean
    assert snapshot(own_files.image_root) == before


def test_lines_that_are_added_during_a_scan_are_there_next_time(tmp_path, monkeypatch):
    def scan_and_append(*arguments, scan=module.scan_metadata):
        scanned = scan(*arguments)
        with (tmp_path / "meta.jsonl").open("a") as file:
            file.write(line())
        return scanned

    with monkeypatch.context() as patch:
        patch.setattr(module, "scan_metadata", scan_and_append)
        assert len(from_lines(tmp_path, [line()]).dataset("train")) == 1
    assert len(TextToImageDataModule(tmp_path, resolution=SMALL).dataset("train")) == 2


def test_a_dataset_pickles_as_small_with_many_lines_as_with_few(tmp_path):
    def size(count):
        return len(pickle.dumps(from_lines(tmp_path, [line()] * count).dataset("train")))

    assert size(5000) < size(5) + 100


def test_a_position_survives_a_move_but_not_other_images(own_files, tmp_path, caplog):
    data = make_text_to_image(own_files)
    batches = iter(data.train_dataloader())
    next(batches)
    state, rest = data.state_dict(), digests(batches)

    moved = shutil.copytree(own_files.image_root, tmp_path / "moved") / "splits/train"
    resumed = make_text_to_image(own_files, meta_folder=moved)
    resumed.load_state_dict(state)
    assert digests(resumed.train_dataloader()) == rest

    for path in moved.iterdir():
        path.write_text(path.read_text().replace("000003.jpg", "000000.jpg"))
    changed = make_text_to_image(own_files, meta_folder=moved)
    changed.load_state_dict(state)
    first_batch(changed)
    assert "1 records added and 1 removed" in caplog.text


@pytest.mark.parametrize("kind", ["http_server", "s3_server"])
def test_a_remote_set_gives_the_local_batches(own_files, kind, request):
    tall = own_files.meta_folder / "1.500_000000002.jsonl"
    tall.write_text(tall.read_text().replace("h_div_w", "unknown"))
    server = request.getfixturevalue(kind)
    url, inner = server.serve(own_files.image_root), "splits/train"
    if kind == "http_server":  # It lists no folders.
        inner += f"/{tall.name}"

    def batches(root, **options):
        paths = {"meta_folder": f"{root}/{inner}", "text_features": f"{root}/text_features"}
        loader = LoaderOptions(on_error="raise", **options)
        return digests(make_text_to_image(own_files, **paths, loader=loader).train_dataloader())

    assert batches(url, storage_options=server.storage_options) == batches(own_files.image_root)
