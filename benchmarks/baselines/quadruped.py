"""Single frames of animals, written plainly. The tests use them as an oracle."""

import random
from pathlib import Path

import cv2
import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate
from torch.utils.data import Dataset
from torchvision.transforms.functional import crop, to_tensor


def distances(mask: Tensor) -> Tensor:
    """Return the distances to the nearest pixel with mask < 1, and with mask > 0."""
    regions = (region.byte().numpy() for region in (mask == 1, mask == 0))
    maps = [cv2.distanceTransform(region, cv2.DIST_L2, cv2.DIST_MASK_PRECISE) for region in regions]
    return torch.from_numpy(np.stack(maps))


def valid_region(box: Tensor, size: int) -> Tensor:
    """Mark the frame less its margin, and crop and resize that as the image was."""
    x, y, width, height, frame_width, frame_height = box[1:7].int().tolist()
    margin_x, margin_y = int(0.02 * width), int(0.02 * height)
    frame = torch.zeros(1, 1, frame_height, frame_width)
    frame[..., margin_y : frame_height - margin_y, margin_x : frame_width - margin_x] = 1
    return interpolate(crop(frame, y, x, height, width), (size, size))[0, 0]


class PlainFrames(Dataset):
    """A crop with its mask, distances, valid region and box, mirrored half of the time."""

    def __init__(self, root: Path, image_size: int = 256, mask_size: int = 256) -> None:
        self.paths = sorted(root.rglob("*rgb.*"))
        self.image_size, self.mask_size = image_size, mask_size

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        return self.load(self.paths[index], flip=random.random() < 0.5)

    def load(self, path: Path, flip: bool) -> dict[str, Tensor]:
        """Make the sample for a given draw."""
        stem = str(path).rpartition("rgb.")[0]
        image = Image.open(path).convert("RGB").resize((self.image_size,) * 2, Image.BILINEAR)
        mask = to_tensor(Image.open(f"{stem}mask.png").resize((self.mask_size,) * 2, Image.NEAREST))
        box = torch.from_numpy(np.loadtxt(f"{stem}box.txt", np.float32))
        maps = {
            "image": to_tensor(image),
            "mask": mask,
            "mask_distance": distances(mask[0]),
            "mask_valid": valid_region(box, self.mask_size),
        }
        if flip:
            maps = {name: values.flip(-1) for name, values in maps.items()}
            box[1] = box[5] - box[1] - box[3]
        return {name: values[None] for name, values in (maps | {"boxes": box}).items()}
