"""The work that users bring, beside other libraries. Run `python -m benchmarks.workloads -h`."""
