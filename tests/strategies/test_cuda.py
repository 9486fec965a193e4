"""A real Trainer on one real GPU, against the batches of the CPU. Run it with `pytest -m cuda`."""

import json
from functools import partial
from itertools import islice, product
from pathlib import Path

import pytest
import torch
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import DDPStrategy

from benchmarks.measure import tensors_in
from lit_data import LoaderMonitor, LoaderOptions, SyntheticCaptionDataModule
from lit_data.transforms import pixels
from lit_data.views.device_jobs import WORKING_BYTES
from lit_data.views.on_device import render
from tests.contract.ranks import on_ranks
from tests.contract.training import check_resumes, fit, scenarios
from tests.families.tar_captions.support import BACKENDS
from tests.features.support import check_features, passes, write
from tests.strategies.support import Idle, Recorder
from tests.support import digest, digests, run_cli
from tests.views import test_device_transforms as on_cpu
from tests.views.support import packed
from tests.views.test_executors import large_batches

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a GPU"),
    pytest.mark.filterwarnings("ignore:.*overridden `on_before_batch_transfer`"),
    pytest.mark.filterwarnings("ignore:A (step|batch) needs", "ignore::DeprecationWarning"),
]
GPU, CUDA = torch.device("cuda", 0), {"accelerator": "cuda", "devices": 1}
UINT8, ON_DEVICE = LoaderOptions(uint8=True), on_cpu.ON_DEVICE
makers = on_cpu.makers
to_gpu, to_cpu = (partial(move_data_to_device, device=device) for device in (GPU, "cpu"))
synthetic = partial(SyntheticCaptionDataModule, image_size=64, buckets=False)


@pytest.fixture(autouse=True)
def _cuda_in_use():
    """So every worker here is forked from a process that has CUDA running."""
    torch.cuda.init()


class Model(Idle, LightningModule):
    def __init__(self):
        super().__init__()
        self.pinned = []

    def on_before_batch_transfer(self, batch, dataloader_idx):
        self.pinned += [tensor.is_pinned() for tensor in tensors_in(batch) if tensor.numel()]
        return batch


def trained_on(data, steps=3, **options):
    """Return the batches that a model got, its Trainer, and whether all were sent pinned."""
    recorder, options = Recorder(), CUDA | {"max_steps": steps, "limit_val_batches": 0} | options
    callbacks = [recorder, *options.pop("callbacks", [])]
    model, trainer = fit(data, options, callbacks=callbacks, model=Model())
    assert all(tensor.is_cuda for batch in recorder.trained for tensor in tensors_in(batch))
    return to_cpu(recorder.trained), trainer, all(model.pinned)


def first(data, steps=3):
    return [data.batch_at(step) for step in range(steps)]


@pytest.mark.parametrize(
    ("workers", "options"),
    [
        *product([0, 3], [{}, {"pin_memory": False}, {"background_prefetch": 2}]),
        (3, {"multiprocessing_context": "spawn"}),
    ],
    ids=str,
)
def test_copies_that_wait_for_a_busy_gpu_get_their_own_batch(workers, options):
    make = partial(synthetic, 400, image_size=256, batch_size=8)
    arrived = []
    for batch in make(num_workers=workers, loader=LoaderOptions(**options)).train_dataloader():
        assert batch["image"].is_pinned() == options.get("pin_memory", True)
        torch.cuda._sleep(40_000_000)  # In cycles. The loader runs far ahead of the copies.
        arrived.append(to_gpu(batch))
    expected = make(loader=LoaderOptions(pin_memory=False)).train_dataloader()
    assert digests(to_cpu(arrived)) == digests(expected)


@pytest.mark.parametrize("loader", [LoaderOptions(), UINT8], ids=["float32", "uint8"])
@pytest.mark.parametrize(
    "name", [*on_cpu.ONE_OF_EACH_FAMILY, "captioned", "fields", "subject", "latents"]
)
def test_a_trainer_gets_the_cpus_batches_from_pinned_memory(makers, name, loader):
    batches, _, pinned = trained_on(makers[name](loader=loader, num_workers=2))
    assert pinned
    assert digests(batches) == digests(first(makers[name]()))


@pytest.mark.parametrize("backend", BACKENDS)
def test_clips(makers, backend):
    make = partial(makers["clips"], video_backend=backend)
    assert digests(trained_on(make(loader=UINT8, num_workers=2))[0]) == digests(first(make()))


@pytest.mark.parametrize("name", ["UNIT", "SYMMETRIC", "CLIP", "IMAGENET"])
def test_every_level_is_normalised_as_on_a_cpu(name):
    levels, apply = torch.arange(256).byte().expand(3, 1, -1), getattr(pixels, name).apply
    assert torch.equal(apply(to_gpu(levels)).cpu(), apply(levels))


@pytest.mark.parametrize("name", on_cpu.COVERED)
def test_device_transforms_give_the_workers_pixels(makers, name):
    data = makers[name](loader=ON_DEVICE, num_workers=2)
    batches, _, pinned = trained_on(data)
    assert pinned
    for ours, theirs in zip(batches, first(makers[name]()), strict=True):
        on_cpu.assert_same_batch(data, ours, theirs)


@pytest.mark.parametrize("name", on_cpu.ONE_OF_EACH_FAMILY)
def test_rendering_never_waits_for_the_gpu_and_ignores_tf32(makers, name, monkeypatch):
    data, results = makers[name](loader=ON_DEVICE), []
    batch = next(iter(data.train_dataloader()))
    for allowed in (True, False):  # The last is torch's default for matrices.
        torch.backends.cuda.matmul.allow_tf32 = allowed
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", allowed)
        torch.cuda.set_sync_debug_mode("error")
        try:
            results.append(data.to_float(to_gpu(batch)))
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert len(set(digests(to_cpu(results)))) == 1


@pytest.mark.parametrize("number", range(5))
def test_rendering_keeps_to_its_working_memory(number):
    batch = to_gpu(packed(next(islice(large_batches(), number, None))))
    torch.cuda.reset_peak_memory_stats()
    _results = render(batch)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= WORKING_BYTES


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
@pytest.mark.parametrize(
    "loader", [LoaderOptions(), UINT8, ON_DEVICE], ids=["float32", "uint8", "on-device"]
)
@pytest.mark.parametrize("name", ["super-resolution", "sequence"])
def test_16_bits_only_round_the_finished_batch(makers, name, loader, precision):
    make = partial(makers[name], loader=loader)
    batches, trainer, _ = trained_on(make(), precision=precision)
    expected = map(trainer.precision_plugin.convert_input, trained_on(make())[0])
    assert digests(batches) == digests(expected)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_a_sweep_is_stored_and_trained_from(makers, precision, tmp_path):
    make = partial(makers["captioned"], num_workers=2, loader=UINT8)
    write(make(), tmp_path, variants=2, trainer=CUDA | {"precision": precision})
    check_features(trained_on(make(features=tmp_path))[0])
    make = partial(make, features=tmp_path, load_images=False)
    batches, _, pinned = trained_on(make())
    assert pinned
    assert digests(batches) == digests(passes(make())[:3])


@pytest.mark.parametrize("loader", [LoaderOptions(), ON_DEVICE], ids=["float32", "on-device"])
def test_a_run_resumes_exactly(makers, loader, tmp_path):
    make = partial(makers["grid"], loader=loader, num_workers=2)
    check_resumes(make, CUDA | {"limit_val_batches": 1} | scenarios(0)["all"], tmp_path)


def sweep_and_train(backend, ranks, folder):
    def ddp():
        strategy = DDPStrategy(parallel_devices=[GPU] * ranks, process_group_backend=backend)
        return CUDA | {"strategy": "ddp" if backend == "nccl" else strategy}

    make = partial(synthetic, 24, num_workers=2, loader=UINT8)
    write(make(), folder, trainer=ddp())
    logging = {"callbacks": [LoaderMonitor()], "log_every_n_steps": 1}
    batches, trainer, pinned = trained_on(make(features=folder), **ddp(), **logging)
    assert pinned
    assert torch.distributed.get_backend() == backend
    assert 0 <= trainer.logged_metrics["data/wait_fraction"] <= 1
    check_features(batches)
    return [digest(batch["image"]) for batch in batches]


@pytest.mark.parametrize(("backend", "ranks"), [("nccl", 1), ("gloo", 2)])  # NCCL wants a GPU each.
def test_ddp_with_a_writer_and_a_monitor(backend, ranks, tmp_path):
    images = on_ranks(sweep_and_train, backend, ranks, tmp_path, world_size=ranks)
    alone = [digest(b["image"]) for b in first(synthetic(24, features=tmp_path), 3 * ranks)]
    assert images == [alone[rank::ranks] for rank in range(ranks)]


def test_the_commands_take_the_gpu(example_of, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("run.yaml").write_text(example_of("region").config(max_steps=3))
    run_cli("bench", "--config=run.yaml", "--json", "--seconds=0", "--workers=2")
    assert json.loads(capsys.readouterr().out)["device"] == str(GPU)

    flags = "--data.loader.device_transforms=true", "--data.num_workers=2", "--trainer.devices=1"
    run_cli("fit", "--config=run.yaml", "--trainer.precision=bf16-mixed", *flags)
    saved = torch.load(next(tmp_path.rglob("*.ckpt")))
    assert all(weight.is_cuda for weight in saved["state_dict"].values())
