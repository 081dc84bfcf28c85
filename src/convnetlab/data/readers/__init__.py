"""Readers, which turn a data source into a `Listing`. `sources.READERS` lists them."""
