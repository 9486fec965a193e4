"""The promises of every DataModule, as one suite. A family joins it with one line:

TestGrid = loader_contract(write_region_data, make_grid)
"""

from tests.contract.suite import loader_contract

__all__ = ["loader_contract"]
