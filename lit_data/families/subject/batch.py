"""The fields of a subject batch, and the original loader's dictionary."""

from typing import Any

import torch
from torch import Tensor

from lit_data.datasets.layout import CommonFields


class SubjectBatch(CommonFields):
    """B images with K slots for subjects each. Used slots come first, and unused ones are 0.

    S is `image_size`, s is `subject_size` and K is `max_subjects`.

    Attributes:
        image: `[B, 3, S, S]` in 0..1.
        prompt: B strings: the caption, then `, the {label} is {placeholder}` for each subject.
        tokens: `[B, 77]` int64, padded as `tokenizer` pads; by default with the end token.
        segmentation: `[B, 1, S, S]` int32 instance ids, 0 for the background.
        subject_images: `[B, K, 3, s, s]` with CLIP's statistics.
        subject_masks: `[B, K, S, S]` bool, holes filled.
        subject_boxes: `[B, K, 4]` xyxy over S, ending on the box's last pixel.
        subject_valid: `[B, K]` bool, true for the used slots.
        subject_labels: For each sample, the labels of its used slots.
        subject_token_index: `[B, K]` int64 positions of the placeholders in `tokens`.
        subject_token_mask: `[B, 77]` bool, true at those positions.
        sample_id: B strings: the shard's name, a slash and the sample's key.

    Examples:
        >>> from lit_data import SubjectPromptDataModule
        >>> from lit_data.testing import write_subject_data
        >>> batch = SubjectPromptDataModule(write_subject_data("data").shards).batch_at(0)
        >>> batch["tokens"][batch["subject_token_mask"]].unique()  # The token of "sks".
        tensor([48136])
    """

    image: Tensor
    prompt: list[str]
    tokens: Tensor
    segmentation: Tensor
    subject_images: Tensor
    subject_masks: Tensor
    subject_boxes: Tensor
    subject_valid: Tensor
    subject_labels: list[list[str]]
    subject_token_index: Tensor
    subject_token_mask: Tensor
    sample_id: list[str]


def original_dictionary(batch: SubjectBatch) -> dict[str, Any]:
    """Arrange a float batch as the original loader does."""
    return {
        "pixel_values": batch["image"],
        "texts": batch["prompt"],
        "pixel_segs": batch["segmentation"] / 255,
        "masks": _outside_boxes(batch),
        "entity_images": batch["subject_images"],
        "object_segmaps": batch["subject_masks"].float(),
        "bboxes": batch["subject_boxes"],
        "entitys": batch["subject_labels"],
        "image_token_idx": batch["subject_token_index"],
        "image_token_idx_mask": batch["subject_valid"],
        "image_token_mask": batch["subject_token_mask"],
    }


def _outside_boxes(batch: SubjectBatch) -> list[Tensor]:
    """Return `[subjects, S, S]` for each sample: 0 inside each box and 1 outside."""
    side, boxes = batch["subject_masks"].shape[-1], batch["subject_boxes"]
    x0, y0, x1, y1 = (boxes.float() * side).round()[..., None].unbind(-2)
    pixels = torch.arange(side, device=boxes.device)
    rows, columns = (y0 <= pixels) & (pixels <= y1), (x0 <= pixels) & (pixels <= x1)
    outside = ~(rows[..., :, None] & columns[..., None, :])
    return [
        masks[used].float() for masks, used in zip(outside, batch["subject_valid"], strict=True)
    ]
