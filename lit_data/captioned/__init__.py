"""Captioned images and video clips from any source, batched by aspect ratio."""
