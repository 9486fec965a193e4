"""DINOv2-small and T5-small on real photos: sweep, then train from the store."""

import json
import shutil
from functools import partial

import pytest
import torch
from lightning.pytorch import LightningModule
from PIL import Image
from torch.nn.functional import mse_loss, normalize

from lit_data import CaptionedDataModule, RegionDistillDataModule
from lit_data.writers import write_tsv
from tests.contract.ranks import on_ranks
from tests.contract.training import fit
from tests.features.support import write
from tests.support import run_cli

pytestmark = pytest.mark.slow

DDP = {"devices": 2, "strategy": "ddp"}
VISION, TEXT = "facebook/dinov2-small", "google-t5/t5-small"
TOLERANCE = {"atol": 2e-3, "rtol": 0}  # Other batches and padding make other sums.


@pytest.fixture(scope="module")
def coco(reference):
    from huggingface_hub import snapshot_download

    try:
        for name in (VISION, TEXT):
            snapshot_download(name, allow_patterns=["*.json", "*.safetensors", "*.model"])
    except OSError as error:
        pytest.skip(f"the models cannot be downloaded: {error}")
    return reference / "samples/coco"


class Encoders(LightningModule):
    def __init__(self, with_text):
        import transformers

        super().__init__()
        self.vision = transformers.Dinov2Model.from_pretrained(VISION, local_files_only=True)
        if with_text:
            self.text = transformers.T5EncoderModel.from_pretrained(TEXT, local_files_only=True)
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(TEXT, local_files_only=True)
        self.requires_grad_(False).eval()

    def predict_step(self, batch, batch_idx=0):
        tokens = self.vision(batch.get("teacher_image", batch["image"])).last_hidden_state
        features = {"patches": tokens[:, 1:], "summary": tokens[:, 0]}
        return features | self.of_text(batch) if "caption" in batch else features

    def of_text(self, batch):
        ids = self.tokenizer(batch["caption"], padding=True, return_tensors="pt")
        states, lengths = self.text(**ids).last_hidden_state, ids["attention_mask"].sum(1)
        return {"text": [own[:n] for own, n in zip(states, lengths, strict=True)]}


class Student(LightningModule):
    """Learns the stored summary from the image's mean colour, and checks what it is given."""

    def __init__(self, encoders):
        super().__init__()
        self.head, self.encode, self.checked = torch.nn.Linear(3, 384), encoders.predict_step, []

    def training_step(self, batch):
        live = self.encode(batch)
        torch.testing.assert_close({name: batch[name] for name in live}, live, **TOLERANCE)
        self.checked += batch["sample_id"]
        return mse_loss(self.head(batch["image"].mean((2, 3))), batch["summary"])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def photos(table, root, **more):
    options = {"image_size": 56, "multiple": 14, "crop": "random", "flip": True, "batch_size": 2}
    return CaptionedDataModule(table, root=root, **options | more)


def encode_and_train(make, encoders, variants, folder, trainer):
    write(make(), folder, variants=variants, model=encoders, trainer=trainer)
    data = make(features=folder, num_workers=1, seed=1)
    return fit(data, trainer | {"max_epochs": 1}, model=Student(encoders))[0].checked


def encode_and_train_on_rank(make, folder):
    return encode_and_train(make, Encoders(with_text=True), 2, folder, DDP)


def test_stored_image_and_text_features_equal_those_computed_live(coco, tmp_path):
    content = json.loads((coco / "annotations/captions_train2017.json").read_text())
    texts = {image["id"]: [] for image in content["images"]}
    for annotation in content["annotations"]:
        texts[annotation["image_id"]].append(annotation["caption"])
    rows = [
        {"path": image["file_name"], "a": texts[image["id"]][0], "b": texts[image["id"]][1]}
        for image in content["images"]
    ]
    make = partial(two_captions, write_tsv(tmp_path / "list.tsv", rows), coco / "train2017")
    first, second = on_ranks(encode_and_train_on_rank, make, tmp_path / "f")
    assert len(set(first + second)) == len(first + second) >= 44


class Apart(Encoders):
    """Encodes whichever field it is given, and notes what that was."""

    def __init__(self):
        super().__init__(with_text=True)
        self.seen = []

    def predict_step(self, batch, batch_idx=0):
        self.seen += batch.get("caption") or batch["sample_id"]
        return self.of_text(batch) if "caption" in batch else super().predict_step(batch)


def test_only_edited_captions_and_images_are_encoded_again(coco, tmp_path):
    content = json.loads((coco / "annotations/captions_train2017.json").read_text())
    texts = {each["image_id"]: each["caption"].strip() for each in content["annotations"]}
    folder = shutil.copytree(coco / "train2017", tmp_path / "photos", copy_function=shutil.copyfile)
    folder.chmod(0o700)
    paths = sorted(folder.glob("*.jpg"))
    for path in paths:
        path.with_suffix(".txt").write_text(texts[int(path.stem)])
    make, model = partial(photos, folder, None, max_crop=1), Apart()

    def sweep(field):
        model.seen = []
        write(make(), tmp_path / field, fields=[field], model=model)
        return sorted(model.seen)

    assert (sweep("image"), sweep("caption")) == (
        [p.name for p in paths],
        sorted({*texts.values()}),
    )
    edited = [f"An edited caption, number {n}." for n in range(10)]
    for path, text in zip(paths, edited, strict=False):
        path.with_suffix(".txt").write_text(text)
    Image.open(paths[20]).transpose(Image.Transpose.FLIP_TOP_BOTTOM).save(paths[20])
    assert (sweep("image"), sweep("caption")) == ([paths[20].name], edited)

    data = make(features=[tmp_path / "image", tmp_path / "caption"], batch_size=1)
    student = Student(Encoders(with_text=True))
    assert len(set(fit(data, {"max_epochs": 1}, model=student)[0].checked)) == len(paths)


def two_captions(*arguments, **more):
    return photos(*arguments, columns={"caption": ["a", "b"]}, max_crop=1, **more)


def regions(coco, **more):
    paths = coco / "annotations/instances_train2017.json", coco / "train2017"
    return RegionDistillDataModule(*paths, image_size=128, crop_size=32, batch_size=5, **more)


def test_a_stored_teacher_and_its_neighbours_serve_region_distillation(coco, tmp_path):
    encoders = Encoders(with_text=False)
    assert len(set(encode_and_train(partial(regions, coco), encoders, 0, tmp_path / "f", {}))) == 50

    out = tmp_path / "neighbors.json"
    flags = f"--features={tmp_path / 'f'}", "--field=summary", f"--out={out}"
    run_cli("convert", "features-to-neighbors", *flags)
    batches = list(regions(coco).sweep("train"))
    ids = torch.cat([batch["image_id"] for batch in batches]).tolist()
    live = normalize(torch.cat([encoders.predict_step(batch)["summary"] for batch in batches]))
    cosines = live @ live.T
    listed = json.loads(out.read_text())
    rows = torch.tensor([[ids.index(other) for other in listed[str(own)]] for own in ids])
    torch.testing.assert_close(cosines.gather(1, rows), cosines.topk(30).values, atol=1e-4, rtol=0)

    batch = regions(coco, features=tmp_path / "f", neighbors=out).batch_at(0)
    drawn = normalize(encoders.predict_step({"image": batch["neighbor_teacher_image"]})["summary"])
    for own, row in zip(batch["image_id"].tolist(), (drawn @ live.T).argmax(1), strict=True):
        assert ids[row] in listed[str(own)]
