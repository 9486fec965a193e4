"""Drawing a region batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lit_data.arrays import Array
from lit_data.core.layout import BatchLayout
from lit_data.core.plotting import draw_box, panel_grid, show, slot_color, tag

_PICTURES = ("image", "crops", "masked_crops", "teacher_image", "neighbor_image")


def plot_batch(
    batch: Mapping[str, Any], layout: BatchLayout, class_names: Sequence[str], max_samples: int
) -> Figure:
    """Draw a row for each sample: the image with its numbered boxes, then its other views."""
    pictures = {name: layout.to_levels(batch, name) for name in _PICTURES if name in batch}
    count = min(max_samples, len(batch["sample_id"]))
    figure, rows = panel_grid(count, len(pictures) + ("masks" in batch))
    for sample, row in enumerate(rows):
        valid = batch["box_valid"][sample].cpu().numpy() if "box_valid" in batch else None
        for panel, (name, levels) in zip(row, pictures.items(), strict=False):
            if name == "image":
                show(panel, levels[sample], _title(batch, sample))
            elif levels[sample].ndim == 4:
                _show_crops(panel, levels[sample][valid], name)
            else:
                show(panel, levels[sample], name)
        if valid is not None:
            boxes = batch["boxes"][sample].float().cpu().numpy()[valid] * batch["image"].shape[-1]
            labels = batch["labels"][sample].tolist() if "labels" in batch else None
            for slot, box in enumerate(boxes):
                name = f" {class_names[labels[slot]]}" if labels else ""
                draw_box(row[0], box, f"{slot}{name}", slot)
        if "masks" in batch:
            show(row[-1], _paint_masks(batch["masks"][sample].cpu().numpy()[valid]), "masks")
    return figure


def _title(batch: Mapping[str, Any], sample: int) -> str:
    caption = f": {batch['caption'][sample]}" if "caption" in batch else ""
    return f"{batch['sample_id'][sample]}{caption}"


def _show_crops(panel: Axes, crops: Array, title: str) -> None:
    columns = max(1, int(np.ceil(np.sqrt(len(crops)))))
    side = crops.shape[1]
    pitch = side + max(1, side // 20)
    sheet = np.full((columns * pitch, columns * pitch, 3), 255, np.uint8)
    for slot, crop in enumerate(crops):
        y, x = (pitch * place for place in divmod(slot, columns))
        sheet[y : y + side, x : x + side] = crop
        tag(panel, x, y, str(slot), slot)
    show(panel, sheet, title)


def _paint_masks(masks: Array) -> Array:
    canvas = np.zeros((*masks.shape[1:], 3))
    for slot in np.argsort(-masks.sum(axis=(1, 2))):  # Small ones last, so that they show.
        canvas[masks[slot]] = slot_color(slot)
    return canvas
