"""Probes: heads that are fitted on a backbone's frozen features, without the training loop."""
