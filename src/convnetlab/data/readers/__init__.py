"""From what a user points at to a `Listing` of examples. `sources.READERS` is the table."""
