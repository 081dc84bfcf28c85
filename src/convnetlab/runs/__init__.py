"""A run: what it holds, and the folder that stores it."""
