"""One package for each family of training data."""
