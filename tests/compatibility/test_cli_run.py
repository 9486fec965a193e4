"""`cli_run/` is what `lit-data fit` saved of a mixture at commit 4414c9a, after five steps.

Its configuration and its checkpoint name classes by the modules that they lay in then.
"""

import json
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from unittest import mock

import pytest

import lit_data
from lit_data import MixedDataModule, TinyAutoencoder
from tests.compatibility.runs import STOP, names
from tests.support import run_cli

RUN = Path(__file__).with_name("cli_run")
BATCHES = json.loads((RUN / "batches.json").read_text())


@pytest.mark.parametrize("resumed", [False, True], ids=["afresh", "resumed"])
def test_the_saved_config_trains_on_the_recorded_batches(resumed, tmp_path):
    flags = [f"--trainer.max_steps={len(BATCHES)}", f"--trainer.default_root_dir={tmp_path}"]
    flags += [f"--ckpt_path={RUN / 'last.ckpt'}"] * resumed
    with mock.patch.object(TinyAutoencoder, "on_train_batch_start", autospec=True) as hook:
        run_cli("fit", "--config", RUN / "config.yaml", *flags)
    assert names(call.args[1] for call in hook.call_args_list) == BATCHES[STOP * resumed :]


def test_the_checkpoint_builds_its_mixture_and_resumes():
    data = MixedDataModule.load_from_checkpoint(RUN / "last.ckpt")
    assert names(data.train_dataloader())[: len(BATCHES) - STOP] == BATCHES[STOP:]


def test_the_checkpoint_builds_its_model():
    assert TinyAutoencoder.load_from_checkpoint(RUN / "last.ckpt").hparams.width == 1


@pytest.mark.slow
def test_a_users_own_lightning_cli_reads_the_config_before_it_has_imported_the_library():
    script = (
        "from lightning.pytorch.cli import LightningCLI; "
        "print(type(LightningCLI(run=False).datamodule).__name__)"
    )
    config = (RUN / "config.yaml").read_text().partition("\nckpt_path:")[0]  # Only `fit` has it.
    command = [sys.executable, "-c", script, "--config", config]
    assert subprocess.check_output(command, text=True).strip() == "MixedDataModule"


def test_the_former_modules_lead_to_no_second_copy_of_a_present_one():
    assert import_module("lit_data.core.mixed").MixedDataModule is MixedDataModule
    with pytest.raises(ModuleNotFoundError):
        import_module("lit_data.core.options")


RELEASED_CLASS_PATHS = """
    cli.model.TinyAutoencoder core.mixed.MixedDataModule
    families.quadruped.datamodule.QuadrupedDataModule
    families.region.datamodule.RegionDistillDataModule
    families.subject.datamodule.SubjectPromptDataModule families.subject.selection.SubjectFilter
    families.super_resolution.datamodule.SuperResolutionDataModule
    families.super_resolution.datamodule.TextToImageDataModule
    families.tar_captions.captioned.CaptionedDataModule
    families.tar_captions.datamodule.TarCaptionDataModule
    families.tar_captions.synthetic.SyntheticCaptionDataModule
    modules.feature_writer.FeatureWriter modules.mixture.MixedDataModule
    modules.monitor.LoaderMonitor options.LoaderOptions testing.tiny_model.TinyAutoencoder
    transforms.degradation.Degradation
"""


@pytest.mark.parametrize("path", RELEASED_CLASS_PATHS.split())
def test_a_class_is_found_where_a_released_config_may_name_it(path):
    module, _, name = path.rpartition(".")
    assert getattr(import_module(f"lit_data.{module}"), name) is getattr(lit_data, name)
