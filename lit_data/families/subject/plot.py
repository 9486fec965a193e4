"""Drawing a subject batch."""

import numpy as np
from matplotlib.figure import Figure

from lit_data.datasets.layout import BatchLayout
from lit_data.families.subject.batch import SubjectBatch
from lit_data.modules.plotting import draw_box, panel_grid, show, slot_color

_SHOWN_HALF = 70


def plot_batch(batch: SubjectBatch, layout: BatchLayout, max_samples: int) -> Figure:
    """Draw a row for each sample: the image with its prompt and boxes, the masks, the subjects."""
    images, subjects = layout.to_levels(batch, "image"), layout.to_levels(batch, "subject_images")
    figure, rows = panel_grid(min(max_samples, len(images)), 2 + subjects.shape[1])
    for sample, row in enumerate(rows):
        show(row[0], images[sample], _with_its_ending(batch["prompt"][sample]))
        boxes = batch["subject_boxes"][sample].float().cpu().numpy() * images.shape[1]
        tinted = images[sample].mean(axis=2, keepdims=True).repeat(3, axis=2) / 255 * 0.4
        for slot, label in enumerate(batch["subject_labels"][sample]):
            draw_box(row[0], boxes[slot] + (0, 0, 1, 1), label, slot)
            mask = batch["subject_masks"][sample, slot].cpu().numpy()
            tinted[mask] = np.minimum(tinted[mask] + np.array(slot_color(slot)) * 0.6, 1)
            position = int(batch["subject_token_index"][sample, slot])
            show(row[2 + slot], subjects[sample, slot], f"{label}, token {position}")
        show(row[1], tinted, batch["sample_id"][sample])
    return figure


def _with_its_ending(prompt: str) -> str:
    """Shorten a long prompt in the middle, as the placeholders come last."""
    start, end = prompt[:_SHOWN_HALF].rpartition(" ")[0], prompt[-_SHOWN_HALF:].partition(" ")[2]
    return prompt if len(prompt) <= 2 * _SHOWN_HALF else f"{start} ... {end}"
