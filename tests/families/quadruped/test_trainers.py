"""The tuples that the public trainers take."""

import pytest
import torch
from PIL import Image

from lit_data import LitDataError, LoaderOptions
from tests.families.quadruped.support import EVERY_MAP, HORSE, ids, load, make

SWITCHES = {
    4: {"flow": True},
    6: {"background": True},
    7: {"feature_channels": 4},
    8: {"clusters": True},
}


@pytest.mark.parametrize("mode", ["balanced", "sequence", "few_shot", "image"])
@pytest.mark.parametrize(("trainer", "columns"), [("3danimals", 9), ("magicpony", 8)])
def test_every_mode_gives_11_tensors_with_nan_for_what_is_off(tree, mode, trainer, columns):
    data = make(tree, mode=mode, loader=LoaderOptions(uint8=True))
    batch = data.batch_at()
    items = data.as_original(batch, trainer=trainer)
    shapes = [(2, 1, 3, 12, 12), (2, 1, 3, 10, 10), (2, 1, 2, 10, 10), (2, 1, 10, 10), (2, 1)]
    assert [item.shape for item in items] == [*shapes, (2, 1, columns), *[(2, 1)] * 5]
    assert [item.dtype for item in items] == [torch.float32] * 9 + [torch.int64] * 2
    assert [n for n, item in enumerate(items) if item.isnan().any()] == list(SWITCHES)
    assert all(items[n].isnan().all() for n in SWITCHES)
    assert torch.equal(items[5], batch["boxes"][..., :columns])


@pytest.mark.parametrize("place", SWITCHES)
def test_what_is_on_is_as_the_original_loader_gives_it(tree, place):
    data = make(tree, mode="sequence", num_frames=2, **SWITCHES[place])
    batch = data.batch_at()
    ours, original = data.as_original(batch, trainer="3danimals"), data.as_original(batch)
    equal = [n for n in range(11) if torch.equal(ours[n], original[n])]
    assert equal == [n for n in range(11) if n == place or n not in SWITCHES]


def test_a_single_frame_has_no_flow(tree):
    data = make(tree, mode="sequence", flow=True)
    assert data.as_original(data.batch_at(), trainer="3danimals")[4].isnan().all()


@pytest.mark.parametrize("flip", [False, True])
def test_image_mode_gives_the_maps_of_the_other_modes(tree, flip):
    found = []
    for mode in ("image", "sequence"):
        data = make(tree / "large_scale", mode=mode, **EVERY_MAP)
        batch = load(data, ids(data).index("horse/train/seq_001/0000003"), flip=flip)
        found.append(data.as_original(batch, trainer="3danimals")[:9])
    torch.testing.assert_close(*found, atol=1 / 254 if flip else 0, rtol=0, equal_nan=True)


def test_image_mode_cuts_no_background_that_does_not_fit_its_box(own_tree):
    data = make(own_tree, mode="image", background=True, categories=["cat"])
    items = data.as_original(data.batch_at(), trainer="3danimals")
    assert torch.equal(items[6], items[0])  # There is no frame.
    Image.new("RGB", (50, 40)).save(own_tree / HORSE / "background_frame.jpg")
    data = make(own_tree / HORSE, mode="image", background=True)
    with pytest.raises(LitDataError, match=r"background of 000000\d cannot be cut"):
        data.as_original(data.batch_at(), trainer="3danimals")
