"""The one training loop, and its helpers."""
