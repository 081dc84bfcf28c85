"""Decoding of image files and arrays to uint8 pixels of one format."""
