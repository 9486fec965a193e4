"""Past a limit the refusal takes little memory and time, whatever the file unpacks to."""

import gzip
import io
import multiprocessing
import resource
import sys
import tarfile
import zipfile
import zlib
from concurrent.futures import ProcessPoolExecutor

import h5py
import numpy as np
import psutil
import pytest
from PIL import Image

from lit_data import LitDataError
from lit_data.testing.videos import encode_video
from tests.inputs.families import (
    FAMILIES,
    IN_TARS,
    PIXELS,
    QUADRUPED,
    REGION,
    SUBJECT,
    TAR_CAPTIONS,
    TEXT_TO_IMAGE,
    VIDEO_BACKENDS,
    Item,
    batches,
    contents,
    png_chunk,
    write_files,
)
from tests.support import encode
from tests.tars import tar_bytes

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")

MIB, GIB = 2**20, 2**30
SPARE_MEMORY, CPU_SECONDS = 256 * MIB, 20


def _cap():
    memory = psutil.Process().memory_info().data + SPARE_MEMORY
    resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))


def _read(family, folder, options):
    batches(family.open(folder, on_error="raise", **options))


@pytest.fixture(scope="module", autouse=True)
def _imported(tmp_path_factory):
    """Load the libraries and the tokenizer here, where they do not count against the caps."""
    for family in FAMILIES:
        contents(family.write(tmp_path_factory.mktemp("sound"), [Item()]))
    video = Item(encode_video([PIXELS]), suffix="mp4")
    for family in VIDEO_BACKENDS:
        contents(family.write(tmp_path_factory.mktemp("sound"), [video]))


@pytest.fixture
def refusal(fresh):
    """Returns the message with which a capped child refuses a data set."""

    def read_capped(family, items, changed=(), sparse=(), **options):
        folder = fresh()
        write_files(folder, family.files(items) | dict(changed))
        for name, size in dict(sparse).items():
            with (folder / name).open("r+b") as file:
                file.truncate(size)
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), _cap) as child:
            with pytest.raises(LitDataError) as raised:
                child.submit(_read, family, folder, options).result()
            return str(raised.value)

    return read_capped


def test_the_cap_holds():
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), _cap) as child:
        assert isinstance(child.submit(bytearray, 2 * SPARE_MEMORY).exception(), MemoryError)


def deflated_zeros(mebibytes):
    """A raw stream. After a full flush its blocks can be repeated, which spares compressing."""
    stream = zlib.compressobj(wbits=-15)
    return (stream.compress(bytes(MIB)) + stream.flush(zlib.Z_FULL_FLUSH)) * mebibytes + b"\3\0"


def png_bomb(side, *chunks):
    header = png_chunk(b"IHDR", side.to_bytes(4) * 2 + bytes([8, 2, 0, 0, 0]))
    rows = png_chunk(b"IDAT", b"x\x9c" + deflated_zeros(1024))
    return b"".join([b"\x89PNG\r\n\x1a\n", header, *chunks, rows, png_chunk(b"IEND", b"")])


def claiming(side, data, mark, offset, width, order="little"):
    """A small image or video whose header claims more."""
    start = data.index(mark) + offset
    return data[:start] + side.to_bytes(width, order) * 2 + data[start + 2 * width :]


@pytest.mark.parametrize("family", FAMILIES, ids=repr)
def test_a_png_of_a_gigabyte(family, refusal):
    assert "odd" in (message := refusal(family, [Item(png_bomb(18_900))]))
    assert "`max_pixels`" in message


@pytest.mark.parametrize("family", [SUBJECT, QUADRUPED], ids=repr)
def test_a_mask_of_a_gigabyte(family, refusal):
    assert "`max_pixels`" in refusal(family, [Item(mask=png_bomb(18_900))])


def test_other_images_that_claim_or_hide_gigabytes(refusal):
    text = png_chunk(b"zTXt", b"a\0\0x\x9c" + deflated_zeros(1024))
    progressive = encode(PIXELS, "JPEG", progressive=True)
    for data, cause in [
        (claiming(60_000, encode(PIXELS, "JPEG"), b"\xff\xc0", 5, 2, "big"), "`max_pixels`"),
        (claiming(60_000, progressive, b"\xff\xc2", 5, 2, "big"), "`max_pixels`"),
        (claiming(60_000, encode(PIXELS, "GIF"), b"GIF", 6, 2), "`max_pixels`"),
        (claiming(60_000, encode(PIXELS, "BMP"), b"BM", 18, 4), "`max_pixels`"),
        # libwebp reserves its canvas on opening, which the cap forbids: so either reason.
        (claiming(16_000, encode(PIXELS, "WEBP"), b"\x9d\x01\x2a", 3, 2), "image"),
        (claiming(16_000, encode(PIXELS, "AVIF"), b"ispe", 8, 4, "big"), "`max_pixels`"),
        (claiming(60_000, encode(PIXELS, "JPEG2000"), b"ihdr", 4, 4, "big"), "`max_pixels`"),
        (png_bomb(100, text), "damaged image"),
    ]:
        assert cause in refusal(TEXT_TO_IMAGE, [Item(data)])


def test_the_pixel_limit_is_ours_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)  # In place of a very large image.
    item = Item(encode(PIXELS, "BMP"))
    assert contents(TEXT_TO_IMAGE.write(tmp_path, [item], max_pixels=4000))
    assert Image.MAX_IMAGE_PIXELS == 100
    with pytest.raises(LitDataError, match="100 x 40 is over `max_pixels`, 3999"):
        batches(TEXT_TO_IMAGE.open(tmp_path, max_pixels=3999, on_error="raise"))


@pytest.mark.parametrize("family", VIDEO_BACKENDS, ids=repr)
def test_a_video_that_claims_huge_frames(family, refusal):
    huge = claiming(16_000, encode_video([PIXELS], container="avi", codec="ffv1"), b"strf", 12, 4)
    assert "16000 x 16000 is over `max_pixels`" in refusal(family, [Item(huge, suffix="avi")])


def test_lines_that_are_longer_than_the_memory(refusal):
    for family, file in [(TEXT_TO_IMAGE, "meta/lines.jsonl"), (TAR_CAPTIONS, "rows.tsv")]:
        assert "`max_line_length`" in refusal(family, [Item()], sparse={file: SPARE_MEMORY + MIB})
        assert "`max_line_length`, 20" in refusal(family, [Item()], max_line_length=20)


def test_a_gzipped_line_of_gigabytes(refusal):
    bomb = gzip.compress(b"x" * MIB) * 4096
    assert "`max_line_length`" in refusal(TAR_CAPTIONS, [Item()], {"rows.tsv": bomb})


@pytest.mark.parametrize("family", IN_TARS, ids=repr)
def test_a_member_of_gigabytes(family, refusal):
    members, huge = family.members([Item()]), tarfile.TarInfo("odd.jpg")
    huge.size = 3 * GIB
    tar = tar_bytes(members) + huge.tobuf()
    assert "`max_member_size`" in refusal(
        family, [Item()], {"shard.tar": tar}, {"shard.tar": len(tar) + huge.size + 1024}
    )
    assert "`max_member_size` is 99" in refusal(family, [Item()], max_member_size=99)


@pytest.mark.parametrize("family", IN_TARS, ids=repr)
def test_a_gzipped_tar_unpacks_no_further_than_the_cache_allows(family, refusal, tmp_path):
    bomb, cache = gzip.compress(bytes(MIB)) * 4096, {"cache_dir": tmp_path, "cache_size": 9 * MIB}
    assert "`cache_size`" in refusal(family, [Item()], {"shard.tar": bomb}, **cache)


def test_an_npz_of_gigabytes(refusal, tmp_path):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("scale_0.npy", deflated_zeros(3072))
        archive.filelist[0].compress_type = zipfile.ZIP_DEFLATED
        archive.filelist[0].file_size = 3 * GIB
    write_files(tmp_path, {"latents/odd.npz": file.getvalue()})
    family = TEXT_TO_IMAGE.with_options(latents=tmp_path / "latents")
    assert "odd.npz: member too large" in refusal(family, [Item()])


def test_an_hdf5_array_of_gigabytes(refusal, tmp_path):
    with h5py.File(tmp_path / "cache.h5", "w") as file:
        file.create_dataset("odd.jpg", (4096, MIB), np.uint8, compression="gzip")[0, 0] = 1
    family = REGION.with_options(attention_cache=tmp_path / "cache.h5")
    assert "odd.jpg: member too large" in refusal(family, [Item()])


@pytest.mark.parametrize("start", [b"", b"\xef\xbb\xbf"], ids=["plain", "BOM"])
def test_json_nested_a_million_deep(refusal, start):
    nested = start + b'{"unused": ' + b"[" * MIB + b"]" * MIB + b"}"
    shard = tar_bytes(SUBJECT.members([Item()]) | {"odd.json": nested})
    for family, changed in [
        (REGION, {"coco.json": nested}),
        (TEXT_TO_IMAGE, {"meta/lines.jsonl": nested}),
        (SUBJECT, {"shard.tar": shard}),
    ]:
        assert "nested deeper than" in refusal(family, [Item()], changed)
