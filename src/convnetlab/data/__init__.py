"""From files and arrays to decoded, labelled and split images."""
