"""The fields of a batch of captioned images or clips."""

from typing import Any, NotRequired

from torch import Tensor

from lit_data.datasets.layout import BatchLayout, CommonFields
from lit_data.transforms.pixels import SYMMETRIC

LAYOUT = BatchLayout(
    pixels={"image": SYMMETRIC}, shared=("bucket",), full_precision=("fps", "requested_fps", "meta")
)


class CaptionedBatch(CommonFields):
    """B images, or clips of T frames, from one bucket. Fields that are switched off are absent.

    Each of the DataModule's `fields` is there too, under its name and as its `Field` describes it.

    Attributes:
        image: `[B, 3, H, W]`, or `[B, T, 3, H, W]` for clips, in -1..1. Absent without
            `load_images`.
        caption: B strings.
        label: `[B]` int64, each sample's place in `class_names`.
        bucket: The batch's aspect as `width:height`.
        original_size: `[B, 2]` int64, the height and width of each upright image or video, or
            img2dataset's `original_height` and `original_width` where the data has them.
        crop_top_left: `[B, 2]` int64, each crop's top and left in its resized and flipped image.
        flipped: `[B]` bool.
        caption_dropped: `[B]` bool.
        tokens: `[B, L]` int64, padded as the tokenizer pads.
        token_mask: `[B, L]` bool, false for the padding.
        fps: `[B]` float32, the rate at which each clip plays at its video's own speed.
        frame_index: `[B, T]` int64, each frame's number in its video.
        meta: For each column of `keep`, a `[B]` tensor if one holds its values exactly, else a
            list.
        sample_id: B strings.

    Examples:
        >>> from lit_data import CaptionedDataModule
        >>> from lit_data.testing import write_captioned_data
        >>> files = write_captioned_data("data")
        >>> batch = CaptionedDataModule(files.parquet, keep=["aesthetic"]).batch_at(0)
        >>> batch["original_size"].shape, batch["meta"]["aesthetic"].shape
        (torch.Size([4, 2]), torch.Size([4]))
    """

    image: Tensor
    caption: list[str]
    label: NotRequired[Tensor]
    bucket: str
    original_size: Tensor
    crop_top_left: Tensor
    flipped: Tensor
    caption_dropped: Tensor
    tokens: NotRequired[Tensor]
    token_mask: NotRequired[Tensor]
    fps: NotRequired[Tensor]
    frame_index: NotRequired[Tensor]
    meta: NotRequired[dict[str, Any]]
    sample_id: list[str]
