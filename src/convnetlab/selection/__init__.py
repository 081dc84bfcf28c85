"""Choosing what the user left open, from the training and validation images: see `policy`."""
