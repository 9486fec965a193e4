"""The plain way to load each family: Pillow and torchvision, sample by sample."""
