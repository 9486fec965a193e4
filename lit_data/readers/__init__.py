"""Bytes to arrays: storage, images, annotation files and cached indexes."""
