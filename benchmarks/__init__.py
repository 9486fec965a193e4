"""Our loaders beside plain ones. Run `python -m benchmarks --help`."""
