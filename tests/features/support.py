"""An encoder whose features give away the very sample that it was shown."""

from collections import Counter
from functools import cache

import numpy as np
import torch
from lightning.pytorch import LightningModule

from lit_data import CaptionedDataModule, FeatureWriter
from lit_data.testing.captioned import Item, draw_items
from lit_data.writers import encode_image
from tests.contract.training import CrashError
from tests.support import digest, quiet_trainer

AUGMENTED = {"flip": True, "crop": "random"}


@cache
def items(count):
    return tuple(draw_items(count))


def latents_of(batch):
    return batch["image"].flatten(1)[:, ::7].bfloat16()


def text_of(batch):
    texts = batch.get("caption") or batch.get("prompt") or batch["sample_id"]
    return [torch.tensor(list(text.encode()), dtype=torch.uint8) for text in texts]


def both(batch):
    return {"latents": latents_of(batch), "text": text_of(batch)}


def draws_in(batch):
    variants = batch.get("variant", torch.zeros(len(batch["sample_id"]), dtype=int))
    return list(zip(batch["sample_id"], variants.tolist(), strict=True))


class Encoder(LightningModule):
    def __init__(self, encode=both, crash_at=None):
        super().__init__()
        self.encode, self.crash_at = encode, crash_at
        self.encoded = Counter()

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        if batch_idx == self.crash_at:
            raise CrashError
        self.encoded.update([] if batch.get("is_padding") else draws_in(batch))
        return self.encode(batch)


def captioned(path, **arguments):
    return CaptionedDataModule(path, **{"image_size": 16, "batch_size": 2} | arguments)


def write(
    data, folder, splits=("train",), variants=0, model=None, trainer=None, fields=None, **options
):
    """Sweep some splits into a folder, and return the model."""
    model = model or Encoder()
    sweeps = [
        data.sweep(split, variants if split == "train" else 0, fields=fields) for split in splits
    ]
    trainer = quiet_trainer(callbacks=[FeatureWriter(folder, **options)], **trainer or {})
    trainer.predict(model, sweeps, return_predictions=False)
    return model


def check_features(batches):
    """Compare the stored features with those computed now, and count the draws."""
    draws = Counter()
    for batch in batches:
        assert digest({name: batch[name] for name in ("latents", "text")}) == digest(both(batch))
        draws.update(draws_in(batch))
    assert draws
    return draws


def passes(data, count=1):
    loader = data.train_dataloader()
    return [batch for _ in range(count) for batch in loader]


def data_files(folder):
    return sorted(folder.glob("train/features-*.safetensors"))


def plain_item(name, shade, caption=None, size=(16, 16)):
    """A BMP, so that all of one size have the same length, as have the default captions."""
    pixels = np.full((*size, 3), shade, np.uint8)
    pixels[:, : size[1] // 4] = 255 - shade
    text = caption or f"Shade {shade:03}."
    return Item(f"{name}.bmp", encode_image(pixels, "BMP"), text, size, {"score": 1})


def plain_items(count):
    return [plain_item(f"{n:02}", 3 * n) for n in range(count)]


def of_images(batch):
    return {"latents": latents_of(batch)}


def of_captions(batch):
    return {"text": text_of(batch)}


def encoded_ids(model):
    return {name for name, _ in model.encoded}


def by_id(batches, *names):
    """Some fields of each sample."""
    return {
        sample_id: digest([batch[name][n] for name in names])
        for batch in batches
        for n, sample_id in enumerate(batch["sample_id"])
    }
