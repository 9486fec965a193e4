import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lit_data import BadSampleError, LitDataError
from lit_data.readers.jsonl import LineIndex, LineScanner, decode_line
from lit_data.storage.files import Storage
from tests.servers import http_server  # noqa: F401

# Other line breaks, and characters with a byte in UTF-16 that looks like one.
texts = st.text("a \r\n\x0b\u2028\u010a\u0a00é😀", max_size=30)
encodings = st.sampled_from(["utf-8", "utf-16-le", "utf-16-be"])


def scanned(paths, **limits):
    storage, paths = Storage(**limits), [str(path) for path in paths]
    scanner = LineScanner(storage)
    lines = [line for path in paths for line in scanner.scan(path)]
    return lines, LineIndex(storage, paths, scanner.packed({}, {}))


@given(st.lists(st.tuples(texts, encodings), min_size=1, max_size=4), st.integers(1, 40))
def test_each_line_is_found_again_or_refused_for_its_length(tmp_path_factory, files, limit):
    paths, expected = [], []
    for number, (text, encoding) in enumerate(files):
        marked = text if encoding == "utf-8" and number else f"\ufeff{text}"
        paths.append(tmp_path_factory.getbasetemp() / f"lines-{number}.jsonl")
        paths[-1].write_bytes(marked.encode(encoding))
        *ended, last = text.split("\n")
        for n, line in enumerate([f"{line}\n" for line in ended] + [last] * bool(last), 1):
            fits = len(line.encode(encoding)) <= limit
            expected.append((f"{paths[-1]}:{n}", line.encode() if fits else None))

    lines, index = scanned(paths, max_line_length=limit)
    assert [(index.where(row), line) for row, line in enumerate(lines)] == expected
    for row, line in enumerate(lines):
        if line is None:
            with pytest.raises(BadSampleError, match="max_line_length"):
                index.read(row)
        else:
            assert index.read(row) == line


def test_bytes_that_are_not_utf8_spoil_only_their_line(tmp_path):
    expected = [b"{}\n", b'"caf\xe9"\n', b"\0\0\0\0\n", b"[]"]
    (tmp_path / "a.jsonl").write_bytes(b"".join(expected))
    lines, index = scanned([tmp_path / "a.jsonl"])
    assert lines == [index.read(row) for row in range(4)] == expected


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("half", [0xD83D, 0xDCA9], ids=hex)
def test_a_utf16_file_with_half_a_character_is_named(tmp_path, encoding, half):
    text = f'\ufeff"{chr(half)}"\n{{}}'
    (tmp_path / "a.jsonl").write_bytes(text.encode(encoding, "surrogatepass"))
    with pytest.raises(LitDataError, match=r"a\.jsonl: .* save the file as UTF-8"):
        scanned([tmp_path / "a.jsonl"])


def test_an_overlong_line_is_never_held(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(b"x" * 20_000_000 + b"\n{}")
    tracemalloc.start()
    lines, _ = scanned([tmp_path / "a.jsonl"], max_line_length=100_000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert lines == [None, b"{}"]
    assert peak < 4_000_000


def test_a_remote_scan_outlasts_a_dropped_connection(tmp_path, http_server):  # noqa: F811
    expected = [b'{"line": %d}\n' % number for number in range(1000)]
    (tmp_path / "a.jsonl").write_bytes(b"".join(expected))
    url = http_server.serve(tmp_path)
    http_server.drop("a.jsonl")
    lines, index = scanned([f"{url}/a.jsonl"])
    assert lines == expected
    assert index.read(777) == expected[777]


def test_a_file_that_vanishes_is_an_error_and_no_bad_sample(tmp_path):
    (tmp_path / "a.jsonl").write_text("{}")
    _, index = scanned([tmp_path / "a.jsonl"])
    (tmp_path / "a.jsonl").unlink()
    with pytest.raises(LitDataError, match=r"Cannot read .*a\.jsonl any more") as raised:
        index.read(0)
    assert not isinstance(raised.value, BadSampleError)


@pytest.mark.parametrize(
    "line", [b'{"a": "caf\xe9"}', b"{} {}", b"\0\0\0\0", b'{"a": 1,}', b"null"]
)
def test_a_broken_line_is_a_bad_sample(line):
    with pytest.raises(BadSampleError, match=r"a\.jsonl:3: broken line \(.+\)"):
        decode_line(line, dict, "a.jsonl:3")
