"""`lit-data convert`: a module for each converter, and what they share."""
