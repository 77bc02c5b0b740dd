"""Ways to look at arrays."""
