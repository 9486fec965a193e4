"""Tar members with several dots in their names."""

import pytest

from lit_data import CaptionedDataModule, SuperResolutionDataModule
from lit_data.readers.tar import TarReader
from lit_data.storage.files import Storage
from tests.inputs.families import SUBJECT, Item, batches, contents
from tests.support import encode, noise
from tests.tars import tar_bytes

EXTRAS = {"odd.depth.png": encode(noise(8, 16)), "odd.meta.json": b"{}", "odd.0.jpg": b"?"}


@pytest.mark.parametrize(
    ("names", "samples"),
    [
        (
            "k.depth.png k.jpg k.json k.meta.json k.0.JPG",
            {"k": "0.jpg depth.png jpg json meta.json"},
        ),
        ("a.1.jpg a.2.jpg", {"a.1": "jpg", "a.2": "jpg"}),
        ("a.json a.1.jpg", {"a": "json", "a.1": "jpg"}),
        ("a.jpg a.txt a.1.jpg a.1.txt a.1.x.png", {"a": "jpg txt", "a.1": "jpg txt x.png"}),
        ("a.jpg a.txt a.json a.1.png a.1.txt", {"a": "jpg json txt", "a.1": "png txt"}),
        ("a.jpg a.json a.1.png a.1.json", {"a": "jpg json", "a.1": "json png"}),
        ("a.jpg a.txt a.long.txt", {"a": "jpg long.txt txt"}),
        ("a.mp4 a.x.png a.x.y.png", {"a": "mp4 x.png x.y.png"}),
        ("v1.jpg v1.2/a.jpg", {"v1": "jpg", "v1.2/a": "jpg"}),
    ],
)
def test_members_belong_to_the_image_that_their_name_starts_with(names, samples, tmp_path):
    (tar := tmp_path / "a.tar").write_bytes(tar_bytes(dict.fromkeys(names.split(), b"x")))
    found = TarReader(Storage()).index(str(tar)).samples()
    assert {sample.key: " ".join(sorted(sample.members)) for sample in found} == samples


def test_extra_members_are_no_bad_subject_samples(fresh):
    tar = {"shard.tar": tar_bytes(SUBJECT.members([Item()]) | EXTRAS)}
    assert contents(SUBJECT.write(fresh(), [Item()], tar)) == contents(
        SUBJECT.write(fresh(), [Item()])
    )


@pytest.mark.parametrize(("columns", "size"), [({}, [40, 100]), ({"media": "depth.png"}, [8, 16])])
def test_a_webdataset_sample_with_extra_members(columns, size, tmp_path):
    members = {"odd.jpg": Item().image, "odd.json": b'{"caption": "a dog"}'} | EXTRAS
    (tmp_path / "a.tar").write_bytes(tar_bytes(members))
    data = CaptionedDataModule(tmp_path, columns=columns, image_size=32, batch_size=1)
    (batch,) = batches(data)
    assert (batch["caption"], batch["original_size"].tolist()) == (["a dog"], [size])
    assert not data.summary()["train"].left_out


def test_among_bare_images_the_extra_ones_are_counted(tmp_path):
    (tmp_path / "a.tar").write_bytes(tar_bytes(dict.fromkeys(["a.png", "a.1.png"], Item().image)))
    summary = SuperResolutionDataModule(tmp_path, batch_size=1).summary()["train"]
    assert (summary.records, list(summary.left_out.values())) == (1, [1])
