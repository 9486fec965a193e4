"""Features that are computed once for each sample: the sweep, the store, and training from it."""
