import json

from lit_data import RegionDistillDataModule
from tests.support import encode, noise

SMALL = {"image_size": 48, "crop_size": 16, "patch_size": 8}


def make_region(files, **arguments):
    """A DataModule with small views of synthetic data."""
    defaults = SMALL | {
        "annotations": files.captions if arguments.get("mode") == "caption" else files.annotations,
        "image_root": files.image_root,
        "val_annotations": files.val_annotations,
        "val_image_root": files.val_image_root,
        "max_boxes": 6,
    }
    return RegionDistillDataModule(**defaults | arguments)


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def one_image(folder, boxes=(), image=None, size=(80, 100), **arguments):
    """A DataModule of one image, given as encoded bytes, with some xywh boxes."""
    (folder / "a.jpg").write_bytes(image or encode(noise(*size)))
    content = {
        "images": [{"id": 1, "file_name": "a.jpg", "height": size[0], "width": size[1]}],
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": box} for box in boxes],
        "categories": [{"id": 1, "name": "thing"}],
    }
    (folder / "one.json").write_text(json.dumps(content))
    return RegionDistillDataModule(folder / "one.json", folder, batch_size=1, **SMALL | arguments)


def first_batch(data):
    return next(iter(data.train_dataloader()))
