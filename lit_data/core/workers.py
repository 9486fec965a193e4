"""torch's iterator over worker processes, with a better way of waiting."""

import time
from typing import Any

from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from lit_data.errors import LitDataError

_POLL_SECONDS = 1.0


class Workers(_MultiProcessingDataLoaderIter):
    """Given a timeout, torch may wait all of it out for a worker that is dead. This does not."""

    def _try_get_data(self, timeout: float = _POLL_SECONDS) -> tuple[bool, Any]:
        deadline = time.monotonic() + timeout
        while True:
            # After each wait in vain, torch checks that the workers are alive.
            arrived, data = super()._try_get_data(min(timeout, _POLL_SECONDS))
            if arrived or not self._timeout:
                return arrived, data
            if time.monotonic() >= deadline:
                raise LitDataError(
                    f"No worker delivered a batch within {timeout:g} seconds. Check the storage "
                    "and the `transform`, or raise `timeout`."
                )
