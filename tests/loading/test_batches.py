"""What is done for a whole batch at once gives what each sample alone would get."""

import gc
import io
import pickle
import threading
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageCms

from lit_data import CaptionedDataModule, LoaderOptions
from lit_data.parallel import thread_map
from lit_data.plans.seeding import keyed_generator, keyed_generators
from lit_data.readers.images import decode
from lit_data.storage.cache_folder import CacheFolder
from lit_data.storage.files import Blob
from lit_data.transforms.geometry import resize
from tests.support import digests, encode, noise


@given(st.integers(0, 2**64), st.text(max_size=4), st.sampled_from([1, 16, 17, 200]))
def test_a_batchs_generators_are_those_of_its_keys(seed, word, count):
    slots, records = range(count), range(10**9, 10**9 + count)
    together = keyed_generators((seed, word + "%d"), slots, records)
    for slot, record, rng in zip(slots, records, together, strict=True):
        alone = keyed_generator(seed, word + "%d", slot, record)
        assert rng.bit_generator.state == alone.bit_generator.state


def test_they_spawn_and_pickle_as_numpys_do():
    ours, theirs = keyed_generators(["a"], range(40))[3], keyed_generator("a", 3)
    for _ in range(2):
        assert [each.random() for each in ours.spawn(2)] == [e.random() for e in theirs.spawn(2)]
    assert ours.bit_generator.seed_seq.state == theirs.bit_generator.seed_seq.state
    assert pickle.loads(pickle.dumps(ours)).random() == theirs.random()


def tiny_pngs():
    """PNGs of one size with all kinds of filters and modes, and two bad ones."""
    smooth = [np.sort(noise(16, 16, seed), axis=seed % 2) for seed in range(24)]
    images = [Image.fromarray(each) for each in (*smooth, *(noise(16, 16, n) for n in range(8)))]
    images += [images[n].convert(mode) for n, mode in enumerate(["L", "L", "P", "RGBA", "1"])]
    files = [encode(np.asarray(image.convert("RGB"))) for image in images[:32]]
    for image in images[32:]:
        image.save(file := io.BytesIO(), "PNG")
        files.append(file.getvalue())
    files[5] = files[5][:60] + bytes(20) + files[5][80:]
    files[9] = b"no image"
    return files


@pytest.fixture
def tiny(tmp_path):
    rows = [
        {"image": file, "text": f"{n}", "height": 16, "width": 16}
        for n, file in enumerate(tiny_pngs())
    ]
    pq.write_table(pa.Table.from_pylist(rows), path := tmp_path / "a.parquet", row_group_size=10)
    options = LoaderOptions(uint8=True, cache_dir=tmp_path / "cache", max_bad_fraction=1)
    return lambda **more: CaptionedDataModule(
        path, val_data=path, **{"image_size": 16, "batch_size": 37, "loader": options} | more
    )


@pytest.mark.parametrize("side", [16, 32])
def test_tiny_pngs_are_decoded_together_and_a_bad_one_costs_only_itself(tiny, side):
    data, files = tiny(image_size=side), tiny_pngs()
    (batch,) = data.val_dataloader()
    assert list(map(int, batch["caption"])) == [n for n in range(37) if n not in (5, 9)]
    assert data.skipped == {"damaged image": 1, "not an image": 1}
    for number, image in zip(batch["caption"], batch["image"], strict=True):
        expected = np.array(Image.open(io.BytesIO(files[int(number)])).convert("RGB"))
        assert np.array_equal(image.permute(1, 2, 0), resize(expected, (side, side), "bilinear"))


def test_a_batch_opens_each_row_group_once(tiny, monkeypatch):
    loader, opened, original = tiny().val_dataloader(), [], CacheFolder.open_unchecked
    monkeypatch.setattr(
        CacheFolder, "open_unchecked", lambda self, key: opened.append(key) or original(self, key)
    )
    list(loader)
    assert len(opened) == len(set(opened)) == 4


@pytest.mark.filterwarnings("ignore:.*was damaged")
@pytest.mark.parametrize("place", [100, -3, -10, -20, -26])
def test_a_damaged_copy_of_a_row_group_is_made_again(tiny, tmp_path, place):
    expected = digests(tiny().val_dataloader())
    for copy in tmp_path.glob("cache/shards/*.tar"):
        content = bytearray(copy.read_bytes())
        content[place] ^= 4
        copy.write_bytes(content)
    assert digests(tiny().val_dataloader()) == expected


@pytest.mark.parametrize("was_enabled", [False, True])
def test_the_garbage_collector_is_left_as_it_was(tiny, was_enabled):
    (gc.enable if was_enabled else gc.disable)()
    try:
        tiny().batch_at()
        assert gc.isenabled() == was_enabled
    finally:
        gc.enable()


@pytest.mark.parametrize("lossless", [False, True])
@pytest.mark.parametrize("extra", ["", "profile", "alpha", "exif"])
def test_webp_has_pillows_pixels(lossless, extra):
    image, options = Image.fromarray(np.sort(noise(37, 51), axis=0)), {"lossless": lossless}
    if extra == "profile":
        options["icc_profile"] = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    if extra == "exif":
        options["exif"] = Image.Exif()
        options["exif"][ExifTags.Base.Orientation] = 6
    if extra == "alpha":
        image.putalpha(100)
    image.save(file := io.BytesIO(), "WEBP", **options)
    blob = Blob(file.getvalue(), "a.webp")
    expected = decode._decode_with_pillow(blob, None)
    expected = np.rot90(expected, -1) if extra == "exif" else expected
    assert np.array_equal(decode.decode_image(blob, upright=True), expected)


def test_a_large_image_is_resized_in_strips_to_the_same_pixels():
    image = noise(2100, 1801)
    planar, plain = (resize(image, (333, 301), "bicubic", planar=each) for each in (True, False))
    assert np.array_equal(planar, plain)


def test_threads_take_over_from_calls_that_wait():
    def name(number):
        time.sleep(0.01)
        return number, threading.current_thread() is threading.main_thread()

    assert list(thread_map(name, range(8), 2, when=None)) == [(n, n < 2) for n in range(8)]
