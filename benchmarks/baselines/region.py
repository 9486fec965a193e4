"""Grid distillation and panoptic validation, written plainly. The tests use them as oracles."""

import json
import random
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate
from torch.utils.data import Dataset
from torchvision.transforms.functional import normalize, pil_to_tensor

CLIP = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
GRIDS = [(m, n) for m in range(1, 7) for n in range((m + 1) // 2, min(2 * m, 6) + 1)]


def view(image: Image.Image, side: int, statistics: Any = CLIP, centered: bool = False) -> Tensor:
    """Fit an image into a black square, and normalise it."""
    scale = side / max(image.size)
    width, height = (max(1, round(length * scale)) for length in image.size)
    square = Image.new("RGB", (side, side))
    corner = ((side - width) // 2, (side - height) // 2) if centered else (0, 0)
    square.paste(image.resize((width, height), Image.BICUBIC), corner)
    pixels = pil_to_tensor(square).contiguous().float().div_(255)
    return normalize(pixels, *statistics, inplace=True)


def crop(image: Image.Image, box: tuple, side: int) -> Tensor:
    """Centre a part of an image in a square. Halves round to even, as before Pillow 13.1."""
    return view(image.crop(tuple(round(edge) for edge in box)), side, centered=True)


class PlainGrid(Dataset):
    """An image, its teacher's view, and crops of up to 20 cells of a random grid."""

    def __init__(self, annotations: Path, root: Path, sizes: tuple = (560, 224, 490)) -> None:
        self.paths = [
            root / row["file_name"] for row in json.loads(annotations.read_text())["images"]
        ]
        self.size, self.crop_size, self.teacher_size = sizes

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        rows, columns = random.choice(GRIDS)
        cells = random.sample(range(rows * columns), min(20, rows * columns))
        return self.load(index, rows, columns, cells)

    def load(self, index: int, rows: int, columns: int, cells: list[int]) -> dict[str, Tensor]:
        """Make the sample for given draws."""
        image = Image.open(self.paths[index]).convert("RGB")
        xs = (torch.linspace(0, 1, columns + 1) * image.width).tolist()
        ys = (torch.linspace(0, 1, rows + 1) * image.height).tolist()
        boxes, crops = torch.zeros(20, 4), torch.zeros(20, 3, self.crop_size, self.crop_size)
        for slot, cell in enumerate(cells):
            y, x = divmod(cell, columns)
            box = (xs[x], ys[y], xs[x + 1], ys[y + 1])
            boxes[slot] = torch.tensor(box) / max(image.size)
            crops[slot] = crop(image, box, self.crop_size)
        return {
            "image": view(image, self.size),
            "teacher_image": view(image, self.teacher_size, IMAGENET),
            "boxes": boxes,
            "box_valid": torch.arange(20) < len(cells),
            "crops": crops,
        }


class PlainPanoptic(Dataset):
    """An image with the box, crop, masked crop and small mask of each segment."""

    def __init__(self, annotations: Path, root: Path, sizes: tuple = (560, 224, 35)) -> None:
        content = json.loads(annotations.read_text())
        self.names = {image["id"]: image["file_name"] for image in content["images"]}
        self.is_thing = {kind["id"]: kind["isthing"] for kind in content["categories"]}
        self.entries = content["annotations"]
        self.slots = min(100, max(len(entry["segments_info"]) for entry in self.entries))
        self.root, self.segment_root = root, annotations.with_suffix("")
        self.size, self.crop_size, self.mask_size = sizes

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        entry = self.entries[index]
        image = Image.open(self.root / self.names[entry["image_id"]]).convert("RGB")
        colors = np.array(
            Image.open(self.segment_root / entry["file_name"]).convert("RGB"), np.int32
        )
        ids = colors[..., 0] + 256 * colors[..., 1] + 256**2 * colors[..., 2]
        grey = Image.new("RGB", image.size, (114, 114, 114))
        small = [round(side * self.mask_size / max(ids.shape)) for side in ids.shape]

        boxes, masks = torch.zeros(self.slots, 4), torch.zeros(self.slots, *[self.mask_size] * 2)
        crops, masked_crops = torch.zeros(2, self.slots, 3, self.crop_size, self.crop_size)
        slot = 0
        for segment in entry["segments_info"][: self.slots]:
            mask = ids == segment["id"]
            if self.is_thing[segment["category_id"]]:
                x, y, w, h = segment["bbox"]
                right, bottom = min(x + w * 1.25, image.width), min(y + h * 1.25, image.height)
                window = (max(x - w / 4, 0), max(y - h / 4, 0), right, bottom)
            else:
                rows, columns = np.flatnonzero(mask.any(1)), np.flatnonzero(mask.any(0))
                window = (columns[0], rows[0], columns[-1], rows[-1])
                x, y, w, h = columns[0], rows[0], np.ptp(columns), np.ptp(rows)
            if not 8**2 <= w * h <= 1024**2:
                continue
            masked = Image.composite(image, grey, Image.fromarray(mask))
            boxes[slot] = torch.tensor([x, y, x + w, y + h]) / max(image.size)
            crops[slot] = crop(image, window, self.crop_size)
            masked_crops[slot] = crop(masked, window, self.crop_size)
            shrunk = interpolate(torch.from_numpy(mask).float()[None, None], small, mode="bicubic")
            masks[slot, : small[0], : small[1]] = shrunk[0, 0] > 0
            slot += 1
        return {
            "image": view(image, self.size),
            "boxes": boxes,
            "box_valid": torch.arange(self.slots) < slot,
            "crops": crops,
            "masked_crops": masked_crops,
            "masks": masks,
        }
