"""`lit-data demo`: every family trained and plotted, and an exact resume, with no download."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from jsonargparse import auto_cli
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.fabric.utilities.warnings import PossibleUserWarning
from lightning.pytorch import Callback, LightningModule, Trainer

from lit_data.cli.output import blaming_output
from lit_data.cli.parser import Parser
from lit_data.errors import LitDataError, printable
from lit_data.options import LoaderOptions
from lit_data.parallel import one_torch_thread
from lit_data.testing.examples import EXAMPLES, Example
from lit_data.testing.tiny_model import TinyAutoencoder

_STEPS = 30
_STOP_AT = 13
_RESUMED_FAMILY = "super_resolution"  # It draws the most at random.
_MARKER = ".lit-data-demo"


def run_demo(out: str = "demo") -> None:
    """Draw small data sets, train on each, and stop and resume one run. It downloads nothing.

    Args:
        out: The folder for each family's data, its config and a plot of a batch.
    """
    folder = Path(out).expanduser()
    # More threads would only wait for each other on a model this small.
    with blaming_output(folder), TemporaryDirectory() as scratch, _quietly(), one_torch_thread():
        _claim(folder)
        loader = LoaderOptions(cache_dir=scratch)
        print(f"Training a tiny autoencoder for {_STEPS} steps on synthetic data of each family.\n")
        examples = {family: write(folder.absolute() / family) for family, write in EXAMPLES.items()}
        for family, example in examples.items():
            _show_family(example, loader, folder / family)
        _show_resume(examples[_RESUMED_FAMILY], loader, Path(scratch) / "stopped.ckpt")
    config = printable(str(folder / "region.yaml"))
    print(f"\nEach family has a config to go on with:\n  lit-data fit --config {config}")


def demo(args: list[str]) -> None:
    """Train on synthetic data of every family, and show an exact resume."""
    auto_cli(run_demo, args, as_positional=False, parser_class=Parser, prog="lit-data demo")


def _claim(folder: Path) -> None:
    """Make way for the demo's files. Only those of an earlier demo are replaced."""
    names = (family + suffix for family in EXAMPLES for suffix in ("", ".png", ".yaml"))
    taken = [folder / name for name in names if (folder / name).exists()]
    if taken and not (folder / _MARKER).exists():
        raise LitDataError(f"{taken[0]} is not the demo's. Choose another `--out`.")
    if taken:
        print(f"Replacing the files of the earlier demo in {printable(str(folder))}.")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _MARKER).touch()


def _show_family(example: Example, loader: LoaderOptions, stem: Path) -> None:
    data, plot = example.build(loader=loader), stem.with_suffix(".png")
    stem.with_suffix(".yaml").write_text(example.config(_STEPS))
    data.preview(max_samples=2).savefig(plot)

    model, trainer = _model(), _trainer(_STEPS)
    before = trainer.validate(model, data, verbose=False)[0]["val_loss"]
    trainer.fit(model, data)
    after = trainer.validate(model, data, verbose=False)[0]["val_loss"]
    losses = f"validation loss {before:.3f} -> {after:.3f}"
    print(f"  {example.kind.__name__:<26} {losses}   {printable(str(plot))}", flush=True)


def _show_resume(example: Example, loader: LoaderOptions, checkpoint: Path) -> None:
    print(f"\nStopping {example.kind.__name__} at step {_STOP_AT}, and resuming with 2 workers.")
    whole, whole_model = _Recorder(), _model()
    _trainer(_STEPS, whole).fit(whole_model, example.build(loader=loader))

    parts, resumed_model = _Recorder(), _model()
    stopped = _trainer(_STOP_AT, parts)
    stopped.fit(_model(), example.build(loader=loader))
    stopped.save_checkpoint(checkpoint)
    data = example.build(loader=loader, num_workers=2)
    _trainer(_STEPS, parts).fit(resumed_model, data, ckpt_path=checkpoint)

    for name, run in (("never stopped", whole), ("resumed", parts)):
        print(f"  next batch, {name + ':':<15}{', '.join(run.sample_ids[_STOP_AT])}")
    ours = [*parts.images, *resumed_model.parameters()]
    theirs = [*whole.images, *whole_model.parameters()]
    if parts.sample_ids != whole.sample_ids or not all(map(torch.equal, ours, theirs)):
        raise LitDataError("The resumed run differs from the one that never stopped. It is a bug.")
    print(f"  All {len(parts.sample_ids)} batches and the final weights are equal, bit for bit.")


class _Recorder(Callback):
    """Keeps what was trained on."""

    def __init__(self) -> None:
        self.sample_ids: list[list[str]] = []
        self.images: list[torch.Tensor] = []

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self.sample_ids.append(batch["sample_id"])
        self.images += [batch["image"], batch["low_quality"]]


def _model() -> TinyAutoencoder:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return TinyAutoencoder()


def _trainer(steps: int, *callbacks: Callback) -> Trainer:
    return Trainer(
        accelerator="cpu",
        plugins=[LightningEnvironment()],  # One process, even within a cluster's job.
        max_steps=steps,
        check_val_every_n_epoch=steps,
        num_sanity_val_steps=0,
        callbacks=list(callbacks),
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )


@contextmanager
def _quietly() -> Iterator[None]:
    """Hide Lightning's advice on hardware and workers, which this demo has no use for."""
    loggers = [logging.getLogger(f"lightning.{name}") for name in ("pytorch", "fabric")]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PossibleUserWarning)
        warnings.filterwarnings("ignore", ".*LeafSpec.*")
        try:
            for logger in loggers:
                logger.setLevel(logging.WARNING)
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)
