"""Decoding chosen frames of a video that is in memory, with PyAV, decord or Pillow."""
