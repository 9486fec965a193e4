"""What the author of a family subclasses."""
