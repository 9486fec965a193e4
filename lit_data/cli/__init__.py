"""The `lit-data` command."""
