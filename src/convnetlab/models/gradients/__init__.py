"""Gradients with respect to the pixels, for saliency maps and attacks."""
