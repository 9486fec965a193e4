"""What users' checkpoints and code rely on. `python -m tests.compatibility` records additions."""
