"""`lit-data bench`."""
