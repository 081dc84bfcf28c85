"""Adversarial examples and fooling images."""
