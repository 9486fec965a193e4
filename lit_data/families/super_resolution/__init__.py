"""Aspect-bucketed images with captions, and the same with a degraded copy."""
