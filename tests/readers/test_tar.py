import gzip
import io
import pickle
import tarfile
import unicodedata
import warnings
from contextlib import suppress
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lit_data.errors import BadSampleError, LitDataError, LitDataWarning
from lit_data.readers.tar import TarReader, regular_files
from lit_data.storage.files import Storage
from tests.tars import content_of, overwrite_header, tar_bytes

TWO_SAMPLES = {"a.jpg": b"A" * 700, "a.json": b"{}", "b.jpg": b"B" * 700, "b.json": b"[]"}


@pytest.fixture
def reader(tmp_path):
    return TarReader(Storage(cache_dir=tmp_path / "cache"))


@pytest.fixture
def write(tmp_path):
    def write(content, name="shard.tar"):
        (tmp_path / name).write_bytes(tar_bytes(content) if isinstance(content, dict) else content)
        return str(tmp_path / name)

    return write


def special(kind, target=""):
    header = tarfile.TarInfo()
    header.type, header.linkname = kind, target
    return header


def samples_in(reader, tar):
    return {
        sample.key: {kind: reader.read(tar, member).data for kind, member in sample.members.items()}
        for sample in reader.index(tar).samples()
    }


def test_members_are_grouped_whatever_their_order_dots_and_prefix(reader, write):
    tar = write(
        {"./a.1.jpg": b"1", "./a.2.JPG": b"2", "a.1.json": b"3", "a.2.json": b"4", "v1.0/x": b""}
    )
    assert samples_in(reader, tar) == {
        "a.1": {"jpg": b"1", "json": b"3"},
        "a.2": {"jpg": b"2", "json": b"4"},
        "v1.0/x": {"": b""},
    }
    assert reader.read(tar, "a.1.jpg").data == reader.read(tar, "./a.1.jpg").data == b"1"


@pytest.mark.parametrize("kind", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT, tarfile.USTAR_FORMAT])
def test_long_and_non_ascii_names(reader, write, kind):
    name = f"{'földer [1] ' * 9}/{'猫' * 25} é.jpg"
    from_macos = unicodedata.normalize("NFD", name)
    tar = write(tar_bytes({from_macos: b"cat", "b.jpg": b"b"}, format=kind), "a {b} é.tar")
    assert reader.read(tar, name).data == reader.read(tar, from_macos).data == b"cat"
    assert reader.read(tar, "b.jpg").data == b"b"


def test_clutter_links_and_escaping_names_are_ignored(reader, write, tmp_path):
    (tmp_path / "secret").write_text("secret")
    clutter = dict.fromkeys(["._a.jpg", ".DS_Store", "__MACOSX/a.jpg", "x/Thumbs.db", "../x"], b"!")
    others = {
        "folder": special(tarfile.DIRTYPE),
        "soft.jpg": special(tarfile.SYMTYPE, str(tmp_path / "secret")),
        "hard.jpg": special(tarfile.LNKTYPE, "a.jpg"),
    }
    tar = write(clutter | TWO_SAMPLES | others)
    assert [member.name for member in reader.index(tar).members()] == list(TWO_SAMPLES)
    with pytest.raises(BadSampleError, match=r"shard\.tar:soft\.jpg: missing member"):
        reader.read(tar, "soft.jpg")
    assert {path.name for path in tmp_path.iterdir()} == {"secret", "shard.tar", "cache"}


def test_a_pickle_stays_bytes(reader, write):
    assert samples_in(reader, write({"a.pkl": pickle.dumps(1)})) == {"a": {"pkl": pickle.dumps(1)}}


def test_tars_joined_by_cat_lose_nothing(reader, write):
    tar = write(tar_bytes({"a.jpg": b"a"}) + tar_bytes({"b.jpg": b"b"}))
    assert samples_in(reader, tar) == {"a": {"jpg": b"a"}, "b": {"jpg": b"b"}}


def test_a_tar_without_members_is_not_cut(reader, write):
    assert len(reader.index(write({}))) == 0


@pytest.mark.parametrize("name", ["shard.tar.gz", "misnamed.tar"])
def test_a_compressed_tar_is_read_through_the_cache(reader, write, tmp_path, name):
    tar = write(tar_bytes(TWO_SAMPLES, "w:gz"), name)
    assert samples_in(reader, tar) == samples_in(reader, write(TWO_SAMPLES))
    (copy,) = (tmp_path / "cache" / "shards").glob("*.*")
    assert copy.read_bytes() == tar_bytes(TWO_SAMPLES)


@pytest.mark.parametrize(
    ("size", "report", "samples"),
    [
        (3100, "ends inside b.jpg", {"a": ["jpg", "json"]}),
        (4609, "ends inside b.json", {"a": ["jpg", "json"]}),
        (2600, "header at byte 2,560 is cut", {"a": ["jpg", "json"]}),
        (2560, "no end mark", {"a": ["jpg", "json"]}),
        (4096, "no end mark", {"a": ["jpg", "json"], "b": ["jpg"]}),
        (0, "no end mark", {}),
    ],
    ids=["data", "second member", "header", "between samples", "between members", "empty"],
)
def test_a_cut_is_reported_once_and_whole_samples_load(reader, write, size, report, samples):
    tar = write(tar_bytes(TWO_SAMPLES)[:size])
    with pytest.warns(LitDataWarning, match=rf"shard\.tar is incomplete: .*{report}"):
        reader.index(tar)
    assert {key: list(kinds) for key, kinds in samples_in(reader, tar).items()} == samples
    with pytest.raises(BadSampleError, match=r"b\.json: truncated tar"):
        reader.read(tar, "b.json")


def test_a_cut_compressed_tar_gives_what_it_holds(reader, write):
    whole = tar_bytes({f"{n}.bin": content_of(0, n) for n in range(8)}, "w:gz")
    tar = write(whole[: len(whole) * 9 // 16])
    with pytest.warns(LitDataWarning, match=r"ends inside 4\.bin"):
        assert samples_in(reader, tar) == {str(n): {"bin": content_of(0, n)} for n in range(4)}


def test_a_compressed_tar_with_a_wrong_checksum_is_refused(reader, write):
    tar = write(gzip.compress(tar_bytes(TWO_SAMPLES))[:-8] + bytes(8))
    with pytest.raises(LitDataError, match=r"Cannot decompress .*shard\.tar: CRC"):
        reader.index(tar)


def test_a_header_that_claims_a_huge_name_is_a_cut(reader, write):
    huge = special(tarfile.GNUTYPE_LONGNAME)
    huge.size = 2**40
    tar = write(tar_bytes(TWO_SAMPLES)[:2560] + huge.tobuf(tarfile.GNU_FORMAT) + bytes(4096))
    with pytest.warns(LitDataWarning, match="header at byte 2,560"):
        assert list(samples_in(reader, tar)) == ["a"]


@pytest.mark.parametrize("kind", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_name_over_the_limit_is_a_cut_though_it_is_all_there(reader, write, kind):
    tar = write(tar_bytes(TWO_SAMPLES | {"x" * 5 * 2**20: b"x"}, format=kind))
    with pytest.warns(LitDataWarning, match="header at byte 5,120"):
        assert list(samples_in(reader, tar)) == ["a", "b"]


@pytest.mark.parametrize(
    ("kind", "size", "is_continued"),
    [(b"S", -512, b"\0"), (b"S", 0, b"\1"), (b"Z", 2**62, b"\0")],
    ids=["leads back to itself", "sparse map that is cut", "leads past any file's end"],
)
def test_a_header_that_leads_nowhere_is_a_cut(reader, write, kind, size, is_continued):
    content = bytearray(tar_bytes(TWO_SAMPLES)[:3072])
    fields = {156: kind, 124: tarfile.itn(size, 12, tarfile.GNU_FORMAT), 482: is_continued}
    for place, value in fields.items():
        overwrite_header(content, 2560, place, value)
    with pytest.warns(LitDataWarning, match="is incomplete"):
        assert list(samples_in(reader, write(content))) == ["a"]


def test_a_header_full_of_digits_is_a_cut(reader, write):
    header = special(tarfile.REGTYPE)
    header.pax_headers = {"comment": "1" * 500_000}
    with pytest.warns(LitDataWarning, match="header at byte 5,120"):
        assert list(samples_in(reader, write(TWO_SAMPLES | {"c.jpg": header}))) == ["a", "b"]


@settings(max_examples=60)
@given(size=st.integers(0, 6000), place=st.integers(0, 6000), noise=st.binary(max_size=20))
def test_damage_never_loses_a_member_in_silence(tmp_path_factory, size, place, noise):
    folder, content = tmp_path_factory.mktemp("damaged"), bytearray(tar_bytes(TWO_SAMPLES))
    content[place : place + len(noise)] = noise
    (folder / "a.tar").write_bytes(content[:size])
    with suppress(LitDataError):
        index = TarReader(Storage(cache_dir=folder)).index(str(folder / "a.tar"), warn=False)
        assert index.cut or len(index) == len(TWO_SAMPLES)
        assert all(member.offset + member.size <= size for member in index.members())


def test_what_is_not_a_tar_or_not_there_is_fatal(reader, write, tmp_path):
    faults = {
        write(b"<html>Not found</html>"): "is not a tar",
        str(tmp_path / "absent.tar"): "No such file",
        str(tmp_path): "Is a directory",
    }
    for tar, cause in faults.items():
        with pytest.raises(LitDataError, match=cause) as raised:
            reader.read(tar, "a.jpg")
        assert tar in str(raised.value)
        assert not isinstance(raised.value, BadSampleError)


def test_a_member_over_the_limit_is_refused(write, tmp_path):
    reader, tar = TarReader(Storage(cache_dir=tmp_path, max_member_size=699)), write(TWO_SAMPLES)
    with pytest.raises(BadSampleError, match=r"a\.jpg: member too large .*max_member_size"):
        reader.read(tar, "a.jpg")
    assert reader.read(tar, "a.json").data == b"{}"


def test_a_tar_is_scanned_once_until_it_changes(reader, write):
    tar = write(TWO_SAMPLES)
    reader.index(tar)
    with mock.patch("lit_data.readers.tar.scan_tar", side_effect=AssertionError):
        assert pickle.loads(pickle.dumps(reader)).read(tar, "b.json").data == b"[]"
    write({"b.json": b"new" * 9000})
    assert TarReader(reader.storage).read(tar, "b.json").data == b"new" * 9000


def test_a_tar_that_shrinks_under_its_index_gives_no_short_member(reader, write):
    tar = write(TWO_SAMPLES)
    reader.index(tar)
    write(tar_bytes(TWO_SAMPLES)[:3100])
    with pytest.raises(LitDataError, match="has changed since"):
        reader.read(tar, "b.jpg")


def test_local_tars_need_no_writable_cache(write):
    tar = write(TWO_SAMPLES)
    with warnings.catch_warnings(action="ignore", category=LitDataWarning):
        assert TarReader(Storage(cache_dir=Path(tar) / "cache")).read(tar, "a.json").data == b"{}"


@settings(max_examples=60)
@given(
    st.sampled_from([tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]),
    st.lists(
        st.tuples(
            st.sampled_from(["a.jpg", "b/\u00e9.txt", "c" * 100, "d" * 90 + "/" + "e" * 90]),
            st.sampled_from([0, 1, 512, 700]),
            st.sampled_from([0, 1.5]),
        )
    ),
)
def test_the_quick_way_through_simple_headers_finds_what_tarfile_finds(form, members):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", format=form) as archive:
        for name, size, mtime in members:
            header = tarfile.TarInfo(name)
            header.size, header.mtime = size, mtime
            archive.addfile(header, io.BytesIO(bytes(size)))
    with tarfile.open(fileobj=io.BytesIO(file.getvalue())) as archive:
        expected = [(member.name, member.offset_data, member.size) for member in archive]
    assert list(regular_files(file)) == expected
