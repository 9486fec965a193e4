"""Remote data, many nodes and many tars."""
