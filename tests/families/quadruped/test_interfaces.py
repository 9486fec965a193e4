"""Plots, the original's tuples and configs."""

import io

import numpy as np
import pytest
import torch
import yaml

from lit_data import LoaderOptions, QuadrupedDataModule
from lit_data.families.quadruped.plot import feature_image, flow_image
from lit_data.testing.quadruped import write_quadruped_data
from tests.families.quadruped.support import CAT, EVERY_MAP, make
from tests.support import CONFIGS, run_cli


@pytest.fixture(scope="module")
def default_tree(tmp_path_factory):
    return write_quadruped_data(tmp_path_factory.mktemp("default"), size=16)


def test_as_original_has_placeholders_for_what_is_off(tree):
    data = make(tree, flow=True, loader=LoaderOptions(uint8=True))
    batch = next(iter(data.train_dataloader()))
    images, masks, _, valid, flows, _, backgrounds, *rest, category = data.as_original(batch)
    assert images.dtype == valid.dtype == torch.float32
    assert torch.equal(masks, data.to_float(batch)["mask"].expand(2, 1, 3, 10, 10))
    assert torch.equal(backgrounds, torch.zeros(2, 1, 3, 12, 12))
    assert [item.tolist() for item in (flows, *rest)] == [[[0], [0]]] * 5
    assert category == ["giraffe", "giraffe"]


def test_as_original_is_shorter_in_image_mode(tree):
    data = make(tree / "large_scale", mode="image", background=True)
    items = data.as_original(next(iter(data.val_dataloader())))
    assert [item.ndim for item in items] == [5, 5, 5, 2, 3, 4, 2, 2]
    assert items[5].shape == (2, 3, 90, 160)
    assert items[6].tolist() == [[0], [1]]


@pytest.mark.parametrize("uint8", [False, True])
def test_plot_shows_every_map_of_each_frame(tree, uint8):
    data = make(tree, mode="sequence", num_frames=2, loader=LoaderOptions(uint8=uint8), **EVERY_MAP)
    batch = next(iter(data.val_dataloader()))
    figure = data.plot(batch, max_samples=1)
    assert [len(panel.images) for panel in figure.axes] == [1] * 13 + [0]
    assert figure.axes[0].get_title().startswith("giraffe:")
    shown = figure.axes[7].images[0].get_array()
    np.testing.assert_array_equal(shown, data.layout.to_levels(batch, "image")[0, 1])
    if uint8:
        figure.savefig(io.BytesIO(), dpi=20)


def test_flow_and_features_as_images():
    rightwards_and_still = np.array([[[0.1, 0]], [[0, 0]]])
    assert flow_image(rightwards_and_still).tolist() == [[[1, 0, 0], [1, 1, 1]]]
    assert flow_image(np.zeros((2, 1, 1))).tolist() == [[[1, 1, 1]]]
    assert sorted(feature_image(np.uint8([[[9], [200]]]))[0].tolist()) == [[0, 0, 0], [1, 0, 0]]
    assert not feature_image(np.full((2, 2, 16), 7, np.uint8)).any()


@pytest.mark.slow
@pytest.mark.parametrize("config", sorted(CONFIGS.glob("quadruped*.yaml")), ids=lambda p: p.stem)
def test_each_config_trains(config, default_tree, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_cli(
        "fit",
        f"--config={config}",
        f"--data.root={default_tree}",
        "--data.num_workers=0",
        "--trainer.max_steps=2",
        "--trainer.limit_val_batches=1",
    )
    (checkpoint,) = tmp_path.rglob("*step=2.ckpt")
    saved = torch.load(checkpoint, weights_only=True)["datamodule_hyper_parameters"]
    assert saved["mode"] == yaml.safe_load(config.read_text())["data"]["init_args"]["mode"]


def test_a_mapping_can_be_given_on_the_command_line(tree, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    root = f"{{pet: {tree / CAT}, big: [{tree}/large_scale/horse, {tree}/large_scale/giraffe]}}"
    short = "--trainer.max_steps=1", "--trainer.limit_val_batches=0"
    run_cli("fit", "--data=QuadrupedDataModule", f"--data.root={root}", *short)
    again = QuadrupedDataModule.load_from_checkpoint(next(tmp_path.rglob("*.ckpt")))
    assert again.summary()["train"].groups == {"pet": 5, "big": 20}
