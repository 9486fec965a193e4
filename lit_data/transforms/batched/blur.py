"""Blurring images of one size, each with a kernel of its own."""

import torch
from torch import Tensor


def blur(images: Tensor, kernels: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Filter `[n, H, W, C]` uint8 images with `[n, side, side]` kernels, into float32.

    `rows` and `columns` are the `bordered_lines` of the two axes.
    """
    (height, width), shift = images.shape[1:3], kernels.shape[1] - 1
    size = len(rows), len(columns)
    planes = images.movedim(3, 1).index_select(2, rows).index_select(3, columns)
    spectra = torch.fft.rfft2(planes.float()).mul_(torch.fft.rfft2(kernels, size)[:, None])
    blurred: Tensor = torch.fft.irfft2(spectra, size)
    return blurred[..., shift : shift + height, shift : shift + width].movedim(1, 3)
