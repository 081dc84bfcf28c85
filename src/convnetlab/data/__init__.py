"""Reading, decoding, grouping and splitting of labelled images."""
