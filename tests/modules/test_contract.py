import pytest

from tests.contract import loader_contract
from tests.contract.ranks import on_ranks
from tests.contract.training import check_resumes, scenarios, seen
from tests.contract.two_ranks import resume_on_rank
from tests.toy import ToyData


def make_buckets(folder, **arguments):
    return ToyData(sizes=(11, 7, 6), **arguments)


def make_synced(folder, **arguments):
    return ToyData(sizes=(15, 9, 6), synced=True, **arguments)


TestBuckets = loader_contract(str, make_buckets, whole=True)
TestSyncedBuckets = loader_contract(str, make_synced, whole=True)


@pytest.mark.slow
@pytest.mark.parametrize("validation", [(3,), None], ids=["validating", "not validating"])
@pytest.mark.parametrize("scenario", scenarios(0))
def test_every_checkpoint_of_a_run_resumes_exactly(scenario, validation, tmp_path):
    def make():
        return ToyData(sizes=(11,), val_sizes=validation)

    assert check_resumes(make, scenarios(5)[scenario], tmp_path, every=True)


def resume_in_each_scenario(folder):
    singly = {name: each for name, each in scenarios(5).items() if name != "all"}
    return [resume_on_rank(ToyData, each, folder / name) for name, each in singly.items()]


@pytest.mark.slow
def test_two_ranks_resume_with_each_trainer_option(tmp_path):
    loader = ToyData().train_dataloader()
    alone = [seen(batch) for _ in range(3) for batch in loader]
    for rank, runs in enumerate(on_ranks(resume_in_each_scenario, tmp_path)):
        assert runs == [alone[rank::2][: len(run)] for run in runs]
