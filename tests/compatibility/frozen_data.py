"""The data that the recorded checkpoints belong to. Add to it, but never change it.

Nothing here is random or drawn by `lit_data.testing`, and no pixel decides an order.
"""

import json

import numpy as np

from tests.support import encode
from tests.tars import tar_bytes

SIZES = [(40, 40), (60, 40), (40, 40), (40, 60)]


def write_all(folder):
    families = _coco, _subjects, _quadrupeds, _lines, _tar_captions
    for write in (*families, _webdataset, _heavy_tar, _patterns):
        for name, content in write():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)


def _grey(size=(40, 40)):
    return encode(np.full((*size, 3), 100, np.uint8))


def _mask():
    mask = np.zeros((40, 40), np.uint8)
    mask[11:30, 10:30] = 1
    return encode(mask)


def _coco():
    images = [{"id": 7 * n, "file_name": f"{n}.png", "height": 40, "width": 40} for n in range(21)]
    boxes = [{"image_id": 7 * n, "category_id": 1, "bbox": [5, 5, 20, 20]} for n in range(21)]
    content = {"images": images, "annotations": boxes, "categories": [{"id": 1, "name": "thing"}]}
    yield "coco/instances.json", json.dumps(content)
    yield from ((f"coco/{image['file_name']}", _grey()) for image in images)


def _subjects():
    annotation = json.dumps({"bboxes": [[10, 10, 30, 30]], "cat_names": ["dog"]}).encode()
    sample = {"jpg": _grey(), "png": _mask(), "json": annotation, "txt": b"a dog"}
    for shard, count in enumerate([4, 6, 3, 5, 4]):
        members = {f"{n}.{kind}": data for n in range(count) for kind, data in sample.items()}
        yield f"subjects/{shard}.tar", tar_bytes(members)


def _quadrupeds():
    folders = {
        "large_scale/horse/train/a": 7,
        "large_scale/horse/train/b": 5,
        "large_scale/zebra/train/a": 6,
        "few_shot_web/cat/train": 9,
        "few_shot_web/cow/train": 7,
        "few_shot_web_back/cat/train": 2,
    }
    for folder, count in folders.items():
        for n in range(count):
            yield f"animals/{folder}/{n}_rgb.png", _grey()
            yield f"animals/{folder}/{n}_mask.png", _mask()
            yield f"animals/{folder}/{n}_box.txt", f"{n} 0 0 40 40 80 80 1"


def _lines():
    yield from ((f"lines/{n}.png", _grey(size)) for n, size in enumerate(SIZES))
    for name, count in [("a", 13), ("b", 11)]:
        ratios = [(n % 4, SIZES[n % 4][0] / SIZES[n % 4][1]) for n in range(count)]
        lines = [
            {"image_path": f"{n}.png", "h_div_w": ratio, "text": "grey"} for n, ratio in ratios
        ]
        yield f"lines/{name}.jsonl", "\n".join(map(json.dumps, lines))


def _tar_captions():
    manifest = ["tsv\tbucket\tcaption\tweight"]
    for shard, weight in enumerate([1, 0.5, 1, 2]):
        sizes = {f"{n}.png": SIZES[(n + shard) % 4] for n in range(6)}
        yield f"tars/{shard}.tar", tar_bytes({name: _grey(size) for name, size in sizes.items()})
        rows = [f"{shard}.tar\t{name}\tgrey\t{h}\t{w}" for name, (h, w) in sizes.items()]
        yield f"tars/{shard}.tsv", "\n".join(["tar\tfile\tcaption\theight\twidth", *rows])
        manifest.append(f"{shard}.tsv\tnone\tcaption\t{weight}")
    yield "tars/manifest.tsv", "\n".join(manifest)


def _webdataset():
    for shard in range(4):
        members = {}
        for n in range(8):
            size = SIZES[(n + shard) % 4] if n or shard else (20, 60)
            columns = json.dumps({"score": n, "often": 1 + n % 2}).encode()
            members |= {f"{n}.png": _grey(size), f"{n}.txt": b"grey", f"{n}.json": columns}
        yield f"shards/{shard}.tar", tar_bytes(members)


def _heavy_tar():
    rows = [
        f"{shard}.tsv\tnone\tcaption\t{weight}" for shard, weight in enumerate([0.5, 4, 0.5, 0.5])
    ]
    yield "tars/heavy.tsv", "\n".join(["tsv\tbucket\tcaption\tweight", *rows])


def _patterns():
    rows = ["path\tcaption\tscore"]
    for n in range(4):
        pixels = np.arange(16 * 16 * 3).reshape(16, 16, 3) * (7 + 2 * n) % 251
        yield f"patterns/{n}.bmp", encode(pixels.astype(np.uint8), "BMP")
        yield f"patterns/{n}.txt", f"Pattern {n % 3}."
        rows.append(f"{n}.bmp\tPattern {n % 3}.\t{n / 2}")
    yield "patterns/list.tsv", "\n".join(rows)
