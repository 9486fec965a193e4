"""The tar image job in other loading libraries. Run `python -m benchmarks.peers --help`."""

import os

os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"  # Some versions ask the network at each start.
