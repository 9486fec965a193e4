"""Numbers, flags and names that would silently mean something else, or take for ever."""

import gzip
import inspect
import resource

import cv2
import psutil
import pytest

import lit_data
from lit_data import LitDataError
from tests.inputs.families import (
    QUADRUPED,
    REGION,
    SUBJECT,
    TAR_CAPTIONS,
    TEXT_TO_IMAGE,
    Item,
    batches,
    items,
    write_files,
)
from tests.tars import tar_bytes


@pytest.mark.parametrize(
    "caption",
    [
        "Two dogs--a beagle and a pug--on a red sofa",
        "Two dogs -- a beagle and a pug -- on a red sofa",
        "Two dogs --a beagle and a pug-- on a red sofa",
        "A quiet street --no cars at all-- at night",
        "A portrait, 1914--1918",
        "She waits --alone",
        "A street --no cars, no people. A dog sleeps.",
        "A church --built 1850.",
        "--ar 2:3",
    ],
)
def test_a_dash_is_no_flag(caption, fresh):
    def read(text):
        return batches(TEXT_TO_IMAGE.write(fresh(), [Item(caption=text)]))[0]["caption"]

    assert read(caption) == [caption]
    if not caption.startswith("--"):
        flags = "--ar 2:3 --v 5.2 --style raw --no trees, people --tile --q .5"
        assert read(f"{caption} {flags}") == [f"{caption} "]


def test_flags_are_sought_only_near_the_end_of_a_huge_caption(fresh):
    caption = "A cat --v 5" + " --a b" * 10**5
    data = TEXT_TO_IMAGE.write(fresh(), [Item(caption=f"{caption} --ar 2:3")])
    assert batches(data)[0]["caption"] == [f"{caption} "]


@pytest.mark.parametrize(
    "flags",
    [
        "--v 5 - Upscaled by @bob (fast)",
        "--ar 2:3 --personalize abc12 --unheard-of",
        "--no trees, people",
        "--sref https://example.org/a.png --s 250",
        "--steps 30",
        "--tile",
    ],
)
def test_flags_are_cut_with_all_that_follows(flags, tmp_path):
    (batch,) = batches(TEXT_TO_IMAGE.write(tmp_path, [Item(caption=f"a castle {flags}")]))
    assert batch["caption"] == ["a castle "]


@pytest.mark.parametrize(
    "stems",
    [
        ["frame_2", "frame_10", "frame_100"],
        ["clip7-9", "clip7-10", "clip7-11"],
        ["t0.25", "t0.5", "t10.0"],
    ],
)
def test_frames_are_in_numeric_order(stems, tmp_path):
    family = QUADRUPED.with_options(
        mode="sequence", num_frames=3, skip_start=0, skip_end=0, min_sequence_length=3
    )
    boxes = {
        f"dog/train/s/{s}_box.txt": f"{n} 10 20 100 40 512 512 0.5" for n, s in enumerate(stems)
    }
    data = family.write(tmp_path, items(*(f"s/{stem}" for stem in stems)), boxes)
    assert [0, 1, 2] in [batch["boxes"][0, :, 0].tolist() for batch in batches(data)]


def test_single_images_keep_the_order_that_decides_their_split(tmp_path):
    data = QUADRUPED.write(tmp_path, items("img2", "img10"))
    records = data.dataset("train")
    assert [records.sample_id(0), records.sample_id(1)] == ["train/img10", "train/img2"]


@pytest.mark.parametrize("weight", ["1e12", "NaN", "n/a", "inf"])
def test_a_weight_that_is_no_weight_is_named(weight, tmp_path, caplog):
    TAR_CAPTIONS.write(tmp_path, items("a"))
    write_files(tmp_path, {"list.tsv": f"tsv\tbucket\trule\tweight\nrows.tsv\t\t\t{weight}\n"})
    with pytest.raises(LitDataError, match=f"list.tsv, line 2: '{weight}' is no"):
        lit_data.TarCaptionDataModule(tmp_path / "list.tsv").setup("fit")

    if weight != "1e12":  # A rule's weights are relative.
        write_files(tmp_path, {"list.tsv": f"tsv\tbucket\trule\nrows.tsv\t\ta:b|{weight}:1\n"})
        with pytest.raises(LitDataError, match=f"list.tsv, line 2: .*{weight}"):
            lit_data.TarCaptionDataModule(tmp_path / "list.tsv").setup("fit")

    table = f"file_name,text,weight\na.png,a,{weight}\na.png,b,\n"
    write_files(tmp_path, {"a.png": Item().image, "metadata.csv": table})
    columns = {"weight": "weight"}
    data = lit_data.CaptionedDataModule(tmp_path / "metadata.csv", columns=columns, batch_size=1)
    assert [batch["caption"] for batch in batches(data)] == [["b"]]
    assert data.summary()["train"].left_out == {"rows with a bad weight": 1}
    assert f"line 2: weight '{weight}' is no" in caplog.text


def test_max_split_has_a_limit(tmp_path):
    with pytest.raises(
        LitDataError, match="`max_split` must be an integer from 1 to 256; got 10000"
    ):
        REGION.with_options(max_split=10000).open(tmp_path)


@pytest.mark.parametrize(
    ("header", "row", "message"),
    [
        (b"tar\tfile\tcaption\n", b"x\n", "over 1,000 of its first .* do not fit the header"),
        (b"tar\tfile\tcaption\n", b"\n", "over 1,000 of its first .* are empty"),
        (b"tar\tfile\tcaption\n", b"x\n\n", "over 1,000 of its first"),
        (b"", b"x\n", "has over 1,000 rows"),
    ],
)
def test_a_table_of_nothing_but_misfits_is_not_read_to_its_end(
    header, row, message, tmp_path, monkeypatch
):
    for limit in (
        "readers.tables._MAX_MISFITS",
        "readers.tables._MAX_BLANKS",
        "sources.manifest._MAX_ROWS",
    ):
        monkeypatch.setattr(f"lit_data.{limit}", 1000)
    content = gzip.compress(header + row * 10**6)[:-20]  # Its end would give another error.
    (tmp_path / "rows.tsv").write_bytes(content)
    with pytest.raises(LitDataError, match=message):
        TAR_CAPTIONS.open(tmp_path).setup("fit")


def flags():
    for name in lit_data.__all__:
        kind = getattr(lit_data, name)
        if name.endswith(("DataModule", "Options", "Filter")):
            for parameter in inspect.signature(kind).parameters.values():
                if parameter.annotation in (bool, bool | None):
                    yield pytest.param(kind, parameter.name, id=f"{name}.{parameter.name}")


@pytest.mark.parametrize(("kind", "flag"), list(flags()))
def test_a_flag_takes_no_text_or_list(kind, flag):
    parameters = inspect.signature(kind).parameters.values()
    required = [8 if p.name == "num_samples" else "." for p in parameters if p.default is p.empty]
    for value in (["1:1"], "false", 2):
        with pytest.raises(LitDataError, match=f"`{flag}` must be True or False"):
            kind(*required, **{flag: value})


def test_an_older_opencv_is_refused_where_it_gives_other_pixels(tmp_path, monkeypatch):
    monkeypatch.setattr(cv2, "getVersionMajor", lambda: 4)
    assert batches(SUBJECT.write(tmp_path, [Item()]))
    with pytest.raises(LitDataError, match=r"pip install .*opencv-python-headless>=5\.1"):
        batches(SUBJECT.with_options(augment=True).open(tmp_path))


@pytest.mark.slow
def test_a_mixture_of_many_tars_keeps_to_the_usual_limit_of_open_files(tmp_path):
    tar = tar_bytes({"a.png": Item().image, "a.txt": b"a dog"})
    write_files(tmp_path, {f"{source}/{n}.tar": tar for source in range(8) for n in range(140)})
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    try:
        before = psutil.Process().num_fds()
        sources = [
            lit_data.CaptionedDataModule(tmp_path / str(n), image_size=32, batch_size=4)
            for n in range(8)
        ]
        data = lit_data.MixedDataModule(sources)
        assert sum(1 for _ in data.train_dataloader()) == 280
        assert psutil.Process().num_fds() - before < 320
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
