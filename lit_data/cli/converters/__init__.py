"""What `lit-data convert` runs: a module for each converter, and what they share."""
