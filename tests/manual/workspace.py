"""A working directory with synthetic data at the paths that the manual and the configs name."""

import json
import shutil

import numpy as np

from lit_data.testing import (
    write_captioned_data,
    write_edit_data,
    write_quadruped_data,
    write_region_data,
    write_subject_data,
    write_tar_caption_data,
)
from lit_data.testing.examples import EXAMPLES
from lit_data.testing.scenes import draw_scene
from lit_data.testing.videos import encode_video
from tests.manual.pages import ROOT
from tests.papers.downloads import write_downloads
from tests.support import encode

MY_PROJECT = """
from lit_data import TinyAutoencoder

class Distiller(TinyAutoencoder):
    pass
"""


def write_workspace(root):
    shutil.copytree(ROOT / "configs", root / "configs")
    (root / "my_project.py").write_text(MY_PROJECT)
    write_downloads(root)
    write_region_data(root / "data/pets", images=8)
    write_subject_data(root / "data").shards.rename(root / "data/subjects")
    write_quadruped_data(root / "data/fauna")
    write_tar_caption_data(root / "data/tars", image_size=192, videos=4, aspects=["3:2"])
    write_captioned_data(root / "data/captioned")
    write_edit_data(root / "data/edits")
    _write_photos(root / "photos")
    example = EXAMPLES["region"](root / "demo/region")
    (root / "demo/region.yaml").write_text(example.config(max_steps=30))


def _write_photos(folder):
    for each in (folder, folder.with_name("masks"), folder.with_name("labels")):
        each.mkdir()
    for number in range(8):
        scene = draw_scene(np.random.default_rng(number), (192, 192))
        (folder / f"{number}.jpg").write_bytes(encode(scene.image, "JPEG"))
        (folder / f"{number}.txt").write_text(scene.caption())
        (folder / f"../masks/{number}.png").write_bytes(encode(scene.instances))
        labels = {n: shape.kind for n, shape in enumerate(scene.shapes, start=1)}
        (folder / f"../labels/{number}.json").write_text(json.dumps(labels))
    (folder / "0.mp4").write_bytes(encode_video([scene.image] * 4))
