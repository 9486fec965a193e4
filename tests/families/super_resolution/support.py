import json

from lit_data import SuperResolutionDataModule, TextToImageDataModule
from lit_data.testing.super_resolution import write_super_resolution_data
from tests.support import encode, noise

SMALL = {
    1.0: {"pixel": (32, 32), "scales": [(1, 1, 1), (2, 2, 2)]},
    1.5: {"pixel": (48, 32), "scales": [(1, 1, 1), (2, 3, 2)]},
    0.666: {"pixel": (32, 48), "scales": [(1, 1, 1), (2, 2, 3)]},
}


def write(folder, images=25, val_images=7):
    return write_super_resolution_data(
        folder, images=images, val_images=val_images, resolution=SMALL
    )


def arguments_for(files):
    return {
        "meta_folder": files.meta_folder,
        "val_meta_folder": files.val_meta_folder,
        "resolution": SMALL,
        "batch_size": 2,
    }


def make_text_to_image(files, **arguments):
    return TextToImageDataModule(**arguments_for(files) | arguments)


def make_super_resolution(files, **arguments):
    return SuperResolutionDataModule(**arguments_for(files) | arguments)


def line(**fields):
    """A line for `a.png`. A field given as ... is left out."""
    merged = {"image_path": "a.png", "h_div_w": 1.0, "long_caption": "long"} | fields
    return json.dumps({name: value for name, value in merged.items() if value is not ...})


def from_lines(folder, lines, image=None, kind=TextToImageDataModule, **arguments):
    """A DataModule that trains and validates on some lines, beside one image, `a.png`."""
    (folder / "a.png").write_bytes(encode(noise(40, 40) if image is None else image))
    path = folder / "meta.jsonl"
    path.write_text("\n".join(lines) + "\n")
    defaults = {"val_meta_folder": path, "resolution": SMALL, "batch_size": 1}
    return kind(path, **defaults | arguments)


def first_batch(data):
    return next(iter(data.train_dataloader()))


def column(batches, name):
    return [value for batch in batches for value in batch[name]]


def passes(data, count):
    loader = data.train_dataloader()
    return [batch for _ in range(count) for batch in loader]


def levels(data, batch, name="image"):
    return data.layout.to_levels(batch, name)


def fields_of(files, sample_id, split="train"):
    name, number = sample_id.split(":")
    lines = (files.meta_folder.with_name(split) / name).read_text().splitlines()
    return json.loads(lines[int(number) - 1])
