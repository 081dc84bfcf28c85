"""From a recipe and data to a model: start at `fit_model`."""
