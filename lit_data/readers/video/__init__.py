"""Decoding chosen frames of a video that is in memory, with PyAV or decord."""
