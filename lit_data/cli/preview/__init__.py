"""`lit-data preview`."""
