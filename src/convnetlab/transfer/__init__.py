"""Using a pretrained net's features."""
