"""`lit-data check`."""
