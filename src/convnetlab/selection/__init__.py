"""Model selection, on the training and validation images only: start at `select`."""
