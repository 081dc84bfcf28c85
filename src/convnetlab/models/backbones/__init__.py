"""Nets that start from learned weights: a feature extractor, and a new head on it."""
