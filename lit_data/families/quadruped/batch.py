"""The fields of a quadruped batch."""

from typing import NotRequired

from torch import Tensor

from lit_data.datasets.layout import CommonFields


class QuadrupedBatch(CommonFields):
    """B windows of F frames, all of one category. Fields that are switched off are absent.

    S is `image_size` and M is `mask_size`. Images and masks are in 0..1.

    Attributes:
        image: `[B, F, 3, S, S]`, resized bilinearly.
        mask: `[B, F, 1, M, M]`, resized by nearest pixel, with its grey edges.
        mask_distance: `[B, F, 2, M, M]`, exact Euclidean distances in pixels: to the nearest with
            `mask < 1`, and to the nearest with `mask > 0`.
        mask_valid: `[B, F, M, M]` bool: where the crop lies inside its frame, less a margin of 2%
            of the crop.
        boxes: `[B, F, 9]`: frame id, x0, y0, the crop's width and height, the frame's width and
            height, sharpness and label. Without a label, that is the category's position in
            `category_names`.
        flow: `[B, F - 1, 2, M, M]`, x and y motion to the next frame, where 2 is the crop's side.
        background: `[B, F, 3, S, S]`, each box's part of the frame without the animal, black
            outside the frame. In image mode it is the whole frame at its stored size, which a batch
            shares, or `image` if there is none.
        features: `[B, F, C, h, w]`, at their stored size.
        clusters: `[B, F, 3, h, w]`, at their stored size.
        sequence_index: `[B]` int64, the folder's position in its split. In image mode, the crop's.
        frame_index: `[B, F]` int64, positions in the folder after `skip_start`. In image mode, 0.
        category: B names of categories or chunks.
        sample_id: B paths of first frames, below the root and less their suffix.

    Examples:
        >>> from lit_data import QuadrupedDataModule
        >>> from lit_data.testing import write_quadruped_data
        >>> root = write_quadruped_data("data")
        >>> batch = QuadrupedDataModule(root, mode="sequence", num_frames=3, flow=True).batch_at(0)
        >>> batch["flow"].shape
        torch.Size([4, 2, 2, 256, 256])
    """

    image: Tensor
    mask: Tensor
    mask_distance: Tensor
    mask_valid: Tensor
    boxes: Tensor
    flow: NotRequired[Tensor]
    background: NotRequired[Tensor]
    features: NotRequired[Tensor]
    clusters: NotRequired[Tensor]
    sequence_index: Tensor
    frame_index: Tensor
    category: list[str]
    sample_id: list[str]
