"""The manual's examples, run as they are written."""

import re
from pathlib import Path

from lit_data import TinyAutoencoder
from lit_data.testing import write_region_data
from tests.support import quiet_trainer

ROOT = Path(__file__).parents[1]


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_family_in_the_architecture_page_trains(tmp_path):
    (code,) = examples("docs/architecture.md")
    assert len(code.splitlines()) < 60
    namespace = {}
    exec(code, namespace)
    write_region_data(tmp_path, images=8)
    trainer = quiet_trainer(max_epochs=1)
    trainer.fit(TinyAutoencoder(), namespace["PhotoDataModule"](tmp_path, num_workers=1))
    assert trainer.global_step == 2
    assert "val_loss" in trainer.callback_metrics


def test_the_readme_example_trains(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    exec(examples("README.md")[0], namespace)
    assert namespace["data"].state_dict()["offset"] == 6
