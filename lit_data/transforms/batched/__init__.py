"""Former names."""

# TEMPORARY (plumbing)
# ruff: noqa
