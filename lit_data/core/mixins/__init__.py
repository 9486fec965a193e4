"""Abilities that datasets share. Each mixin has no `__init__` and inherits no other."""
