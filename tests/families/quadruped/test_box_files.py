import pytest

from lit_data import BadSampleError
from lit_data.families.quadruped.files import parse_box
from lit_data.storage.files import Blob

VALUES = ["12", "-28", "6", "271", "270", "230", "250", "5033.5"]
CLEAN = " ".join(VALUES)
BOX = (12, -28, 6, 271, 270, 230, 250, 5033.5, 7)


@pytest.mark.parametrize(
    "data",
    [
        *(gap.join(VALUES).encode() for gap in (" ", ",", ", ", " , ", "\t", ";", "\n", "\r\n")),
        " ".join(f"{float(value):.18e}" for value in VALUES).encode(),
        ",".join(f'"{value}"' for value in VALUES).encode(),
        f"\n {CLEAN} \r\n\r\n".encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        f"# id x y w h W H sharpness\n{CLEAN}".encode(),
        CLEAN.replace("12", "0000012_3").encode(),
    ],
)
def test_every_spelling_gives_the_same_box(data):
    assert parse_box(Blob(data, "box.txt"), default_label=7) == BOX


def test_the_files_label_wins():
    assert parse_box(Blob(f"{CLEAN} 0".encode(), "box.txt"), default_label=7).label == 0


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "it has 0 values, but should have `frame_id x0"),
        (f"{CLEAN}\n{CLEAN}", "it has 16 values"),
        (CLEAN.replace(".", ","), "'5033,5' is not a number"),
        (CLEAN.replace("271", "nan"), "'nan' is not a number"),
        (CLEAN.replace("271", "2_71"), "'2_71' is not a number"),
        (CLEAN.replace("271", "-271"), "a crop of -271 x 270 .* is out of range"),
        (CLEAN.replace("-28", "1e30"), "out of range"),
        (CLEAN.replace("5033.5", "1e39"), "out of range"),
        (",".join([*VALUES[:3], "", *VALUES[4:], "1"]), "'' is not a number"),
        (",".join(VALUES).replace("5033.5", '"5,033"'), "is not a number"),
        (",".join(VALUES).replace("5033", "5,033"), "its label, 33.5, is not a whole number"),
        ("0 " * 40_000, "80000 bytes"),
    ],
    ids=range(12),
)
def test_a_bad_file_is_named_with_its_fault(text, message):
    with pytest.raises(BadSampleError, match=rf"box\.txt: bad box file.*{message}"):
        parse_box(Blob(text.encode(), "box.txt"), default_label=0)
