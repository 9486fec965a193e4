"""Pairing images with masks, which both mask converters do alike."""

import fsspec
import pytest

from lit_data.cli.convert.masked_folder import MaskedFolder
from lit_data.storage.files import Storage
from tests.cli.convert.support import write


def paired(names, images="photos", masks="masks"):
    """The mask of each stem, and the reason of each file that is left out."""
    write(dict.fromkeys(names.split(), ""), ".")
    source = MaskedFolder(Storage(), images, masks)
    found = {
        p.stem: p.mask.removeprefix(f"{source.masks}/")
        for p in source.read(lambda p: p, source.pairs)
    }
    return found, {error.source: error.reason for error in source.left_out}


@pytest.mark.parametrize(
    "mask", ["a.png", "a.PNG", "a_mask.png", "a-Mask.tif", "a.JPG.png", "a.JPG_mask.png"]
)
def test_the_names_that_a_mask_may_have(mask):
    names = f"photos/dogs/a.JPG masks/dogs/{mask} masks/dogs/._a.png photos/Thumbs.db"
    assert paired(names) == ({"dogs/a": f"dogs/{mask}"}, {})


def test_a_photo_may_be_named_like_a_mask():
    names = "photos/face.jpg masks/face.png photos/face_mask.jpg masks/face_mask.png"
    assert paired(names) == ({"face": "face.png", "face_mask": "face_mask.png"}, {})


def test_images_and_masks_may_share_a_folder():
    names = "d/a.jpg d/a.png d/b.png d/b_mask.png d/c.jpg d/c.jpg.png d/lone.png"
    masks = {"a": "a.png", "b": "b_mask.png", "c": "c.jpg.png"}
    assert paired(names, "d", "./d/../d/") == (masks, {"d/lone.png": "no mask"})


@pytest.mark.parametrize(("images", "masks"), [("d", "d/masks"), ("d/photos", "d")])
def test_one_folder_may_lie_within_the_other(images, masks):
    assert paired(f"{images}/a.png {masks}/a.png", images, masks) == ({"a": "a.png"}, {})


def test_the_folders_may_be_urls(tmp_path):
    url = f"memory://{tmp_path.name}"
    fsspec.filesystem("memory").pipe({f"{url}/{n}": b"" for n in ("i/a.jpg", "i/b.jpg", "m/a.png")})
    assert paired("", f"{url}/i/", f"{url}/m") == ({"a": "a.png"}, {"i/b.jpg": "no mask"})


def test_nothing_is_guessed_and_every_odd_file_is_named():
    odd = {
        "photos/bare.jpg": "no mask",
        "masks/orphan.png": "mask of nothing",
        "photos/twin.jpg": "images of the same name",
        "photos/twin.webp": "images of the same name",
        "photos/both.jpg": "several masks",
        "photos/back\\slash.jpg": "unusable name",
        "photos/apple.heic": "unknown kind of file",
        "masks/bare.npy": "unknown kind of file",
    }
    theirs = "masks/twin.png masks/both.png masks/both_mask.png masks/back\\slash.png"
    assert paired(f"photos/a.jpg masks/a.png {theirs} {' '.join(odd)}") == ({"a": "a.png"}, odd)
