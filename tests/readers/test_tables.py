import csv
import gzip
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lit_data.errors import LitDataError, LitDataWarning
from lit_data.readers.tables import LineQueue, Table, open_table, parse_number
from lit_data.storage.files import Storage

NAMES = ("file", "long_caption", "width")
CLEAN = "file\tlong_caption\twidth\na.jpg\tA café\t512\nb.jpg\tTwo dogs\t64\n"
ROWS = [("a.jpg", "A café", "512"), ("b.jpg", "Two dogs", "64")]


def table_of(content, names=NAMES, chunk=2**18):
    content = content.encode() if isinstance(content, str) else content
    return Table(
        "t.tsv", LineQueue(io.BytesIO(content), "t.tsv", 2**20, chunk), set(names[:1]).issubset
    )


def rows_in(table, names=NAMES):
    columns = (map(block.columns.get, names) for block in table.blocks(names))
    return [row for cells in columns for row in zip(*cells, strict=True)]


def read(content, names=NAMES, **options):
    table = table_of(content, names, **options)
    rows = rows_in(table, names)
    assert not table.misfits
    return rows


SAME_AS_CLEAN = {
    "clean": CLEAN,
    "BOM": CLEAN.encode("utf-8-sig"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "blank lines": "\n" + CLEAN.replace("\n", "\n\n \n\t\t\n"),
    "no final newline": CLEAN.rstrip(),
    "UTF-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 without a mark": CLEAN.encode("utf-16-le"),
    "big-endian UTF-16": CLEAN.encode("utf-16-be"),
    "header in other words": CLEAN.replace("file\tlong_caption", " FILE \tLong Caption"),
    "title rows": 'Export of "all, files\n\nsep=;\t\t\n' + CLEAN,
    "commas": CLEAN.replace("\t", ","),
    "commas and spaces": CLEAN.replace("\t", ", "),
    "semicolons": CLEAN.replace("\t", ";"),
    "all quoted": '"' + CLEAN.replace("\t", '"\t"').replace("\n", '"\n"')[:-1],
    "tabs at line ends": CLEAN.replace("\n", "\t\t\n"),
    "an index column": "".join(f"{n or ''}\t{x}\n" for n, x in enumerate(CLEAN.splitlines())),
    "joined files": CLEAN.replace("b.jpg", "\ufefffile\tlong_caption\twidth\nb.jpg"),
    "trimmed last cells": CLEAN.replace("width", "width\tnote"),
}


@pytest.mark.parametrize("form", SAME_AS_CLEAN)
@pytest.mark.parametrize("chunk", [2**18, 57, 58, 59])
def test_files_as_people_have_them(form, chunk):
    assert read(SAME_AS_CLEAN[form], chunk=chunk) == ROWS


def test_a_gzipped_file_is_read(tmp_path):
    (tmp_path / "t.tsv.gz").write_bytes(gzip.compress(CLEAN.encode()))
    with open_table(Storage(cache_dir=tmp_path), str(tmp_path / "t.tsv.gz"), NAMES) as table:
        assert rows_in(table) == ROWS


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(
    "captions",
    [
        ['"big dog', "cat", "bird"],
        ['"big dog', "cat", 'a nail of 6"'],
        ['"big dog', '"small cat', '"'],
        ['"Stop" it says', 'the "best" one', '"a" and "b"'],
        ["a stray\rreturn", "a\u2028b", "a\0b"],
    ],
)
def test_stray_quotes_are_text_and_lose_no_row(captions, last):
    names = ("file", "width", "caption") if last else ("file", "caption", "width")
    rows = [("a", "1", text) if last else ("a", text, "1") for text in captions]
    assert read("\n".join(map("\t".join, [names, *rows])), names) == rows


def test_stray_and_proper_quotes_in_one_file():
    content = 'a\tb\tc\n1\t"big dog\t"say ""hi"""\n2\t"two\r\n\r\nlines"\tx\n3\t"big dog\t6"\n'
    assert read(content, ("a", "b", "c")) == [
        ("1", '"big dog', 'say "hi"'),
        ("2", "two\n\nlines", "x"),
        ("3", '"big dog', '6"'),
    ]


@given(
    st.lists(st.tuples(*[st.text('ab" \n,;', max_size=6).map(str.strip)] * 2), max_size=6),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from("\t,;"),
    st.integers(32, 200),
)
@pytest.mark.filterwarnings("ignore:.*quoted line break")
def test_whatever_a_csv_writer_writes_is_read_back(texts, quoting, delimiter, chunk):
    rows = [(f"{number}.jpg", *cells) for number, cells in enumerate(texts)]
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter, quoting=quoting).writerows([NAMES, *rows])
    assert read(file.getvalue(), chunk=chunk) == rows


def test_a_line_break_that_could_be_two_rows_of_a_csv_gets_a_warning():
    with pytest.warns(LitDataWarning, match=r"t\.tsv, lines 2 to 3: read as one row"):
        assert read('a,b\n1,"big dog\n2,6"\n', ("a", "b")) == [("1", "big dog\n2,6")]


def test_rows_keep_their_line_numbers_across_blocks():
    table = table_of('a\tb\n0\t"x\ny"\n\n' + "".join(f"{n}\tz\n" for n in range(5, 50_000)), ("a",))
    blocks = list(table.blocks(["a"]))
    assert len(blocks) > 1
    assert [line for block in blocks for line in block.lines] == [2, *range(5, 50_000)]


def test_rows_that_do_not_fit_are_listed():
    table = table_of(CLEAN + "c.jpg\tan extra\ttab\t1\nhalf a row\n")
    assert (rows_in(table), table.misfits) == (ROWS, [4, 5])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("long_", "lnog_"), r"no column 'long_caption'.*\['file', 'lnog_caption'"),
        (CLEAN.replace("width", "width\tWidth"), "two columns 'width'"),
        (CLEAN.encode("cp1252"), r"t\.tsv, line 2: b'\\xe9' is not UTF-8"),
        (CLEAN.replace("\n", "\r").encode("mac_roman"), "line 2: "),
        (CLEAN.encode() + b"a\tb\tc\n" * 90_000 + b"\xff", "line 90004: "),
        (CLEAN + "x" * 2**21, "line 4: longer than `max_line_length`"),
    ],
    ids=["misspelt", "twice", "code page", "old Mac", "late bad byte", "long line"],
)
def test_faults_are_named(content, message):
    with pytest.raises(LitDataError, match=message):
        read(content)


def test_numbers():
    cells = ["512", "512.0", "5.12E+02", "9,5", "0,125", "\N{MINUS SIGN}3", "", "NaN", "#N/A"]
    assert list(map(parse_number, cells)) == [512, 512, 512, 9.5, 0.125, -3, None, None, None]
    for cell in ("1,024", "wide", "inf"):
        with pytest.raises(ValueError, match="not a plain number"):
            parse_number(cell)
