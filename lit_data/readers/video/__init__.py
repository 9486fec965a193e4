"""Decoding chosen frames of a video, with PyAV, decord or Pillow."""
