"""Recorded stores open whole, and their samples are still the ones that were swept."""

import pytest
import torch

from tests.compatibility.stores import FOLDER, STORES, draws_of
from tests.features.support import passes

WITHOUT_IMAGES = ["text_to_image", "super_resolution", "tar_captions", "captioned"]


@pytest.mark.parametrize(
    ("name", "options"),
    [(name, {}) for name in STORES] + [(name, {"load_images": False}) for name in WITHOUT_IMAGES],
)
def test_a_recorded_store_serves_every_sample_as_it_was_swept(name, options):
    data = STORES[name](features=FOLDER / name, **options)
    assert len(data.dataset("train")) == len(STORES[name]().dataset("train"))
    for batch in passes(data):
        torch.testing.assert_close(batch["draws"], draws_of(batch)["draws"])
    assert not data.skipped
