"""How costs grow with records, steps and ranks. Run `python -m benchmarks.scaling --help`."""
