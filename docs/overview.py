"""Draw the README's image: two panels from the plot of each family's synthetic data."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from lit_data import LoaderOptions
from lit_data.testing.examples import EXAMPLES

# For each family: the step to show, and two panels of its plot with a word on each.
PANELS = {
    "region": (0, {0: "boxes", 1: "crops"}),
    "subject": (0, {0: "subjects", 2: "cut-out"}),
    "quadruped": (0, {0: "frame", 2: "mask distances"}),
    "super_resolution": (0, {0: "image", 1: "degraded"}),
    "tar_captions": (0, {0: "first frame", 3: "last frame"}),
}


def pixels_of(figure: Figure, panel: Axes | None = None) -> Image.Image:
    """Render a figure, or one of its panels."""
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    image = Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
    left, bottom, right, top = (panel or figure).bbox.extents
    return image.crop((left, image.height - top, right, image.height - bottom))


def overview(scratch: Path) -> Image.Image:
    """Return a column for each family."""
    sheet = Figure(figsize=(9, 4), layout="constrained")
    for (family, (step, panels)), part in zip(PANELS.items(), sheet.subfigures(1, 5), strict=True):
        data = EXAMPLES[family](scratch / family).build(loader=LoaderOptions(cache_dir=scratch))
        plot = data.plot(data.batch_at(step), max_samples=1)
        part.suptitle(family.replace("_", " "), fontweight="bold")
        for (number, title), panel in zip(panels.items(), part.subplots(2), strict=True):
            panel.imshow(pixels_of(plot, plot.axes[number]))
            panel.set_title(title, fontsize=9)
            panel.set_axis_off()
    return pixels_of(sheet)


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        small = overview(Path(folder)).quantize()
    small.save(Path(__file__).with_suffix(".png"), optimize=True)
