"""Draw the manual's images: two panels from each family's plot, and the plot of some edits."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from lit_data import CaptionedDataModule, Field, LoaderOptions
from lit_data.testing import write_edit_data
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
    if panel is None:
        return image
    left, bottom, right, top = panel.bbox.extents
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


def edits(scratch: Path) -> Image.Image:
    """Return the plot of the first example in `fields.md`."""
    data = CaptionedDataModule(
        write_edit_data(scratch / "edits").webdataset,
        columns={"media": "target.jpg"},
        fields={
            "control": "source.jpg",
            "mask": Field("mask.png", kind="mask"),
            "shapes": Field("ids.png", kind="ids"),
            "style": Field("source.jpg", kind="reference", size=224),
        },
        crop="random",
        flip=True,
        loader=LoaderOptions(cache_dir=scratch),
    )
    plot = data.preview(max_samples=2)
    plot.set_dpi(70)
    return pixels_of(plot)


if __name__ == "__main__":
    for name, draw in {"overview.png": overview, "fields.png": edits}.items():
        with TemporaryDirectory() as folder:
            small = draw(Path(folder)).quantize()
        small.save(Path(__file__).with_name(name), optimize=True)
