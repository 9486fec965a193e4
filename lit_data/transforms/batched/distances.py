"""The exact Euclidean distance transform, as two passes that each take a minimum."""

import math

import torch
from torch import Tensor

BYTES_PER_PIXEL = 96
"""The working memory of the first pass, for each pixel of a mask."""


def mask_distances(masks: Tensor, most_bytes: int) -> Tensor:
    """Do as the CPU's function of this name does, with a limit on the second pass's memory."""
    height, width = masks.shape[1:]
    far = height + width  # Stands for a column without any such pixel.
    targets = torch.stack([masks != 255, masks != 0], dim=1)
    rows = torch.arange(height, dtype=torch.int32, device=masks.device)[:, None]
    above = rows - rows.where(targets, -far).cummax(2).values
    below = rows.where(targets, height + far).flip(2).cummin(2).values.flip(2) - rows
    vertical = above.minimum(below).clamp_(max=far).square_().view(-1, 1, width)

    columns = torch.arange(width, dtype=torch.int32, device=masks.device)
    horizontal = (columns[:, None] - columns).square_()
    at_once = max(1, most_bytes // horizontal.nbytes)
    squares = torch.cat([(lines + horizontal).amin(2) for lines in vertical.split(at_once)])
    # A CPU's vectorised float32 root may be off in its last bit.
    roots = squares.to(torch.float64 if masks.is_cpu else torch.float32).sqrt_().float()
    return roots.view(targets.shape).clamp_(max=math.hypot(height, width))
