"""The classifier, the nets inside it, and the ways to run it."""
