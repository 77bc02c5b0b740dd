"""A function on overlapping windows, whose results are blended."""
