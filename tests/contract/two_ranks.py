"""What the suite does under DDP. It is one launch, as starting ranks takes seconds."""

import torch.distributed

from tests.contract.training import Probe, SaveEverywhere, check_resumes, fit, scenarios, seen
from tests.support import quiet_trainer

DDP = {"devices": 2, "strategy": "ddp"}


def run_on_rank(make, folder, single_rank_checkpoint):
    saver = SaveEverywhere(folder)
    model, trainer = fit(make(num_workers=1), DDP | {"max_epochs": 2}, callbacks=[saver])
    steps = trainer.num_training_batches
    widened, _ = fit(make(), DDP | {"max_epochs": 3}, single_rank_checkpoint)
    report = {
        "steps": steps,
        "trained": model.trained,
        "stops": saver.stops,
        "widened": widened.trained,
        "plain": [seen(batch) for batch in make().train_dataloader()],
    }
    for stage, split in (("validate", "val"), ("test", "test"), ("predict", "test")):
        data, model = make(), Probe()
        if data.dataset(split) is not None:
            getattr(quiet_trainer(**DDP), stage)(model, data)
            report[stage] = model.evaluated
    report["whole run"] = resume_on_rank(make, scenarios(steps)["all"], folder / "resumed")
    return report


def resume_on_rank(make, options, folder):
    trained = check_resumes(make, DDP | {"limit_val_batches": 1} | options, folder)
    torch.distributed.barrier()
    return trained
