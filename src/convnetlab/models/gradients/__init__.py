"""Gradients by the pixels, for saliency maps and attacks."""
