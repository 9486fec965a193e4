from lit_data.testing import write_region_data
from tests.contract import loader_contract
from tests.families.region.support import make_region


def write(folder):
    return write_region_data(folder, images=19)


def make_grid(files, **arguments):
    return make_region(files, teacher="sd_dino", neighbors=files.neighbors, **arguments)


def make_proposal(files, **arguments):
    return make_region(files, mode="proposal", attention_cache=files.attention_cache, **arguments)


TestGrid = loader_contract(write, make_grid)
TestProposal = loader_contract(write, make_proposal)
