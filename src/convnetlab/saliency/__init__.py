"""Saliency maps and class images, which show what a model responds to."""
