"""What the fork server imports, so that no rank or worker has to."""

import gc
from importlib import import_module

gc.disable()
for name in ("torch._dynamo", "s3fs", "open_clip.tokenizer", "tests.contract.suite", "tests.toy"):
    import_module(name)
for package in map(import_module, ("lit_data", "lit_data.testing")):
    for name in package.__all__:
        getattr(package, name)
gc.freeze()  # A collection in a forked process would copy every page that it passes over.
gc.enable()
