"""Data with fields keeps the loader's promises, and trains from YAML."""

import io

import pytest
import torch
import yaml
from PIL import Image

from lit_data import CaptionedDataModule, Field
from lit_data.testing import write_edit_data
from tests.contract import loader_contract
from tests.sources.support import make
from tests.support import CONFIGS, digests, encode, noise, run_cli


def make_edits(path, names, **arguments):
    kinds = {"control": "image", "mask": "mask", "ids": "ids", "style": "reference"}
    fields = {
        name: Field(column, kind, 8 if kind == "reference" else None, kind == "mask")
        for (name, kind), column in zip(kinds.items(), names, strict=True)
    }
    options = {"flip": True, "crop": "random", "val_fraction": 0.25, "image_size": 24}
    return make(path, fields=fields, **options | arguments)


def make_from_shards(files, **arguments):
    names = "source.jpg", "mask.png", "ids.png", "source.jpg"
    return make_edits(files.webdataset, names, columns={"media": "target.jpg"}, **arguments)


def make_from_folders(files, **arguments):
    names = [f"../{name}/{{stem}}.*" for name in ("source", "mask", "ids", "source")]
    return make_edits(files.folder, names, **arguments)


def make_from_parquet(files, **arguments):
    return make_edits(files.parquet, ["source", "mask", "ids", "source"], **arguments)


TestShards = loader_contract(write_edit_data, make_from_shards, whole=True)
TestFolders = loader_contract(write_edit_data, make_from_folders)
TestParquet = loader_contract(write_edit_data, make_from_parquet)


def fit_from_yaml(folder, arguments):
    """Train with `lit-data fit`, and return the first batch of the checkpoint's DataModule."""
    data = {
        "class_path": "lit_data.CaptionedDataModule",
        "init_args": arguments | {"image_size": 16},
    }
    trainer = {"max_steps": 2, "default_root_dir": str(folder), "accelerator": "cpu"}
    (folder / "a.yaml").write_text(yaml.safe_dump({"data": data, "trainer": trainer}))
    run_cli("fit", "--config", folder / "a.yaml")
    (checkpoint,) = folder.glob("**/*.ckpt")
    loaded = CaptionedDataModule.load_from_checkpoint(checkpoint)
    assert digests([loaded.batch_at(0)]) == digests(
        [CaptionedDataModule(**data["init_args"]).batch_at(0)]
    )
    return loaded.batch_at(0)


def pictures(inverted):
    images = (noise(32, 32, n) for n in range(8))
    return [Image.open(io.BytesIO(encode(255 - each if inverted else each))) for each in images]


@pytest.mark.parametrize(
    ("names", "arguments"),
    [
        (
            ["edited_image", "edit_prompt", "original_image", "original_prompt"],
            {"columns": {"caption": "edit_prompt"}, "fields": {"control": "original_image"}},
        ),
        (
            ["edited_image", "edit_prompt", "input_image"],
            {"columns": {"caption": "edit_prompt"}, "fields": {"control": "input_image"}},
        ),
        (["image", "text", "conditioning_image"], {"fields": {"control": "conditioning_image"}}),
    ],
    ids=["InstructPix2Pix", "its diffusers sample", "fill50k"],
)
def test_what_datasets_writes_trains(tmp_path, names, arguments):
    datasets = pytest.importorskip("datasets")
    columns = pictures(False), ["Invert it."] * 8, pictures(True), ["Noise."] * 8
    table = datasets.Dataset.from_dict(dict(zip(names, columns, strict=False)))
    table.to_parquet(tmp_path / "data/train-00000-of-00001.parquet")
    batch = fit_from_yaml(tmp_path, arguments | {"data": str(tmp_path / "data"), "flip": True})
    assert batch["caption"] == ["Invert it."] * 4
    torch.testing.assert_close(batch["control"], -batch["image"], atol=0.02, rtol=0)


def test_paired_folders_train(tmp_path):
    fields = {"control": "../source/{stem}.*"}
    fields["style"] = {"column": "../source/{stem}.jpg", "kind": "reference", "size": [8, 12]}
    batch = fit_from_yaml(
        tmp_path, {"data": str(write_edit_data(tmp_path).folder), "fields": fields}
    )
    assert (batch["control"].shape, batch["style"].shape) == (batch["image"].shape, (4, 3, 8, 12))


def test_the_config_for_edit_shards_trains(tmp_path):
    arguments = yaml.safe_load((CONFIGS / "edits.yaml").read_text())["data"]["init_args"]
    arguments |= {"data": str(write_edit_data(tmp_path).webdataset), "num_workers": 0}
    batch = fit_from_yaml(tmp_path, arguments | {"batch_size": 4})
    changed = (batch["image"] - batch["control"]).abs().amax(dim=1, keepdim=True) > 0.2
    assert changed[batch["mask"] > 0.9].all()
    assert not changed[batch["mask"] == 0].any()
