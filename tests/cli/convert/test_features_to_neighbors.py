import json

import numpy as np
import pytest
import torch

from lit_data import RegionDistillDataModule
from lit_data.cli.convert import features_to_neighbors
from lit_data.testing import write_region_data
from lit_data.testing.captioned import draw_items, write_table
from tests.features.support import Encoder, captioned, write
from tests.support import run_cli

VECTORS = np.random.default_rng(0).normal(size=(1000, 5)) * np.arange(1, 1001)[:, None]


def encode(batch):
    vectors = torch.from_numpy(VECTORS[batch["image_id"]])
    return {
        "vector": vectors,
        "alike": torch.ones_like(vectors),
        "zero": 0 * vectors,
        "patches": batch["image"][:, 0],
        "listed": list(vectors),
    }


@pytest.fixture(scope="module")
def region(tmp_path_factory):
    root = tmp_path_factory.mktemp("region")
    files = write_region_data(root, images=40)

    def make(**more):
        paths = files.annotations, files.image_root
        return RegionDistillDataModule(*paths, image_size=16, crop_size=4, max_boxes=1, **more)

    write(make(), root / "features", model=Encoder(encode))
    return make, root / "features"


def convert(features, out, field="vector", *more):
    flags = f"--features={features}", f"--field={field}", f"--out={out}"
    run_cli("convert", "features-to-neighbors", *flags, *more)
    return json.loads(out.read_text())


@pytest.mark.parametrize("blocks", [(1024, 16384), (7, 11), (11, 7)])
def test_each_image_gets_its_30_nearest_by_cosine(region, tmp_path, monkeypatch, blocks):
    monkeypatch.setattr(features_to_neighbors, "_QUERIES", blocks[0])
    monkeypatch.setattr(features_to_neighbors, "_CANDIDATES", blocks[1])
    found = convert(region[1], tmp_path / "neighbors.json")
    ids = np.array(region[0]().coco.getImgIds())
    units = VECTORS[ids] / np.linalg.norm(VECTORS[ids], axis=1, keepdims=True)
    nearest = ids[np.argsort(-units @ units.T, axis=1)[:, :30]]
    assert found == dict(zip(map(str, ids), nearest.tolist(), strict=True))


def test_an_image_comes_before_its_duplicates_and_the_file_serves_training(region, tmp_path):
    make, features = region
    found = convert(features, tmp_path / "neighbors.json", "alike", "--count=1")
    assert all(others == [int(own)] for own, others in found.items())
    batch = make(neighbors=tmp_path / "neighbors.json", features=features).batch_at(0)
    assert torch.equal(batch["neighbor_image"], batch["image"])
    assert np.array_equal(batch["vector"], VECTORS[batch["image_id"]])


@pytest.mark.parametrize(
    ("field", "message"),
    [
        ("absent", r"--field is one of \['vector', 'alike'"),
        ("zero", "is zero or not finite"),
        ("patches", r"has shape \[16, 16\]. Store one vector"),
        ("listed", "was stored as lists"),
    ],
)
def test_what_is_no_vector_is_refused_and_leaves_nothing(region, tmp_path, field, message):
    with pytest.raises(SystemExit, match=message):
        convert(region[1], tmp_path / "neighbors.json", field)
    assert not list(tmp_path.iterdir())


def test_other_stores_and_an_existing_file_are_refused(region, tmp_path):
    write(captioned(write_table(tmp_path / "data", draw_items(6))), tmp_path / "f")
    for features, out, message in [
        (tmp_path / "f", "new.json", "have no `image_id`"),
        (tmp_path / "data", "new.json", "holds no training features"),
        (region[1], "data/list.tsv", "exists already"),
    ]:
        with pytest.raises(SystemExit, match=message):
            convert(features, tmp_path / out, "latents")
