import pytest

from tests.contract import loader_contract
from tests.contract.training import check_resumes, scenarios
from tests.toy import ToyData


def make_buckets(folder, **arguments):
    return ToyData(sizes=(11, 7, 6), **arguments)


def make_synced(folder, **arguments):
    return ToyData(sizes=(15, 9, 6), synced=True, **arguments)


TestBuckets = loader_contract(str, make_buckets, always_whole=True)
TestSyncedBuckets = loader_contract(str, make_synced, always_whole=True)


@pytest.mark.slow
@pytest.mark.parametrize("validation", [(3,), None], ids=["validating", "not validating"])
@pytest.mark.parametrize("scenario", scenarios(0))
def test_every_checkpoint_of_a_run_resumes_exactly(scenario, validation, tmp_path):
    def make():
        return ToyData(sizes=(11,), val_sizes=validation)

    assert check_resumes(make, scenarios(5)[scenario], tmp_path, every=True)
