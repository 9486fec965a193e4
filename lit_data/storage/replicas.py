"""Telling a file that has changed from one that a site's replicas label differently.

Each web server makes its `ETag` from its own copy's time or inode, and a load balancer hands
requests to any of them.
"""

import fsspec

from lit_data.storage.files import Storage, revision_of
from lit_data.storage.remote import ask_for_info
from lit_data.storage.remote_options import with_defaults

_ANSWERS_OF_EACH = 20  # A replica stays unheard for so long once in a million times.
_MOST_ANSWERS = 1000


def is_still_served(storage: Storage, url: str, revision: str) -> bool:
    """Ask until a revision comes back, or until each replica has given another many times."""
    options = dict(with_defaults(url, storage.options))
    # An open connection would lead to the same replica again.
    options["headers"] = {**(options.get("headers") or {}), "Connection": "close"}
    filesystem, heard = fsspec.filesystem("http", **options), set()
    for answers in range(1, _MOST_ANSWERS):
        heard.add(revision_of(ask_for_info(filesystem, url, url)))
        if revision in heard or len(heard) == answers == 2 * _ANSWERS_OF_EACH:
            return True  # A label that never repeats says no more than none does.
        if answers >= _ANSWERS_OF_EACH * len(heard):
            break
    return False
