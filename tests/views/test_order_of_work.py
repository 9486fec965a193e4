"""A worker reads a whole batch before it decodes, and yet holds one decoded source at a time."""

import weakref

import pytest

from lit_data import BadSampleError, CaptionedDataModule, LitDataError, LoaderOptions
from lit_data.arrays import pixels_of
from lit_data.readers.images import decode
from lit_data.storage.files import Blob, Storage
from tests.support import encode, noise


@pytest.mark.parametrize(("suffix", "kind"), [("jpg", "JPEG"), ("png", "PNG"), ("webp", "WEBP")])
def test_the_order_of_reading_and_decoding(tmp_path, monkeypatch, suffix, kind):
    for number in range(4):
        (tmp_path / f"{number}.{suffix}").write_bytes(encode(noise(100, 100, number), kind))
        (tmp_path / f"{number}.txt").write_text("noise")
    data = CaptionedDataModule(tmp_path, image_size=32, batch_size=4)
    data.setup("fit")
    events, sources, read_sample, decode_pixels = [], [], Storage.read_sample, decode._decode

    def reading(storage, path, **options):
        events.append("read")
        return read_sample(storage, path, **options)

    def decoding(*arguments):
        events.append("decode")
        assert not any(source() is not None for source in sources)
        sources.append(weakref.ref(image := decode_pixels(*arguments)))
        return image

    monkeypatch.setattr(Storage, "read_sample", reading)
    monkeypatch.setattr(decode, "_decode", decoding)
    data.batch_at()
    assert events == ["read"] * 4 + ["decode"] * 4


def test_on_error_raise_names_a_batchs_first_bad_sample_whatever_its_format(tmp_path):
    (tmp_path / "a.jpg").write_bytes(encode(noise(60, 60), "JPEG")[:-500])
    (tmp_path / "b.png").write_bytes(encode(noise(60, 60))[:-500])
    table = tmp_path / "rows.csv"
    table.write_text("file_name,caption,height,width\na.jpg,one,60,60\nb.png,two,60,60\n")
    data = CaptionedDataModule(
        table, val_data=table, image_size=32, loader=LoaderOptions(on_error="raise")
    )
    with pytest.raises(LitDataError, match=r"Bad sample a\.jpg"):
        data.batch_at(split="val")


def test_a_jpeg_that_decodes_to_another_size_than_its_header_gave_is_damaged(monkeypatch):
    image = decode.lazy_image(Blob(encode(noise(60, 60), "JPEG"), "a.jpg"))
    monkeypatch.setattr(decode, "decode_jpeg", lambda *_: None)
    monkeypatch.setattr(decode, "_decode_with_pillow", lambda *_: noise(30, 60))
    with pytest.raises(BadSampleError, match="two sizes"):
        pixels_of(image)
