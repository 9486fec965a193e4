# TEMPORARY
"""Former names."""

import sys

from lit_data.loading.lightning import FetchTimer as FetchTimer

sys.modules[__name__] = sys.modules["lit_data.loading.lightning"]
