"""From a plan to a batch in the training loop."""
