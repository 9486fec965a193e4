"""Sharded weights and tensor-parallel peers, in real processes."""

import warnings

import pytest
import torch
from lightning.fabric import Fabric
from lightning.fabric.strategies import ModelParallelStrategy as FabricModelParallel
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

from lit_data import LitDataError, LitDataWarning, MixedDataModule, TinyAutoencoder
from tests.contract.ranks import on_ranks
from tests.contract.training import seen
from tests.strategies.support import Recorder, example, first_batches
from tests.support import quiet_trainer
from tests.toy import ToyData

EVALUATIONS = [
    {"val_sizes": (3,)},
    {"val_sizes": (4,), "bad": (0,)},
    {"val_sizes": (4,), "bad": (1, 3)},
    {"val_sizes": (1,)},
]


def seeded(kind):
    torch.manual_seed(0)
    return kind()


def documented_model():
    namespace = {"__name__": "example"}
    exec(example("is_padding"), namespace)
    return namespace["Model"]


def sharded(kind):
    class Sharded(kind):
        def configure_model(self):
            fully_shard(self.network, mesh=self.device_mesh["data_parallel"])

    return seeded(Sharded)


def sharding_trainer(**options):
    strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
    return quiet_trainer(devices=2, strategy=strategy, inference_mode=False, **options)


def evaluate(make_trainer, make_model, options):
    def run(stage, kind, **more):
        data = ToyData(batch_size=1, **options)
        return getattr(make_trainer(), stage)(make_model(kind), data, **more)

    return {
        "documented": run("validate", documented_model(), verbose=False)[0]["error"],
        "built in": run("test", TinyAutoencoder, verbose=False)[0]["test_loss"],
        "predicted": [i for each in run("predict", TinyAutoencoder) for i in each["sample_id"]],
    }


def run_sharded(folder):
    report = {"evaluations": [evaluate(sharding_trainer, sharded, each) for each in EVALUATIONS]}
    for steps, checkpoint in ((3, None), (7, folder)):
        recorder = Recorder()
        trainer = sharding_trainer(max_steps=steps, callbacks=[recorder])
        data = ToyData(val_sizes=(1,), num_workers=1)
        trainer.fit(sharded(TinyAutoencoder), data, ckpt_path=checkpoint)
        report.setdefault("trained", []).extend(map(seen, recorder.trained))
        if not checkpoint:
            trainer.save_checkpoint(folder)
    return report


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::lit_data.errors.LitDataWarning")
def test_sharded_weights_evaluate_exactly_and_resume_from_their_folder(tmp_path):
    folder = tmp_path / "sharded.ckpt"
    reports = on_ranks(run_sharded, folder)

    for number, options in enumerate(EVALUATIONS):
        alone = evaluate(quiet_trainer, seeded, options)
        first, second = (report["evaluations"][number] for report in reports)
        assert sorted(first["predicted"] + second["predicted"]) == alone["predicted"]
        for metric in ("documented", "built in"):
            assert first[metric] == second[metric] == pytest.approx(alone[metric], rel=1e-5)
    for rank, report in enumerate(reports):
        assert report["trained"] == first_batches(14)[rank::2]
        following = ToyData().batch_at(checkpoint=folder, rank=rank, world_size=2)
        assert seen(following) == report["trained"][3]


def split_columns(model, mesh):
    return parallelize_module(model, mesh["tensor_parallel"], ColwiseParallel())


def mixture():
    return MixedDataModule([ToyData(), ToyData(seed=1)])


def run_fabric(replicas, folder):
    strategy = FabricModelParallel(split_columns, replicas, tensor_parallel_size=2)
    fabric = Fabric(accelerator="cpu", devices=2 * replicas, strategy=strategy)
    fabric.launch()
    report = {}
    with warnings.catch_warnings():
        warnings.simplefilter("error", LitDataWarning)
        with pytest.raises(LitDataWarning, match="set_ranks"):
            next(iter(fabric.setup_dataloaders(ToyData().train_dataloader())))

        data = ToyData()
        data.set_ranks(**fabric.strategy.distributed_sampler_kwargs)
        report["validated"] = list(map(seen, fabric.setup_dataloaders(data.val_dataloader())))

        data = mixture()
        loader = fabric.setup_dataloaders(data.train_dataloader())
        data.set_ranks(**fabric.strategy.distributed_sampler_kwargs)
        report["trained"] = list(map(seen, loader))
    fabric.save(folder, {"model": fabric.setup(torch.nn.Linear(2, 2)), "data": data})
    report["next"] = seen(next(iter(loader)))
    return report


@pytest.mark.slow
@pytest.mark.parametrize("replicas", [1, 2])
def test_fabrics_tensor_parallel_peers_share_their_batches(replicas, tmp_path):
    reports = on_ranks(run_fabric, replicas, tmp_path, world_size=2 * replicas)

    assert reports[::2] == reports[1::2]
    for rank, report in enumerate(reports[::2]):
        place = {"rank": rank, "world_size": replicas}
        steps = range(20 // replicas)
        assert report["trained"] == [seen(mixture().batch_at(step, **place)) for step in steps]
        assert report["next"] == seen(mixture().batch_at(checkpoint=tmp_path, **place))
    validated = [i for report in reports[::2] for batch in report["validated"] for i in batch.ids]
    assert sorted(validated) == [f"toy-{record}" for record in range(9)]


def test_a_rank_outside_the_replicas_is_an_error():
    with pytest.raises(LitDataError, match="less than `num_replicas`, 2; got 2"):
        ToyData().set_ranks(rank=2, num_replicas=2)


def test_a_folder_that_is_no_checkpoint_is_an_error(tmp_path):
    with pytest.raises(LitDataError, match=r"not a sharded checkpoint.*meta\.pt"):
        ToyData().batch_at(checkpoint=tmp_path)
