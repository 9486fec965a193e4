"""Crops of animals from videos and photos, for learning their 3D shape."""
