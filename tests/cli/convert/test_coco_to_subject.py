"""`lit-data convert coco-to-subject`, and the configs."""

import io
import json

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask

from lit_data.readers.images.maps import decode_id_map
from lit_data.storage.files import Blob
from lit_data.testing.subject import write_subject_data
from tests.families.subject.support import STREAMING_WARNING, first_batch, make_subject, read_tar
from tests.support import CONFIGS, encode, noise, run_cli

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")
SQUARE = {"bbox": [20, 10, 41, 41], "segmentation": [[20, 10, 60, 10, 60, 50, 20, 50]]}
IMAGE = noise(80, 100) // 2


def convert(instances, captions, images, output, *more):
    paths = {"instances": instances, "captions": captions, "images": images, "out": output}
    run_cli("convert", "coco-to-subject", *(f"--{k}={v}" for k, v in paths.items()), *more)


def write_coco(folder, annotations, ids=(1,), uncaptioned=()):
    """One image under several ids. Annotations are dogs of image 1 unless they say otherwise."""
    (folder / "a.jpg").write_bytes(encode(IMAGE, "JPEG"))
    images = [{"id": each, "file_name": "a.jpg", "height": 80, "width": 100} for each in ids]
    instances = {
        "images": images,
        "annotations": [{"image_id": 1, "category_id": 7} | each for each in annotations],
        "categories": [{"id": 7, "name": "dog"}, {"id": 9, "name": "ball"}],
    }
    texts = [{"image_id": i, "caption": text} for text in ("A dog. ", "Another") for i in ids]
    texts = [text for text in texts if text["image_id"] not in uncaptioned]
    (folder / "i.json").write_text(json.dumps(instances))
    (folder / "c.json").write_text(json.dumps({"images": images, "annotations": texts}))
    return folder / "i.json", folder / "c.json", folder, folder / "out"


def fit_losses(folder, *arguments):
    logger = {"class_path": "CSVLogger", "init_args": {"save_dir": str(folder), "version": 0}}
    trainer = {"accelerator": "cpu", "enable_progress_bar": False, "log_every_n_steps": 1}
    trainer |= {"logger": json.dumps(logger), "enable_checkpointing": False}
    run_cli("fit", *arguments, *(f"--trainer.{name}={value}" for name, value in trainer.items()))
    table = np.genfromtxt(
        folder / "lightning_logs/version_0/metrics.csv", delimiter=",", names=True
    )
    return table["train_loss"][~np.isnan(table["train_loss"])]


def test_the_stored_format(tmp_path):
    ball = np.zeros((80, 100), np.uint8, order="F")
    ball[20:30, 30:40] = 1
    compressed = {"size": [80, 100], "counts": coco_mask.encode(ball)["counts"].decode()}
    first_column = {"size": [80, 100], "counts": [0, 80, 7920]}
    annotations = [
        {"category_id": 9, "bbox": [0, 0, 1, 80], "segmentation": first_column},
        {"category_id": 9, "segmentation": compressed},
        SQUARE,
    ]
    convert(*write_coco(tmp_path, annotations))
    stored = read_tar(tmp_path / "out/coco-00000.tar")
    assert list(stored) == [f"000000000001.{kind}" for kind in ("jpg", "json", "png", "txt")]
    jpg, content, png, txt = stored.values()
    assert (jpg, txt) == ((tmp_path / "a.jpg").read_bytes(), b"A dog.")
    assert json.loads(content) == {
        "lit_data_format": 1,
        "bboxes": [[20, 10, 61, 51], [30, 20, 40, 30], [0, 0, 1, 80]],
        "cat_names": ["dog", "ball", "ball"],
    }
    ids = np.zeros((80, 100))
    ids[10:50, 20:60], ids[20:30, 30:40], ids[:, 0] = 1, 2, 3
    assert Image.open(io.BytesIO(png)).mode == "P"
    assert (decode_id_map(Blob(png, "a")) == ids).all()
    batch = first_batch(make_subject(tmp_path / "out", batch_size=1))
    assert batch["prompt"] == ["A dog., the dog is sks"]


def test_what_cannot_be_used_is_counted(tmp_path, capsys, caplog):
    unusable = [
        None,
        [],
        [[1, 2, 3, 4]],
        [[0, 0, 1e12, 0, 9, 9]],
        [[0, 0, float("nan"), 0, 9, 9]],
        {"size": [8, 10], "counts": [0, 80]},
        {"size": [80, 100], "counts": [0, 9000]},
        {"size": [80, 100], "counts": "nonsense"},
    ]
    annotations = [SQUARE | {"segmentation": each} for each in unusable]
    annotations += [SQUARE | {"iscrowd": 1}, SQUARE | {"category_id": 8}]
    annotations += [SQUARE | {"image_id": each} for each in ("a/b.c", 2, 3, 4, 99)]
    paths = write_coco(tmp_path, annotations, ids=(1, "a/b.c", 2, 3, 4), uncaptioned=[2])
    content = json.loads(paths[0].read_text())
    content["images"][3]["file_name"] = "gone.jpg"
    paths[0].write_text(json.dumps(content))
    convert(*paths, "--shard_size=1")

    assert sorted(capsys.readouterr().out.splitlines()) == [
        "    gone.jpg: missing file",
        "  left out, annotations of unknown categories: 1",
        "  left out, annotations of unknown images: 1",
        "  left out, annotations without a usable mask: 8",
        "  left out, crowd annotations: 1",
        "  left out, images without a caption: 1",
        "  left out, images without objects: 1",
        "  left out, missing file: 1",
        f"Wrote 2 samples in 2 shards to {paths[3]}",
    ]
    assert "gone.jpg" in caplog.text
    ids = sorted(first_batch(make_subject(paths[3]))["sample_id"])
    assert ids == ["coco-00000.tar/a%2Fb%2Ec", "coco-00001.tar/4"]


def test_a_run_that_fails_has_named_the_bad_images_that_it_met(tmp_path, caplog):
    paths = write_coco(tmp_path, [SQUARE | {"image_id": each} for each in (1, 2)], ids=(1, 2))
    content = json.loads(paths[0].read_text())
    content["images"][0]["file_name"] = "gone.jpg"
    paths[0].write_text(json.dumps(content))
    (paths[3] / "coco-00000.tar.partial").mkdir(parents=True)
    with pytest.raises(SystemExit, match="Cannot write"):
        convert(*paths)
    assert "gone.jpg" in caplog.text


def test_a_png_image_with_over_255_objects_loses_nothing(tmp_path):
    dots = [{"segmentation": {"size": [80, 100], "counts": [n, 1, 7999 - n]}} for n in range(300)]
    paths = write_coco(tmp_path, [SQUARE, *dots])
    (tmp_path / "a.jpg").write_bytes(encode(IMAGE, "PNG"))
    convert(*paths)
    data = make_subject(paths[3], batch_size=1, image_size=80)
    batch = first_batch(data)
    assert (data.layout.to_levels(batch, "image")[0] == IMAGE[:, :80]).all()
    assert len(batch["segmentation"].unique()) == 302


def test_mistakes_get_a_message_and_leave_no_shards(tmp_path):
    instances, captions, images, output = write_coco(tmp_path, [SQUARE | {"iscrowd": 1}])
    for arguments, message in [
        ((instances, captions, images / "wrong", output), "Check `images`"),
        ((instances, instances, images, output), "has no captions"),
        ((captions, captions, images, output), "not a COCO instances file"),
        ((instances, captions, images, output), "'crowd annotations': 1"),
        ((instances, captions, images, instances), "Cannot write"),
        ((instances, captions, images, "memory://out"), "must be a local folder"),
        ((instances, captions, images, output, "--shard_size=0"), "shard_size"),
    ]:
        with pytest.raises(SystemExit, match=message):
            convert(*arguments)
    assert not list(output.iterdir())


def test_old_shards_are_not_overwritten(tmp_path):
    paths = write_coco(tmp_path, [SQUARE])
    convert(*paths)
    with pytest.raises(SystemExit, match="exists already"):
        convert(*paths)


def test_help_lists_the_commands(capsys):
    run_cli("--help")
    assert "convert" in capsys.readouterr().out
    with pytest.raises(SystemExit, match=r"^0$"):
        run_cli("convert", "--help")
    assert "coco-to-subject" in capsys.readouterr().out


def test_real_coco_converted_trains(reference, tmp_path):
    coco, shards = reference / "samples/coco", tmp_path / "shards"
    files = (coco / f"annotations/{kind}_train2017.json" for kind in ("instances", "captions"))
    convert(*files, coco / "train2017", shards, "--shard_size=20")
    data = {
        "shards": shards,
        "image_size": 64,
        "subject_size": 32,
        "backgrounds": coco / "train2017",
    }
    options = [f"--data.{name}={value}" for name, value in data.items()]
    options += ["--model.learning_rate=0.02", "--trainer.max_steps=12"]
    losses = fit_losses(tmp_path, "--data=SubjectPromptDataModule", *options)
    assert len(losses) == 12
    assert losses[-4:].mean() < losses[:4].mean() / 2


@pytest.mark.filterwarnings(STREAMING_WARNING)
@pytest.mark.parametrize("config", sorted(CONFIGS.glob("subject*.yaml")), ids=lambda p: p.stem)
def test_each_config_trains(config, tmp_path):
    files = write_subject_data(tmp_path, shards=3, accepted=4)
    data = {"shards": files.shards, "backgrounds": files.backgrounds, "num_workers": 0}
    options = [f"--data.{name}={value}" for name, value in data.items()]
    options += ["--data.filter.min_logit=0.4", "--trainer.max_steps=1"]
    assert np.isfinite(fit_losses(tmp_path, f"--config={config}", *options)).tolist() == [True]
