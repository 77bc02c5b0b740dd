"""N5: blocks with a header, big-endian, the first axis fastest."""
